//! Users' kernels and grouped GEMMs, run from a bundle that release 0.1 wrote, and the winners that it measured.
//!
//! That bundle finds these kernels by this module's name and by their signatures, so neither may change.

use bittile::formats::{HostTensor, InputScheme, reference};
use bittile::kernels::moe::MoeTuning;
use bittile::kernels::{GroupedLinear, Grouping};
use bittile::prelude::*;
use bittile::tune::{Problem, Search};
use bittile::{Buffer, Bundle, Cache, Family, MoeOptions, RowRange};

use crate::common::*;

const N: usize = 24;
const K: usize = 128;

#[quant_kernel(tune(m = [8, 16], n = [64], k = [64]), grid = [out.rows().div_ceil(t.m)])]
fn project(x: Activations, w: Weights, out: MatrixMut<f32>, gain: Scalar<f32>, like: Option<InputScheme>, t: Tiling) {
    let (row, mut sum) = (block_id(0) * t.m, Tile::zeros([t.m, t.n]));
    for k in range(0, x.cols(), t.k) {
        sum = dot_scaled(x.load([row, k], [t.m, t.k]), w.load((0, k), [t.n, t.k]).t(), sum);
    }
    out.store((row, 0), sum * gain + like.map_or(0.0, |like| like.dtype.bits() as f32));
}

/// Runs `project`, checks its answer, and gives its search.
fn run_own_kernel(gpu: &Gpu) -> Box<dyn Search> {
    let scheme: Scheme = "w=int4:g32:zp,a=f16".parse().unwrap();
    let layer = Layer::new(scheme, QuantizedMatrix::random(scheme.weights, N, K, 1).unwrap()).unwrap();
    let w = DeviceWeights::new(&gpu.device, &layer.weights, DType::F16).unwrap();
    let x = QuantizedTensor::from(&gpu.tensor(DType::F16, [20, K], small(1)));
    let like = "FP8_BLOCK".parse::<Scheme>().unwrap().input;
    let mut out = gpu.poisoned(DType::F32, [20, N]);
    let kernel = project::prepare(&gpu.device, &x, &w, &out, 2.0, like).unwrap();
    kernel.launch(&gpu.stream, &x, &w, &mut out, 2.0).unwrap();
    let expected = reference::linear(&layer, &table([20, K], small(1))).unwrap();
    gpu.expect_within(&out, 0.02, |row, col| 2.0 * expected[row * N + col] as f32 + 8.0);
    Box::new(project::tuning(&gpu.device, &x, &w, &out, 2.0, like).unwrap())
}

/// Runs each kind of grouping, with the first half of the rows on expert 0 and the rest on expert 1.
fn run_grouped(gpu: &Gpu) -> Vec<Box<dyn Search>> {
    let scheme: Scheme = "FP8_BLOCK".parse().unwrap();
    let expert = |seed| Layer::new(scheme, QuantizedMatrix::random(scheme.weights, N, K, seed).unwrap()).unwrap();
    let experts = [expert(1), expert(2)];
    let grouped = GroupedLinear::new(&gpu.device, &experts).unwrap();
    let integers = |shape: [usize; 2], values: &[i32]| {
        Tensor::from_host(&gpu.device, &HostTensor::from_i32(&shape, values).unwrap()).unwrap()
    };
    let groupings = [
        Grouping::Indexed { ids: &integers([4, 1], &[0, 0, 1, 1]), weights: None },
        Grouping::Contiguous { offsets: &integers([1, 3], &[0, 2, 4]) },
        Grouping::Masked { counts: &integers([1, 2], &[2, 2]), expected_rows: 4 },
    ];
    let x = gpu.tensor(scheme.dtype, [4, K], small(1));
    let expected = experts.each_ref().map(|layer| reference::linear(layer, &table([4, K], small(1))).unwrap());
    let expected = [&expected[0][..2 * N], &expected[1][2 * N..]].concat();
    for grouping in groupings {
        let mut out = gpu.poisoned(DType::F32, [4, N]);
        grouped.prepare_for(&x, grouping, &out).unwrap();
        let workspace = Buffer::new(&gpu.device, grouped.workspace_bytes(4)).unwrap();
        grouped.forward(&gpu.stream, &x, grouping, &mut out, &workspace).unwrap();
        let error = reference::relative_l2(&gpu.read(&out), &expected);
        assert!(error < 1e-3, "{grouping:?}: {error}");
    }
    grouped.searches().unwrap()
}

const LIBRARY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/release-0.1/library.bundle");

fn run_from(bundle: Bundle) {
    let gpu = Gpu::serving("sim:b200", bundle);
    run_own_kernel(&gpu);
    run_grouped(&gpu);
}

#[test]
fn they_run_from_the_frozen_bundle() {
    run_from(Bundle::open(LIBRARY).unwrap());
}

#[test]
fn they_run_from_a_bundle_that_the_release_serialised_into_a_document() {
    run_from(serde_json::from_value(json_of(LIBRARY)["bundle"].take()).unwrap());
}

#[test]
fn they_run_from_a_new_bundle() {
    let (gpu, mut bundle) = (Gpu::open("sim:b200"), Bundle::new());
    let mut searches = run_grouped(&gpu);
    searches.push(run_own_kernel(&gpu));
    let searches: Vec<&dyn Search> = searches.iter().map(|search| &**search).collect();
    bundle.add(&gpu.device.cache(), gpu.device.info(), &searches).unwrap();
    run_from(serde_json::from_str(&serde_json::to_string(&bundle).unwrap()).unwrap());
}

/// A search for one of the finer ranges that a later release may cut its own into.
struct Finer(MoeTuning, usize);

impl Search for Finer {
    fn problem(&self) -> bittile::Result<Problem> {
        Ok(self.0.problem()?.serving(self.1..=self.1))
    }

    fn candidates(&self) -> Vec<Tiling> {
        vec![Tiling::default()]
    }

    fn variants(&self, tiling: Tiling) -> Vec<(Family, Tiling)> {
        self.0.variants(tiling)
    }
}

#[test]
fn a_measured_winner_serves_every_range_inside_its_own() {
    let data = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data");
    let cache = Cache::in_directory(format!("{data}/release-0.1/cache"));
    let checkpoint = Checkpoint::open(format!("{data}/checkpoints/ct-moe-mixtral-w5")).unwrap();
    let cases = [
        ("H100", DType::Bf16, 40, Tiling::new(32, 128, 64).stages(4)),
        ("A100", DType::F16, 300, Tiling::new(64, 128, 64).stages(4).warps(8)),
    ];
    for (model, dtype, tokens, winner) in cases {
        let mut gpu = Gpu::open(&format!("sim:{}", model.to_lowercase())).device.info().clone();
        gpu.name = format!("NVIDIA {model} (test driver)");
        let block = checkpoint.moe(&checkpoint.moe_names()[0]).unwrap().with_types(dtype, dtype).unwrap();
        let down = MoeTuning::new(&gpu, &block, MoeOptions::default(), [RowRange::of(tokens)]).unwrap().remove(1);
        let chosen = |search: &dyn Search| cache.choose(&gpu, search, Ok).unwrap();
        assert_eq!([chosen(&down), chosen(&Finer(down.clone(), tokens))], [winner; 2], "{model}");
        assert_eq!(chosen(&Finer(down, 2 * tokens)), Tiling::default());
    }
}
