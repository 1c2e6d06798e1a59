//! Everything about a linear layer that can be decided without a device: its packing, its kernels and their tilings.

use std::fmt;

use bittile::lang::{ActivationsSpec, MatrixSpec, WeightsSpec};
use bittile::tune::{Search, Size, first_that_fits};
use bittile::{CostModel, DeviceInfo, Family, QuantizedTensor, Result, Tensor, Tiling, Traced, Workload};
use bittile_formats::{Layer, QuantizedMatrix, Regularized, Scheme};

use crate::call::arena::{contiguous, unscaled};
use crate::call::{Call, check_output, describe_ends};
use crate::product::{Load, Product, ProductSearch};
use crate::weights::{StackPlan, TransformPlan};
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
    pub(crate) stack: StackPlan,
    model: CostModel,
    options: LinearOptions,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct DenseCall {
    pub rows: RowRange,
    /// The input as the caller passes it, and whether the caller has quantized it.
    pub x: ActivationsSpec,
    pub quantized: bool,
    pub out: MatrixSpec,
}

impl Call for DenseCall {
    fn ends(&mut self) -> [&mut MatrixSpec; 2] {
        [&mut self.x.values, &mut self.out]
    }
}

impl DenseCall {
    /// How badly its kernels stand in for those of `rows`, unless they cannot.
    pub fn distance_from(&self, rows: RowRange) -> Option<usize> {
        rows.distance_to(*self.rows.rows().end())
    }

    /// The same call in the nearest range of M whose `prepared` kernels can run it, since a launch may not compile.
    /// Those that `fit` come first: a workspace may have been sized before the nearest were prepared.
    pub fn nearest<K>(self, prepared: &[(Self, K)], fit: impl Fn(&K) -> bool) -> Self {
        let near = prepared.iter().filter_map(|(own, kernels)| Some((own.distance_from(self.rows)?, own, kernels)));
        let able = near.filter(|(_, own, _)| own.takes(Self { rows: own.rows, ..self }));
        let best = match able.clone().min_by_key(|able| able.0) {
            Some((.., kernels)) if !fit(kernels) => {
                able.min_by_key(|&(distance, _, kernels)| (!fit(kernels), distance))
            }
            nearest => nearest,
        };
        best.map_or(self, |(_, own, _)| Self { rows: own.rows, ..self })
    }
}

impl fmt::Display for DenseCall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "M of {}, {}", self.rows, describe_ends(self.x, self.out))
    }
}

impl LinearPlan {
    /// Plans `layer` for `gpu`. It reads no code of the weights.
    pub fn new(gpu: &DeviceInfo, layer: &Layer, options: LinearOptions) -> Result<Self> {
        Ok(Self::of_layer(gpu, layer, options)?.0)
    }

    /// Plans a layer of `n` outputs and `k` inputs that has no bias.
    pub fn for_shape(gpu: &DeviceInfo, scheme: Scheme, [n, k]: [usize; 2], options: LinearOptions) -> Result<Self> {
        Self::new(gpu, &Layer::new(scheme, QuantizedMatrix::placeholder(scheme.weights, n, k)?)?, options)
    }

    /// The plan of a layer by itself, which may have factors and rotations, and its weights as they will be packed.
    pub(super) fn of_layer(gpu: &DeviceInfo, layer: &Layer, options: LinearOptions) -> Result<(Self, Regularized)> {
        layer.validate()?;
        let mut bare = layer.clone();
        (bare.input_factors, bare.input_rotation, bare.output_rotation) = (None, None, None);
        let (mut plan, mut arranged) = Self::with_weights(gpu, &[&bare], options)?;
        plan.stack.transforms = TransformPlan::new(layer, layer.scheme.dtype, plan.stack.plan.target);
        Ok((plan, arranged.remove(0)))
    }

    /// The plan of a stack of `layers`, and each as it will be packed.
    pub(crate) fn with_weights(
        gpu: &DeviceInfo,
        layers: &[&Layer],
        options: LinearOptions,
    ) -> Result<(Self, Vec<Regularized>)> {
        layers.iter().try_for_each(|layer| layer.validate())?;
        let batch_invariant = options.batch_invariant || options.tiling.is_some_and(|t| t.batch_invariant);
        let tiling = options.tiling.map(|t| t.batch_invariant(batch_invariant));
        let (stack, arranged) = StackPlan::new(gpu, layers, batch_invariant)?;
        let model = CostModel::new(gpu, stack.plan.target);
        Ok((Self { stack, model, options: LinearOptions { batch_invariant, tiling } }, arranged))
    }

    /// The choice of operand types.
    pub fn arithmetic(&self) -> &Plan {
        &self.stack.plan
    }

    /// The options in force.
    pub fn options(&self) -> LinearOptions {
        self.options
    }

    /// N and K, as the caller sees them.
    pub fn shape(&self) -> [usize; 2] {
        self.stack.shape()
    }

    /// The packed weights. Their K includes any padding between reordered groups.
    pub fn weights(&self) -> WeightsSpec {
        self.stack.weights
    }

    /// Whether the weights' columns are reordered, so that the input has to be gathered.
    pub fn gathers_columns(&self) -> bool {
        self.stack.reorders
    }

    /// The tilings worth trying for `rows`, from the fastest by the cost model. Some may not fit the GPU.
    pub fn candidates(&self, rows: RowRange) -> Vec<Tiling> {
        self.dense_search(rows).candidates()
    }

    /// The GEMM for dense tensors, with the parameters that `tiling` needs.
    pub fn gemm(&self, tiling: Tiling) -> Family {
        self.product(self.dense_call(RowRange::of(1))).gemm(tiling)
    }

    /// The tiling that runs `rows` rows of dense tensors untuned, and its GEMM in tile IR. It needs no LLVM.
    pub fn untuned(&self, rows: RowRange) -> Result<(Tiling, Traced)> {
        first_that_fits(self.candidates(rows), |tiling| {
            let traced = self.gemm(tiling).trace(self.stack.plan.target, tiling)?;
            traced.schedule()?;
            Ok((tiling, traced))
        })
    }

    /// The kernels that run before the GEMM, for `rows` rows of dense tensors.
    pub fn input_kernels(&self, rows: RowRange) -> Vec<(Family, Tiling)> {
        self.product(self.dense_call(rows)).input_kernels()
    }

    /// What the cost model is told of exactly `rows` rows.
    #[doc(hidden)]
    pub fn workload_at(&self, rows: usize) -> Workload {
        self.dense_search(RowRange::of(rows)).workload(rows as u32)
    }

    /// How much a call of `rows` rows does.
    #[doc(hidden)]
    pub fn size(&self, rows: usize) -> Size {
        self.dense_search(RowRange::of(rows)).size(rows)
    }

    /// The call that these arguments make, or `None` if they have no rows.
    pub(super) fn call(&self, x: &QuantizedTensor, quantized: bool, out: &Tensor) -> Result<Option<DenseCall>> {
        let rows = x.values().rows();
        self.stack.check_input("the layer takes", x, quantized)?;
        check_output(out, [rows, self.stack.outputs()])?;
        if rows == 0 {
            return Ok(None);
        }
        Ok(Some(DenseCall { rows: RowRange::of(rows), x: x.spec()?, quantized, out: out.spec()? }))
    }

    /// The call with contiguous tensors that start on 16 bytes.
    pub(super) fn dense_call(&self, rows: RowRange) -> DenseCall {
        let (scheme, [n, k]) = (self.stack.plan.scheme, self.shape());
        DenseCall { rows, x: unscaled(contiguous(scheme.dtype, k)), quantized: false, out: contiguous(scheme.out, n) }
    }

    fn product(&self, DenseCall { rows, x, quantized, out }: DenseCall) -> Product {
        Product { stack: self.stack, x, quantized, range: rows, out, grouped: None, fused: None }
    }

    pub(super) fn search(&self, call: DenseCall) -> ProductSearch {
        self.search_for(self.product(call), Load::Dense)
    }

    pub(super) fn dense_search(&self, rows: RowRange) -> ProductSearch {
        self.search(self.dense_call(rows))
    }

    /// The search of a product with this stack and these options.
    pub(crate) fn search_for(&self, product: Product, load: Load) -> ProductSearch {
        let LinearOptions { batch_invariant, tiling: forced } = self.options;
        let plans = vec![self.stack.record()];
        ProductSearch { product, load, model: self.model, batch_invariant, forced, plans, others: Vec::new() }
    }
}
