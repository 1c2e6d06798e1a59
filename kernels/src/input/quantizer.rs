//! Launches the input quantizer: which kernels a plan needs, with which tilings.

use bittile::lang::{ActivationsSpec, MatrixSpec};
use bittile::tune::Helpers;
use bittile::{Buffer, Device, Family, QuantizedTensor, Result, Stream, Tensor, Tiling};
use bittile_formats::{DType, InputGranularity, StaticInput};

use super::kernels::{extremes, quantize};
use crate::{InputPlan, RowRange, invalid};

/// How many blocks look for the extremes of a whole tensor.
const SHARES: usize = 128;

/// The row that the `quantize` kernel takes as `stored`.
pub(crate) fn stored_values(stored: &StaticInput) -> [f32; 4] {
    [stored.scale, stored.zero as f32, stored.global, 0.0]
}

/// The tiling of `gather_columns`.
pub(crate) fn gather_tiling() -> Tiling {
    Tiling::new(4, 1, 512)
}

/// Everything that the quantizer's kernels are specialised on.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Recipe {
    pub plan: InputPlan,
    pub x: MatrixSpec,
    /// The length of the column map, if there is one.
    pub gathered: Option<u32>,
    pub rows: RowRange,
}

impl Recipe {
    const STORED: (DType, u32) = (DType::F32, 4);
    const EXTREMES: (DType, u32) = (DType::F32, SHARES as u32);

    fn out(&self) -> ActivationsSpec {
        self.plan.spec(self.gathered.unwrap_or(self.x.cols))
    }

    /// The specs of `stored`, `columns` and `extremes`.
    fn tables(&self) -> (MatrixSpec, Option<MatrixSpec>, Option<MatrixSpec>) {
        let aligned = |(dtype, cols)| MatrixSpec::new(dtype, cols, 16);
        let columns = self.gathered.map(|cols| MatrixSpec::new(DType::I32, cols, 4));
        (aligned(Self::STORED), columns, needs_extremes(&self.plan).then(|| aligned(Self::EXTREMES)))
    }

    pub fn tiling(&self) -> Tiling {
        let (width, scheme) = (self.out().values.cols, self.plan.scheme);
        let k = match self.plan.group {
            // Packed scales are written four groups at a time.
            Some(size) => (4 * size).max(512),
            None => width.next_power_of_two().clamp(256, 2048),
        };
        // Blocks that share a row each find its extremes, which pays only while there are few rows.
        let per_row = scheme.dynamic && self.plan.group.is_none() && !needs_extremes(&self.plan);
        let most_blocks = if per_row && self.rows.typical() > 32 { 1 } else { 1024 };
        let m = if self.plan.group.is_some() { 2048 / k } else { 1024 / k };
        let warps = if k >= 2048 { 8 } else { 4 };
        Tiling::new(m.max(1) as i32, 1, k as i32).warps(warps).split(width.div_ceil(k).clamp(1, most_blocks) as i32)
    }

    /// The kernels that [`build`](Self::build) compiles.
    pub fn variants(&self) -> Vec<(Family, Tiling)> {
        let (stored, columns, shares) = self.tables();
        let first = shares.map(|shares| (extremes::family(self.x, shares, self.plan.scheme), Tiling::default()));
        let second = (quantize::family(self.x, stored, columns, shares, self.out(), self.plan), self.tiling());
        first.into_iter().chain([second]).collect()
    }

    /// Compiles the quantizer that reads the given tables.
    pub fn build(&self, helpers: &Helpers, stored: &Tensor, columns: Option<&Tensor>) -> Result<Quantizer> {
        let (device, (stored_spec, columns_spec, shares)) = (stored.device(), self.tables());
        let find = |shares| {
            let tiling = helpers.tiling(&extremes::family(self.x, shares, self.plan.scheme), Tiling::default())?;
            extremes::build(device, tiling, self.x, shares, self.plan.scheme)
        };
        let out = self.out();
        let family = quantize::family(self.x, stored_spec, columns_spec, shares, out, self.plan);
        let tiling = helpers.tiling(&family, self.tiling())?;
        Ok(Quantizer {
            extremes: shares.map(find).transpose()?,
            quantize: quantize::build(device, tiling, self.x, stored_spec, columns_spec, shares, out, self.plan)?,
            stored: stored.clone(),
            columns: columns.cloned(),
            out,
        })
    }
}

pub(crate) fn needs_extremes(plan: &InputPlan) -> bool {
    plan.scheme.dynamic && plan.scheme.granularity == InputGranularity::Tensor
}

/// Quantizes activations on a device, to the bits that `InputScheme::quantize` gives on the host.
///
/// A [`Linear`](crate::Linear) does this by itself. Use a `Quantizer` to share one result among several layers.
#[derive(Clone, Debug)]
pub struct Quantizer {
    extremes: Option<extremes::Kernel>,
    quantize: quantize::Kernel,
    stored: Tensor,
    columns: Option<Tensor>,
    out: ActivationsSpec,
}

impl Quantizer {
    /// The workspace that [`forward`](Self::forward) needs for a dynamic scale per tensor. Other schemes need none.
    pub const WORKSPACE_BYTES: usize = 2 * SHARES * 4;

    /// Compiles a quantizer for inputs like `x`. It takes any number of rows, and is fastest near that of `x`.
    pub fn prepare(device: &Device, plan: InputPlan, stored: &StaticInput, x: &Tensor) -> Result<Self> {
        stored.validate(&plan.scheme)?;
        if !matches!(x.dtype(), DType::F32 | DType::F16 | DType::Bf16) {
            return Err(invalid(format!("the quantizer takes f32, f16 or bf16, not {}", x.dtype())));
        }
        // Only a value of 16 bits is sure to survive having its scale multiplied back in.
        if x.dtype() == DType::F32 && plan.group.is_some() && plan.layout.is_none() {
            return Err(invalid(format!("this plan stores {} values, so it cannot take f32 inputs", plan.values)));
        }
        if plan.values.bits() == 4 && !x.cols().is_multiple_of(2) {
            return Err(invalid(format!("{} values need an even number of columns, not {}", plan.values, x.cols())));
        }
        let stored = Tensor::from_f32(device, DType::F32, [1, 4], &stored_values(stored))?;
        Recipe { plan, x: x.spec()?, gathered: None, rows: RowRange::of(x.rows()) }.build(
            &Helpers::alone(device),
            &stored,
            None,
        )
    }

    /// What the result is like; `QuantizedTensor::new` allocates one.
    pub fn spec(&self) -> ActivationsSpec {
        self.out
    }

    /// Queues the quantization of `x` into `out`. It does not allocate, compile or wait.
    pub fn forward(&self, stream: &Stream, x: &Tensor, out: &mut QuantizedTensor, workspace: &Buffer) -> Result<()> {
        if x.rows() != out.values().rows() {
            let (given, room) = (x.rows(), out.values().rows());
            return Err(invalid(format!("the input has {given} rows, but the quantized output {room}")));
        }
        if x.rows() == 0 {
            return Ok(());
        }
        let mut shares = None;
        if let Some(kernel) = &self.extremes {
            let shares = shares.insert(Tensor::from_buffer(workspace.clone(), 0, DType::F32, [2, SHARES], SHARES)?);
            kernel.launch(stream, x, shares)?;
        }
        self.quantize.launch(stream, x, &self.stored, self.columns.as_ref(), shares.as_ref(), out)
    }
}
