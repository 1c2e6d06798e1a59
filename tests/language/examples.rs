//! Each example checks its own answer.

use clap::Parser;

#[path = "../../examples/nf4.rs"]
mod nf4;
#[path = "../../examples/rmsnorm.rs"]
mod rmsnorm;
#[path = "../../examples/swiglu.rs"]
mod swiglu;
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
fn tune() {
    let report = tune::tune(&tune::Args::parse_from(["tune", "--device", "sim:a100", "--m", "8"])).unwrap();
    let text = report.to_string();
    assert!(report.finished && report.results[0].winner.is_some() && !text.contains("rejected"), "{text}");
    assert!(text.contains("relu_gemm 2048x2048") && text.contains("modelled"), "{text}");
}
