//! What a replay gave: the verdict, and the buffers as the kernel left them.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;

use bittile::{Device, DeviceSpec, Hazard, Result};
use safetensors::tensor::TensorView;
use serde::Serialize;

use super::launch_file::{CheckSpec, LaunchFile};

/// A tensor as the data file has it, which may be in a type that only carries the bits.
#[derive(Debug)]
pub(super) struct Stored {
    pub dtype: safetensors::Dtype,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

/// The result of [`Case::run`](super::Case::run).
#[derive(Debug)]
pub struct Outcome {
    /// The verdict.
    pub report: Report,
    pub(super) buffers: BTreeMap<String, Stored>,
}

impl Outcome {
    /// Writes every buffer under its name, in the type and shape that it has in the case's data file.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let serialize = || {
            let views = self.buffers.iter().map(|(name, Stored { dtype, shape, bytes })| {
                TensorView::new(*dtype, shape.clone(), bytes).map(|view| (name, view))
            });
            safetensors::serialize(views.collect::<Result<Vec<_>, _>>()?, None)
        };
        let path = path.as_ref();
        let bytes = serialize().map_err(|error| super::in_file(path.to_owned(), error))?;
        bittile_formats::replace_file(path, |mut file| file.write_all(&bytes))
            .map_err(|error| super::in_file(path.to_owned(), error))
    }
}

/// Whether a case gave its expected values without breaking a rule.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// The case's name.
    pub case: String,
    /// Where it ran.
    pub device: DeviceSpec,
    /// Whether every check holds and [`hazards`](Self::hazards) is empty.
    pub passed: bool,
    /// One entry for each compared buffer.
    pub checks: Vec<Check>,
    /// The hazards that the case does not own up to.
    pub hazards: Vec<Hazard>,
    /// The hazards of the kinds that the case lists under `deviations`.
    pub deviations: Vec<Hazard>,
}

impl Report {
    pub(super) fn new(launch: &LaunchFile, device: &Device, checks: Vec<Check>, found: Vec<Hazard>) -> Self {
        let listed = |hazard: &Hazard| launch.deviations.iter().any(|kind| kind == hazard.kind);
        let (deviations, hazards): (Vec<_>, Vec<_>) = found.into_iter().partition(listed);
        let passed = hazards.is_empty() && checks.iter().all(|check| check.mismatches == 0);
        Self { case: launch.case.clone(), device: device.info().spec.clone(), passed, checks, hazards, deviations }
    }
}

/// One buffer against its expected values.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Check {
    /// The buffer's name.
    pub buffer: String,
    /// How many elements it has.
    pub elements: usize,
    /// How many are outside the case's tolerance. A NaN always is.
    pub mismatches: usize,
    /// The first of those.
    pub first_mismatch: Option<Mismatch>,
}

/// A wrong element.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct Mismatch {
    /// Its row-major index.
    pub index: usize,
    /// What the kernel gave.
    pub got: f64,
    /// What the case expects.
    pub expected: f64,
}

impl Check {
    pub(super) fn new(spec: &CheckSpec, got: &[f64], expected: &[f64]) -> Self {
        let close = |Mismatch { got, expected, .. }: &Mismatch| {
            got == expected
                || (expected.is_finite() && (got - expected).abs() <= spec.atol + spec.rtol * expected.abs())
        };
        let pairs =
            got.iter().zip(expected).enumerate().map(|(index, (&got, &expected))| Mismatch { index, got, expected });
        let mut wrong = pairs.filter(|pair| !close(pair)).peekable();
        let first_mismatch = wrong.peek().copied();
        Self { buffer: spec.buffer.clone(), elements: got.len(), mismatches: wrong.count(), first_mismatch }
    }
}
