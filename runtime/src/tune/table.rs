//! A report as text.

use std::fmt;

use comfy_table::Table;

use super::{Basis, Outcome, Report, Verdict};

/// A table of the winners, then each wrong candidate with its reason, then a summary.
impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let measured = self.basis == Basis::Measured;
        let figures = ["µs", "GB/s", "TFLOP/s", "gain"]
            .map(|name| if measured { name.into() } else { format!("modelled\n{name}") });
        let mut table = Table::new();
        table.load_style(comfy_table::presets::NOTHING);
        table.set_header(
            ["problem", "M", "winner"].map(String::from).into_iter().chain(figures).chain(["passed".into()]),
        );
        table.add_rows(self.results.iter().map(row));
        writeln!(f, "{}", table.trim_fmt())?;
        for outcome in &self.results {
            let refusals_matter = outcome.finished && outcome.winner.is_none();
            for trial in outcome.trials.iter().filter(|trial| !trial.outdated) {
                let reason = match &trial.verdict {
                    Verdict::Wrong { reason } | Verdict::Faulted { reason } => reason,
                    Verdict::DoesNotFit { reason } if refusals_matter => reason,
                    _ => continue,
                };
                writeln!(f, "rejected for {}, M = {}: {}: {reason}", outcome.label, outcome.m, trial.tiling)?;
            }
        }
        write!(
            f,
            "{}: {} variants compiled and {} cached, in {:.1} s.",
            self.gpu, self.compiled, self.cached, self.seconds
        )?;
        let agreements: Vec<f64> = self.results.iter().filter_map(|outcome| outcome.model_agreement).collect();
        if !agreements.is_empty() {
            let mean = agreements.iter().sum::<f64>() / agreements.len() as f64;
            write!(
                f,
                "\nThe cost model's order agrees with the measured one at {mean:.2} (Kendall's tau, from -1 to 1)."
            )?;
        }
        if !measured {
            f.write_str("\nThe simulator checked the answers. It measures no time: every figure here is modelled.")?;
        }
        if self.finished { Ok(()) } else { f.write_str("\nThe budget ran out; run the same command again to go on.") }
    }
}

fn row(outcome: &Outcome) -> [String; 8] {
    let winner = outcome.winner.as_ref();
    let figure =
        |value: Option<f64>, digits: usize, unit| value.map_or("-".into(), |value| format!("{value:.digits$}{unit}"));
    let current = || outcome.trials.iter().filter(|trial| !trial.outdated);
    [
        if outcome.uses > 1 { format!("{} (x{})", outcome.label, outcome.uses) } else { outcome.label.clone() },
        outcome.m.to_string(),
        winner.map_or("none".into(), |winner| winner.tiling.to_string()),
        figure(winner.and_then(|winner| winner.microseconds), 1, ""),
        figure(winner.and_then(|winner| winner.gb_per_s), 0, ""),
        figure(winner.and_then(|winner| winner.tflop_per_s), 1, ""),
        figure(winner.and_then(|winner| winner.gain), 2, "x"),
        format!("{} of {}", current().filter(|trial| trial.verdict.time().is_some()).count(), current().count()),
    ]
}
