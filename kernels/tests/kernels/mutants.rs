//! The hazard checks bite, and the compiler emits no needless synchronisation: the GEMM fails without any one of its
//! barriers, waits and fences.

use std::cell::Cell;

use bittile_formats::{DType, Layer, reference};
use bittile_kernels::gemm::Schedule;
use bittile_kernels::{Linear, LinearOptions};
use bittile_runtime::lang::{Any, Matrix, MatrixMut, block_id};
use bittile_runtime::launch::Parameter;
use bittile_runtime::{
    Error, Launch, Module, Result, Stream, Tensor, TensorMap, TensorMapSpec, Tiling, Variant, quant_kernel,
};
use bittile_tools::verify;

use crate::common::*;

const SYNCHRONISING: &[&str] = &[
    "bar.",
    "barrier.",
    "membar",
    "fence.",
    "cp.async.commit_group",
    "cp.async.wait_",
    "cp.async.bulk.commit_group",
    "cp.async.bulk.wait_group",
    "cp.async.mbarrier.arrive",
    "mbarrier.arrive",
    "mbarrier.try_wait",
    "mbarrier.test_wait",
    "wgmma.fence",
    "wgmma.commit_group",
    "wgmma.wait_group",
    "tcgen05.commit",
    "tcgen05.wait",
    "tcgen05.fence",
    "tcgen05.dealloc",
    "griddepcontrol.wait",
];

/// The line without its synchronisation, if it has any.
fn mutated(line: &str) -> Option<String> {
    let mut words = line.split_whitespace().skip_while(|word| word.starts_with('@') || *word == "{");
    let mnemonic = words.next()?;
    if mnemonic.starts_with("atom.") && mnemonic.contains(".acq_rel") {
        return Some(line.replace(".acq_rel", ".relaxed"));
    }
    SYNCHRONISING.iter().find(|prefix| mnemonic.starts_with(*prefix))?;
    // The runtime starts a kernel early only if it has this instruction, so it stays, and never runs.
    if mnemonic.starts_with("griddepcontrol") {
        return Some("{ .reg .pred never; setp.ne.u32 never, 0, 0; @never griddepcontrol.wait; }".into());
    }
    // A wait in a loop is deleted by making it succeed at once.
    Some(if mnemonic.contains("_wait.") { format!("setp.eq.u32 {} 0, 0;", words.next()?) } else { String::new() })
}

thread_local! {
    static ADVISED: Cell<bool> = const { Cell::new(false) };
}

/// Hears the simulator's warnings of a fence that the ISA may ask for. Our kernels are held to those too.
struct Listener;

impl log::Log for Listener {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, record: &log::Record) {
        ADVISED.set(ADVISED.get() || record.args().to_string().contains("proxy_fence_advised"));
    }

    fn flush(&self) {}
}

/// The fence after the `mbarrier.init`s, which a producer's own fence makes redundant in some kernels.
fn follows_init(lines: &[&str], at: usize) -> bool {
    lines[at].contains("fence.proxy.async") && lines[at - 1].contains("mbarrier.init")
}

/// Waits that leave an MMA in flight, and the commits that they count, let ptxas reuse the registers of the weights.
/// PTX has no end of registers, so the simulator does not need them.
fn frees_registers(lines: &[&str], at: usize) -> bool {
    let is_wait = |line: &&&str| line.contains("wgmma.wait_group");
    let is_partial = |wait: Option<&&str>| wait.is_some_and(|line| !line.ends_with(" 0;"));
    ["wgmma.commit_group", "wgmma.wait_group"].iter().any(|word| lines[at].contains(word))
        && is_partial(lines[at..].iter().find(is_wait))
}

/// The wait for the very end of TMA's earlier stores, which orders two to the same place. A GEMM makes none such.
fn orders_stores(lines: &[&str], at: usize) -> bool {
    lines[at].split_whitespace().next() == Some("cp.async.bulk.wait_group")
}

/// What a kernel with tensor memory has because the ISA's text or examples do, although other instructions imply it.
fn is_customary(lines: &[&str], at: usize) -> bool {
    let marks = |line: &&&str| mutated(line).is_some() || line.contains("tcgen05.") || line.contains("cp.async.bulk");
    let before = lines[..at].iter().rev().find(marks).unwrap_or(&"");
    let after = lines[at + 1..].iter().find(marks).unwrap_or(&"");
    let has = |line: &str, words: &[&str]| words.iter().any(|word| line.contains(word));
    let with_tensor_memory = lines.iter().any(|line| line.contains("tcgen05.alloc"));
    with_tensor_memory
        && match lines[at].trim_start() {
            // Around the allocation and its end. After an `.aligned` instruction the lanes are together anyway.
            line if line.starts_with("tcgen05.fence") => {
                has(before, &["bar.sync", "barrier.cluster"]) || has(after, &["bar.sync"])
            }
            line if line.starts_with("bar.sync") => lines[at..at + 8].iter().any(|line| line.contains("dealloc")),
            line if line.starts_with("bar.warp.sync") => has(before, &["tcgen05.", "mbarrier.arrive"]),
            _ => false,
        }
}

#[quant_kernel(grid = [x.rows(), x.cols().div_ceil(256)])]
fn copy(x: Matrix<Any>, out: MatrixMut<Any>) {
    let corner = [block_id(0), block_id(1) * 256];
    out.store(corner, x.load(corner, [1, 256]));
}

/// One GEMM with its arguments, launched by hand so that its PTX can be changed.
struct Subject {
    layer: Layer,
    linear: Linear,
    variant: Variant,
    rows: usize,
}

impl Subject {
    fn new(gpu: &str, tiling: Tiling, shape: [usize; 3]) -> Self {
        Self::of("W4A16", gpu, tiling, shape)
    }

    /// The scheme's inputs are f16, or e4m3 with a stored scale.
    fn of(text: &str, gpu: &str, tiling: Tiling, [m, n, k]: [usize; 3]) -> Self {
        log::set_logger(&Listener).ok();
        log::set_max_level(log::LevelFilter::Info);
        let (device, layer) =
            (device(gpu), random_layer(scheme(text), [n, k], 1).with_input(Default::default()).unwrap());
        let linear = Linear::with_options(&device, &layer, LinearOptions::default().tiling(tiling)).unwrap();
        let variant = linear.plan().gemm(tiling).build(&device, tiling).unwrap();
        Self { layer, linear, variant, rows: m }
    }

    /// Whether `ptx` gives the right answer with no warning, straight after a kernel that writes its input.
    fn is_right(&self, ptx: &str) -> Result<bool> {
        let (device, [n, k], m) = (self.linear.device(), self.linear.plan().shape(), self.rows);
        let (stream, values) = (Stream::new(device)?, verify::random_input(&self.layer, m, 1));
        let dtype = self.layer.scheme.input.map_or(DType::F16, |input| input.dtype);
        let (source, mut x) = (Tensor::from_f32(device, dtype, [m, k], &values)?, Tensor::new(device, dtype, [m, k])?);
        let ones = Tensor::from_f32(device, DType::F32, [m, 1], &vec![1.0; m])?;
        let out = Tensor::new(device, DType::F16, [m, n])?;
        let scratch = Schedule::scratch(m, n, self.variant.tiling());
        let partials = scratch.map(|scratch| Tensor::new(device, DType::F32, scratch.partials)).transpose()?;

        let matrix = |tensor: &Tensor| [tensor.address(), tensor.rows() as u64, tensor.row_stride_bytes() as u64];
        let mut words = matrix(&x).to_vec();
        words.extend(self.layer.scheme.input.iter().flat_map(|_| [ones.address(), ones.row_stride_bytes() as u64]));
        words.extend(self.linear.weights().buffers().iter().flatten().map(|buffer| buffer.address()));
        words.extend(matrix(&out));
        if let Some(partials) = &partials {
            words.extend(matrix(partials));
            words.extend([stream.counters()?.address(), Stream::COUNTERS as u64]);
        }

        copy::prepare(device, &source, &x)?.launch(&stream, &source, &mut x)?;
        ADVISED.set(false);
        self.launch(&stream, ptx, &words)?;
        let error = reference::relative_l2(&out.to_f32(&stream)?, &reference::linear(&self.layer, &values)?);
        Ok(!ADVISED.get() && error < 1e-3)
    }

    fn launch(&self, stream: &Stream, ptx: &str, words: &[u64]) -> Result<()> {
        let (device, description) = (stream.device(), self.variant.launch_plan());
        let function = Module::load(device, ptx)?.function(&description.entry)?;
        let evaluate = |formulas: &[bittile_runtime::launch::Formula]| -> Vec<u64> {
            formulas.iter().map(|formula| formula.evaluate(words).unwrap() as u64).collect()
        };
        let mut params = function.params();
        for parameter in &description.parameters {
            match parameter {
                Parameter::Address(word) => params.push(words[*word as usize])?,
                Parameter::Scalar(word) => params.push(words[*word as usize] as u32)?,
                Parameter::TensorMap(map) => {
                    let (element, address) = (map.element_bytes.trailing_zeros(), words[map.address as usize]);
                    let mut spec =
                        TensorMapSpec::new(element, address, &evaluate(&map.dims), &evaluate(&map.strides), &map.tile)?;
                    spec.swizzle = (map.swizzle_bytes / 16).checked_ilog2().unwrap_or(0);
                    params.push(&TensorMap::encode(device, &spec)?)?
                }
            };
        }
        let grid = description.grid.each_ref().map(|side| side.evaluate(words).unwrap() as u32);
        let grid = description.cluster.map_or(grid, |[_, y, z]| [grid[0] * y * z, grid[1] / y, grid[2] / z]);
        let shape = Launch::new(grid, [description.threads, 1, 1]).shared_bytes(description.shared_bytes);
        // SAFETY: the device is the simulator, which checks every access.
        unsafe { stream.launch(&function, &shape.dependent(description.dependent_launch), params.as_bytes()) }
    }

    /// The instructions whose deletion goes unnoticed.
    fn survivors(&self) -> Vec<String> {
        assert!(self.is_right(self.variant.ptx()).unwrap());
        let lines: Vec<&str> = self.variant.ptx().lines().collect();
        let reasons = [follows_init, frees_registers, orders_stores, is_customary];
        let is_spared = |at: usize| reasons.iter().any(|why| why(&lines, at));
        let required = (0..lines.len()).filter(|&at| mutated(lines[at]).is_some() && !is_spared(at));
        let mutants: Vec<_> = required.filter_map(|at| Some((at, mutated(lines[at])?))).collect();
        assert!(mutants.len() >= 6, "only {} mutants", mutants.len());
        // Each role of a block waits for the kernel before, and one's wait often orders the others. They go together.
        let is_grid_wait = |at: usize| lines[at].contains("griddepcontrol.wait");
        let survives = |&&(at, _): &&(usize, String)| {
            let mut changed = lines.clone();
            for (other, line) in mutants.iter().filter(|m| m.0 == at || is_grid_wait(at) && is_grid_wait(m.0)) {
                changed[*other] = line;
            }
            match self.is_right(&changed.join("\n")) {
                Ok(right) => right,
                Err(Error::Hazards { .. } | Error::Fault { .. }) => false,
                Err(error) => panic!("line {}: {error}", at + 1),
            }
        };
        let describe =
            |&(at, _): &(usize, String)| format!("{}, line {}: {}", self.variant.tiling(), at + 1, lines[at]);
        mutants.iter().filter(survives).map(describe).collect()
    }
}

/// Few rows with K split across warps and blocks, and many rows on a persistent grid, whose K is `steps` long.
///
/// The shapes are those in which every barrier counts: each loop ends on the slot whose memory the epilogue then takes.
fn no_mutant_survives(gpu: &str, steps: usize) {
    let few = Subject::new(gpu, Tiling::new(16, 64, 128).stages(3).split(2), [16, 64, 2304]);
    let many = Subject::new(gpu, Tiling::new(64, 128, 64).stages(3).persistent(2), [64, 640, 64 * steps]);
    assert_no_faults([few, many].iter().flat_map(Subject::survivors));
}

#[test]
fn t4() {
    no_mutant_survives("t4", 9);
}

#[test]
fn a100() {
    no_mutant_survives("a100", 9);
}

/// The ring goes round from tile to tile. In a longer loop its barriers would also order one epilogue after another.
#[test]
fn h100() {
    no_mutant_survives("h100", 3);
}

/// With few rows the scales go on the sums, so no `wgmma` waits for their loads, and the consumers must.
#[test]
fn h100_without_the_consumers_fence() {
    let subject = Subject::new("h100", Tiling::new(32, 64, 128).stages(3).split(2), [32, 64, 2304]);
    assert!(subject.is_right(subject.variant.ptx()).unwrap());
    let mut lines: Vec<&str> = subject.variant.ptx().lines().collect();
    let release = lines.iter().position(|line| line.contains("mbarrier.arrive.shared")).unwrap();
    let fence = lines.remove(lines[..release].iter().rposition(|line| line.contains("fence.proxy.async")).unwrap());
    let unfenced = lines.join("\n");
    let refill = "mbarrier.arrive.expect_tx";
    for ptx in [unfenced.replace(refill, &format!("{fence} {refill}")), unfenced] {
        let error = subject.is_right(&ptx).unwrap_err().to_string();
        assert!(error.contains("load_without_proxy_fence"), "{error}");
    }
}

/// Decoded weights with sums that are held, in a pair; and block scales with weights that go straight to the MMA.
#[test]
fn b200() {
    let tile = |k| {
        let mut tiling = Tiling::new(32, 128, k).stages(5).persistent(2);
        tiling.pins.store = Some(bittile::planning::StoreEngine::Plain);
        tiling
    };
    let paired = Subject::of("w=int4:g32,a=f16", "b200", tile(64).cluster([1, 2, 1]).persistent(4), [32, 1280, 192]);
    let scaled = Subject::of("w=e4m3:g32:e8m0,a=e4m3:tensor:static,dtype=f16", "b200", tile(128), [32, 640, 384]);
    // Each issuer waits for the loader's slot itself, although the feeder, which it also waits for, has seen it full.
    // A pair also meets before a tile, which only a tile with no trips needs. A feeder's fence implies the loader's.
    for (subject, implied) in [(paired, 3), (scaled, 2)] {
        let survivors = subject.survivors();
        assert!(survivors.len() <= implied && !survivors.iter().any(|s| s.contains("tcgen05")), "{survivors:#?}");
    }
}

/// Asserts that the only instructions whose deletion goes unnoticed are these, and gives the subject.
#[track_caller]
fn all_count_but(mut tiling: Tiling, shape: [usize; 3], spare: &[&str]) -> Subject {
    tiling.pins.store = Some(bittile_runtime::planning::StoreEngine::Plain);
    let subject = Subject::new("h100", tiling, shape);
    let found = subject.survivors();
    let are_those = found.len() == spare.len() && found.iter().zip(spare).all(|(line, own)| line.contains(own));
    assert!(are_those, "{found:#?}");
    subject
}

/// With a barrier of the block in place of the cluster's, only what reaches a peer is out of order.
#[track_caller]
fn assert_peers_must_start(subject: &Subject) {
    let within_block = |line| match line {
        _ if str::contains(line, "barrier.cluster.arrive") => "",
        _ if str::contains(line, "barrier.cluster.wait") => "bar.sync 0;",
        _ => line,
    };
    let ptx = Vec::from_iter(subject.variant.ptx().lines().map(within_block)).join("\n");
    let error = subject.is_right(&ptx).unwrap_err().to_string();
    assert!(error.contains("peer_not_running"), "{error}");
}

/// The loader ends by waiting for both slots. On the simulator, the release of the second shows that of the first.
#[test]
fn h100_with_multicast() {
    let tiling = Tiling::new(64, 128, 64).stages(2).persistent(2).stream_k(false).cluster([1, 2, 1]);
    assert_peers_must_start(&all_count_but(tiling, [64, 512, 128], &["mbarrier.try_wait"]));
}

/// Either of two barriers gathers a warp before it says that the strips may land on the ring.
#[test]
fn h100_with_a_sum_across_the_cluster() {
    let tiling = Tiling::new(16, 64, 64).stages(2).split(2).cluster([1, 1, 2]);
    assert_peers_must_start(&all_count_but(tiling, [16, 64, 384], &["bar.sync", "bar.warp.sync"]));
}

/// The last two waits order nothing. They only leave no barrier with half of its arrivals.
#[test]
fn h100_with_ping_pong() {
    let tiling = Tiling::new(32, 64, 64).stages(2).persistent(1).stream_k(false).ping_pong(true);
    all_count_but(tiling, [32, 320, 192], &[", 256;"; 2]);
}
