//! The tuner on users' kernels: against planted timings, and on the simulator.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bittile::prelude::*;
use bittile::tune::{Basis, Expected, KernelTuning, Report, Trial, Tuner, Verdict};
use bittile::{Bundle, Cache, Variant};
use bittile_test_driver::{Plant, TestDriver};

use crate::common::*;

/// Stands for an edit of the kernel, or a new compiler. Only tests that have a process to themselves set it.
static EDITED: AtomicBool = AtomicBool::new(false);

/// Doubles `x`. With one warp it writes only the left half, and with two only the right half.
#[quant_kernel(tune(warps = [1, 2, 4, 8, 16, 3]), grid = [1])]
fn double(x: Matrix<f32>, out: MatrixMut<f32>, t: Tiling) {
    for half in (0..2).filter(|half| t.warps > 2 || t.warps == half + 1) {
        let values = x.load([0, 512 * half], [1, 512]);
        out.store([0, 512 * half], if EDITED.load(Ordering::Relaxed) { values + values } else { values * 2.0 });
    }
}

struct Call {
    gpu: Gpu,
    x: Tensor,
    out: Tensor,
}

impl Call {
    fn new(device: &str, cache: &Path) -> Self {
        let gpu = Gpu::with_cache(device, Cache::in_directory(cache));
        // The caller's output already holds the right answer, which must not make a candidate look right.
        let [x, out] = [1.0, 2.0].map(|factor| gpu.tensor(DType::F32, [1, 1024], |_, col| factor * col as f32));
        Self { gpu, x, out }
    }

    fn unreferenced(&self) -> KernelTuning {
        double::tuning(&self.gpu.device, &self.x, &self.out).unwrap()
    }

    fn job(&self) -> KernelTuning {
        self.unreferenced().reference("out", Expected::new((0..1024).map(|col| 2 * col), 1024).unwrap()).unwrap()
    }

    fn tuner(&self) -> Tuner {
        Tuner::new(&self.gpu.device).candidates(8)
    }

    fn prepared(&self) -> Variant {
        (*double::prepare(&self.gpu.device, &self.x, &self.out).unwrap()).clone()
    }
}

fn verdict(report: &Report, warps: i32) -> &Verdict {
    &report.results[0].trials.iter().find(|trial| trial.tiling.warps == warps).unwrap().verdict
}

fn winner(report: &Report) -> i32 {
    report.results[0].winner.as_ref().unwrap().tiling.warps
}

fn planted(times: &[(i32, f64)]) -> TestDriver {
    let plant =
        |driver: TestDriver, &(warps, time)| driver.plant(&format!("block={}x", 32 * warps), Plant::Microseconds(time));
    times.iter().fold(TestDriver::new().memory(32 << 20), plant)
}

const TIMES: [(i32, f64); 5] = [(1, 1.0), (2, 2.0), (4, 8.0), (8, 4.0), (16, 40.0)];

#[test]
fn the_fastest_correct_candidate_wins_and_faster_wrong_ones_keep_their_reasons() {
    planted(&TIMES).run(|| {
        let folder = tempfile::tempdir().unwrap();
        let call = Call::new("cuda", folder.path());
        let report = call.tuner().tune(call.job()).unwrap();
        let best = report.results[0].winner.as_ref().unwrap();
        assert_eq!((report.basis, best.tiling.warps), (Basis::Measured, 8));
        assert!(
            (best.microseconds.unwrap() - 4.0).abs() < 0.01 && (best.gb_per_s.unwrap() - 2.048).abs() < 0.01,
            "{best:?}"
        );
        assert!(
            matches!(verdict(&report, 1), Verdict::Wrong { reason } if reason.contains("column 512 is NaN, not 1024"))
        );
        assert!(matches!(verdict(&report, 2), Verdict::Wrong { reason } if reason.contains("column 0 is NaN")));
        assert!(matches!(verdict(&report, 3), Verdict::DoesNotFit { reason } if reason.contains("power of two")));
        assert!(matches!(verdict(&report, 8), Verdict::Measured { samples: 15, .. }));
        assert!(report.to_string().contains("column 512 is NaN"), "{report}");

        let later = Call::new("cuda", folder.path());
        assert_eq!((later.prepared().tiling().warps, later.gpu.device.cache().counts().compiled), (8, 0));
    });
}

#[test]
fn without_a_reference_half_written_outputs_still_lose_and_the_callers_stay_untouched() {
    planted(&TIMES).run(|| {
        let folder = tempfile::tempdir().unwrap();
        let mut call = Call::new("cuda", folder.path());
        call.out = call.gpu.tensor(DType::F32, [1, 1024], |_, _| 77.0);
        let report = call.tuner().tune(call.unreferenced()).unwrap();
        assert_eq!(winner(&report), 8);
        assert!([1, 2].iter().all(|&warps| matches!(verdict(&report, warps), Verdict::Wrong { .. })));
        call.gpu.expect(&call.out, |_, _| 77.0);
        call.gpu.expect(&call.x, |_, col| col as f32);
    });
}

#[test]
fn a_wrong_reference_does_no_lasting_harm() {
    let folder = tempfile::tempdir().unwrap();
    let call = Call::new("sim:a100", folder.path());
    let wrong = call.unreferenced().reference("out", Expected::new([5.0; 1024], 1024).unwrap()).unwrap();
    assert!(call.tuner().tune(wrong).unwrap().results[0].winner.is_none());
    assert!(winner(&call.tuner().tune(call.job()).unwrap()) >= 4);
    assert!(call.prepared().tiling().warps >= 4);
    refused(call.job().scratch("x"), &["no output `x`"]);
}

#[quant_kernel(tune(warps = [1, 2, 4, 8]), grid = [1])]
fn accumulate(x: Matrix<f32>, total: MatrixMut<f32>, notes: MatrixMut<i32>, t: Tiling) {
    total.atomic_add([0, 0], x.load([0, 0], [1, 256]));
    notes.store([0, 0], t.warps.into_tile());
}

#[test]
fn a_larger_search_keeps_earlier_timings_and_drops_clear_losers_early() {
    planted(&[(1, 30.0), (2, 20.0), (4, 60.0), (8, 10.0)]).run(|| {
        let folder = tempfile::tempdir().unwrap();
        let tune = |configure: fn(Tuner) -> Tuner| {
            let gpu = Gpu::with_cache("cuda", Cache::in_directory(folder.path()));
            let [x, total] = [1, 2].map(|seed| gpu.tensor(DType::F32, [1, 256], small(seed)));
            let job = accumulate::tuning(&gpu.device, &x, &total, &gpu.poisoned(DType::I32, [1, 4])).unwrap();
            let sums = Expected::new(table([1, 256], |_, col| small(1)(0, col) + small(2)(0, col)), 256).unwrap();
            let job = job.updates("total").unwrap().reference("total", sums).unwrap().scratch("notes").unwrap();
            let report = configure(Tuner::new(&gpu.device)).tune(job).unwrap();
            gpu.expect(&total, small(2));
            report
        };
        let idle = tune(|tuner| tuner.budget(Duration::ZERO));
        assert!(!idle.finished && idle.compiled == 0 && idle.results[0].winner.is_none());
        let first = tune(|tuner| tuner.candidates(2));
        let second = tune(|tuner| tuner);
        assert_eq!((first.compiled, second.compiled, winner(&second)), (2, 2, 8));
        assert_eq!(second.results[0].trials[..2], first.results[0].trials);
        assert!(
            second.results[0].trials.iter().any(|trial| matches!(trial.verdict, Verdict::Measured { samples: 3, .. }))
        );
        let default_time = [30.0, 20.0, 60.0, 10.0][second.results[0].default.unwrap().warps.ilog2() as usize];
        assert!((second.results[0].winner.as_ref().unwrap().gain.unwrap() - default_time / 10.0).abs() < 0.01);

        let recorded = bittile_test_driver::calls("cuEventRecord");
        let third = tune(|tuner| tuner);
        assert_eq!((third.compiled, third.cached, bittile_test_driver::calls("cuEventRecord")), (0, 1, recorded));
    });
}

#[test]
fn results_of_older_code_are_used_and_are_tried_first() {
    planted(&[(4, 9.0), (8, 8.0), (16, 3.0)]).run(|| {
        let folder = tempfile::tempdir().unwrap();
        let call = Call::new("cuda", folder.path());
        assert_eq!(winner(&call.tuner().tune(call.job()).unwrap()), 16);
        EDITED.store(true, Ordering::Relaxed);
        let call = Call::new("cuda", folder.path());
        assert_eq!(call.prepared().tiling().warps, 16);
        let report = call.tuner().candidates(2).tune(call.job()).unwrap();
        assert_eq!(winner(&report), 16);
        let tried_again = |trial: &&Trial| !trial.outdated && !matches!(trial.verdict, Verdict::DoesNotFit { .. });
        assert_eq!(report.results[0].trials.iter().filter(tried_again).count(), 2);
    });
}

#[test]
fn modelled_results_say_so_and_never_displace_measured_ones() {
    planted(&[(4, 9.0), (8, 8.0), (16, 3.0)]).run(|| {
        let folder = tempfile::tempdir().unwrap();
        let (real, simulated) = (Call::new("cuda", folder.path()), Call::new("sim:a100", folder.path()));
        real.tuner().tune(real.job()).unwrap();
        let report = simulated.tuner().tune(simulated.job()).unwrap();
        assert_eq!((report.basis, report.results[0].model_agreement), (Basis::Modelled, None));
        assert!(report.to_string().contains("modelled") && report.plot().contains("modelled"));
        assert_eq!(serde_json::to_value(&report).unwrap()["results"][0]["winner"]["basis"], "modelled");
        assert_eq!(Call::new("cuda", folder.path()).prepared().tiling().warps, 16);

        // A bundle holds both choices. The simulated A100 has the name of the modelled one, and takes the measured.
        let (mut bundle, cache) = (Bundle::new(), simulated.gpu.device.cache());
        bundle.add(&cache, simulated.gpu.device.info(), &[&simulated.job()]).unwrap();
        assert_eq!([Basis::Measured, Basis::Modelled].map(|basis| bundle.choice_count(basis)), [1, 1]);
        assert_ne!(simulated.prepared().tiling().warps, 16);
        cache.add_bundle(bundle);
        assert_eq!(simulated.prepared().tiling().warps, 16);
    });
}

#[test]
fn the_untuned_default_follows_the_rows_and_fits_every_gpu() {
    for name in bittile::DeviceSpec::simulated_gpus() {
        let gpu = Gpu::open(&format!("sim:{name}"));
        let spec = DeviceWeights::spec_of(&[random_weights("W4A16", 16, 128, 0)], DType::F16).unwrap();
        let w = DeviceWeights::allocate(&gpu.device, WeightsSpec::new(spec.layout, 4096, 4096, 1)).unwrap();
        let tile_rows = |rows| {
            let [x, out] = [DType::F16, DType::F32].map(|dtype| Tensor::new(&gpu.device, dtype, [rows, 4096]).unwrap());
            let job = product::tuning(&gpu.device, &x.into(), &w, &out, 0).unwrap();
            let fits = |tiling| {
                let (family, tiling) = bittile::tune::Search::variants(&job, tiling).remove(0);
                let scheduled = family.trace(gpu.device.info().target()?, tiling)?.schedule()?;
                assert!(scheduled.launch().shared_bytes <= gpu.device.info().shared_bytes_per_block);
                Ok(tiling.m)
            };
            gpu.device.cache().choose(gpu.device.info(), &job, fits).unwrap()
        };
        assert_eq!([1, 2048].map(tile_rows), [8, 64], "{name}");
    }
}
