//! Compares two sets of weights by value, and reports every entry that differs.

use std::collections::HashSet;
use std::fmt;

use serde::Serialize;

use super::{Entry, Options, WeightSource};
use crate::Result;

/// How one entry differs.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(tag = "problem", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Problem {
    /// Some values are over the tolerance, or NaN.
    Values {
        /// The largest absolute difference; NaN if either side has one.
        max_error: f64,
        /// The mean absolute difference over all elements.
        mean_error: f64,
        /// How many elements failed.
        over_tolerance: usize,
        /// How many there are.
        elements: usize,
    },
    /// The shapes are not the same.
    Shape {
        /// The shape on the first side.
        first: Vec<usize>,
        /// The shape on the second.
        second: Vec<usize>,
    },
    /// The second side lacks the entry.
    OnlyInFirst,
    /// The first side lacks the entry.
    OnlyInSecond,
    /// One side could not be read.
    Unreadable {
        /// The error.
        reason: String,
    },
}

/// An entry that differs.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Difference {
    /// The entry's name.
    pub name: String,
    /// How it differs.
    #[serde(flatten)]
    pub problem: Problem,
}

/// The result of [`compare`]. It prints as a line for each failure and a summary.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Comparison {
    /// Whether no entry failed.
    pub success: bool,
    /// How many entries were held to the comparison.
    pub compared: usize,
    /// Those that differ.
    pub failures: Vec<Difference>,
    /// How many entries were skipped.
    pub skipped: usize,
    /// The skipped entries that differ. They do not fail the comparison.
    pub skipped_differences: Vec<Difference>,
    /// Skips that match nothing.
    pub warnings: Vec<String>,
}

/// Compares every entry of either side. NaN never passes, and neither does an entry that cannot be read.
pub fn compare(first: &dyn WeightSource, second: &dyn WeightSource, options: &Options) -> Comparison {
    let (first_names, second_names) = (first.names(), second.names());
    let (in_first, in_second): (HashSet<_>, HashSet<_>) = (first_names.iter().collect(), second_names.iter().collect());
    let extra = second_names.iter().filter(|name| !in_first.contains(name));
    let names: Vec<String> = first_names.iter().chain(extra).cloned().collect();
    let difference = |name: &String| {
        let values = || compare_entries(&first.entry(name)?, &second.entry(name)?, options.allow_quant_error);
        let problem = match (in_first.contains(name), in_second.contains(name)) {
            (true, true) => values().unwrap_or_else(|error| Some(Problem::Unreadable { reason: error.to_string() }))?,
            (true, false) => Problem::OnlyInFirst,
            (false, _) => Problem::OnlyInSecond,
        };
        Some(Difference { name: name.clone(), problem })
    };
    let (skipped_differences, failures): (Vec<_>, Vec<_>) =
        names.iter().filter_map(difference).partition(|difference| options.skips(&difference.name));
    let skipped = names.iter().filter(|name| options.skips(name)).count();
    let (success, warnings) = (failures.is_empty(), options.unmatched_skips(&names));
    Comparison { success, compared: names.len() - skipped, failures, skipped, skipped_differences, warnings }
}

#[derive(Clone, Copy, Default)]
struct Errors {
    max: f64,
    sum: f64,
    over: usize,
}

impl Errors {
    fn merge(self, other: Errors) -> Errors {
        // Unlike `f64::max`, this keeps a NaN.
        let max = if other.max > self.max || other.max.is_nan() { other.max } else { self.max };
        Errors { max, sum: self.sum + other.sum, over: self.over + other.over }
    }
}

fn compare_entries(a: &Entry, b: &Entry, allow_quant_error: bool) -> Result<Option<Problem>> {
    if a.shape() != b.shape() {
        return Ok(Some(Problem::Shape { first: a.shape(), second: b.shape() }));
    }
    let pieces = a.map_pieces(|piece| {
        let (left, right) = (a.values(piece.clone())?, b.values(piece.clone())?);
        if left == right {
            return Ok(Errors::default());
        }
        let mut tolerances = vec![0.0; piece.len()];
        if allow_quant_error {
            tolerances = a.steps(piece.clone())?.into_iter().zip(b.steps(piece)?).map(|(a, b)| a + b).collect();
        }
        let errors = left.into_iter().zip(right).zip(tolerances).map(|((a, b), tolerance)| {
            let error = if a == b { 0.0 } else { (a - b).abs() };
            Errors { max: error, sum: error, over: usize::from(!(error.is_finite() && error <= tolerance)) }
        });
        Ok(errors.fold(Errors::default(), Errors::merge))
    })?;
    let Errors { max, sum, over } = pieces.into_iter().fold(Errors::default(), Errors::merge);
    let elements = a.shape().iter().product();
    Ok((over > 0).then(|| Problem::Values {
        max_error: max,
        mean_error: sum / elements as f64,
        over_tolerance: over,
        elements,
    }))
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: ", self.name.escape_debug())?;
        match &self.problem {
            Problem::Values { max_error, mean_error, over_tolerance, elements } => write!(
                f,
                "{over_tolerance} of {elements} values over tolerance, max error {max_error:.3e}, mean error {mean_error:.3e}"
            ),
            Problem::Shape { first, second } => write!(f, "the shapes are {first:?} and {second:?}"),
            Problem::OnlyInFirst => f.write_str("only in the first"),
            Problem::OnlyInSecond => f.write_str("only in the second"),
            Problem::Unreadable { reason } => f.write_str(reason),
        }
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.failures.iter().try_for_each(|failure| writeln!(f, "{failure}"))?;
        match self.failures.len() {
            0 => write!(f, "all {} entries are equal", self.compared)?,
            failed => write!(f, "{failed} of {} entries differ", self.compared)?,
        }
        match (self.skipped, self.skipped_differences.len()) {
            (0, _) => Ok(()),
            (skipped, differing) => write!(f, "; {skipped} skipped, {differing} of them different"),
        }
    }
}
