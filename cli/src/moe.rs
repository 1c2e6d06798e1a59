//! What the commands do with MoE blocks.

use std::path::Path;

use anyhow::{Context as _, Result, ensure};
use bittile_formats::{
    Checkpoint, DType, Error, Expert, HostTensor, MoeBlock, MoeDescription, PlainExpert, Routing, TensorFile,
};
use bittile_kernels::moe::{MoeTuning, Step};
use bittile_kernels::{MoeOptions, MoePlan};
use bittile_runtime::{Device, DeviceInfo, RowRange};
use bittile_tools::ranks::MoeParallel;
use bittile_tools::ranks::MoeSplit;
use serde::Serialize;

use crate::layers::{Arithmetic, Axis};
use crate::output::{self, table};

#[derive(clap::Args)]
pub struct Described {
    /// What the MoE blocks compute, for a model that bittile has no row for: a JSON object, or a file that holds one
    #[arg(long, value_name = "JSON|FILE", value_parser = description)]
    moe: Option<MoeDescription>,
}

fn description(text: &str) -> Result<MoeDescription, String> {
    let json = match text.trim_start().starts_with('{') {
        true => text.to_owned(),
        false => std::fs::read_to_string(text).map_err(|error| format!("it is no JSON object, nor a file: {error}"))?,
    };
    json.trim_start_matches('\u{feff}').parse().map_err(|error: Error| error.to_string())
}

impl Described {
    pub fn block(&self, checkpoint: &Checkpoint, name: &str, arithmetic: Arithmetic) -> Result<MoeBlock, Error> {
        let (dtype, out) = arithmetic.types(checkpoint.dtype(), checkpoint.dtype());
        checkpoint.read_moe(name, self.moe.as_ref(), true)?.with_types(dtype, out)
    }
}

impl Arithmetic {
    pub fn moe_options(&self) -> MoeOptions {
        MoeOptions::default().batch_invariant(self.batch_invariant)
    }
}

/// An expert's inner width is N of gate and up and K of down, so both axes name the same cut.
pub fn cut(ranks: usize, axis: Axis) -> MoeParallel {
    MoeParallel::new(ranks, if axis == Axis::Expert { MoeSplit::Experts } else { MoeSplit::Inner })
}

/// The cuts along `axes`, each once.
pub fn cuts(ranks: usize, axes: &[Axis]) -> Vec<MoeParallel> {
    let all = [Axis::N, Axis::Expert].map(|axis| cut(ranks, axis));
    let wanted = all.into_iter().filter(|&own| axes.iter().any(|&axis| cut(ranks, axis) == own));
    wanted.take(if ranks > 1 { all.len() } else { 1 }).collect()
}

pub fn scheme_of(block: &MoeBlock) -> String {
    let quantized = block.experts.iter().flat_map(Expert::layers).find(|layer| layer.is_quantized());
    quantized.map_or("unquantized".into(), |layer| layer.scheme.to_string())
}

/// The blocks whose names contain `filter`, read one at a time. Those that bittile cannot run whole, as when it does not
/// know their routing, are left out with a warning unless they are `described`: their experts are still ordinary layers.
pub fn selected<'a>(
    checkpoint: &'a Checkpoint,
    filter: Option<&'a str>,
    arithmetic: Arithmetic,
    described: &'a Described,
) -> impl Iterator<Item = (String, Result<MoeBlock, Error>)> + 'a {
    let names = checkpoint.moe_names().into_iter().filter(move |name| name.contains(filter.unwrap_or_default()));
    let mut warned = false;
    names.filter_map(move |name| match described.block(checkpoint, &name, arithmetic) {
        Err(error) if described.moe.is_none() && matches!(error.cause(), Error::Unsupported(_)) => {
            if !std::mem::replace(&mut warned, true) {
                output::note(format_args!("warning: taking experts as single layers: {error}"));
            }
            None
        }
        block => Some((name, block)),
    })
}

/// The tensors that `run` writes for the rows of `x`, whose last axis is H.
pub fn run(
    device: &Device,
    block: &MoeBlock,
    options: MoeOptions,
    parallel: MoeParallel,
    x: &HostTensor,
    routing: Option<&Routing>,
) -> Result<Vec<(&'static str, HostTensor)>> {
    let rows = x.reshape(&[x.len() / block.hidden(), block.hidden()])?;
    let (y, routing) = parallel.run(device, block, options, &rows, routing)?;
    let shape = [&x.shape()[..x.shape().len() - 1], &[routing.top_k]].concat();
    Ok(vec![
        ("output", y.reshape(x.shape())?),
        ("topk_ids", HostTensor::from_i32(&shape, &routing.ids)?),
        ("topk_weights", HostTensor::from_f32(DType::F32, &shape, &routing.weights)?),
    ])
}

/// `topk_ids` and `topk_weights` for `tokens` tokens. Their names may also start with the block's.
pub fn read_routing(path: &Path, block: &MoeBlock, tokens: usize) -> Result<Routing> {
    let (file, shown) = (TensorFile::open(path)?, path.display());
    let get = |name: &str| {
        let (names, long) = (file.names(), format!("{}.{name}", block.name));
        file.get(if !names.iter().any(|own| own == name) && names.contains(&long) { &long } else { name })
    };
    let (ids, weights) = (get("topk_ids")?, get("topk_weights")?);
    let (shape, other) = (ids.shape(), weights.shape());
    ensure!(ids.dtype() == DType::I32, "{shown}: `topk_ids` is {}, not i32", ids.dtype());
    let is_float = matches!(weights.dtype(), DType::F32 | DType::F16 | DType::Bf16);
    ensure!(is_float, "{shown}: `topk_weights` is {}, not f32", weights.dtype());
    ensure!(shape == other, "{shown}: `topk_ids` has the shape {shape:?}, but `topk_weights` has {other:?}");
    let top_k = shape.last().copied().filter(|&top_k| top_k > 0 && tokens.checked_mul(top_k) == Some(ids.len()));
    let top_k = top_k.with_context(|| format!("{shown}: `topk_ids` has the shape {shape:?}, not {tokens} x top-k"))?;
    let (ids, experts) = (ids.to_i32()?, block.router.experts());
    // -1 is how engines mark padding. Any other such id is more likely a routing of another model.
    if let Some(id) = ids.iter().find(|&&id| !(-1..experts as i32).contains(&id)) {
        output::note(format_args!(
            "warning: {shown}: ids such as {id} name none of {experts} experts, and add nothing"
        ));
    }
    Ok(Routing { top_k, ids, weights: weights.to_f32() })
}

/// The jobs of every rank of each cut. Several ranks' outputs are summed, so they have the type of partial sums.
pub fn jobs(
    gpu: &DeviceInfo,
    block: &MoeBlock,
    arithmetic: Arithmetic,
    cuts: &[MoeParallel],
    ranges: &[RowRange],
) -> Result<Vec<MoeTuning>> {
    let (mut jobs, dtype) = (Vec::new(), block.experts[0].gate.scheme.dtype);
    for cut in cuts {
        for shard in cut.shards(block)? {
            let shard = if cut.ranks > 1 { shard.with_types(dtype, arithmetic.partial_type())? } else { shard };
            jobs.extend(MoeTuning::new(gpu, &shard, arithmetic.moe_options(), ranges.iter().copied())?);
        }
    }
    Ok(jobs)
}

/// One block as `inspect` reports it.
#[derive(Clone, Default, Serialize)]
pub struct Summary {
    pub name: String,
    #[serde(flatten)]
    pub sizes: Option<Sizes>,
    pub calls: Vec<Call>,
    /// Why the device cannot run it.
    pub refused: Option<String>,
    /// Why it cannot be read.
    pub error: Option<String>,
}

#[derive(Clone, Serialize)]
pub struct Sizes {
    experts: usize,
    top_k: usize,
    hidden: usize,
    inner: usize,
    shared_inner: Option<usize>,
    /// The width that the routed experts take, if it is not H.
    latent: Option<usize>,
    scheme: String,
    router: bittile_formats::RouterKind,
    activation: bittile_formats::Activation,
}

#[derive(Clone, Serialize)]
pub struct Call {
    m: usize,
    launches: Vec<Step>,
}

impl Summary {
    /// All but the name. `rows` are the numbers of tokens whose launches it lists.
    pub fn new(block: &MoeBlock, gpu: &DeviceInfo, options: MoeOptions, rows: &[usize]) -> Self {
        let sizes = Sizes {
            experts: block.router.experts(),
            top_k: block.router.top_k,
            hidden: block.hidden(),
            inner: block.experts[0].inner(),
            shared_inner: block
                .shared
                .as_ref()
                .map(Expert::inner)
                .or(block.plain_shared.as_ref().map(PlainExpert::inner)),
            latent: block.latent.as_ref().map(|latent| latent.to.weights.rows()),
            scheme: scheme_of(block),
            router: block.router.kind,
            activation: block.activation,
        };
        let calls = MoePlan::new(gpu, block, options)
            .and_then(|plan| rows.iter().map(|&m| Ok(Call { m, launches: plan.steps(m)? })).collect());
        let refused = calls.as_ref().err().map(ToString::to_string);
        Self { sizes: Some(sizes), calls: calls.unwrap_or_default(), refused, ..Self::default() }
    }

    fn line(&self) -> [String; 5] {
        let call = |call: &Call| {
            let last_product = call.launches.iter().rfind(|step| step.kernel.ends_with("_gemm"));
            let instructions = last_product.map(|step| step.instructions.join(" ")).unwrap_or_default();
            format!("M={}: {} launches, {instructions}", call.m, call.launches.len())
        };
        let calls = match self.calls.is_empty() {
            true => format!("none: {}", self.refused.as_deref().unwrap_or("the block cannot be read")),
            false => self.calls.iter().map(call).collect::<Vec<_>>().join("; "),
        };
        let sizes = |sizes: &Sizes| {
            let shared = if sizes.shared_inner.is_some() { " + shared" } else { "" };
            let experts = format!("{} of {}{shared}", sizes.top_k, sizes.experts);
            [experts, format!("{}x{}", sizes.hidden, sizes.inner), sizes.scheme.clone()]
        };
        let [experts, shape, scheme] = self.sizes.as_ref().map(sizes).unwrap_or_default();
        [self.name.escape_debug().to_string(), experts, shape, scheme, calls]
    }

    /// The table of `blocks`, followed by an empty line; nothing if there are none.
    pub fn table(blocks: &[Self]) -> String {
        let header = ["MoE block", "experts", "HxI", "scheme", "instructions"];
        if blocks.is_empty() { String::new() } else { format!("{}\n\n", table(&header, blocks.iter().map(Self::line))) }
    }
}
