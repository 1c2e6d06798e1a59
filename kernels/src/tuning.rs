//! How the tuner runs a layer's candidates: on a copy of the layer, with random input, against the f64 reference.

use std::sync::{Arc, Mutex, PoisonError};

use bittile::tune::{Bench, Expected};
use bittile::{Buffer, Device, Result, Stream, Tensor, Tiling};
use bittile_formats::{DType, HostTensor, InputGranularity, Layer, Rotation};

use crate::gemm::Schedule;
use crate::product::ProductSearch;

/// The input repeats this many different rows, so the reference stays cheap at any M. No tile's side is a multiple of
/// it, so a misplaced tile still shows.
pub const DISTINCT_ROWS: usize = 7;

/// `rows` rows of bell-shaped random input in the model's type. A stored input scale sets their size.
pub fn random_input(layer: &Layer, rows: usize, seed: u64) -> Vec<f32> {
    let size = match layer.scheme.input {
        Some(input) if !input.dynamic && input.granularity == InputGranularity::Tensor => {
            (layer.input.scale * input.dtype.max_value() / 2.0).min(64.0)
        }
        _ => 1.0,
    };
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut value = || layer.scheme.dtype.round(size * (rng.f32() + rng.f32() + rng.f32() + rng.f32() - 2.0));
    (0..rows * layer.weights.cols()).map(|_| value()).collect()
}

/// A tensor of `shape` that has the whole `rows` over and over.
pub fn repeated_rows(device: &Device, dtype: DType, shape: [usize; 2], rows: &[f32]) -> Result<Tensor> {
    let count = shape[0] * shape[1];
    let mut bytes = HostTensor::from_f32(dtype, &[rows.len()], rows)?.bytes().repeat(count.div_ceil(rows.len()));
    bytes.truncate(dtype.bytes_for(count));
    Tensor::from_bytes(device, dtype, shape, &bytes)
}

/// The first `n` outputs and `k` inputs of `layer`. A rotation that does not fit them is left out: no tiling changes it.
pub(crate) fn corner(layer: &Layer, [n, k]: [usize; 2]) -> Result<Layer> {
    let kept =
        |rotation: &Option<Rotation>, side: usize| rotation.clone().filter(|own| side.is_multiple_of(own.size()));
    let layer = layer.clone().with_rotations(kept(&layer.input_rotation, k), kept(&layer.output_rotation, n))?;
    Ok(layer.slice_rows(0..n)?.slice_cols(0..k)?)
}

/// A layer's copy and its reference outputs. They are made on first use, and shared by the problems of the layer.
#[derive(Debug)]
pub(crate) struct Fixture<F>(Mutex<Option<(Device, Arc<F>)>>);

impl<F> Fixture<F> {
    pub fn new() -> Self {
        Self(Mutex::default())
    }

    pub fn on(&self, device: &Device, make: impl FnOnce() -> Result<F>) -> Result<Arc<F>> {
        let mut known = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        match known.as_ref().filter(|(own, _)| own == device) {
            Some((_, fixture)) => Ok(fixture.clone()),
            None => Ok(known.insert((device.clone(), Arc::new(make()?))).1.clone()),
        }
    }
}

/// One call of a layer, one of whose products is being tuned.
pub(crate) trait Subject {
    type Kernels;

    /// The product, in the layer's copy.
    fn search(&self) -> ProductSearch;

    /// The call's kernels with that tiling for the product, and the workspace that they need.
    fn build(&self, tiling: Tiling) -> Result<(Self::Kernels, usize)>;

    /// Queues the `whole` call, or else the product alone.
    fn launch(
        &self,
        stream: &Stream,
        kernels: &Self::Kernels,
        out: &Tensor,
        workspace: &Buffer,
        whole: bool,
    ) -> Result<()>;
}

pub(crate) struct LayerBench<S: Subject> {
    subject: S,
    out: Tensor,
    expected: Expected,
    workspace: Buffer,
    candidate: Option<S::Kernels>,
}

impl<S: Subject> LayerBench<S> {
    pub fn new(subject: S, out: Tensor, expected: Expected) -> Result<Self> {
        Ok(Self { workspace: Buffer::new(out.device(), 0)?, subject, out, expected, candidate: None })
    }
}

impl<S: Subject> Bench for LayerBench<S> {
    fn check(&mut self, stream: &Stream, mut tiling: Tiling) -> Result<Option<String>> {
        if tiling.batch_invariant && tiling.split > 1 {
            // That split follows the shape, which may have been reduced.
            let weights = self.subject.search().product.deepest();
            tiling.split = Schedule::invariant_split(weights.n, weights.k);
        }
        let (kernels, needed) = self.subject.build(tiling)?;
        if needed > self.workspace.len() {
            self.workspace = Buffer::new(stream.device(), needed)?;
        }
        [self.out.buffer(), &self.workspace].into_iter().try_for_each(|buffer| buffer.poison(stream))?;
        self.subject.launch(stream, self.candidate.insert(kernels), &self.out, &self.workspace, true)?;
        self.expected.mismatch(stream, &self.out)
    }

    fn launch(&mut self, stream: &Stream) -> Result<()> {
        let Self { subject, out, workspace, candidate, .. } = self;
        candidate.iter().try_for_each(|kernels| subject.launch(stream, kernels, out, workspace, false))
    }
}

/// Makes a type with the field `search` and the method `make_bench` a problem for the tuner.
macro_rules! tunable {
    ($type:ty) => {
        tunable!($type, size = |job: &$type| job.search.size(job.search.rows()));
    };
    ($type:ty, size = $size:expr) => {
        const _: () = {
            use bittile::tune::{Bench, Problem, Search, Size, Tunable};
            use bittile::{Device, Family, Result, Tiling};

            impl Search for $type {
                fn problem(&self) -> Result<Problem> {
                    self.search.problem()
                }

                fn candidates(&self) -> Vec<Tiling> {
                    self.search.candidates()
                }

                fn variants(&self, tiling: Tiling) -> Vec<(Family, Tiling)> {
                    self.search.variants(tiling)
                }

                fn for_other_values(&self) -> Vec<Box<dyn Search>> {
                    self.search.for_other_values()
                }

                fn admits(&self, tiling: Tiling) -> bool {
                    self.search.admits(tiling)
                }
            }

            impl Tunable for $type {
                fn size(&self) -> Size {
                    ($size)(self)
                }

                fn refinements(&self, fastest: Tiling) -> Vec<Tiling> {
                    self.search.refinements(fastest)
                }

                fn modelled_cycles(&self, tiling: Tiling) -> Option<f64> {
                    self.search.modelled_cycles(tiling)
                }

                fn bench(&self, device: &Device) -> Result<Box<dyn Bench + '_>> {
                    Ok(Box::new(self.make_bench(device)?))
                }
            }
        };
    };
}

pub(crate) use tunable;
