//! Picks the tiling that a problem runs with. It never runs or times anything.

use bittile_compiler::Tiling;

use super::{Basis, Search, code_of};
use crate::{Cache, DeviceInfo, Error, Refusal, Result};

/// How many tilings the compiler may refuse before a problem is given up.
pub(super) const ATTEMPTS: usize = 64;

impl Cache {
    /// Gives what `build` makes of the best tiling that is known for `search` on `gpu`.
    ///
    /// That is the fastest one measured on this GPU model, else a loaded bundle's, else the cost model's. Tilings that
    /// the compiler refuses are passed over, and so are those that tuning has found to be wrong.
    pub fn choose<K>(
        &self,
        gpu: &DeviceInfo,
        search: &dyn Search,
        mut build: impl FnMut(Tiling) -> Result<K>,
    ) -> Result<K> {
        let (problem, target) = (search.problem()?, gpu.target()?);
        let [measured, modelled] = [Basis::Measured, Basis::Modelled].map(|basis| self.known(gpu, &problem, basis));
        let fault = |tiling: Tiling| {
            let trials = [&measured, &modelled].into_iter().filter_map(|record| record.trial(tiling));
            let mut faulty = trials.filter(|trial| trial.verdict.fault().is_some());
            faulty.find(|trial| trial.code == code_of(search, target, tiling))?.verdict.fault()
        };
        let known =
            measured.ranking().into_iter().map(|(trial, _)| trial.tiling).chain(self.bundled_choice(gpu, &problem));
        for tiling in known
            .chain(self.earlier_default(gpu, &problem))
            .filter(|&tiling| search.admits(tiling) && fault(tiling).is_none())
        {
            match build(tiling) {
                Err(error @ (Error::Compile(_) | Error::MissingVariant { .. })) => {
                    log::debug!("passing over {tiling}: {error}")
                }
                result => return result,
            }
        }
        let (wrong, candidates): (Vec<_>, Vec<_>) =
            search.candidates().into_iter().partition(|&tiling| fault(tiling).is_some());
        match wrong.first().and_then(|&tiling| Some((tiling, fault(tiling)?))) {
            Some((tiling, reason)) if candidates.is_empty() => {
                Err(Error::invalid(format!("tuning found every tiling of {} wrong; {tiling}: {reason}", problem.label)))
            }
            _ => {
                let (tiling, built) = first_that_fits(candidates, |tiling| Ok((tiling, build(tiling)?)))?;
                self.remember_default(gpu, &problem, tiling);
                Ok(built)
            }
        }
    }
}

/// What `build` makes of the first of `tilings` that the compiler accepts. If it accepts none, its first reason.
pub fn first_that_fits<K>(tilings: Vec<Tiling>, mut build: impl FnMut(Tiling) -> Result<K>) -> Result<K> {
    let (mut first, mut refused) = (None, Vec::new());
    for tiling in tilings {
        // What a block needs hardly depends on how K is cut across blocks.
        let block = (tiling.split(1).persistent(0), tiling.split > 1, tiling.persistent > 0, tiling.has_stream_k());
        if refused.len() == ATTEMPTS || refused.contains(&block) {
            continue;
        }
        match build(tiling) {
            Err(Error::Compile(reason)) => {
                log::debug!("passing over {tiling}: {reason}");
                first.get_or_insert(reason);
                refused.push(block);
            }
            result => return result,
        }
    }
    Err(first.map_or(Refusal::NoTiling.into(), Error::Compile))
}
