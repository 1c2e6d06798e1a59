//! The plan of a GEMM's main loop, without tracing it. The cost model rates thousands of tilings by this.

use bittile_formats::{DType, PackedLayout, ScaleLayout};

use super::memory::{self, mbarrier_bytes, pack_slot};
use super::parts::{self, PerToken};
use super::registers::{self, Extras, Registers};
use super::scales::{self, Group, LONGEST_INTEGER_SUM, Scales};
use super::tensor::{self, Footprint, Slots};
use super::tensor_roles::{self, EPILOGUE_SPARE};
use super::{choices, dots, pairs, strips};
use crate::ir::LARGEST_TILE;
use crate::lang::ActivationsSpec;
use crate::layout::{CHUNK_BYTES, Extent, LANES, MmaPlan, Scaling, SharedLayout, TENSOR_LANES};
use crate::pins::{Engine, MmaKind};
use crate::{Target, Tiling};

/// A loop that loads a tile of activations and one of weights, and multiplies them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Gemm {
    /// The type that the tensor cores multiply.
    pub operand: DType,
    /// The form of the activations, unless they are plain operands.
    pub x: Option<ActivationsSpec>,
    /// The form of the weights.
    pub w: WeightsForm,
    /// The length of the sums.
    pub k: u32,
    /// Whether rows of activations are gathered, which TMA cannot do.
    pub gathers: bool,
    /// Whether a second accumulator holds a running total.
    pub keeps_total: bool,
    /// Every how many columns of K the kernel scales its sums, if it does so beyond what `x` and `w` ask for.
    pub scales_sums_every: Option<u32>,
}

/// How a [`Gemm`]'s weights are stored.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WeightsForm {
    /// As `Weights`.
    Packed(PackedLayout),
    /// As a matrix.
    Plain {
        /// Of each element.
        bits: u32,
    },
}

/// What the compiler will make of a [`Gemm`] with one tiling.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Outline {
    /// The tensor-core instruction.
    pub mma: MmaKind,
    /// Whether that instruction takes block scales, be they only ones.
    pub block_scaled: bool,
    /// Whether the assembler has to emulate it.
    pub emulated: bool,
    /// What there is to say of `tcgen05`.
    pub tensor: Option<TensorOutline>,
    /// The engine that copies aligned tiles.
    pub engine: Engine,
    /// Warpgroups that do nothing but copy.
    pub loaders: u32,
    /// How many warps decode each weight.
    pub decoders: u32,
    /// Whether group scales multiply the decoded weights.
    pub scales_weights: bool,
    /// Every how many columns of K sums are converted, scaled and added to the accumulators, if they are.
    pub promotes_every: Option<u32>,
    /// The instructions that this takes for each sum.
    pub promotion_instructions: u32,
    /// The registers that a computing thread cannot do without, which `Summary` gives too.
    pub registers: u32,
    /// The shared memory of the ring and its mbarriers.
    pub shared_bytes: u32,
    /// How many blocks fit a multiprocessor without a spill to be expected; 0 if not even one does.
    pub resident_blocks: u32,
}

/// The part of an [`Outline`] that only `tcgen05` has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TensorOutline {
    /// Whether two blocks issue each MMA, and hold half of the tokens each.
    pub is_paired: bool,
    /// Whether the weights pass through registers to tensor memory.
    pub decodes: bool,
    /// The warps that decode them, and put block scales in order.
    pub feeders: u32,
    /// How many of those scales a trip has.
    pub block_scales: u32,
    /// Whether the next tile has sums of its own while the last are still in tensor memory.
    pub has_spare_sums: bool,
    /// Whether the epilogue has the registers to add up stream-K's partial sums as well.
    pub has_spare_registers: bool,
}

impl Outline {
    /// Whether a multiprocessor has the shared memory for that many blocks.
    pub fn leaves_room_for(&self, target: Target, blocks: u32) -> bool {
        memory::fits(target, self.shared_bytes, blocks)
    }
}

/// More blocks than this hide no more latency.
const MOST_RESIDENT_BLOCKS: u32 = 4;

impl Gemm {
    /// The tensor-core instruction.
    pub fn mma(&self, target: Target, tiling: Tiling) -> MmaKind {
        choices::mma_kind(target, tiling, [tiling.m as u32, tiling.n as u32], self.operand)
    }

    /// 16-bit operands lose their zero points before they are multiplied.
    fn sums_weights(&self) -> bool {
        self.x.is_some_and(|x| x.zero_points) && self.operand.bits() < 16
    }

    /// `None` if the tiling is out of range, or the scales have no place in it.
    pub fn outline(&self, target: Target, tiling: Tiling) -> Option<Outline> {
        tiling.check().ok()?;
        let size = [tiling.m, tiling.n, tiling.k].map(|side| side as u32);
        let mma = self.mma(target, tiling);
        let loaders = choices::loaders(tiling, choices::wants_loader(target, tiling, mma, size[0], self.operand));
        let engine = choices::engine(target, tiling, loaders);
        let mut plan = dots::spread(mma, tiling, size, self.operand, true);
        let (scales, scales_weights) = self.scales(tiling);
        // A tile that is no whole number of instructions belongs to a kernel with no product.
        if size[2].is_multiple_of(plan.step()) {
            scales.place(target, &mut plan, self.sum_type(&scales), tiling.batch_invariant).ok()?;
        }

        let on_tcgen05 = (mma == MmaKind::Tcgen05).then(|| self.on_tcgen05(tiling, &plan, engine));
        let is_paired = on_tcgen05.is_some_and(|(_, is_paired)| is_paired);
        let stage_bytes = pack_slot(&self.staged_tiles(size, is_paired)?).1;
        let stages = tiling.stages as u32;
        let mbarriers = if loaders > 0 || engine == Engine::Tma { mbarrier_bytes(stages) } else { 0 };
        let shared_bytes = [mbarriers, stages * stage_bytes].map(|part| part.next_multiple_of(SharedLayout::ALIGN));
        let mut shared_bytes = strips::with_inbox(tiling, shared_bytes);

        let extras = Extras {
            keeps_total: self.keeps_total,
            row_scales: self.x.is_some_and(|x| x.row_scales),
            weight_sums: self.sums_weights(),
            zero_points: self.x.is_some_and(|x| x.zero_points && (x.groups.is_some() || !self.sums_weights())),
            staged_bytes: if engine == Engine::Plain { stage_bytes } else { 0 },
        };
        // The last loader has the activations.
        let engines = [engine, if self.gathers { engine.min(Engine::CpAsync) } else { engine }];
        let engines = &engines[engines.len() - loaders as usize..];
        let per_token = PerToken { scales: scales.tokens.is_some(), zero_points: self.sums_weights() };
        let share = |tiling, footprint, need| tensor_roles::share(tiling, engines, &[footprint], need);
        let needs_of =
            |plan: &MmaPlan| (registers::estimate(std::slice::from_ref(plan)), registers::expected(plan, extras));
        let whole = (!parts::are_possible(&plan)).then(|| needs_of(&plan));
        let needs = |tiling: Tiling| {
            if let Some(whole) = whole {
                return whole;
            }
            let mut alone = [plan.clone()];
            let room = match on_tcgen05 {
                Some((footprint, _)) => {
                    share(tiling, footprint, u32::from(u8::MAX)).available().saturating_sub(EPILOGUE_SPARE)
                }
                None => Registers::room(target, tiling, engines),
            };
            parts::choose(&mut alone, per_token, room);
            needs_of(&alone[0])
        };
        let mut tensor = None;
        if let Some((footprint, is_paired)) = on_tcgen05 {
            let slots = |repeats| Slots::choose(&[footprint], repeats, tiling.blocks as u32);
            let chunks = footprint.scales.map_or(0, |chunks| chunks.count() * CHUNK_BYTES);
            shared_bytes += (slots(tiling.persistent > 0)?.fed * chunks).next_multiple_of(SharedLayout::ALIGN);
            let registers = share(tiling, footprint, needs(tiling).0);
            let feeders = registers.roles.get(loaders as usize + 2).map_or(0, |role| role.threads() / LANES);
            tensor = Some(TensorOutline {
                is_paired,
                decodes: footprint.weights > 0,
                feeders,
                block_scales: chunks,
                has_spare_registers: registers.available() >= registers.estimate + plan.sum_words(),
                has_spare_sums: slots(true)?.sums > 1,
            });
        }
        let fits = |&blocks: &u32| {
            let tiling = tiling.blocks(blocks as i32);
            memory::fits(target, shared_bytes, blocks) && {
                let (estimate, expected) = needs(tiling);
                let Some((footprint, _)) = on_tcgen05 else {
                    return registers::fit(target, tiling, engines, estimate, expected);
                };
                let has_columns =
                    Slots::choose(&[footprint], false, blocks).is_some_and(|s| s.blocks(&[footprint]) >= blocks);
                // Zero points come off all sums before the first is stored.
                let of_zeros = u32::from(extras.weight_sums) * size[0] / 4;
                let spare = EPILOGUE_SPARE + of_zeros + u32::from(extras.row_scales) * EPILOGUE_SPARE / 2;
                has_columns && share(tiling, footprint, estimate).available() >= expected.min(estimate + spare)
            }
        };

        let has_both_scales = scales.tokens.is_some() && scales.weights.is_some() && !plan.scales_weights;
        let gpu = target.architecture();
        let is_fp8 = self.operand.is_float() && self.operand.bits() == 8;
        Some(Outline {
            mma,
            block_scaled: plan.group_in_mma().is_some() || scales::takes_unit_scales(target, self.operand),
            emulated: is_fp8 && mma == MmaKind::Sync && (gpu.wgmma || gpu.tensor_memory),
            tensor,
            engine,
            loaders,
            decoders: tiling.warps as u32 / (plan.warps[1] * plan.warps[2]),
            scales_weights,
            promotes_every: if let Scaling::PerRun(run) = plan.scaling { Some(run) } else { None },
            promotion_instructions: 1 + u32::from(has_both_scales || self.operand.bits() < 16),
            registers: needs(tiling).0,
            shared_bytes,
            resident_blocks: (1..=MOST_RESIDENT_BLOCKS).take_while(fits).count() as u32,
        })
    }

    /// What the dot takes of tensor memory, and whether it runs in pairs.
    fn on_tcgen05(&self, tiling: Tiling, plan: &MmaPlan, engine: Engine) -> (Footprint, bool) {
        let is_direct = match self.w {
            WeightsForm::Packed(packing) => engine == Engine::Tma && tensor::needs_no_decoding(&packing),
            WeightsForm::Plain { bits } => bits == self.operand.bits(),
        };
        let decodes = !is_direct || plan.size[1] < TENSOR_LANES || self.scales(tiling).1;
        let is_paired = pairs::exists(tiling, plan.size[0], self.operand) && engine == Engine::Tma && !self.gathers;
        (Footprint::of(plan, decodes, !matches!(plan.scaling, Scaling::PerRun(_)), self.sums_weights()), is_paired)
    }

    fn packing(&self) -> Option<PackedLayout> {
        if let WeightsForm::Packed(layout) = self.w { Some(layout) } else { None }
    }

    /// The scales that are left for the MMA and the sums, and whether the weights have taken theirs.
    fn scales(&self, tiling: Tiling) -> (Scales, bool) {
        let k = tiling.k as u32;
        let group = |size: u32, dtype| Group { size: size.min(k), dtype };
        let tokens = self.x.and_then(|x| x.groups).map(|groups| group(groups.size, groups.dtype));
        let mut scales = Scales {
            operand: self.operand,
            tokens,
            // Those of a whole row come off the finished sum.
            token_zeros: tokens.filter(|_| self.sums_weights()).map(|tokens| group(tokens.size, DType::I32)),
            weights: self
                .packing()
                .filter(|w| !w.folded)
                .and_then(|w| w.groups)
                .map(|groups| group(groups.size, groups.dtype)),
        };
        let on_weights = self.packing().is_some_and(|w| w.is_compound())
            || scales.go_on_weights(self.packing().map(|w| w.code), tiling.m as u32, tiling.batch_invariant);
        let own = self.scales_sums_every.map(|size| group(size.max(1), DType::F32));
        scales.weights = scales.weights.filter(|_| !on_weights).or(own);
        (scales, on_weights)
    }

    fn sum_type(&self, scales: &Scales) -> DType {
        let is_unscaled = [scales.tokens, scales.token_zeros, scales.weights] == [None; 3];
        if !self.operand.is_float() && is_unscaled && self.k <= LONGEST_INTEGER_SUM { DType::I32 } else { DType::F32 }
    }

    /// The loads that move along K, unless they are larger than any tile.
    fn staged_tiles(&self, [m, n, k]: [u32; 3], is_paired: bool) -> Option<Vec<Extent>> {
        m.max(n).checked_mul(k).filter(|&elements| elements <= LARGEST_TILE)?;
        let plain = |shape, bits| SharedLayout::in_ring(shape, bits, false).extent();
        let mut tiles =
            vec![plain([m >> u32::from(is_paired), k], self.x.map_or(self.operand, |x| x.values.dtype).bits())];
        if let Some((x, groups)) = self.x.and_then(|x| Some((x, x.groups?))) {
            let count = k.div_ceil(groups.size);
            tiles.push(match groups.layout {
                ScaleLayout::RowMajor => plain([m, count], 32),
                _ if groups.bytes().is_some() => plain([count.div_ceil(4), m], 32),
                _ => plain([count, m], 32),
            });
            tiles.extend(x.zero_points.then(|| plain([m, count], 32)));
        }
        match self.w {
            WeightsForm::Packed(w) => {
                let [codes, scales, zeros, _] = w.arrays(n as usize, k as usize);
                let arrays = [codes, scales, zeros.filter(|_| w.groups.is_some())].into_iter().flatten();
                tiles.extend(arrays.map(|array| {
                    SharedLayout::in_ring([array.rows as u32, array.cols as u32], array.dtype.bits(), true).extent()
                }));
            }
            WeightsForm::Plain { bits } => tiles.push(plain([n, k], bits.min(32))),
        }
        Some(tiles)
    }
}
