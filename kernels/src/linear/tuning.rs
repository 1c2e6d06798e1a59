//! A linear layer as the tuner and bundles see it: one problem for each range of M.

use std::sync::Arc;

use bittile::tune::Expected;
use bittile::{Buffer, Device, DeviceInfo, QuantizedTensor, Result, Stream, Tensor, Tiling};
use bittile_formats::{Layer, reference};

use super::{Linear, LinearOptions, LinearPlan, workspace_bytes};
use crate::RowRange;
use crate::product::{BuiltProduct, ProductSearch};
use crate::tuning::{DISTINCT_ROWS, Fixture, LayerBench, Subject, corner, random_input, repeated_rows, tunable};

/// The M, N and K that the simulator checks: more than the largest tile, and several steps of K.
const REDUCED: [usize; 3] = [263, 272, 512];

/// One range of M of one layer, for a [`Tuner`](bittile::tune::Tuner) or a [`Bundle`](bittile::Bundle).
///
/// Candidates run on a copy of the layer and on random input, and are checked against the f64 reference. Its results
/// serve every [`Linear`] of the same scheme and shape that is prepared afterwards.
#[derive(Clone, Debug)]
pub struct LinearTuning {
    search: ProductSearch,
    options: LinearOptions,
    layer: Layer,
    /// Whether candidates run on random weights in place of the layer's.
    scrambles: bool,
    fixture: Arc<Fixture<LayerCopy>>,
}

tunable!(LinearTuning);

impl LinearTuning {
    /// The problems of `layer` on `gpu`, one for each of `ranges`. It reads no code of the weights.
    pub fn new(
        gpu: &DeviceInfo,
        layer: &Layer,
        options: LinearOptions,
        ranges: impl IntoIterator<Item = RowRange>,
    ) -> Result<Vec<Self>> {
        let plan = LinearPlan::new(gpu, layer, options)?;
        let fixture = Arc::new(Fixture::new());
        let job = |rows| Self {
            search: plan.dense_search(rows),
            options,
            layer: layer.clone(),
            scrambles: false,
            fixture: Arc::clone(&fixture),
        };
        Ok(ranges.into_iter().map(job).collect())
    }

    /// Runs candidates on random weights, for a layer that only has a shape. They are made when the first candidate
    /// runs, and on the simulator only for the corner that it checks.
    #[doc(hidden)]
    #[must_use]
    pub fn with_random_weights(self) -> Self {
        Self { scrambles: true, ..self }
    }

    fn copy(&self, device: &Device) -> Result<LayerCopy> {
        let layer = &mut if device.is_simulated() { reduced(&self.layer)? } else { self.layer.clone() };
        if self.scrambles {
            layer.weights = layer.weights.scrambled(0)?;
        }
        let rows = random_input(layer, DISTINCT_ROWS, 0);
        Ok(LayerCopy {
            linear: Linear::with_options(device, layer, self.options)?,
            expected: Expected::new(reference::linear(layer, &rows)?, layer.weights.rows())?,
            rows,
        })
    }

    fn make_bench(&self, device: &Device) -> Result<LayerBench<DenseSubject>> {
        let copy = self.fixture.on(device, || self.copy(device))?;
        let (scheme, [n, k]) = (self.layer.scheme, copy.linear.plan.shape());
        let m = self.search.rows().min(if device.is_simulated() { REDUCED[0] } else { usize::MAX });
        let x = repeated_rows(device, scheme.dtype, [m, k], &copy.rows)?.into();
        let expected = copy.expected.clone();
        LayerBench::new(DenseSubject { copy, x }, Tensor::new(device, scheme.out, [m, n])?, expected)
    }
}

/// A corner of the layer, with the same ragged edges.
fn reduced(layer: &Layer) -> Result<Layer> {
    let ([_, most_n, most_k], n, k) = (REDUCED, layer.weights.rows(), layer.weights.cols());
    corner(layer, [n.min(most_n + n % 16), k.min(most_k + k % 128)])
}

#[derive(Debug)]
struct LayerCopy {
    linear: Linear,
    rows: Vec<f32>,
    expected: Expected,
}

struct DenseSubject {
    copy: Arc<LayerCopy>,
    x: QuantizedTensor,
}

impl Subject for DenseSubject {
    type Kernels = BuiltProduct;

    fn search(&self) -> ProductSearch {
        self.copy.linear.plan.dense_search(RowRange::of(self.x.values().rows()))
    }

    fn build(&self, tiling: Tiling) -> Result<(BuiltProduct, usize)> {
        let product = self.copy.linear.build(&ProductSearch { forced: Some(tiling), ..self.search() })?;
        let bytes = workspace_bytes(&product, self.x.values().rows());
        Ok((product, bytes))
    }

    fn launch(&self, stream: &Stream, product: &BuiltProduct, out: &Tensor, workspace: &Buffer, _: bool) -> Result<()> {
        self.copy.linear.launch_product(stream, product, &self.x, out, workspace)
    }
}
