//! The plan of a GEMM's main loop, without tracing it. The cost model rates thousands of tilings by this.

use bittile_formats::{DType, PackedLayout, ScaleLayout};

use super::memory::{self, mbarrier_bytes, pack_slot};
use super::parts::{self, PerToken};
use super::registers::{self, Extras, Registers};
use super::scales::{self, Group, LONGEST_INTEGER_SUM, Scales};
use super::{choices, dots};
use crate::ir::LARGEST_TILE;
use crate::lang::ActivationsSpec;
use crate::layout::{Extent, Scaling, SharedLayout};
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

    /// `None` if the tiling is out of range, or the scales have no place in it.
    pub fn outline(&self, target: Target, tiling: Tiling) -> Option<Outline> {
        tiling.check().ok()?;
        let size = [tiling.m, tiling.n, tiling.k].map(|side| side as u32);
        let mma = self.mma(target, tiling);
        let loaders = choices::loaders(tiling, mma == MmaKind::Wgmma);
        let engine = choices::engine(target, tiling, loaders);
        let mut plan = dots::spread(mma, tiling, size, self.operand, true);
        let (scales, scales_weights) = self.scales(tiling);
        // A tile that is no whole number of instructions belongs to a kernel with no product.
        if size[2].is_multiple_of(plan.step()) {
            plan.scaling = scales.scaling(target, &plan, self.sum_type(&scales), tiling.batch_invariant).ok()?;
        }

        let stage_bytes = pack_slot(&self.staged_tiles(size)?).1;
        let stages = tiling.stages as u32;
        let mbarriers = if loaders > 0 || engine == Engine::Tma { mbarrier_bytes(stages) } else { 0 };
        let shared_bytes = [mbarriers, stages * stage_bytes].map(|part| part.next_multiple_of(SharedLayout::ALIGN));
        let shared_bytes: u32 = shared_bytes.into_iter().sum();

        let extras = Extras {
            keeps_total: self.keeps_total,
            row_scales: self.x.is_some_and(|x| x.row_scales),
            zero_points: self.x.is_some_and(|x| x.zero_points),
            staged_bytes: if engine == Engine::Plain { stage_bytes } else { 0 },
        };
        // The last loader has the activations.
        let engines = [engine, if self.gathers { engine.min(Engine::CpAsync) } else { engine }];
        let engines = &engines[engines.len() - loaders as usize..];
        let per_token = PerToken { scales: scales.tokens.is_some(), zero_points: scales.token_zeros.is_some() };
        let needs = |tiling: Tiling| {
            let mut alone = [plan.clone()];
            parts::choose(&mut alone, per_token, Registers::room(target, tiling, engines));
            (registers::estimate(&alone), registers::expected(&alone[0], extras))
        };
        let fits = |&blocks: &u32| {
            let tiling = tiling.blocks(blocks as i32);
            memory::fits(target, shared_bytes, blocks) && {
                let (estimate, expected) = needs(tiling);
                registers::fit(target, tiling, engines, estimate, expected)
            }
        };

        let has_both_scales = scales.tokens.is_some() && scales.weights.is_some();
        let is_fp8 = self.operand.is_float() && self.operand.bits() == 8;
        Some(Outline {
            mma,
            block_scaled: matches!(plan.scaling, Scaling::InMma(_)) || scales::takes_unit_scales(target, self.operand),
            emulated: is_fp8 && mma == MmaKind::Sync && target.architecture().wgmma,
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

    fn packing(&self) -> Option<PackedLayout> {
        if let WeightsForm::Packed(layout) = self.w { Some(layout) } else { None }
    }

    /// The scales that are left for the MMA and the sums, and whether the weights have taken theirs.
    fn scales(&self, tiling: Tiling) -> (Scales, bool) {
        let k = tiling.k as u32;
        let group = |size: u32, dtype| Group { size: size.min(k), dtype };
        let tokens = self.x.and_then(|x| x.groups).map(|groups| group(groups.size, groups.dtype));
        // 16-bit operands lose their zero points before they are multiplied.
        let has_zeros = self.x.is_some_and(|x| x.zero_points) && self.operand.bits() < 16;
        let mut scales = Scales {
            operand: self.operand,
            tokens,
            token_zeros: has_zeros.then(|| group(tokens.map_or(k, |group| group.size), DType::I32)),
            weights: self.packing().and_then(|w| w.groups).map(|groups| group(groups.size, groups.dtype)),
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
    fn staged_tiles(&self, [m, n, k]: [u32; 3]) -> Option<Vec<Extent>> {
        m.max(n).checked_mul(k).filter(|&elements| elements <= LARGEST_TILE)?;
        let plain = |shape, bits| SharedLayout::in_ring(shape, bits, false).extent();
        let mut tiles = vec![plain([m, k], self.x.map_or(self.operand, |x| x.values.dtype).bits())];
        if let Some((x, groups)) = self.x.and_then(|x| Some((x, x.groups?))) {
            let count = k.div_ceil(groups.size);
            tiles.push(match groups.layout {
                ScaleLayout::RowMajor => plain([m, count], 32),
                ScaleLayout::PackedUe8m0 => plain([count.div_ceil(4), m], 32),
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
