//! Which products a fused layer runs for a call. It needs no device.

use bittile::lang::MatrixSpec;
use bittile::tune::first_that_fits;
use bittile::{DeviceInfo, Family, Result, Tensor, Tiling};
use bittile_formats::{FusedLayer, Layer, Regularized, Residual};

use crate::call::arena::{aligned, contiguous, unscaled};
use crate::call::check_output;
use crate::linear::plan::DenseCall;
use crate::product::{Fused, Load, Product, ProductSearch, Up};
use crate::weights::{Adjust, StackPlan};
use crate::{LinearOptions, LinearPlan, RowRange, invalid};

/// The alignment of the widest accesses.
const ALIGNED: u32 = 16;

/// How one fused layer runs on one GPU.
#[derive(Clone, Copy, Debug)]
pub struct FusedPlan {
    first: LinearPlan,
    pub(super) up: Option<Up>,
    down: Option<LinearPlan>,
    pub(super) norm: bool,
    pub(super) residual: Residual,
}

/// Whether one staged input serves both layers.
pub(super) fn share_input([gate, up]: [(&Layer, &Regularized); 2]) -> bool {
    (gate.0.scheme.input.is_none() || gate.0.input == up.0.input) && gate.1.columns == up.1.columns
}

impl FusedPlan {
    /// Plans `fused` for `gpu`. It reads no code of the weights.
    pub fn new(gpu: &DeviceInfo, fused: &FusedLayer, options: LinearOptions) -> Result<Self> {
        Ok(Self::with_weights(gpu, fused, options)?.0)
    }

    /// The plan, and each projection as it will be packed.
    pub(super) fn with_weights(
        gpu: &DeviceInfo,
        fused: &FusedLayer,
        options: LinearOptions,
    ) -> Result<(Self, Vec<Regularized>)> {
        fused.validate()?;
        let planned = fused.layers().map(|layer| LinearPlan::of_layer(gpu, layer, options));
        let (plans, arranged): (Vec<LinearPlan>, Vec<Regularized>) = planned.collect::<Result<_>>()?;
        let up = fused.gating.as_ref().map(|gating| {
            let [gate, up] = [plans[0].stack, plans[1].stack];
            let is_alike = gate.plan.input == up.plan.input && gate.plan.operand == up.plan.operand;
            let apart = !is_alike || !share_input([(&fused.layer, &arranged[0]), (&gating.up, &arranged[1])]);
            Up { stack: up, apart, activation: gating.activation }
        });
        let (norm, residual) = (fused.norm.is_some(), fused.residual);
        Ok((Self { first: plans[0], up, down: plans.get(2).copied(), norm, residual }, arranged))
    }

    /// The kernels that dense tensors of `rows` rows launch untuned, in order. It needs no LLVM.
    pub fn launches(&self, rows: usize) -> Result<Vec<(Family, Tiling)>> {
        let of_product = |search: ProductSearch| {
            first_that_fits(search.untuned(), |tiling| {
                search.product.gemm(tiling).trace(self.first.stack.plan.target, tiling)?.schedule()?;
                Ok(search.product.launches(tiling, rows))
            })
        };
        let searches = self.searches(self.dense_call(RowRange::of(rows)));
        Ok(searches.into_iter().map(of_product).collect::<Result<Vec<_>>>()?.concat())
    }

    /// The first projection, then up and down where there are such.
    pub(super) fn stacks(&self) -> impl Iterator<Item = StackPlan> {
        [Some(self.first.stack), self.up.map(|up| up.stack), self.down.map(|down| down.stack)].into_iter().flatten()
    }

    pub(super) fn adjust(&mut self, adjust: Adjust) -> Result<()> {
        let (up, apart) = self.up.as_mut().map(|up| (&mut up.stack, &mut up.apart)).unzip();
        let stacks = [Some(&mut self.first.stack), up, self.down.as_mut().map(|down| &mut down.stack)];
        adjust(stacks.into_iter().flatten().collect(), Vec::from_iter(apart))
    }

    pub(super) fn last(&self) -> StackPlan {
        self.down.unwrap_or(self.first).stack
    }

    /// The widths of the output and of the input.
    pub(super) fn shape(&self) -> [usize; 2] {
        [self.last().outputs(), self.first.stack.inputs]
    }

    /// The width of the residual, if there is one.
    pub(super) fn residual_width(&self) -> Option<usize> {
        (self.residual != Residual::None).then(|| self.shape()[usize::from(self.residual.is_before())])
    }

    /// The call that these arguments make, or `None` if they have no rows.
    pub(super) fn call(&self, x: &Tensor, residual: Option<&Tensor>, out: &Tensor) -> Result<Option<DenseCall>> {
        let (rows, dtype) = (x.rows(), self.first.stack.plan.scheme.dtype);
        self.first.stack.check_input("the layer takes", &x.into(), false)?;
        check_output(out, [rows, self.shape()[0]])?;
        match (residual.map(|given| (given.shape(), given.dtype())), self.residual_width()) {
            (Some(_), None) => return Err(invalid("a residual is given, but the layer has none")),
            (None, Some(_)) => return Err(invalid("the layer has a residual, but none is given")),
            (Some((shape @ [m, n], given)), Some(cols)) if (shape, given) != ([rows, cols], dtype) => {
                return Err(invalid(format!(
                    "the residual must be {rows} x {cols} of {dtype}, not {m} x {n} of {given}"
                )));
            }
            _ => {}
        }
        let ends = [x.spec()?, out.spec()?];
        let residual = residual.map(Tensor::spec).transpose()?;
        Ok((rows > 0).then(|| self.call_of(RowRange::of(rows), ends, residual)))
    }

    /// The call with contiguous tensors that start on 16 bytes.
    pub(super) fn dense_call(&self, rows: RowRange) -> DenseCall {
        let (scheme, [n, k]) = (self.last().plan.scheme, self.shape());
        let residual = self.residual_width().map(|cols| contiguous(scheme.dtype, cols));
        self.call_of(rows, [contiguous(scheme.dtype, k), contiguous(scheme.out, n)], residual)
    }

    /// The residual counts as fully aligned if the input is, so a call does not have to name it.
    fn call_of(&self, rows: RowRange, [mut x, out]: [MatrixSpec; 2], residual: Option<MatrixSpec>) -> DenseCall {
        if residual.is_some_and(|residual| residual.align < ALIGNED) {
            x.align = x.align.min(ALIGNED / 2);
        }
        DenseCall { rows, x: unscaled(x), quantized: false, out }
    }

    /// Of the first product, and of down.
    pub(super) fn searches(&self, DenseCall { rows: range, x, out, .. }: DenseCall) -> Vec<ProductSearch> {
        let MatrixSpec { dtype, align, .. } = x.values;
        let align = if align == ALIGNED { align } else { dtype.bits() / 8 };
        let residual = self.residual_width().map(|cols| MatrixSpec::new(dtype, cols as u32, align));
        let [before, after] = [self.residual.is_before(), self.residual.is_after()].map(|is| residual.filter(|_| is));
        let fused = Fused { norm: self.norm, before, after, up: self.up, next: None };
        let alone =
            Product { stack: self.first.stack, x, quantized: false, range, out, grouped: None, fused: Some(fused) };
        let search = |plan: LinearPlan, product| ProductSearch {
            plans: self.stacks().map(|stack| stack.record()).collect(),
            ..plan.search_for(product, Load::Dense)
        };
        let Some(down) = self.down else { return vec![search(self.first, alone)] };

        let fused = Some(Fused { after: None, next: Some(down.stack), ..fused });
        let gated = Product { out: aligned(dtype, down.stack.inputs), fused, ..alone };
        let ((x, quantized), fused) = (gated.handed_on(), Some(Fused { after, ..Fused::default() }));
        vec![search(self.first, gated), search(down, Product { stack: down.stack, x, quantized, fused, ..alone })]
    }
}
