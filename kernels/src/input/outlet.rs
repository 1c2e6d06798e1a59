//! Decides how much of a GEMM's input stage runs in the kernel that computes that input, and launches the rest.
//!
//! | The stage | Runs |
//! |---|---|
//! | Quantizes in groups that a tile holds, or to fp8 with a stored scale | On each tile |
//! | Needs whole rows, and a tile is part of one row | In the block that completes the row |
//! | Needs whole rows or all of them, and there are few | In the block that completes the last |
//! | Otherwise | As a kernel of its own |

use bittile::lang::{ActivationsSpec, MatrixSpec};
use bittile::tune::Helpers;
use bittile::{Argument, Buffer, Family, QuantizedTensor, Result, Stream, Tensor, Tiling};
use bittile_formats::DType;

use super::{BuiltStage, InputStage, StageInputs};
use crate::InputPlan;
use crate::call::arena::{Arena, Region, aligned, loose, unscaled};
use crate::weights::Stack;

/// The values that one block stages in about the time that another launch would add. A block that computes a single
/// row has more warps.
const VALUES_PER_LAUNCH: usize = 16384;
const VALUES_PER_LAUNCH_BY_ROW: usize = 32768;

/// How a kernel cuts up its result.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tiles {
    pub shape: [i32; 2],
    /// How many share a row.
    pub across: i32,
    /// Whether each has consecutive columns.
    pub in_order: bool,
}

/// What becomes of a kernel's result.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Outlet {
    /// The result as it is computed.
    pub plain: MatrixSpec,
    /// Whether that is the caller's tensor, and not part of the workspace.
    pub is_final: bool,
    pub stage: Option<InputStage>,
    pub tiles: Tiles,
    /// The model's type.
    pub dtype: DType,
}

/// What the last parameters of such a kernel are specialised on.
pub(crate) struct OutletSpecs {
    pub plain: Option<MatrixSpec>,
    pub staged: Option<ActivationsSpec>,
    pub extremes: Option<MatrixSpec>,
    pub stored: Option<MatrixSpec>,
    pub columns: Option<MatrixSpec>,
    pub counters: bool,
    pub plan: Option<InputPlan>,
    pub dtype: DType,
}

impl Outlet {
    /// What the next kernel reads.
    pub fn out(&self) -> ActivationsSpec {
        self.stage.map_or(unscaled(self.plain), |stage| stage.out())
    }

    /// Whether each tile is quantized by itself.
    pub fn is_in_tile(&self) -> bool {
        let Tiles { shape: [_, width], in_order, .. } = self.tiles;
        let plan = self.stage.filter(|stage| stage.columns.is_none() && in_order).and_then(|stage| stage.plan);
        plan.is_some_and(|plan| plan.fits_tiles(width, self.plain.cols))
    }

    fn needs_extremes(&self) -> bool {
        self.stage.is_some_and(|stage| stage.extremes().is_some())
    }

    /// The most rows for which the kernel does all there is to do.
    fn most_rows(&self) -> usize {
        let Some(stage) = self.stage.filter(|_| !self.is_in_tile()) else { return usize::MAX };
        let values = match self.tiles {
            Tiles { shape: [1, _], .. } if self.needs_extremes() => VALUES_PER_LAUNCH_BY_ROW,
            Tiles { shape: [1, _], across: 1, .. } => return usize::MAX,
            Tiles { shape: [1, _], .. } => return Stream::COUNTERS,
            _ => VALUES_PER_LAUNCH,
        };
        Some(values / self.plain.cols as usize).filter(|most| most >= stage.rows.coarse().rows().start()).unwrap_or(0)
    }

    /// Whether a kernel follows for `rows` rows.
    pub fn is_followed(&self, rows: usize) -> bool {
        rows > self.most_rows()
    }

    pub fn specs(&self) -> OutletSpecs {
        let (within, plan) = (self.stage.filter(|_| self.most_rows() > 0), self.stage.and_then(|stage| stage.plan));
        OutletSpecs {
            plain: (!self.is_in_tile()).then_some(self.plain),
            staged: within.map(|stage| stage.out()),
            extremes: self.needs_extremes().then(|| loose(DType::F32, 1)),
            stored: within.and(plan).map(|_| aligned(DType::F32, 4)),
            columns: within.and_then(|stage| stage.columns).map(|cols| loose(DType::I32, cols as usize)),
            counters: self.needs_extremes() || within.is_some() && self.is_followed(usize::MAX),
            plan,
            dtype: self.dtype,
        }
    }

    /// The kernel that follows, for some number of rows.
    pub fn follower(&self) -> Option<(Family, Tiling)> {
        self.stage.filter(|_| self.is_followed(usize::MAX))?.variants_with(self.specs().extremes).pop()
    }

    pub fn build(&self, helpers: &Helpers) -> Result<BuiltOutlet> {
        let kernel = self.follower().map(|variant| helpers.build(variant)).transpose()?;
        let built = |(stage, kernel)| BuiltStage { stage, out: self.out(), kernels: vec![kernel] };
        Ok(BuiltOutlet { outlet: *self, follower: self.stage.zip(kernel).map(built) })
    }
}

#[derive(Clone, Debug)]
pub(crate) struct BuiltOutlet {
    outlet: Outlet,
    follower: Option<BuiltStage>,
}

/// Where an outlet's matrices lie in the workspace.
#[derive(Clone, Copy)]
pub(crate) struct OutletRegions {
    plain: Option<Region>,
    extremes: Option<Region>,
    staged: Option<usize>,
}

/// What one launch writes to.
#[derive(Clone, Copy)]
pub(crate) struct Destination<'a> {
    pub workspace: &'a Buffer,
    /// The caller's output, which also gives the number of rows.
    pub out: &'a Tensor,
    /// The weights whose input stage it is.
    pub stack: &'a Stack,
}

impl BuiltOutlet {
    pub fn reserve(&self, arena: &mut Arena, rows: usize) -> OutletRegions {
        let (outlet, Tiles { shape: [height, _], across, .. }) = (&self.outlet, self.outlet.tiles);
        let (specs, tiles) = (outlet.specs(), rows.div_ceil(height as usize) * across as usize);
        OutletRegions {
            plain: specs.plain.filter(|_| !outlet.is_final).map(|spec| arena.matrix(spec, rows)),
            extremes: specs.extremes.map(|spec| arena.matrix(spec, 2 + 2 * tiles)),
            staged: outlet.stage.map(|stage| arena.activations(stage.out(), rows)),
        }
    }

    /// Gives `kernel` its last arguments, queues what follows it, and returns the result.
    pub fn launch(
        &self,
        stream: &Stream,
        at: OutletRegions,
        Destination { workspace, out, stack }: Destination,
        kernel: impl FnOnce([Argument; 6]) -> Result<()>,
    ) -> Result<QuantizedTensor> {
        let (outlet, specs, rows) = (&self.outlet, self.outlet.specs(), out.rows());
        let [plain, extremes] = [at.plain, at.extremes].map(|region| region.map(|at| at.view(workspace)).transpose());
        let (plain, extremes) = (plain?.or(outlet.is_final.then(|| out.clone())), extremes?);
        let staged = at.staged.map(|at| QuantizedTensor::in_buffer(workspace, at, outlet.out(), rows)).transpose()?;
        let (stored, columns) = (stack.stored.as_ref(), stack.columns.as_ref());
        kernel([
            plain.as_ref().into(),
            specs.staged.and(staged.as_ref()).into(),
            extremes.as_ref().into(),
            specs.stored.and(stored).into(),
            specs.columns.and(columns).into(),
            i32::try_from(outlet.most_rows()).unwrap_or(i32::MAX).into(),
        ])?;
        if let (Some(follower), Some(x), Some(staged)) = (&self.follower, &plain, &staged)
            && outlet.is_followed(rows)
        {
            let given = StageInputs { x, stored, columns, tiles: None, order: None };
            follower.launch_into(stream, given, extremes.as_ref(), staged)?;
        }
        Ok(staged.or(plain.map(Into::into)).expect("a result is staged or plain"))
    }
}

/// All arguments of a kernel: its `own`, and then its outlet's. A launch keeps off the heap.
pub(crate) fn joined<'a, const ALL: usize>(own: &[Argument<'a>], last: [Argument<'a>; 6]) -> [Argument<'a>; ALL] {
    std::array::from_fn(|index| own.get(index).copied().unwrap_or_else(|| last[index - own.len()]))
}
