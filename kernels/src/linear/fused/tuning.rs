//! A fused layer as the tuner and bundles see it: one problem for each of its products and each range of M.

use std::sync::Arc;

use bittile::tune::{Expected, Size};
use bittile::{Buffer, Device, DeviceInfo, Result, Stream, Tensor, Tiling};
use bittile_formats::{FusedLayer, reference};

use super::{FusedLinear, FusedPlan, workspace_bytes};
use crate::product::{BuiltProduct, ProductSearch};
use crate::tuning::{DISTINCT_ROWS, Fixture, LayerBench, Subject, corner, random_input, repeated_rows, tunable};
use crate::{LinearOptions, RowRange};

/// The rows, and the length of every other side, that the simulator checks.
const REDUCED: [usize; 2] = [263, 256];
/// Of each element. It allows for values that round the other way before they are quantized.
const TOLERANCE: f32 = 0.12;

/// One product of a fused layer in one range of M, for a [`Tuner`](bittile::tune::Tuner) or a
/// [`Bundle`](bittile::Bundle).
///
/// A candidate is timed in two whole layers, one after the other, since a prefetch pays only in the kernel that follows.
#[derive(Clone, Debug)]
pub struct FusedTuning {
    search: ProductSearch,
    /// The product's number in the layer.
    index: usize,
    shared: Arc<Shared>,
}

#[derive(Debug)]
struct Shared {
    fused: FusedLayer,
    plan: FusedPlan,
    options: LinearOptions,
    fixture: Fixture<Copies>,
}

tunable!(FusedTuning, size = FusedTuning::size_of_two);

impl FusedTuning {
    /// The problems of `fused` on `gpu`, for each of `ranges`. It reads no code of the weights.
    pub fn new(
        gpu: &DeviceInfo,
        fused: &FusedLayer,
        options: LinearOptions,
        ranges: impl IntoIterator<Item = RowRange>,
    ) -> Result<Vec<Self>> {
        let plan = FusedPlan::new(gpu, fused, options)?;
        let shared = Arc::new(Shared { fused: fused.clone(), plan, options, fixture: Fixture::new() });
        let searches = ranges.into_iter().flat_map(|rows| plan.searches(plan.dense_call(rows)).into_iter().enumerate());
        Ok(searches.map(|(index, search)| Self { search, index, shared: shared.clone() }).collect())
    }

    fn size_of_two(&self) -> Size {
        let (plan, rows) = (&self.shared.plan, self.search.rows());
        let sizes = plan.searches(plan.dense_call(self.search.product.range)).into_iter().map(|own| own.size(rows));
        sizes.fold(Size::new(rows, 0.0, 0.0), |all, own| {
            Size::new(rows, all.bytes + 2.0 * own.bytes, all.flops + 2.0 * own.flops)
        })
    }

    fn copies(&self, device: &Device) -> Result<Copies> {
        let Shared { fused, options, plan, .. } = &*self.shared;
        let fused = &if device.is_simulated() { reduced(fused)? } else { fused.clone() };
        let load = || FusedLinear::with_options(device, fused, *options);
        let mut layers = [load()?, load()?];
        let [first, second] = &mut layers;
        first.prefetch_next(second.weights())?;

        let (x, [n, _]) = (random_input(&fused.layer, DISTINCT_ROWS, 0), fused.shape());
        let count = DISTINCT_ROWS * first.plan.residual_width().unwrap_or(0);
        let residual: Vec<f32> = x.iter().rev().cycle().take(count).copied().collect();
        let mut expected = Expected::new(reference::fused(fused, &x, &mut residual.clone())?, n)?;
        if plan.stacks().any(|stack| stack.plan.input.is_some()) {
            expected = expected.tolerance(TOLERANCE);
        }
        Ok(Copies { layers, x, residual, expected })
    }

    fn make_bench(&self, device: &Device) -> Result<LayerBench<FusedSubject>> {
        let copies = self.shared.fixture.on(device, || self.copies(device))?;
        let plan = copies.layers[0].plan;
        let (scheme, [n, k]) = (plan.last().plan.scheme, plan.shape());
        let m = self.search.rows().min(if device.is_simulated() { REDUCED[0] } else { usize::MAX });
        let rows = |cols, values| repeated_rows(device, scheme.dtype, [m, cols], values);
        let both = |cols| Result::<_>::Ok([rows(cols, &copies.residual)?, rows(cols, &copies.residual)?]);
        let (x, residual) = (rows(k, &copies.x)?, plan.residual_width().map(both).transpose()?);
        let expected = copies.expected.clone();
        let subject = FusedSubject { copies, index: self.index, x, residual };
        LayerBench::new(subject, Tensor::new(device, scheme.out, [m, n])?, expected)
    }
}

/// A corner of each projection, with the same ragged edges.
fn reduced(fused: &FusedLayer) -> Result<FusedLayer> {
    let (mut reduced, cut) = (fused.clone(), |side: usize| side.min(REDUCED[1] + side % 128));
    let up = reduced.gating.as_mut().map(|gating| &mut gating.up);
    for layer in [Some(&mut reduced.layer), up, reduced.down.as_mut()].into_iter().flatten() {
        *layer = corner(layer, [layer.weights.rows(), layer.weights.cols()].map(cut))?;
    }
    reduced.norm.iter_mut().for_each(|norm| norm.weight.truncate(cut(norm.weight.len())));
    Ok(reduced)
}

#[derive(Debug)]
struct Copies {
    layers: [FusedLinear; 2],
    x: Vec<f32>,
    residual: Vec<f32>,
    expected: Expected,
}

struct FusedSubject {
    copies: Arc<Copies>,
    index: usize,
    x: Tensor,
    /// The one that the calls change, and its first values.
    residual: Option<[Tensor; 2]>,
}

impl FusedSubject {
    fn searches(&self) -> Vec<ProductSearch> {
        let plan = &self.copies.layers[0].plan;
        plan.searches(plan.dense_call(RowRange::of(self.x.rows())))
    }
}

impl Subject for FusedSubject {
    type Kernels = Vec<BuiltProduct>;

    fn search(&self) -> ProductSearch {
        self.searches().swap_remove(self.index)
    }

    fn build(&self, tiling: Tiling) -> Result<(Self::Kernels, usize)> {
        let mut searches = self.searches();
        searches[self.index].forced = Some(tiling);
        let products = self.copies.layers[0].build(&searches)?;
        let bytes = workspace_bytes(&products, self.x.rows());
        Ok((products, bytes))
    }

    fn launch(
        &self,
        stream: &Stream,
        products: &Self::Kernels,
        out: &Tensor,
        workspace: &Buffer,
        whole: bool,
    ) -> Result<()> {
        if let Some([changed, first]) = self.residual.as_ref().filter(|_| whole) {
            changed.buffer().copy_from(stream, 0, first.buffer(), 0, first.buffer().len())?;
        }
        let inputs = (&self.x, self.residual.as_ref().map(|[changed, _]| changed));
        let layers = &self.copies.layers[..if whole { 1 } else { 2 }];
        layers.iter().try_for_each(|layer| layer.launch(stream, products, inputs, out, workspace))
    }
}
