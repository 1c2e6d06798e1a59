//! `bittile cache`.

use std::path::PathBuf;

use anyhow::Result;
use bittile_runtime::tune::{Basis, Search};
use bittile_runtime::{Bundle, Cache, CacheCounts, CacheEntry, Device, DeviceSpec};
use bytesize::ByteSize;
use serde::Serialize;

use crate::context::Context;
use crate::workload::Workload;
use crate::{output, parse};

/// List, prune or export compiled kernels and tuning results
///
/// The cache is under BITTILE_CACHE_DIR, else in the user's cache directory.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  bittile cache list")]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Show every entry
    #[command(after_help = "Example:\n  bittile cache list --json")]
    List,
    /// Delete the least recently used entries, and tuning results last
    #[command(after_help = "Example:\n  bittile cache prune --max-size 200MB")]
    Prune {
        /// What may stay, such as 500MB; 0 empties the cache
        #[arg(long, value_name = "SIZE", default_value = "1GB")]
        max_size: ByteSize,
    },
    /// Write a bundle: all that a checkpoint needs on some GPUs, for a program that has no compiler
    #[command(after_help = "Example:\n  bittile cache export Llama-3-8B-W4A16 --gpu a100,h100 --output llama.bundle")]
    Export(Box<Export>),
}

#[derive(clap::Args)]
struct Export {
    #[command(flatten)]
    workload: Workload,
    /// Models such as a100 or h100, which need not be present, or cuda:N for one that is [default: the device]
    #[arg(long, value_delimiter = ',', value_name = "GPU,..", value_parser = parse::gpu)]
    gpu: Vec<DeviceSpec>,
    /// The file to write
    #[arg(long, value_name = "FILE")]
    output: PathBuf,
    /// Keep what the file already holds
    #[arg(long)]
    append: bool,
}

pub fn run(args: Args, context: &Context) -> Result<()> {
    let cache = Cache::global();
    match args.action {
        Action::List => list(&cache, context),
        Action::Prune { max_size } => prune(&cache, max_size, context),
        Action::Export(args) => export(&cache, &args, context),
    }
}

fn total(entries: &[CacheEntry]) -> u64 {
    entries.iter().map(|entry| entry.bytes).sum()
}

fn size(bytes: u64) -> String {
    ByteSize(bytes).display().si().to_string()
}

fn list(cache: &Cache, context: &Context) -> Result<()> {
    #[derive(Serialize)]
    struct Listed {
        kind: &'static str,
        path: String,
        bytes: u64,
        /// Absent if the entry is damaged.
        label: Option<String>,
    }

    #[derive(Serialize)]
    struct Report {
        directory: Option<String>,
        bytes: u64,
        entries: Vec<Listed>,
    }

    let entries = cache.entries()?;
    let bytes = total(&entries);
    let listed = |entry: &CacheEntry| Listed {
        kind: entry.kind.name(),
        path: entry.path.display().to_string(),
        bytes: entry.bytes,
        label: entry.describe(),
    };
    let entries = entries.iter().map(listed).collect();
    let report = Report { directory: cache.directory().map(|path| path.display().to_string()), bytes, entries };
    context.report(&report, || {
        let row = |Listed { kind, bytes, label, .. }: &Listed| {
            [kind.to_string(), size(*bytes), label.as_deref().unwrap_or("(damaged)").into()]
        };
        let place = report.directory.as_deref().unwrap_or("memory");
        let summary = format!("{} entries, {}, in {place}", report.entries.len(), size(bytes));
        if report.entries.is_empty() {
            return summary;
        }
        format!("{}\n{summary}", output::table(&["kind", "size", "for"], report.entries.iter().map(row)))
    })
}

fn prune(cache: &Cache, limit: ByteSize, context: &Context) -> Result<()> {
    #[derive(Serialize)]
    struct Report {
        removed: usize,
        removed_bytes: u64,
        kept: usize,
        kept_bytes: u64,
    }

    let (removed, kept) = (cache.prune(limit.as_u64())?, cache.entries()?);
    let report =
        Report { removed: removed.len(), removed_bytes: total(&removed), kept: kept.len(), kept_bytes: total(&kept) };
    context.report(&report, || {
        let [gone, left] = [report.removed_bytes, report.kept_bytes].map(size);
        format!("removed {} entries ({gone}); {} stay ({left})", report.removed, report.kept)
    })
}

fn export(cache: &Cache, args: &Export, context: &Context) -> Result<()> {
    #[derive(Serialize)]
    struct Report {
        output: String,
        gpus: Vec<String>,
        variants: usize,
        measured_choices: usize,
        modelled_choices: usize,
        #[serde(flatten)]
        counts: CacheCounts,
    }

    context.expect_apart(&args.output, |file| args.workload.owns_file(file))?;
    if args.append && args.output.exists() {
        cache.follow_plans(Bundle::open(&args.output)?);
    }
    let mut bundle = Bundle::new();
    let mut devices = args.gpu.iter().map(Device::from_spec).collect::<Result<Vec<_>, _>>()?;
    if devices.is_empty() {
        devices.push(context.device()?.clone());
    } else {
        context.add_bundles(cache)?;
    }
    for gpu in devices.iter().map(Device::info) {
        let jobs = args.workload.jobs(gpu, false)?;
        output::note(format_args!("compiling for {}", gpu.name));
        bundle.add(cache, gpu, &jobs.iter().map(|job| &**job as &dyn Search).collect::<Vec<_>>())?;
    }
    if args.append {
        bundle = bundle.append_to(&args.output)?;
    } else {
        bundle.save(&args.output)?;
    }
    let report = Report {
        output: args.output.display().to_string(),
        gpus: devices.iter().map(|device| device.info().name.clone()).collect(),
        variants: bundle.variant_count(),
        measured_choices: bundle.choice_count(Basis::Measured),
        modelled_choices: bundle.choice_count(Basis::Modelled),
        counts: cache.counts(),
    };
    context.report(&report, || {
        let Report { variants, measured_choices, modelled_choices, .. } = report;
        let path = args.output.display();
        format!("{path}: {variants} variants; {measured_choices} tilings are measured and {modelled_choices} modelled")
    })
}
