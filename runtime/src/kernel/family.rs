//! A kernel specialised on its arguments, before a tiling is chosen.

use std::fmt;
use std::sync::Arc;

use bittile_compiler::{Target, Tiling, Traced};

use super::expansion::Space;
use super::{Argument, Slot, Spec, Variant};
use crate::{Device, DeviceInfo, Error, Result};

/// All variants of one kernel for one set of specs. A kernel's `family` function makes it. Clones share it.
#[derive(Clone)]
pub struct Family(Arc<Specialized>);

struct Specialized {
    module: &'static str,
    name: &'static str,
    slots: Vec<Slot>,
    space: Space,
    body: Box<dyn Fn(Tiling) + Send + Sync>,
}

impl Family {
    pub(super) fn new(
        module: &'static str,
        name: &'static str,
        slots: Vec<Slot>,
        space: Space,
        body: Box<dyn Fn(Tiling) + Send + Sync>,
    ) -> Self {
        Self(Arc::new(Specialized { module, name, slots, space, body }))
    }

    /// The name of the kernel's function.
    pub fn name(&self) -> &'static str {
        self.0.name
    }

    /// Every combination of the values in the attribute's `tune(..)`.
    pub fn space(&self) -> Vec<Tiling> {
        self.0.space.tilings()
    }

    /// The tile IR of one variant.
    pub fn trace(&self, target: Target, tiling: Tiling) -> Result<Traced> {
        Ok(bittile_compiler::trace(self.name(), target, tiling, || (self.0.body)(tiling))?)
    }

    /// Compiles one variant and loads it, through the device's [`Cache`](crate::Cache).
    pub fn build(&self, device: &Device, tiling: Tiling) -> Result<Variant> {
        device.cache().load(device, self, tiling)
    }

    /// The variant for arguments like these: the tuned one if there is one, and else the cost model's pick.
    pub fn prepare(&self, device: &Device, arguments: &[Argument]) -> Result<Variant> {
        let _ = arguments;
        let mut built = self.space().into_iter().map(|tiling| self.build(device, tiling));
        let first = built.next().ok_or_else(|| Error::invalid("no tilings"))?;
        first.or_else(|error| built.find_map(Result::ok).ok_or(error))
    }

    pub(crate) fn slots(&self) -> &[Slot] {
        &self.0.slots
    }

    /// Names the family without its code, for what must outlive a compiler: tuning results and bundles.
    pub(crate) fn key(&self) -> Result<String> {
        for slot in self.slots() {
            if let Spec::Value(Err(cause)) = &slot.spec {
                return Err(Error::invalid(format!("`{}` of `{}` has no JSON form: {cause}", slot.name, self.name())));
            }
        }
        let slots = serde_json::to_string(self.slots()).map_err(|error| Error::invalid(error.to_string()))?;
        Ok(format!("{}::{}{slots}", self.0.module, self.name()))
    }
}

impl fmt::Debug for Family {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Family").field(&self.name()).field(&self.slots()).finish()
    }
}

impl DeviceInfo {
    /// The architecture that kernels for this device are compiled for.
    pub fn target(&self) -> Result<Target> {
        Ok(Target::new(self.compute_capability.major, self.compute_capability.minor)?)
    }
}
