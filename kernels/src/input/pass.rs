//! A kernel that passes over a GEMM's input or output: a norm, factors, or a rotation.

use bittile::lang::MatrixSpec;
use bittile::tune::Helpers;
use bittile::{Argument, Family, QuantizedTensor, Result, Stream, Tensor, Tiling, Variant};
use bittile_formats::{DType, RmsNorm};

use super::InputStage;
use super::outlet::{BuiltOutlet, Destination, Outlet, OutletRegions, OutletSpecs, Tiles, joined};
use crate::RowRange;
use crate::call::arena::{Arena, aligned, contiguous};
use crate::device::norm::scale_rows;
use crate::device::rotate::{Blocks, ROTATED_COLUMNS, blocks_across, rotate_back, rotate_rows, rotate_segments};
use crate::weights::RotationPlan;

/// The 16-bit values of a warp's widest load.
const PER_WARP: u32 = 256;
/// The fewest columns of a block that rotates segments, which hold whole words of packed scales, and the most bytes.
const LEAST_SPAN: u32 = 512;
const MOST_SPAN_BYTES: u32 = 8192;
/// The most segments that a block mixes with all others, and the rows of a tensor-core instruction.
const MOST_MIXED: u32 = 64;
const LEAST_HEIGHT: u32 = 8;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Work {
    /// `residual` is added to, in place.
    Scale { residual: Option<MatrixSpec>, norm: bool, factors: bool },
    /// `residual` is added to the result.
    Rotate { residual: Option<MatrixSpec>, rotation: RotationPlan },
}

/// Everything that the kernel is specialised on. A row's bits depend on no other row, nor on their number.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pass {
    x: MatrixSpec,
    work: Work,
    pub outlet: Outlet,
    warps: u32,
}

impl Pass {
    /// A pass whose result goes through `stage` into the workspace, in the model's type `dtype`.
    pub fn new(x: MatrixSpec, work: Work, rows: RowRange, dtype: DType, stage: Option<InputStage>) -> Self {
        let (tiles, warps) = match work {
            Work::Scale { .. } => {
                let warps = (x.cols.next_power_of_two() / PER_WARP).clamp(1, 16);
                let unit = stage.and_then(|stage| stage.plan).map_or(1, |plan| plan.least_width());
                let width = x.cols.min(RmsNorm::MAX_COLS as u32).next_multiple_of(unit.max(warps * PER_WARP));
                (Tiles { shape: [1, width as i32], across: x.cols.div_ceil(width) as i32, in_order: true }, warps)
            }
            Work::Rotate { rotation, .. } if rotation.has_segments() => (of_segments(x, rotation), 4),
            Work::Rotate { .. } => {
                let shape = [if rows.typical() <= 32 { 16 } else { 64 }, ROTATED_COLUMNS];
                (Tiles { shape, across: x.cols.div_ceil(shape[1] as u32) as i32, in_order: true }, 4)
            }
        };
        let outlet = Outlet { plain: aligned(dtype, x.cols as usize), is_final: false, stage, tiles, dtype };
        Self { x, work, outlet, warps }
    }

    fn kernel(&self) -> (Family, Tiling) {
        let OutletSpecs { plain, staged, extremes, stored, columns, counters, plan, dtype } = self.outlet.specs();
        let (x, [height, width]) = (self.x, self.outlet.tiles.shape);
        let family = match self.work {
            Work::Scale { residual, norm, factors } => {
                let [weight, epsilon, factors] = [(norm, x.cols), (norm, 1), (factors, x.cols)]
                    .map(|(is_there, cols)| is_there.then(|| contiguous(DType::F32, cols as usize)));
                scale_rows::family(
                    x, residual, weight, epsilon, factors, width, plain, staged, extremes, stored, columns, counters,
                    plan, dtype,
                )
            }
            Work::Rotate { residual, rotation } => {
                let [Some(scale), outer, Some(inner), before, after, places] = rotation.specs() else {
                    unreachable!("every rotation has a scale and a matrix")
                };
                if rotation.has_segments() {
                    let height = width / inner.cols as i32;
                    rotate_segments::family(
                        x, scale, outer, inner, before, after, places, residual, height, plain, staged, extremes,
                        stored, columns, counters, plan, dtype,
                    )
                } else {
                    rotate_rows::family(
                        x, scale, inner, residual, height, plain, staged, extremes, stored, columns, counters, plan,
                        dtype,
                    )
                }
            }
        };
        (family, Tiling::new(height, 1, width).warps(self.warps as i32).stages(2).batch_invariant(true))
    }

    /// Its kernel, and the one that follows for `rows` rows.
    pub fn variants(&self, rows: usize) -> impl Iterator<Item = (Family, Tiling)> + use<> {
        [self.kernel()].into_iter().chain(self.outlet.follower().filter(|_| self.outlet.is_followed(rows)))
    }

    pub fn build(&self, helpers: &Helpers) -> Result<BuiltPass> {
        Ok(BuiltPass { work: self.work, kernel: helpers.build(self.kernel())?, outlet: self.outlet.build(helpers)? })
    }
}

/// The kernel that multiplies `from` by the transpose of a rotation and by `factors`, and writes `to`.
pub(crate) fn rotation_backwards(
    rotation: RotationPlan,
    [from, to]: [MatrixSpec; 2],
    factors: Option<MatrixSpec>,
    rows: RowRange,
) -> (Family, Tiling) {
    let [Some(scale), outer, Some(inner), before, after, places] = rotation.specs() else {
        unreachable!("every rotation has a scale and a matrix")
    };
    let pass = Pass::new(from, Work::Rotate { residual: None, rotation }, rows, to.dtype, None);
    let (Tiles { shape, across, .. }, has_segments) = (pass.outlet.tiles, rotation.has_segments());
    let blocks = Blocks { shape, across, has_segments };
    (rotate_back::family(from, scale, outer, inner, before, after, places, factors, to, blocks), pass.kernel().1)
}

fn of_segments(x: MatrixSpec, rotation: RotationPlan) -> Tiles {
    let [segments, length] = rotation.sides;
    let span = x.cols.next_power_of_two().clamp(LEAST_SPAN, MOST_SPAN_BYTES * 8 / x.dtype.bits());
    let mut height = (span / length).max(LEAST_HEIGHT);
    // Tiles that reach into the next block have to be scattered.
    let is_alone = segments == 1 || segments * length == x.cols;
    if segments > 1 {
        let evenly = Some(1 << segments.trailing_zeros()).filter(|&rows| rows >= LEAST_HEIGHT && !is_alone);
        height = height.min(MOST_MIXED).min(evenly.unwrap_or(segments.next_power_of_two().max(LEAST_HEIGHT)));
    }
    Tiles {
        shape: [1, (height * length) as i32],
        across: blocks_across(x.cols as i32, rotation.sides.map(|side| side as i32), height as i32),
        in_order: !rotation.places && (is_alone || segments.is_multiple_of(height)),
    }
}

#[derive(Clone, Debug)]
pub(crate) struct BuiltPass {
    work: Work,
    kernel: Variant,
    outlet: BuiltOutlet,
}

/// What a pass reads. It ignores what it has no use for.
#[derive(Clone, Copy)]
pub(crate) struct PassInputs<'a> {
    pub x: &'a Tensor,
    pub residual: Option<&'a Tensor>,
    /// The weight and the epsilon.
    pub norm: Option<&'a [Tensor; 2]>,
    /// 0 for a pass over the input, and 1 for one over the output.
    pub side: usize,
}

impl BuiltPass {
    pub fn reserve(&self, arena: &mut Arena, rows: usize) -> OutletRegions {
        self.outlet.reserve(arena, rows)
    }

    /// Queues the kernels, and gives their result.
    pub fn launch(
        &self,
        stream: &Stream,
        given: PassInputs,
        at: OutletRegions,
        to: Destination,
    ) -> Result<QuantizedTensor> {
        let (x, tables) = (Argument::from(given.x), &to.stack.transforms);
        self.outlet.launch(stream, at, to, |last| match self.work {
            Work::Scale { residual, .. } => {
                let [weight, epsilon] = [0, 1].map(|part| given.norm.map(|norm| &norm[part]).into());
                let own = [x, residual.and(given.residual).into(), weight, epsilon, tables.factors.as_ref().into()];
                self.kernel.launch(stream, &joined::<11>(&own, last))
            }
            Work::Rotate { residual, rotation } => {
                let added = residual.and(given.residual).into();
                let [scale, outer, inner, before, after, places] =
                    tables.rotations[given.side].each_ref().map(|table| table.as_ref().into());
                if rotation.has_segments() {
                    let own = [x, scale, outer, inner, before, after, places, added];
                    self.kernel.launch(stream, &joined::<14>(&own, last))
                } else {
                    self.kernel.launch(stream, &joined::<10>(&[x, scale, inner, added], last))
                }
            }
        })
    }
}
