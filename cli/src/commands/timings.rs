//! `bittile timings`.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, ensure};
use bittile_tools::timings::{Basis, Comparison, Header, Report, Row, Timer, Verdict};
use serde::Serialize;

use super::steps::{Status, Steps};
use crate::context::Context;
use crate::output::table;

/// Time the alternatives of design choices side by side on a GPU, the most valuable first
///
/// Every answer is checked, and each timing is written as soon as it is taken.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  bittile timings --output timings.jsonl --only 'dependent launch'")]
pub struct Args {
    /// The file of timings; one that is there already is added to
    #[arg(long, value_name = "FILE")]
    output: PathBuf,
    #[command(flatten)]
    steps: Steps,
}

#[derive(Serialize)]
struct Summary {
    basis: Basis,
    rows: Vec<Row>,
}

pub fn run(args: Args, context: &Context) -> Result<()> {
    let comparisons = args.steps.select(Comparison::all(), Comparison::to_string)?;
    let device = context.device()?;
    let timer = Timer::new(device)?;
    let header = Header::new(device);
    let cannot_write = || format!("cannot add to {}", args.output.display());
    let mut file = open(&args.output, &header).with_context(cannot_write)?;

    let mut summary = Summary { basis: header.basis, rows: Vec::new() };
    let tally = args.steps.run(device, &comparisons, |comparison| {
        let first = summary.rows.len();
        let mut written = Ok(());
        let compared = timer.compare(comparison, |row| {
            if written.is_ok() {
                written = append(&mut file, &row);
            }
            summary.rows.push(row);
        });
        written.with_context(cannot_write)?;
        Ok(compared.map_or_else(|error| (Status::Failed, error.to_string()), |()| outcome(&summary.rows[first..])))
    })?;
    context.report(&summary, || summary.describe())?;
    tally.into_result()
}

/// Refuses a file that holds anything but timings of the same model of GPU.
fn open(path: &Path, header: &Header) -> Result<File> {
    let mut file = File::options().read(true).append(true).create(true).open(path)?;
    if file.metadata()?.len() > 0 {
        let text = io::read_to_string(&file)?;
        let earlier = Report::parse(&text)?.header.gpu.name;
        ensure!(earlier == header.gpu.name, "it holds timings of {earlier}");
        if !text.ends_with('\n') {
            file.write_all(b"\n")?;
        }
    }
    append(&mut file, header)?;
    Ok(file)
}

fn append(file: &mut File, line: &impl Serialize) -> io::Result<()> {
    file.write_all((serde_json::to_string(line)? + "\n").as_bytes())
}

fn outcome(rows: &[Row]) -> (Status, String) {
    let any = |is: fn(&Verdict) -> bool| rows.iter().any(|row| is(&row.verdict));
    let status = if any(|verdict| matches!(verdict, Verdict::Failed { .. })) {
        Status::Failed
    } else if any(|verdict| matches!(verdict, Verdict::Ok { .. })) {
        Status::Ok
    } else {
        Status::Skipped
    };
    (status, rows.iter().map(|row| format!("{} {}", row.arm, result(row))).collect::<Vec<_>>().join("; "))
}

fn result(row: &Row) -> String {
    match &row.verdict {
        Verdict::Ok { microseconds, .. } => format!("{:.1} µs", microseconds.median),
        Verdict::Skipped { reason } => format!("skipped: {reason}"),
        Verdict::Failed { reason } => format!("FAILED: {reason}"),
    }
}

impl Summary {
    fn describe(&self) -> String {
        let line = |row: &Row| {
            let tiling =
                if let Verdict::Ok { tile: Some(tile), .. } = row.verdict { tile.to_string() } else { String::new() };
            [row.question.clone(), row.subject.to_string(), row.arm.clone(), tiling, result(row)]
        };
        let rows = table(&["question", "call", "arm", "tiling", "time"], self.rows.iter().map(line));
        format!("{}{rows}", super::fit::rehearsal_warning(self.basis))
    }
}
