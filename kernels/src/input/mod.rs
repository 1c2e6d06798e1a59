//! The input stage: what happens to activations before a GEMM. They are quantized, their columns are reordered, or each
//! expert's rows are copied together.

pub(crate) mod outlet;
pub(crate) mod pass;
mod quantizer;

use bittile::lang::{ActivationsSpec, MatrixSpec};
use bittile::tune::Helpers;
use bittile::{Argument, Buffer, Family, QuantizedTensor, Result, Stream, Tensor, Tiling, Variant};
use bittile_formats::{DType, StaticInput};
pub use quantizer::Quantizer;

use crate::call::arena::{Arena, Region, aligned, loose, unscaled};
use crate::device::experts::{ORDER, TILES, extremes_of_experts, stage_rows};
use crate::device::input::{extremes, gather_columns, quantize};
use crate::{InputPlan, RowRange};

/// How many blocks look for the extremes of a whole tensor, and of one expert's rows.
const SHARES_OF_TENSOR: usize = 128;
const SHARES_OF_EXPERT: usize = 16;
/// The rows and columns that a block copies unquantized.
const COPY_TILE: [i32; 2] = [4, 512];
/// With more rows, blocks do not share a row whose extremes each would have to find.
const MOST_ROWS_SHARED: usize = 32;

/// The row that the kernels take as `stored`.
pub(crate) fn stored_values(stored: &StaticInput) -> [f32; 4] {
    [stored.scale, stored.zero as f32, stored.global, 0.0]
}

/// Everything that the stage's kernels are specialised on.
#[derive(Clone, Copy, Debug)]
pub(crate) struct InputStage {
    pub x: MatrixSpec,
    pub plan: Option<InputPlan>,
    /// The length of the column map, if there is one.
    pub columns: Option<u32>,
    pub rows: RowRange,
    /// Set if each slot's row goes to its place in the order, with its expert's scales and columns.
    pub by_slot: Option<BySlot>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct BySlot {
    pub experts: usize,
    /// The slots of each row of the input, unless the rows are in order already.
    pub gather: Option<i32>,
}

impl InputStage {
    /// What the GEMM then reads.
    pub fn out(&self) -> ActivationsSpec {
        let cols = self.columns.unwrap_or(self.x.cols);
        self.plan.map_or_else(|| unscaled(aligned(self.x.dtype, cols as usize)), |plan| plan.spec(cols))
    }

    /// The matrix of minima and maxima, and its rows, if a scale depends on many rows.
    fn extremes(&self) -> Option<(MatrixSpec, usize)> {
        let (shares, tensors) = self.by_slot.map_or((SHARES_OF_TENSOR, 1), |by| (SHARES_OF_EXPERT, by.experts));
        self.plan.filter(InputPlan::needs_extremes).map(|_| (aligned(DType::F32, shares), 2 * tensors))
    }

    fn tiling(&self) -> Tiling {
        let width = self.out().values.cols;
        let Some(plan) = self.plan else {
            let [rows, cols] = COPY_TILE;
            let split = if self.by_slot.is_some() { width.div_ceil(cols as u32) } else { 1 };
            return Tiling::new(rows, 1, cols).split(split as i32);
        };
        let (k, elements) = match plan.group {
            // Packed scales are written four groups at a time.
            Some(size) => ((4 * size).max(512), 2048),
            None => (width.next_power_of_two().clamp(256, 2048), 1024),
        };
        let per_row = plan.scheme.dynamic && plan.group.is_none() && !plan.needs_extremes();
        let most_blocks = if per_row && self.rows.typical() > MOST_ROWS_SHARED { 1 } else { 1024 };
        let warps = if k >= 2048 { 8 } else { 4 };
        let split = width.div_ceil(k).clamp(1, most_blocks);
        Tiling::new((elements / k).max(1) as i32, 1, k as i32).warps(warps).split(split as i32)
    }

    /// The kernel that finds extremes, if one is needed, and then the one that writes.
    pub fn variants(&self) -> Vec<(Family, Tiling)> {
        self.variants_with(self.extremes().map(|(spec, _)| spec))
    }

    fn variants_with(&self, shares: Option<MatrixSpec>) -> Vec<(Family, Tiling)> {
        let Self { x, plan, by_slot, .. } = *self;
        let stored = aligned(DType::F32, 4);
        let columns = self.columns.map(|cols| loose(DType::I32, cols as usize));
        let order = by_slot.and_then(|by| by.gather).map(|_| *ORDER);
        let gather = by_slot.map(|by| by.gather.unwrap_or(1));

        let finds = shares.zip(plan).map(|(shares, plan)| match gather {
            Some(gather) => extremes_of_experts::family(x, *TILES, order, shares, gather, plan.scheme),
            None => extremes::family(x, shares, plan.scheme),
        });
        let out = self.out();
        let writes = match (gather, plan) {
            (Some(gather), _) => {
                stage_rows::family(x, *TILES, order, plan.map(|_| stored), columns, shares, out, gather, plan)
            }
            (None, Some(plan)) => quantize::family(x, stored, columns, shares, out, plan),
            (None, None) => gather_columns::family(x, loose(DType::I32, out.values.cols as usize), out.values),
        };
        finds.map(|family| (family, Tiling::default())).into_iter().chain([(writes, self.tiling())]).collect()
    }

    pub fn build(&self, helpers: &Helpers) -> Result<BuiltStage> {
        let kernels = self.variants().into_iter().map(|variant| helpers.build(variant)).collect::<Result<_>>()?;
        Ok(BuiltStage { stage: *self, out: self.out(), kernels })
    }
}

#[derive(Clone, Debug)]
pub(crate) struct BuiltStage {
    stage: InputStage,
    out: ActivationsSpec,
    kernels: Vec<Variant>,
}

/// Where a stage's scratch and result lie in the workspace.
#[derive(Clone, Copy)]
pub(crate) struct StageRegions {
    extremes: Option<Region>,
    offset: usize,
    rows: usize,
}

/// What a stage reads. It ignores what it has no use for.
#[derive(Clone, Copy)]
pub(crate) struct StageInputs<'a> {
    pub x: &'a Tensor,
    pub stored: Option<&'a Tensor>,
    pub columns: Option<&'a Tensor>,
    pub tiles: Option<&'a Tensor>,
    pub order: Option<&'a Tensor>,
}

impl BuiltStage {
    /// Room for an input of `inputs` rows, which go to `slots` slots.
    pub fn reserve(&self, arena: &mut Arena, inputs: usize, slots: usize) -> StageRegions {
        let rows = if self.stage.by_slot.is_some() { slots } else { inputs };
        StageRegions { extremes: self.reserve_extremes(arena), offset: arena.activations(self.out, rows), rows }
    }

    fn reserve_extremes(&self, arena: &mut Arena) -> Option<Region> {
        self.stage.extremes().map(|(spec, rows)| arena.matrix(spec, rows))
    }

    /// Queues the kernels, and gives their result.
    pub fn launch(
        &self,
        stream: &Stream,
        given: StageInputs,
        at: StageRegions,
        workspace: &Buffer,
    ) -> Result<QuantizedTensor> {
        let out = QuantizedTensor::in_buffer(workspace, at.offset, self.out, at.rows)?;
        let extremes = at.extremes.map(|region| region.view(workspace)).transpose()?;
        self.launch_into(stream, given, extremes.as_ref(), &out).map(|()| out)
    }

    fn launch_into(
        &self,
        stream: &Stream,
        given: StageInputs,
        extremes: Option<&Tensor>,
        out: &QuantizedTensor,
    ) -> Result<()> {
        let (writes, finds) = self.kernels.split_last().expect("a stage has a kernel that writes");
        let order = given.order.filter(|_| self.stage.by_slot.is_some_and(|by| by.gather.is_some()));
        let [x, stored, columns, tiles, order, extremes] =
            [Some(given.x), given.stored, given.columns, given.tiles, order, extremes].map(Argument::from);
        let (finding, writing): (&[Argument], &[Argument]) = match self.stage {
            InputStage { by_slot: Some(_), .. } => {
                (&[x, tiles, order, extremes], &[x, tiles, order, stored, columns, extremes, out.into()])
            }
            InputStage { plan: Some(_), .. } => (&[x, extremes], &[x, stored, columns, extremes, out.into()]),
            _ => (&[], &[x, columns, out.values().into()]),
        };
        finds.iter().try_for_each(|finds| finds.launch(stream, finding))?;
        writes.launch(stream, writing)
    }
}
