//! The kernels that a layer has compiled, by the kind of call that they serve.

use std::fmt;
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard};

use bittile::lang::MatrixSpec;
use bittile::{Error, Result};

/// What one call's kernels are specialised on, besides the layer.
pub(crate) trait Call: Copy + PartialEq + fmt::Display {
    /// The input's values and the output. Kernels for these also take better aligned ones.
    fn ends(&mut self) -> [&mut MatrixSpec; 2];

    /// Whether this call's kernels also run `given`.
    fn takes(mut self, mut given: Self) -> bool {
        self.ends().into_iter().zip(given.ends()).for_each(|(own, given)| given.align = given.align.min(own.align));
        self == given
    }
}

/// Whether a kernel for matrices like `prepared` also takes one like `given`.
pub(crate) fn serves(prepared: MatrixSpec, given: MatrixSpec) -> bool {
    (prepared.dtype, prepared.cols) == (given.dtype, given.cols) && prepared.align <= given.align
}

#[derive(Debug)]
pub(crate) struct PreparedCalls<C, K>(Arc<RwLock<Vec<(C, K)>>>);

impl<C: Call, K> PreparedCalls<C, K> {
    pub fn new() -> Self {
        Self(Arc::default())
    }

    /// The same list, for a layer of the same plan.
    pub fn shared(&self) -> Self {
        Self(self.0.clone())
    }

    pub fn all(&self) -> RwLockReadGuard<'_, Vec<(C, K)>> {
        self.0.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// Nothing is locked during `build`, so calls compile side by side and launches go on.
    pub fn prepare(&self, call: Option<C>, build: impl FnOnce(C) -> Result<K>) -> Result<()> {
        if let Some(call) = call.filter(|call| !self.all().iter().any(|(own, _)| own == call)) {
            let kernels = build(call)?;
            self.0.write().unwrap_or_else(PoisonError::into_inner).push((call, kernels));
        }
        Ok(())
    }

    /// The largest `bytes` of any.
    pub fn most(&self, bytes: impl Fn(&C, &K) -> usize) -> usize {
        self.all().iter().map(|(call, kernels)| bytes(call, kernels)).max().unwrap_or(0)
    }

    /// Gives `launch` the best aligned kernels that serve `call`.
    pub fn launch(&self, call: C, launch: impl FnOnce(&K) -> Result<()>) -> Result<()> {
        self.launch_any(call, |own| own.takes(call), launch)
    }

    /// The same among those that `suit`, for a launch that needs only some of a call's kernels.
    pub fn launch_any(&self, call: C, suit: impl Fn(&C) -> bool, launch: impl FnOnce(&K) -> Result<()>) -> Result<()> {
        let all = self.all();
        let alignments = |mut own: C| own.ends().map(|spec| spec.align);
        let best = all.iter().filter(|(own, _)| suit(own)).max_by_key(|(own, _)| alignments(*own));
        launch(&best.ok_or_else(|| Error::NotPrepared { call: call.to_string() })?.1)
    }
}
