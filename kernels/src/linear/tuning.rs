//! A linear layer as the tuner and bundles see it: one problem for each range of M.

use std::sync::{Arc, Mutex, PoisonError};

use bittile::tune::{Bench, Expected, Problem, Search, Size, Tunable};
use bittile::{Buffer, Device, DeviceInfo, Family, Result, Stream, Tensor, Tiling, Workload};
use bittile_formats::{HostTensor, Layer, reference};

use super::{Call, Linear, LinearOptions, LinearPlan};
use crate::gemm::Schedule;
use crate::verify::random_input;
use crate::{RowRange, keys};

/// The input repeats this many different rows, so the f64 reference stays cheap at any M. No tile's side is a
/// multiple of it, so a misplaced tile still shows.
const DISTINCT_ROWS: usize = 7;
/// The M, N and K that the simulator checks: more than the largest tile, and several steps of K.
const REDUCED: [usize; 3] = [263, 272, 512];

/// The tilings of one kind of call.
#[derive(Clone, Copy, Debug)]
pub(super) struct CallSearch {
    pub plan: LinearPlan,
    pub call: Call,
}

impl Search for CallSearch {
    fn problem(&self) -> Result<Problem> {
        let Self { plan, call } = self;
        let ([n, k], scheme) = (plan.shape(), plan.arithmetic().scheme);
        let order = if plan.options().batch_invariant { " batch-invariant" } else { "" };
        let mode = keys::dense_mode(scheme, plan.gathers_columns().then_some(k), plan.options().batch_invariant);
        let (gemm, label) = (plan.gemm_family(call, Tiling::default()), format!("{scheme} {n}x{k}{order}"));
        Ok(Problem::new(&gemm, &mode, call.rows, label)?.planned(vec![plan.arithmetic().record([n, k])]))
    }

    fn candidates(&self) -> Vec<Tiling> {
        self.plan.ranked(&self.call)
    }

    fn variants(&self, tiling: Tiling) -> Vec<(Family, Tiling)> {
        let mut variants = vec![(self.plan.gemm_family(&self.call, tiling), tiling)];
        variants.extend(self.plan.input_kernels(self.call.rows));
        variants
    }
}

/// One range of M of one layer, for a [`Tuner`](bittile::tune::Tuner) or a [`Bundle`](bittile::Bundle).
///
/// Candidates run on a copy of the layer and on random input, and are checked against the f64 reference. Its results
/// serve every [`Linear`] of the same scheme and shape that is prepared afterwards.
#[derive(Clone, Debug)]
pub struct LinearTuning {
    search: CallSearch,
    layer: Layer,
    /// Whether candidates run on random weights in place of the layer's.
    scrambles: bool,
    /// Made on first use, and shared by the ranges of one layer.
    fixture: Arc<Mutex<Option<Arc<Fixture>>>>,
}

impl LinearTuning {
    /// The problems of `layer` on `gpu`, one for each of `ranges`. It reads no code of the weights.
    pub fn new(
        gpu: &DeviceInfo,
        layer: &Layer,
        options: LinearOptions,
        ranges: impl IntoIterator<Item = RowRange>,
    ) -> Result<Vec<Self>> {
        let (plan, fixture) = (LinearPlan::new(gpu, layer, options)?, Arc::default());
        let job = |rows| Self {
            search: CallSearch { plan, call: plan.dense_call(rows) },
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

    fn fixture(&self, device: &Device) -> Result<Arc<Fixture>> {
        let mut shared = self.fixture.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(fixture) = shared.as_ref().filter(|fixture| fixture.linear.device() == device) {
            return Ok(fixture.clone());
        }
        let layer = &mut if device.is_simulated() { reduced(&self.layer)? } else { self.layer.clone() };
        if self.scrambles {
            layer.weights = layer.weights.scrambled(0)?;
        }
        let rows = random_input(layer, DISTINCT_ROWS, 0);
        let fixture = Fixture {
            linear: Linear::with_options(device, layer, self.search.plan.options())?,
            expected: Expected::new(reference::linear(layer, &rows)?, layer.weights.rows())?,
            rows: HostTensor::from_f32(layer.scheme.dtype, &[rows.len()], &rows)?,
        };
        Ok(shared.insert(Arc::new(fixture)).clone())
    }
}

/// A corner of the layer, with the same ragged edges.
fn reduced(layer: &Layer) -> Result<Layer> {
    let ([_, most_n, most_k], n, k) = (REDUCED, layer.weights.rows(), layer.weights.cols());
    Ok(layer.slice_rows(0..n.min(most_n + n % 16))?.slice_cols(0..k.min(most_k + k % 128))?)
}

impl Search for LinearTuning {
    fn problem(&self) -> Result<Problem> {
        self.search.problem()
    }

    fn candidates(&self) -> Vec<Tiling> {
        self.search.candidates()
    }

    fn variants(&self, tiling: Tiling) -> Vec<(Family, Tiling)> {
        self.search.variants(tiling)
    }
}

impl LinearPlan {
    /// What the cost model is told of exactly `rows` rows.
    #[doc(hidden)]
    pub fn workload_at(&self, rows: usize) -> Workload {
        let mut work = self.workload(RowRange::of(rows));
        work.m = rows as u32;
        work
    }

    /// How much a call of `rows` rows does.
    #[doc(hidden)]
    pub fn size(&self, rows: usize) -> Size {
        let ([n, k], scheme) = (self.shape().map(|side| side as f64), self.arithmetic().scheme);
        let row_bits = k * f64::from(scheme.dtype.bits()) + n * f64::from(scheme.out.bits());
        let bits = n * k * self.workload(RowRange::of(rows)).weight_bits + rows as f64 * row_bits;
        Size::new(rows, bits / 8.0, 2.0 * rows as f64 * n * k)
    }
}

impl Tunable for LinearTuning {
    fn size(&self) -> Size {
        self.search.plan.size(self.search.call.rows.typical())
    }

    fn modelled_cycles(&self, tiling: Tiling) -> Option<f64> {
        self.search.plan.modelled_cycles(self.search.call.rows, tiling)
    }

    fn bench(&self, device: &Device) -> Result<Box<dyn Bench + '_>> {
        let (fixture, scheme) = (self.fixture(device)?, self.layer.scheme);
        let m = self.search.call.rows.typical().min(if device.is_simulated() { REDUCED[0] } else { usize::MAX });
        let [n, k] = fixture.linear.plan.shape();
        let mut input = fixture.rows.bytes().repeat(m.div_ceil(DISTINCT_ROWS));
        input.truncate(scheme.dtype.bytes_for(m * k));
        Ok(Box::new(LinearBench {
            x: Tensor::from_bytes(device, scheme.dtype, [m, k], &input)?,
            out: Tensor::new(device, scheme.out, [m, n])?,
            workspace: Buffer::new(device, 0)?,
            candidate: None,
            fixture,
        }))
    }
}

#[derive(Debug)]
struct Fixture {
    linear: Linear,
    rows: HostTensor,
    expected: Expected,
}

struct LinearBench {
    fixture: Arc<Fixture>,
    x: Tensor,
    out: Tensor,
    workspace: Buffer,
    candidate: Option<Linear>,
}

impl Bench for LinearBench {
    fn check(&mut self, stream: &Stream, mut tiling: Tiling) -> Result<Option<String>> {
        if tiling.batch_invariant && tiling.split > 1 {
            // That split follows the shape, which may have been reduced.
            let weights = self.fixture.linear.plan.weights();
            tiling.split = Schedule::invariant_split(weights.n, weights.k);
        }
        let candidate = self.candidate.insert(self.fixture.linear.with_tiling(tiling));
        candidate.prepare_for(&self.x, &self.out)?;
        let needed = candidate.workspace_bytes(self.x.rows());
        if needed > self.workspace.len() {
            self.workspace = Buffer::new(stream.device(), needed)?;
        }
        [self.out.buffer(), &self.workspace].into_iter().try_for_each(|buffer| buffer.poison(stream))?;
        self.launch(stream)?;
        self.fixture.expected.mismatch(stream, &self.out)
    }

    fn launch(&mut self, stream: &Stream) -> Result<()> {
        self.candidate.iter().try_for_each(|linear| linear.forward(stream, &self.x, &mut self.out, &self.workspace))
    }
}

impl Linear {
    /// The same device memory, run with one tiling.
    fn with_tiling(&self, tiling: Tiling) -> Self {
        Self {
            name: self.name.clone(),
            plan: self.plan.with_tiling(tiling),
            weights: self.weights.clone(),
            bias: self.bias.clone(),
            columns: self.columns.clone(),
            stored: self.stored.clone(),
            packed: self.packed,
            origin: Mutex::new(self.origin.lock().unwrap_or_else(PoisonError::into_inner).clone()),
            prepared: Default::default(),
        }
    }
}
