//! A kernel specialised on its arguments, before a tiling is chosen.

use std::any::TypeId;
use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use bittile_compiler::{Diagnostic, Target, Tiling, Traced};
use bittile_formats::PackedLayout;
use parking_lot::Mutex;

use super::expansion::Space;
use super::{Argument, Slot, Spec, Variant};
use crate::cache::key;
use crate::tune::{KernelSearch, KernelTuning};
use crate::{Device, DeviceInfo, Error, Result};

/// All variants of one kernel for one set of specs. A kernel's `family` function makes it. Clones share it.
#[derive(Clone)]
pub struct Family(Arc<Specialized>);

/// Which `#[quant_kernel]` a family belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Identity {
    /// The attribute's `id`.
    pub given_id: Option<&'static str>,
    /// The module and the name of the function.
    pub path: &'static str,
    /// The name alone.
    pub name: &'static str,
    /// Its file and line, for messages.
    pub site: &'static str,
    /// Tells it from every other kernel, but only within one program.
    pub rust_type: TypeId,
}

impl Identity {
    /// Its name in stored keys.
    pub(crate) fn id(&self) -> &'static str {
        self.given_id.unwrap_or(self.path)
    }
}

struct Specialized {
    kernel: Identity,
    slots: Vec<Slot>,
    space: Space,
    body: Box<dyn Fn(Tiling) + Send + Sync>,
}

impl Family {
    pub(super) fn new(
        kernel: Identity,
        slots: Vec<Slot>,
        space: Space,
        body: impl Fn(Tiling) + Send + Sync + 'static,
    ) -> Self {
        Self(Arc::new(Specialized { kernel, slots, space, body: Box::new(body) }))
    }

    /// The name of the kernel's function.
    pub fn name(&self) -> &'static str {
        self.0.kernel.name
    }

    pub(crate) fn kernel(&self) -> Identity {
        self.0.kernel
    }

    /// Every combination of the values in the attribute's `tune(..)`.
    pub fn space(&self) -> Vec<Tiling> {
        self.0.space.tilings()
    }

    /// The tile IR of one variant.
    pub fn trace(&self, target: Target, tiling: Tiling) -> Result<Traced> {
        if let Some((name, _)) = tiling.parameters().find(|(name, _)| !self.0.space.has_parameter(name)) {
            return Err(
                Diagnostic::new(format!("the tiling sets {name:?}, which `{}` does not tune", self.name())).into()
            );
        }
        let traced = bittile_compiler::trace(self.name(), target, tiling, || (self.0.body)(tiling))?;
        traced.warnings().iter().for_each(warn_once);
        Ok(traced)
    }

    /// Compiles one variant and loads it, through the device's [`Cache`](crate::Cache).
    pub fn build(&self, device: &Device, tiling: Tiling) -> Result<Variant> {
        device.cache().load(device, self, tiling)
    }

    /// The variant for arguments like these: the tuned one if there is one, and else the cost model's pick.
    pub fn prepare(&self, device: &Device, arguments: &[Argument]) -> Result<Variant> {
        let search = KernelSearch::new(device.info(), self, arguments)?;
        device.cache().choose(device.info(), &search, |tiling| self.build(device, tiling))
    }

    /// A call with these arguments, for a [`Tuner`](crate::tune::Tuner).
    pub fn tuning(&self, device: &Device, arguments: &[Argument]) -> Result<KernelTuning> {
        Ok(KernelTuning::new(KernelSearch::new(device.info(), self, arguments)?, arguments))
    }

    pub(crate) fn argument_slots(&self) -> impl Iterator<Item = &Slot> {
        self.slots().iter().filter(|slot| slot.takes_argument())
    }

    pub(crate) fn slots(&self) -> &[Slot] {
        &self.0.slots
    }

    /// Its name with the type and shape of its first weights, or else the width of its first matrix, for listings.
    pub(crate) fn label(&self) -> String {
        let specs = || self.slots().iter().map(|slot| &slot.spec);
        let weights = specs().find_map(|spec| match spec {
            Spec::Weights(w) if w.experts > 1 => Some(format!(" {} {}x{}x{}", w.layout.code, w.experts, w.n, w.k)),
            Spec::Weights(w) => Some(format!(" {} {}x{}", w.layout.code, w.n, w.k)),
            _ => None,
        });
        let matrix = specs().find_map(|spec| match spec {
            Spec::Matrix(x) => Some(format!(" {} Mx{}", x.dtype, x.cols)),
            _ => None,
        });
        format!("{}{}", self.name(), weights.or(matrix).unwrap_or_default())
    }

    /// Names the family without its code, for what must outlive a compiler: tuning results and bundles.
    pub(crate) fn key(&self) -> Result<String> {
        for slot in self.slots() {
            if let Spec::Value(Err(cause)) = &slot.spec {
                return Err(Error::invalid(format!(
                    "`{}` of `{}` cannot be serialised: {cause}",
                    slot.name,
                    self.name()
                )));
            }
        }
        let parameters = self.slots().iter().map(|slot| (&slot.spec, slot.writable));
        Ok(key::family(self.kernel().id(), parameters, PackedLayout::VERSION))
    }
}

/// A warning may be of a wrong answer, so it reaches a program that has no logger too.
pub(crate) fn warn_once(warning: &Diagnostic) {
    static GIVEN: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    if !GIVEN.lock().insert(warning.to_string()) {
        return;
    }
    if log::log_enabled!(log::Level::Warn) { log::warn!("{warning}") } else { eprintln!("warning: {warning}") }
}

impl fmt::Debug for Family {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Family").field(&self.name()).field(&self.slots()).finish()
    }
}

impl DeviceInfo {
    /// The architecture that kernels for this device are compiled for. That is its own, unless nothing may be compiled
    /// and the loaded [bundles](crate::Bundle) have only another's whose code it runs.
    pub fn target(&self) -> Result<Target> {
        let sm = self.code_sm();
        Ok(Target::new(sm / 10, sm % 10)?)
    }
}
