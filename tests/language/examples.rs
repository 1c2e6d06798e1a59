//! Each example checks its own answer.

use bittile::prelude::*;
use clap::Parser;

#[path = "../../examples/backward.rs"]
mod backward;
#[path = "../../examples/nf4.rs"]
mod nf4;
#[path = "../../examples/paged.rs"]
mod paged;
#[path = "../../examples/prefill.rs"]
mod prefill;
#[path = "../../examples/q4_k.rs"]
mod q4_k;
#[path = "../../examples/rmsnorm.rs"]
mod rmsnorm;
#[path = "../../examples/swiglu.rs"]
mod swiglu;
#[path = "../../examples/top_k.rs"]
mod top_k;
#[expect(dead_code, reason = "its `main` reads the real command line")]
#[path = "../../examples/tune.rs"]
mod tune;

#[test]
fn swiglu() {
    swiglu::main().unwrap();
}

#[test]
fn nf4() {
    nf4::main().unwrap();
}

#[test]
fn rmsnorm() {
    rmsnorm::main().unwrap();
}

#[test]
fn top_k() {
    top_k::main().unwrap();
    for (gpu, vocabulary, k) in [("sim:h100", 128_256, 50), ("sim:b200", 128_256, 50), ("sim:a100", 1001, 20)] {
        top_k::check(&bittile::Device::open(gpu).unwrap(), vocabulary, k).unwrap();
    }
}

#[test]
fn prefill_and_backward() {
    prefill::main().unwrap();
    backward::main().unwrap();
    for name in ["sim:a100", "sim:h100", "sim:b200"] {
        let device = Device::open(name).unwrap();
        let errors = [
            prefill::check(&device, Tiling::new(128, 64, 128).warps(8).stages(2), [200, 128]),
            backward::check(&device, Tiling::new(64, 128, 64), "W4A16".parse().unwrap(), [70, 200, 256]),
        ];
        assert!(errors.iter().all(|error| error.as_ref().is_ok_and(|&error| error < 1e-3)), "{name}: {errors:?}");
    }
}

#[test]
fn paged_and_q4_k() {
    paged::main().unwrap();
    q4_k::main().unwrap();
    for name in ["sim:a100", "sim:h100", "sim:b200"] {
        let (device, tiling) = (Device::open(name).unwrap(), Tiling::new(8, 64, 128));
        let errors = [
            paged::check(&device, tiling, DType::E4m3, 128, &[400, 1]),
            paged::check(&device, tiling.stages(2), DType::I4, 128, &[70, 300]),
            q4_k::check(&device, Tiling::new(64, 128, 256).stages(2), [70, 130, 768]),
        ];
        assert!(errors.iter().all(|error| error.as_ref().is_ok_and(|&error| error < 2e-3)), "{name}: {errors:?}");
    }
}

#[test]
fn tune() {
    let report = tune::tune(&tune::Args::parse_from(["tune", "--device", "sim:a100", "--m", "8"])).unwrap();
    let text = report.to_string();
    assert!(report.finished && report.results[0].winner.is_some() && !text.contains("rejected"), "{text}");
    assert!(text.contains("relu_gemm 2048x2048") && text.contains("modelled"), "{text}");
}
