//! Choosing tilings: by the cost model until a problem has been tuned, and by measurement after.
//!
//! A [`Search`] lists the candidates of one [`Problem`], which is enough to [choose](crate::Cache::choose) among them
//! and to put the choice in a [`Bundle`](crate::Bundle). A [`Tunable`] can also run them, so that a [`Tuner`] can check
//! and time each. A kernel's `tuning` function gives one for any `#[quant_kernel]`.

mod choose;
mod expected;
mod flush;
mod kernel;
#[cfg(feature = "terminal")]
mod plot;
mod ranking;
mod record;
mod report;
mod rows;
#[cfg(feature = "terminal")]
mod table;
mod timer;
mod tuner;

use std::ops::RangeInclusive;

use bittile_compiler::Tiling;
pub use choose::first_that_fits;
pub use expected::Expected;
#[doc(hidden)]
pub use flush::CacheFlush;
pub use kernel::KernelTuning;
pub(crate) use ranking::KernelSearch;
pub use record::{Basis, Trial, Verdict};
pub(crate) use record::{Record, code_of};
pub use report::{Outcome, Report, Winner};
pub use rows::RowRange;
pub(crate) use rows::Span;
#[doc(hidden)]
pub use timer::time_each;
pub use tuner::{Progress, Tuner};

use crate::cache::key;
#[doc(hidden)]
pub use crate::cache::{Helpers, PlanRecord};
use crate::kernel::Identity;
use crate::{Device, Family, Result, Stream};

/// What a tiling is chosen for: a kernel, its specs (so the scheme and the shape) and a range of M.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Problem {
    pub(crate) kernel: Identity,
    /// Its stored key, apart from M.
    pub(crate) subject: String,
    /// The values of M that its kernels serve.
    pub(crate) span: Span,
    pub(crate) plans: Vec<PlanRecord>,
    pub(crate) label: String,
    pub(crate) rows: RowRange,
}

impl Problem {
    /// `mode` tells apart searches of one family that must not share a result; it may be empty. `label` names the
    /// problem in reports, and is no part of its identity.
    pub fn new(family: &Family, mode: &str, rows: RowRange, label: impl Into<String>) -> Result<Self> {
        Ok(Self {
            kernel: family.kernel(),
            subject: key::subject(&family.key()?, mode),
            span: rows.rows().into(),
            plans: Vec::new(),
            label: label.into(),
            rows,
        })
    }

    /// For kernels that serve other values of M than the range in reports.
    #[doc(hidden)]
    #[must_use]
    pub fn serving(self, rows: RangeInclusive<usize>) -> Self {
        Self { span: rows.into(), ..self }
    }

    /// Has a bundle keep the decisions from which its kernels follow.
    #[doc(hidden)]
    #[must_use]
    pub fn planned(self, plans: Vec<PlanRecord>) -> Self {
        Self { plans, ..self }
    }

    /// Equal for problems that share a result.
    pub(crate) fn key(&self) -> (String, Span) {
        (self.subject.clone(), self.span)
    }
}

/// The candidates of one problem on one GPU.
pub trait Search: Sync {
    /// The problem.
    fn problem(&self) -> Result<Problem>;

    /// The tilings worth trying, from the fastest by the cost model. The first that fits is the untuned default.
    fn candidates(&self) -> Vec<Tiling>;

    /// Every variant that a call with `tiling` launches.
    fn variants(&self, tiling: Tiling) -> Vec<(Family, Tiling)>;

    /// The searches of the same call for weights whose values ask for other kernels. A bundle holds those too.
    #[doc(hidden)]
    fn for_other_values(&self) -> Vec<Box<dyn Search>> {
        Vec::new()
    }

    /// Whether a stored winner can still be run. It may come from other rules, or from another range of M.
    #[doc(hidden)]
    fn admits(&self, _tiling: Tiling) -> bool {
        true
    }
}

/// A search whose candidates can be run.
pub trait Tunable: Search {
    /// The size of the call that is timed.
    fn size(&self) -> Size;

    /// The [`CostModel`](crate::CostModel)'s figure for that call, if it has one.
    fn modelled_cycles(&self, tiling: Tiling) -> Option<f64>;

    /// Variants of the fastest candidate that only a timing can judge, such as its use of L2. A GPU tries them last.
    fn refinements(&self, _fastest: Tiling) -> Vec<Tiling> {
        Vec::new()
    }

    /// Names the way in which answers are checked. Candidates that passed under another name are tried again.
    fn checks(&self) -> String {
        String::new()
    }

    /// Makes the inputs, and buffers of its own for the outputs. On the simulator it should reduce the shapes.
    fn bench(&self, device: &Device) -> Result<Box<dyn Bench + '_>>;
}

/// The buffers on which candidates run.
pub trait Bench {
    /// Switches to `tiling`, and runs it once on freshly poisoned outputs. Gives what is wrong with the answer, if
    /// anything is.
    fn check(&mut self, stream: &Stream, tiling: Tiling) -> Result<Option<String>>;

    /// Queues another call with the tiling last checked, without allocating or waiting.
    fn launch(&mut self, stream: &Stream) -> Result<()>;
}

/// How much one call does, for turning its time into rates.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Size {
    /// M.
    pub rows: usize,
    /// The bytes of its inputs and outputs.
    pub bytes: f64,
    /// Twice its multiply-adds.
    pub flops: f64,
}

impl Size {
    /// A call with these amounts.
    pub fn new(rows: usize, bytes: f64, flops: f64) -> Self {
        Self { rows, bytes, flops }
    }
}
