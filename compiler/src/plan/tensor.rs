//! Decides how dots run on `tcgen05`, which keeps its sums in tensor memory and is issued by one thread.
//!
//! | Role | Does |
//! |---|---|
//! | The computing one | Takes finished sums out of tensor memory, and runs the epilogue |
//! | Loader | Fills the loop's ring |
//! | Issuer | Starts the MMAs |
//! | Feeder | Decodes weights into tensor memory, and puts block scales in order. Only where there are such. |

use bittile_formats::{Code, DType, PackedLayout};
use rustc_hash::FxHashMap;

use super::choices::{Choices, is_read_transposed};
use super::loops::DotLoop;
use super::sharing::{Multicast, ranks_along};
use super::{StagedLoop, pairs};
use crate::error::Result;
use crate::ir::{Dot, Factor, Kernel, Op, Value, decode_exponent};
use crate::layout::{MmaPlan, ScaleChunks, Scaling, TENSOR_COLUMNS, TENSOR_GRANULE, TENSOR_LANES, WEIGHT_SUM_COLUMNS};
use crate::pins::{Engine, MmaKind};
use crate::{Target, Tiling};

/// The most rows of one instruction.
const MOST_ROWS: u32 = 256;
/// What a plane of packed weights has of each row of a unit.
const PLANE_BITS: u32 = 128;
/// What a buffer's columns start on.
pub(crate) const COLUMN_ALIGNMENT: u32 = 16;
/// Slots of sums that are promoted, and of decoded weights. More hide no more latency.
const MOST_SLOTS: u32 = 4;

/// Whether `tcgen05` has a form for `rows` x `cols` sums that the tiling's warps can read.
pub(super) fn exists(target: Target, tiling: Tiling, [rows, cols]: [u32; 2], operand: DType) -> bool {
    let gpu = target.architecture();
    let has_type = match operand {
        DType::I8 => gpu.tensor_int8 && (rows <= 32 || rows.is_multiple_of(16)),
        operand => operand.is_float(),
    };
    let has_roles = [4, 8].contains(&tiling.warps) && tiling.pins.loaders != Some(0);
    let has_shape = rows <= MOST_ROWS && (cols.is_multiple_of(TENSOR_LANES) || cols.is_power_of_two());
    // A batch-invariant kernel has one instruction for all its tilings, and only a pin refuses those that lack this one.
    let is_allowed = !tiling.batch_invariant || tiling.pins.mma == Some(MmaKind::Tcgen05);
    gpu.tensor_memory && is_allowed && has_type && has_roles && has_shape
}

/// Beside `tcgen05`, `mma.sync` has no native fp8 or fp4.
pub(super) fn is_needed(operand: DType) -> bool {
    operand.is_float() && operand.bits() <= 8
}

/// Whether other roles can run `dot` by themselves: it is in every trip, and its factors need no work of the block.
pub(super) fn can_be_handed_over(kernel: &Kernel, within: &DotLoop, value: Value, dot: &Dot) -> bool {
    let is_index = |node: Value| kernel[kernel[node].region].parameters.first() == Some(&node);
    let is_free = |&node: &Value| kernel[node].op.is_pure() || is_index(node);
    let in_every_trip = kernel[within.owner].op.regions().contains(&kernel[value].region);
    in_every_trip && kernel.reach(dot.factors(), Op::is_pure).iter().all(is_free)
}

/// Whether packed words are the operands themselves, in the 8 x 16-byte matrices that the MMA reads.
pub(super) fn needs_no_decoding(packing: &PackedLayout) -> bool {
    // A code that fills its slot is placed whole, in the word of its register's number.
    let is_operand = match packing.code {
        Code::Int { .. } => !packing.operand.is_float() && !packing.zero_points,
        code => matches!(code, Code::Float { .. }) && decode_exponent(packing) == 0,
    };
    is_operand && packing.code.bits() == packing.operand.bits()
}

/// Whether the MMA reads a right side that is staged, and needs no work, from its ring.
pub(super) fn reads_as_it_lies(kernel: &Kernel, plan: &MmaPlan, side: Factor) -> bool {
    let is_load = |&tile: &Value| matches!(kernel[tile].op, Op::Load(_));
    let has_form = side.source.filter(is_load).is_some_and(|load| side.is_k_major || is_read_transposed(kernel, load));
    plan.kind == MmaKind::Tcgen05 && plan.size[1] >= TENSOR_LANES && has_form
}

/// What one dot takes of tensor memory, in columns.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Footprint {
    /// Of a slot of sums.
    pub sums: u32,
    /// Where the sums of the weights start in that slot, if the tokens have zero points.
    pub weight_sums: Option<u32>,
    /// Of a slot of decoded weights, or 0.
    pub weights: u32,
    pub scales: Option<ScaleChunks>,
    /// Whether the sums leave after each run, and not after the loop.
    pub turns: bool,
}

impl Footprint {
    pub(super) fn of(plan: &MmaPlan, decodes: bool, is_held: bool, sums_weights: bool) -> Self {
        let ([m, _, k], bands) = (plan.size, plan.size[1].div_ceil(TENSOR_LANES));
        let weights = if decodes { bands * k / plan.per_word } else { 0 };
        let [sums, weights] = [bands * m, weights].map(|columns| columns.next_multiple_of(COLUMN_ALIGNMENT));
        let scales =
            plan.group_in_mma().map(|group| ScaleChunks { rows: [m, bands * TENSOR_LANES], groups: k / group });
        let weight_sums = sums_weights.then_some(sums);
        let sums = sums + u32::from(sums_weights) * bands * WEIGHT_SUM_COLUMNS;
        Self { sums, weight_sums, weights, scales, turns: !is_held }
    }

    pub(super) fn is_fed(&self) -> bool {
        self.weights > 0 || self.scales.is_some()
    }
}

/// The depths of the rings between the roles.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Slots {
    pub sums: u32,
    pub fed: u32,
}

impl Slots {
    /// The deepest that leave room for `blocks`, or else for one. Sums that stay for a whole loop need a second slot
    /// only if that loop `repeats`.
    pub(super) fn choose(dots: &[Footprint], repeats: bool, blocks: u32) -> Option<Self> {
        let most = if dots.iter().any(|dot| dot.turns) { MOST_SLOTS } else { 1 + u32::from(repeats) };
        let all = (1..=most).rev().flat_map(|sums| (2..=MOST_SLOTS).rev().map(move |fed| Self { sums, fed }));
        [blocks, 1].into_iter().find_map(|blocks| all.clone().find(|slots| slots.blocks(dots) >= blocks))
    }

    /// How many blocks a multiprocessor's tensor memory holds. It is given out in powers of two.
    pub(super) fn blocks(self, dots: &[Footprint]) -> u32 {
        let parts =
            |dot: &Footprint| [self.sums * dot.sums, self.fed * dot.weights, dot.scales.map_or(0, |s| s.columns())];
        let columns: u32 = dots.iter().flat_map(parts).map(|part| part.next_multiple_of(TENSOR_GRANULE)).sum();
        TENSOR_COLUMNS / columns.next_power_of_two()
    }
}

/// Where the MMA finds a dot's weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Weights {
    /// In this staged load, a matrix.
    Plain(Value),
    /// In this staged load of packed words, whose codes have that many bits.
    Packed(Value, u32),
    /// In tensor memory, where the feeder has put them.
    Decoded,
}

/// One dot on `tcgen05`.
#[derive(Clone, Debug)]
pub(crate) struct TensorDot {
    /// Its loop.
    pub owner: Value,
    /// Its place among what that loop carries, if its sums stay in tensor memory until the loop has ended.
    pub held: Option<usize>,
    /// The same for its sums of weights.
    pub held_weight_sums: Option<usize>,
    /// The first dot of its chain, to whose held sums it adds.
    pub continues: Option<Value>,
    pub weights: Weights,
    pub footprint: Footprint,
}

/// All of a kernel's.
#[derive(Clone, Debug)]
pub(crate) struct TensorPlan {
    pub dots: FxHashMap<Value, TensorDot>,
    pub slots: Slots,
    /// The number of the issuing role. The feeder, if there is one, is the next.
    pub issuer: u32,
    /// Whether two blocks issue each MMA together.
    pub is_paired: bool,
}

impl TensorPlan {
    /// Whether the loop `of` leaves what it carries at `index` in tensor memory.
    pub fn holds(&self, of: Value, index: usize) -> bool {
        self.dots.values().any(|dot| dot.owner == of && [dot.held, dot.held_weight_sums].contains(&Some(index)))
    }

    pub(super) fn footprints(&self) -> Vec<Footprint> {
        self.dots.values().map(|dot| dot.footprint).collect()
    }
}

/// `None` if no dot runs on `tcgen05`.
pub(super) fn plan(
    kernel: &Kernel,
    loops: &mut [StagedLoop],
    plans: &FxHashMap<Value, MmaPlan>,
    choices: &Choices,
) -> Result<Option<TensorPlan>> {
    let uses = kernel.use_counts();
    let (mut dots, mut last, mut repeats) = (FxHashMap::default(), None, false);
    for staged in loops.iter_mut() {
        for &value in &kernel[kernel[staged.owner].op.regions()[0]].body {
            let (Op::Dot(dot), Some(plan)) = (&kernel[value].op, plans.get(&value)) else { continue };
            if plan.kind != MmaKind::Tcgen05 {
                continue;
            }
            let chain = kernel.chain(&uses, value);
            let adds_in_place = chain.iter().map(|own| &plans[own]).all(|own| {
                own.kind == plan.kind && own.sums() == plan.sums() && !matches!(own.scaling, Scaling::PerRun(_))
            });
            let held = kernel.running_sum(&uses, &chain).filter(|_| adds_in_place).map(|(_, index)| index);
            let continues = held.map(|_| chain[0]).filter(|&first| first != value);
            let weights = where_weights_are(kernel, &uses, staged, dot.b);
            let weights = weights.filter(|_| plan.size[1] >= TENSOR_LANES).unwrap_or(Weights::Decoded);
            if let Weights::Packed(words, bits) = weights {
                lay_out_in_planes(kernel, staged, words, bits);
            }
            let footprint = Footprint::of(plan, weights == Weights::Decoded, held.is_some(), dot.sums_weights());
            let footprint = Footprint { sums: continues.map_or(footprint.sums, |_| 0), ..footprint };
            let carried = &kernel[kernel[value].region].parameters[1..];
            let held_weight_sums = held.and_then(|_| carried.iter().position(|&own| Some(own) == dot.b_sums));
            dots.insert(
                value,
                TensorDot { owner: staged.owner, held, held_weight_sums, continues, weights, footprint },
            );
            let mut around = std::iter::successors(Some(kernel[staged.owner].region), |&region| kernel[region].parent);
            repeats |= around.any(|region| !kernel[region].parameters.is_empty());
            last = Some(value);
        }
    }
    let Some(last) = last else { return Ok(None) };
    let footprints: Vec<Footprint> = dots.values().map(|dot| dot.footprint).collect();
    let slots = Slots::choose(&footprints, repeats, kernel.tiling.blocks as u32).ok_or_else(|| {
        let message = format!("the products need more than the {TENSOR_COLUMNS} columns of tensor memory");
        kernel.error(last, message).help("use a smaller tile")
    })?;
    let is_paired = pairs::join(kernel, &uses, loops, &dots);
    Ok(Some(TensorPlan { dots, slots, issuer: choices.loaders + 1, is_paired }))
}

/// Blocks that share the words copy whole planes, if they can have equally many.
fn lay_out_in_planes(kernel: &Kernel, staged: &mut StagedLoop, words: Value, bits: u32) {
    let planes = PackedLayout::UNIT * bits / PLANE_BITS;
    for tile in staged.tiles.iter_mut().filter(|tile| tile.load == words) {
        let blocks = |shared: &Multicast| ranks_along(kernel.tiling.cluster, shared.axes).count_ones();
        tile.multicast = tile.multicast.filter(|shared| planes.is_multiple_of(blocks(shared)));
        tile.planes = Some(planes);
    }
}

/// The staged load that the right side `b` is, if the MMA can read it as it lies.
fn where_weights_are(kernel: &Kernel, uses: &[u32], staged: &StagedLoop, b: Value) -> Option<Weights> {
    let (rows, is_k_major) = kernel.untransposed(b);
    let tile = |load: Value| staged.tiles.iter().find(|tile| tile.load == load);
    let (&Op::Decode(packing, words, None), true) = (&kernel[rows].op, is_k_major) else {
        let has_form = tile(rows)?.layout.swizzle > 0 && (is_k_major || is_read_transposed(kernel, rows));
        return has_form.then_some(Weights::Plain(rows));
    };
    // TMA lays the words out for the MMA, so nothing else can read them.
    let is_private = [b, rows, words].iter().all(|&value| uses[usize::from(value)] == 1);
    let is_direct = is_private && needs_no_decoding(&packing) && tile(words)?.engine == Engine::Tma;
    is_direct.then_some(Weights::Packed(words, packing.code.bits()))
}
