//! The `bittile` command: argument handling and printing only.
//!
//! Results go to standard output, progress and errors to standard error. The exit status is 0 for success, 1 for a
//! failure or refusal, and 2 for wrong usage.
//!
//! This library lets the Python wheel install the same command. It is no interface for other programs.

mod commands;
mod context;
mod layers;
mod moe;
mod outline;
mod output;
mod parse;
#[cfg(feature = "sim")]
mod profile;
mod workload;

use std::ffi::OsString;
use std::io::Write;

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

/// Sends warnings, or what `BITTILE_LOG` selects, to standard error. A second call does nothing.
#[doc(hidden)]
pub fn init_logging() {
    let _ = env_logger::Builder::from_env(env_logger::Env::new().filter_or("BITTILE_LOG", "warn"))
        .format(|out, record| writeln!(out, "bittile: {}", record.args()))
        .try_init();
}

/// Runs the command line `args`, which starts with the program's name, and gives the exit status. Wrong usage and
/// `--help` end the process.
#[doc(hidden)]
pub fn main(args: impl IntoIterator<Item = OsString>) -> u8 {
    init_logging();
    let Cli { command, context } = Cli::parse_from(args);
    match command.run(&context) {
        Ok(()) => 0,
        Err(error) => {
            output::note(format_args!("error: {error:#}"));
            1
        }
    }
}
