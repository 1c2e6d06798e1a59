//! Rust programs written against the release still compile and run. Its documented ones are in `programs.md`.
#![allow(deprecated, reason = "what the release had may be deprecated, but never removed")]

use clap::Parser;

#[rustfmt::skip]
mod interface;

mod examples {
    pub mod nf4;
    pub mod rmsnorm;
    pub mod swiglu;
    #[expect(dead_code, reason = "its `main` reads the real command line")]
    pub mod tune;
}

#[test]
fn the_kernel_examples_check_their_own_answers() {
    for main in [examples::nf4::main, examples::rmsnorm::main, examples::swiglu::main] {
        main().unwrap();
    }
}

#[test]
fn the_tuning_example_finds_a_winner() {
    let args = examples::tune::Args::parse_from(["tune", "--device", "sim:a100", "--m", "8"]);
    assert!(examples::tune::tune(&args).unwrap().results[0].winner.is_some());
}
