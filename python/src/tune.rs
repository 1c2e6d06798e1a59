//! The tuner, with the command's progress bar and table.

use std::collections::BTreeSet;
use std::num::NonZeroUsize;
use std::time::Duration;

use bittile_formats::Error;
use bittile_kernels::moe::MoeTuning;
use bittile_kernels::{FusedTuning, LinearOptions, LinearTuning, MoeOptions, RowRange};
use bittile_runtime::tune::Tunable;
use bittile_tools::tune::Command;
use pyo3::prelude::*;

use crate::blocks::MoeBlock;
use crate::device::Device;
use crate::fused::FusedLayer;
use crate::weights::{Checkpoint, Layer};
use crate::{Result, json, refusal};

#[derive(FromPyObject)]
pub enum Weights {
    Layer(Py<Layer>),
    Fused(Py<FusedLayer>),
    Block(Py<MoeBlock>),
}

/// A checkpoint's MoE blocks, and why bittile cannot run the others whole. Their experts are still ordinary layers.
#[pyfunction]
pub fn runnable_blocks(checkpoint: &Checkpoint) -> Result<(Vec<MoeBlock>, Vec<String>)> {
    let (mut blocks, mut refusals) = (Vec::new(), Vec::new());
    for name in checkpoint.0.moe_names() {
        match checkpoint.0.moe(&name) {
            Err(error) if matches!(error.cause(), Error::Unsupported(_)) => refusals.push(error.to_string()),
            block => blocks.push(MoeBlock(block?)),
        }
    }
    Ok((blocks, refusals))
}

/// The report as JSON and as text.
#[pyfunction]
pub fn tune(
    py: Python<'_>,
    device: &Device,
    weights: Vec<Weights>,
    m: Option<Vec<NonZeroUsize>>,
    batch_invariant: bool,
    budget: Option<f64>,
    candidates: Option<NonZeroUsize>,
) -> Result<(String, String)> {
    let ranges: BTreeSet<RowRange> =
        m.map_or_else(|| RowRange::all().collect(), |m| m.into_iter().map(|m| RowRange::of(m.get())).collect());
    let seconds = |budget| Duration::try_from_secs_f64(budget).map_err(|error| refusal(format!("the budget: {error}")));
    let mut command = Command::default();
    (command.budget, command.candidates) = (budget.map(seconds).transpose()?, candidates);

    let jobs_of = |weights: &Weights| {
        let (gpu, ranges) = (device.inner.info(), ranges.iter().copied());
        let options = LinearOptions::default().batch_invariant(batch_invariant);
        match weights {
            Weights::Layer(layer) => LinearTuning::new(gpu, &layer.get().0, options, ranges).map(boxed),
            Weights::Fused(fused) => FusedTuning::new(gpu, &fused.get().0, options, ranges).map(boxed),
            Weights::Block(block) => {
                let options = MoeOptions::default().batch_invariant(batch_invariant);
                MoeTuning::new(gpu, &block.get().0, options, ranges).map(boxed)
            }
        }
    };
    let report = py.detach(|| {
        let jobs = weights.iter().map(jobs_of).collect::<bittile_runtime::Result<Vec<_>>>()?;
        command.run(&device.inner, jobs.into_iter().flatten().collect())
    })?;
    Ok((json(&report)?, report.to_string()))
}

fn boxed(jobs: Vec<impl Tunable + 'static>) -> Vec<Box<dyn Tunable>> {
    jobs.into_iter().map(|job| Box::new(job) as _).collect()
}
