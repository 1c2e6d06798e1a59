//! `bittile check`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use bittile_formats::Checkpoint;
use bittile_formats::check::{self, ChecksumReport, Options, ParallelismInfo, RankChecksums};
use serde::Serialize;

use crate::context::Context;
use crate::output::{note, table};

/// Hash or compare the weights of checkpoints, by value
///
/// A quantized weight with its scales and zero points is one entry, so the same weights in another packing are equal.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  bittile check compare step-100 step-101 --skip lm_head")]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    /// Leave out the entries whose names contain this; may be repeated
    #[arg(long, value_name = "TEXT", global = true)]
    skip: Vec<String>,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Print a hash of each entry, and one of them all
    #[command(after_help = "Example:\n  bittile check checksum Llama-3-8B-W4A16 --json")]
    Checksum {
        /// The checkpoint's folder, or a file in it
        checkpoint: PathBuf,
    },
    /// List the entries that differ, and fail if there are any
    #[command(after_help = "Example:\n  bittile check compare step-100 step-101 --skip lm_head")]
    Compare {
        /// One checkpoint
        a: PathBuf,
        /// The other
        b: PathBuf,
        /// Let each element differ by the sum of the two sides' quantization steps
        #[arg(long)]
        allow_quant_error: bool,
    },
}

/// A [`ChecksumReport`], whose `version` would clash with the report's.
#[derive(Serialize)]
struct Checksums {
    hash_version: u32,
    ranks: Vec<RankChecksums>,
    per_engine_checksum: String,
}

pub fn run(args: Args, context: &Context) -> Result<()> {
    let mut options = args.skip.into_iter().fold(Options::default(), Options::skip);
    match args.action {
        Action::Checksum { checkpoint } => checksum(&Checkpoint::open(checkpoint)?, &options, context),
        Action::Compare { a, b, allow_quant_error } => {
            options.allow_quant_error = allow_quant_error;
            compare(&Checkpoint::open(a)?, &Checkpoint::open(b)?, &options, context)
        }
    }
}

fn checksum(checkpoint: &Checkpoint, options: &Options, context: &Context) -> Result<()> {
    let rank = check::checksum(&[(ParallelismInfo::default(), checkpoint)], options)?;
    warn(&rank.warnings);
    let ChecksumReport { version, ranks, per_engine_checksum, .. } = ChecksumReport::new(vec![rank]);
    let report = Checksums { hash_version: version, ranks, per_engine_checksum };
    context.report(&report, || {
        let entries = report.ranks.iter().flat_map(|rank| &rank.checksums);
        let rows = entries.map(|(name, hash)| [hash.clone(), name.escape_debug().to_string()]);
        format!("{}\nall entries: {}", table(&[], rows), report.per_engine_checksum)
    })
}

fn compare(a: &Checkpoint, b: &Checkpoint, options: &Options, context: &Context) -> Result<()> {
    let report = check::compare(a, b, options);
    warn(&report.warnings);
    report.skipped_differences.iter().for_each(|difference| note(format_args!("skipped: {difference}")));
    context.report(&report, || report.to_string())?;
    let first = report.failures.first().map_or(String::new(), |failure| failure.name.escape_debug().to_string());
    ensure!(
        report.success,
        "the checkpoints differ in {} of {} entries, first in {first}",
        report.failures.len(),
        report.compared
    );
    Ok(())
}

fn warn(warnings: &[String]) {
    warnings.iter().for_each(|warning| note(format_args!("warning: {warning}")));
}
