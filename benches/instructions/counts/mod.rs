//! Counts for the untuned defaults of real models' layers. Each file gives some rows of one table.

mod balance;
mod blackwell;
mod compiling;
mod ends;
mod gguf;
mod launches;
mod narrow;
mod pipelining;
mod routing;
mod sampling;
mod spills;
mod traffic;
mod turning;
mod widths;

use crate::Result;

/// Each file's name and rows.
const COUNTS: &[(&str, Rows)] = &[
    ("balance", balance::rows),
    ("launches", launches::rows),
    ("traffic", traffic::rows),
    ("routing", routing::rows),
    ("sampling", sampling::rows),
    // Those below run `ptxas`.
    ("compiling", compiling::rows),
    ("ends", ends::rows),
    ("blackwell", blackwell::rows),
    ("gguf", gguf::rows),
    ("narrow", narrow::rows),
    ("pipelining", pipelining::rows),
    ("turning", turning::rows),
    ("spills", spills::rows),
    ("widths", widths::rows),
];

type Rows = fn() -> Result<Vec<Count>>;

/// One row.
pub struct Count {
    pub what: String,
    pub figure: f64,
    /// The largest figure that passes; infinite for one that is only shown.
    pub limit: f64,
    /// The case that the figure comes from, or how many there were.
    pub cases: String,
}

impl Count {
    /// The largest figure of `cases`, each of which comes with its description. `--each` lists them all.
    pub fn worst(what: impl Into<String>, limit: f64, cases: Vec<(f64, String)>) -> Result<Self> {
        if crate::has_flag("--each") {
            cases.iter().for_each(|(figure, case)| eprintln!("{figure:.2} {case}"));
        }
        let count = cases.len();
        let (figure, case) = cases.into_iter().max_by(|a, b| a.0.total_cmp(&b.0)).ok_or("a count has no cases")?;
        Ok(Self { what: what.into(), figure, limit, cases: format!("Worst of {count}: {case}") })
    }
}

pub fn names() -> impl Iterator<Item = &'static str> {
    COUNTS.iter().map(|&(name, _)| name)
}

/// Prints the table, and says whether every count is within its limit.
pub fn table(is_wanted: impl Fn(&str) -> bool) -> Result<bool> {
    println!("\n| Count, for untuned defaults | Figure | Limit | Cases | Check |\n{}|", "|---".repeat(5));
    let mut met = true;
    for (_, rows) in COUNTS.iter().filter(|(name, _)| is_wanted(name)) {
        for Count { what, figure, limit, cases } in rows()? {
            let rounded = (figure * 100.0).round() / 100.0;
            let (most, verdict) = match limit.is_finite() {
                true => (limit.to_string(), if figure <= limit { "ok" } else { "missed" }),
                false => ("None".into(), "not held"),
            };
            println!("| {what} | {rounded} | {most} | {cases} | {verdict} |");
            met &= figure <= limit;
        }
    }
    Ok(met)
}
