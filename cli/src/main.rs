//! The `bittile` command: argument handling and printing only.
//!
//! Results go to standard output, progress and errors to standard error. The exit status is 0 for success, 1 for a
//! failure or refusal, and 2 for wrong usage.

mod commands;
mod context;
mod layers;
mod output;
#[cfg(feature = "sim")]
mod profile;
mod workload;

use std::io::Write;
use std::process::ExitCode;

use clap::Parser;

use crate::commands::Command;
use crate::context::Context;

/// Compiles and runs quantized GEMM and MoE kernels, on an NVIDIA GPU or on a simulated one.
#[derive(Parser)]
#[command(name = "bittile", version, after_help = "Example:\n  bittile doctor")]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    context: Context,
}

fn main() -> ExitCode {
    env_logger::Builder::from_env(env_logger::Env::new().filter_or("BITTILE_LOG", "warn"))
        .format(|out, record| writeln!(out, "bittile: {}", record.args()))
        .init();
    let Cli { command, context } = Cli::parse();
    match command.run(&context) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            output::note(format_args!("error: {error:#}"));
            ExitCode::FAILURE
        }
    }
}
