//! Everything about a linear layer that can be decided without a device: its packing, its kernels and their tilings.

use bittile::lang::{ActivationsSpec, MatrixSpec, WeightsSpec};
use bittile::tune::first_that_fits;
use bittile::{CostModel, Device, DeviceInfo, DeviceWeights, Family, Refusal, Result, Tiling, Traced, Workload};
use bittile_formats::{DType, InputGranularity, Layer, QuantizedMatrix, Regularized, Scheme};

use super::Call;
use super::tuning::CallSearch;
use crate::gemm::{Schedule, gemm};
use crate::input::{Recipe, gather_columns, gather_tiling};
use crate::plan::tilings::{self, Cuts};
use crate::{Plan, RowRange};

/// Choices that a layer is loaded with.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct LinearOptions {
    /// Makes a row's output bits independent of the other rows, of their number, and of the tiling.
    pub batch_invariant: bool,
    /// Runs every M with this tiling, instead of one chosen for each range.
    pub tiling: Option<Tiling>,
}

impl LinearOptions {
    /// Sets [`batch_invariant`](Self#structfield.batch_invariant).
    #[must_use]
    pub fn batch_invariant(self, batch_invariant: bool) -> Self {
        Self { batch_invariant, ..self }
    }

    /// Sets [`tiling`](Self#structfield.tiling).
    #[must_use]
    pub fn tiling(self, tiling: Tiling) -> Self {
        Self { tiling: Some(tiling), ..self }
    }
}

/// How one linear layer runs on one GPU.
#[derive(Clone, Copy, Debug)]
pub struct LinearPlan {
    plan: Plan,
    model: CostModel,
    options: LinearOptions,
    weights: WeightsSpec,
    inputs: u32,
    gathers: bool,
    bias: bool,
}

impl LinearPlan {
    /// Plans `layer` for `gpu`. It reads no code of the weights.
    pub fn new(gpu: &DeviceInfo, layer: &Layer, options: LinearOptions) -> Result<Self> {
        Ok(Self::with_weights(gpu, layer, options)?.0)
    }

    /// Plans a layer of `n` outputs and `k` inputs that has no bias.
    pub fn for_shape(gpu: &DeviceInfo, scheme: Scheme, [n, k]: [usize; 2], options: LinearOptions) -> Result<Self> {
        Self::new(gpu, &Layer::new(scheme, QuantizedMatrix::placeholder(scheme.weights, n, k)?)?, options)
    }

    pub(super) fn with_weights(gpu: &DeviceInfo, layer: &Layer, options: LinearOptions) -> Result<(Self, Regularized)> {
        layer.validate()?;
        let plan = Plan::for_layer(layer.scheme, gpu, [layer.weights.rows(), layer.weights.cols()])?;
        let batch_invariant = options.batch_invariant || options.tiling.is_some_and(|t| t.batch_invariant);
        let options =
            LinearOptions { batch_invariant, tiling: options.tiling.map(|t| t.batch_invariant(batch_invariant)) };
        let whole_input =
            |input: bittile_formats::InputScheme| input.dynamic && input.granularity == InputGranularity::Tensor;
        if batch_invariant && layer.scheme.input.is_some_and(whole_input) {
            return Err(Refusal::BatchDependentScale.into());
        }
        let arranged = plan.arrange(std::slice::from_ref(&layer.weights))?.remove(0);
        let this = Self {
            plan,
            model: CostModel::new(gpu, plan.target),
            options,
            weights: DeviceWeights::spec_of(std::slice::from_ref(&arranged.matrix), plan.operand)?,
            inputs: layer.weights.cols() as u32,
            gathers: arranged.columns.is_some(),
            bias: layer.bias.is_some(),
        };
        Ok((this, arranged))
    }

    /// The choice of operand types.
    pub fn arithmetic(&self) -> &Plan {
        &self.plan
    }

    /// The options in force.
    pub fn options(&self) -> LinearOptions {
        self.options
    }

    /// N and K, as the caller sees them.
    pub fn shape(&self) -> [usize; 2] {
        [self.weights.n as usize, self.inputs as usize]
    }

    /// The packed weights. Their K includes any padding between reordered groups.
    pub fn weights(&self) -> WeightsSpec {
        self.weights
    }

    /// Whether the weights' columns are reordered, so that the input has to be gathered.
    pub fn gathers_columns(&self) -> bool {
        self.gathers
    }

    /// The tilings worth trying for `rows`, from the fastest by the cost model. Some may not fit the GPU.
    pub fn candidates(&self, rows: RowRange) -> Vec<Tiling> {
        self.ranked(&self.dense_call(rows))
    }

    /// The GEMM for dense tensors, with the parameters that `tiling` needs.
    pub fn gemm(&self, tiling: Tiling) -> Family {
        self.gemm_family(&self.dense_call(RowRange::of(1)), tiling)
    }

    /// The tiling that runs `rows` rows of dense tensors untuned, and its GEMM in tile IR. It needs no LLVM.
    pub fn untuned(&self, rows: RowRange) -> Result<(Tiling, Traced)> {
        first_that_fits(self.ranked(&self.dense_call(rows)), |tiling| {
            let traced = self.gemm(tiling).trace(self.plan.target, tiling)?;
            traced.schedule()?;
            Ok((tiling, traced))
        })
    }

    /// The kernels that run before the GEMM, for `rows` rows of dense tensors.
    pub fn input_kernels(&self, rows: RowRange) -> Vec<(Family, Tiling)> {
        let call = self.dense_call(rows);
        let gather = self.gather_specs(&call).map(|(x, columns, out)| gather_columns::family(x, columns, out));
        let quantize = self.recipe(&call).map(|recipe| recipe.variants());
        gather.map(|family| (family, gather_tiling())).into_iter().chain(quantize.into_iter().flatten()).collect()
    }

    /// The call with contiguous tensors that start on 16 bytes.
    pub(super) fn dense_call(&self, rows: RowRange) -> Call {
        let dense = |dtype: DType, cols: u32| MatrixSpec::new(dtype, cols, cols * dtype.bits() / 8);
        let x = ActivationsSpec::new(dense(self.plan.scheme.dtype, self.inputs), None, false, false);
        Call { rows, x, quantized: false, out: dense(self.plan.scheme.out, self.weights.n) }
    }

    /// What the kernels before the GEMM leave in the workspace, if there are any.
    pub(super) fn staged_input(&self) -> Option<ActivationsSpec> {
        let gathered = MatrixSpec::new(self.plan.scheme.dtype, self.weights.k, 16);
        let gathered = self.gathers.then(|| ActivationsSpec::new(gathered, None, false, false));
        self.plan.input.map(|input| input.spec(self.weights.k)).or(gathered)
    }

    pub(super) fn recipe(&self, call: &Call) -> Option<Recipe> {
        let plan = self.plan.input.filter(|_| !call.quantized)?;
        Some(Recipe { plan, x: call.x.values, gathered: self.gathers.then_some(self.weights.k), rows: call.rows })
    }

    /// The parameters of `gather_columns`, if it runs. The quantizer gathers by itself.
    pub(super) fn gather_specs(&self, call: &Call) -> Option<(MatrixSpec, MatrixSpec, MatrixSpec)> {
        let out = self.staged_input().filter(|_| self.plan.input.is_none())?;
        Some((call.x.values, MatrixSpec::new(DType::I32, self.weights.k, 4), out.values))
    }

    /// The GEMM's `x`, `bias` and `partials`.
    pub(super) fn gemm_specs(
        &self,
        call: &Call,
        t: Tiling,
    ) -> (ActivationsSpec, Option<MatrixSpec>, Option<MatrixSpec>) {
        let x = self.staged_input().filter(|_| !call.quantized).unwrap_or(call.x);
        let bias = self.bias.then(|| MatrixSpec::new(DType::F32, self.weights.n, 16));
        let partials = (t.split > 1 || t.persistent > 0).then(|| MatrixSpec::new(DType::F32, t.n as u32, 16));
        (x, bias, partials)
    }

    pub(super) fn gemm_family(&self, call: &Call, tiling: Tiling) -> Family {
        let (x, bias, partials) = self.gemm_specs(call, tiling);
        gemm::family(x, self.weights, bias, call.out, partials, partials.is_some())
    }

    /// What the cost model is told of `rows`.
    pub(super) fn workload(&self, rows: RowRange) -> Workload {
        self.workload_of(&self.dense_call(rows))
    }

    fn workload_of(&self, call: &Call) -> Workload {
        let (x, ..) = self.gemm_specs(call, Tiling::default());
        Workload::of(self.plan.target, call.rows.typical() as u32, x, self.weights)
    }

    /// The cost model's figure for `rows` rows of dense tensors, or `None` if `tiling` is not expected to fit.
    pub(super) fn modelled_cycles(&self, rows: RowRange, tiling: Tiling) -> Option<f64> {
        let call = self.dense_call(rows);
        self.model.cycles(&self.cuts(&call).applied(self.workload_of(&call), tiling), tiling)
    }

    pub(super) fn with_tiling(self, tiling: Tiling) -> Self {
        Self { options: self.options.tiling(tiling), ..self }
    }

    pub(super) fn ranked(&self, call: &Call) -> Vec<Tiling> {
        match self.options.tiling {
            Some(tiling) => vec![tiling],
            None => tilings::ranked(&self.model, self.workload_of(call), self.cuts(call)),
        }
    }

    fn cuts(&self, call: &Call) -> Cuts {
        match self.options.batch_invariant {
            true => {
                let slices = Schedule::invariant_split(self.weights.n, self.weights.k);
                Cuts::Invariant { slices, apart: call.rows.typical() <= 256 }
            }
            false if call.rows.is_open() => Cuts::Bounded,
            false => Cuts::Any,
        }
    }

    /// Gets the GEMM of `call` from `build`. Every tiling that a layer runs with is picked here, by the kernel, the
    /// scheme, the shape and the range of M.
    pub(super) fn choose<K>(
        &self,
        device: &Device,
        call: &Call,
        mut build: impl FnMut(Tiling) -> Result<K>,
    ) -> Result<K> {
        match self.options.tiling {
            Some(tiling) => build(tiling),
            None => device.cache().choose(device.info(), &CallSearch { plan: *self, call: *call }, build),
        }
    }
}
