//! The file of timings: JSON Lines, so that whatever was written before a crash can be read.
//!
//! Each process that adds to it writes a [`Header`], and then a [`Row`] for each arm.

use bittile::{Device, DeviceInfo, Result, Tiling};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::bench::Timing;
use crate::invalid;
use crate::subject::{Subject, is_rehearsal};

/// It changes only when a key is removed or changes its meaning.
const VERSION: u64 = 1;

/// Where times come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Basis {
    /// A GPU.
    Measured,
    /// The test driver, whose times are planted.
    Rehearsal,
}

/// What the rows after it were timed on.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Header {
    version: u64,
    /// The release that wrote them.
    pub bittile: String,
    /// Whether they mean anything.
    pub basis: Basis,
    /// The GPU.
    pub gpu: DeviceInfo,
}

impl Header {
    /// For timings on `device`.
    pub fn new(device: &Device) -> Self {
        let basis = if is_rehearsal(device) { Basis::Rehearsal } else { Basis::Measured };
        Self { version: VERSION, bittile: env!("CARGO_PKG_VERSION").into(), basis, gpu: device.info().clone() }
    }
}

/// One arm of one comparison.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Row {
    /// What is being decided.
    pub question: String,
    /// The alternative.
    pub arm: String,
    /// Whether its kernels were changed after they were compiled.
    pub edited: bool,
    /// The call.
    #[serde(flatten)]
    pub subject: Subject,
    /// What came of it.
    #[serde(flatten)]
    pub verdict: Verdict,
}

/// How an arm ended.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "status", rename_all = "lowercase")]
pub enum Verdict {
    /// Its answer was right.
    Ok {
        /// The tiling of a layer's GEMM.
        tile: Option<Tiling>,
        /// The time of one call.
        microseconds: Timing,
    },
    /// This GPU has no such alternative.
    Skipped {
        /// Why.
        reason: String,
    },
    /// It gave a wrong answer or none.
    Failed {
        /// How.
        reason: String,
    },
}

/// A file of timings from one model of GPU.
#[derive(Clone, Debug)]
pub struct Report {
    /// The first header.
    pub header: Header,
    /// Every row.
    pub rows: Vec<Row>,
}

impl Report {
    /// Reads the file's text. A line that was cut short, as by a killed process, is left out.
    pub fn parse(text: &str) -> Result<Self> {
        let mut report: Option<Self> = None;
        for (line, number) in text.lines().zip(1..) {
            let refuse = |reason: String| invalid(format!("line {number}: {reason}"));
            let unreadable = |error: serde_json::Error| refuse(error.to_string());
            let value: Value = match serde_json::from_str(line) {
                Err(error) if error.is_eof() => continue,
                parsed => parsed.map_err(unreadable)?,
            };
            match (value.get("version"), &mut report) {
                (None, Some(report)) => report.rows.push(serde_json::from_value(value).map_err(unreadable)?),
                (None, None) => return Err(refuse("a file of timings starts with its version and GPU".into())),
                (Some(version), _) if version != VERSION => {
                    return Err(refuse(format!("it has version {version}, and this release reads version {VERSION}")));
                }
                (Some(_), _) => {
                    let header: Header = serde_json::from_value(value).map_err(unreadable)?;
                    let name = header.gpu.name.clone();
                    let first = &report.get_or_insert(Self { header, rows: Vec::new() }).header.gpu.name;
                    if *first != name {
                        return Err(refuse(format!("timings of {name} follow those of {first}")));
                    }
                }
            }
        }
        report.ok_or_else(|| invalid("it holds no timings"))
    }
}
