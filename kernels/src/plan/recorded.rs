//! Plans as bundles keep them. A layer that a loaded bundle holds is planned as it was when the bundle was made.

use bittile::tune::PlanRecord;
use bittile::{DeviceInfo, Result};
use bittile_formats::{DType, PackedLayout, ScaleLayout, Scheme};
use serde::{Deserialize, Serialize};

use super::{InputPlan, Plan, first_release};
use crate::{invalid, keys};

/// What a planner decided. A field that is added later defaults to what plans without it did, and is not written then.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Decisions {
    pub operand: DType,
    /// The version of the weights' layout.
    pub packing: u32,
    pub block_scaled: bool,
    pub input: Option<InputForm>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub packs_by_values: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub nibbles: bool,
}

/// An [`InputPlan`] without its scheme.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct InputForm {
    pub values: DType,
    pub group: Option<u32>,
    pub layout: Option<ScaleLayout>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub packs_e4m3: bool,
}

impl Plan {
    /// The plan of a layer of N x K: a loaded bundle's if there is one, and else today's.
    pub(crate) fn for_layer(scheme: Scheme, gpu: &DeviceInfo, shape: [usize; 2]) -> Result<Self> {
        Self::recorded(scheme, gpu, shape)?.map_or_else(|| Self::for_width(scheme, gpu, shape[1]), Ok)
    }

    fn recorded(scheme: Scheme, gpu: &DeviceInfo, shape: [usize; 2]) -> Result<Option<Self>> {
        scheme.validate()?;
        let name = keys::layer_plan(scheme, shape);
        let Some(decisions) = gpu.recorded_plan(&name)?.or_else(|| unrecorded(scheme, gpu, shape)) else {
            return Ok(None);
        };
        let Decisions { operand, packing, block_scaled, input, packs_by_values, nibbles } = decisions;
        if packing != PackedLayout::VERSION {
            return Err(invalid(format!(
                "a bundle's kernels for {name} read weight layout {packing}, which this release does not pack; export \
                 the bundle again"
            )));
        }
        let input = scheme.input.zip(input);
        let input = input.map(|(scheme, InputForm { values, group, layout, packs_e4m3 })| InputPlan {
            scheme,
            values,
            group,
            layout,
            packs_e4m3,
        });
        Ok(Some(Self { scheme, target: gpu.target()?, operand, block_scaled, input, packs_by_values, nibbles }))
    }

    /// Whether a loaded bundle of release 0.1 holds such a layer.
    pub(crate) fn is_from_first_release(&self, gpu: &DeviceInfo, shape: [usize; 2]) -> bool {
        unrecorded(self.scheme, gpu, shape).is_some()
    }

    fn decisions(&self) -> Decisions {
        let Self { scheme: _, target: _, operand, block_scaled, input, packs_by_values, nibbles } = *self;
        let input = input.map(|InputPlan { scheme: _, values, group, layout, packs_e4m3 }| InputForm {
            values,
            group,
            layout,
            packs_e4m3,
        });
        Decisions { operand, packing: PackedLayout::VERSION, block_scaled, input, packs_by_values, nibbles }
    }

    /// What a bundle keeps of this plan for a layer of N x K.
    pub(crate) fn record(&self, shape: [usize; 2]) -> PlanRecord {
        let record = PlanRecord::new(self.target, &keys::layer_plan(self.scheme, shape), &self.decisions());
        let first = first_release::plan(&self.scheme, self.target.capability(), shape[1]);
        match first.filter(|&first| first != self.decisions()) {
            Some(first) => record.displacing(self.target, self.scheme.weights.code, first.operand, shape[0] as u32),
            None => record,
        }
    }
}

/// What release 0.1 decided, if a loaded bundle has its kernels for such weights.
fn unrecorded(scheme: Scheme, gpu: &DeviceInfo, [n, k]: [usize; 2]) -> Option<Decisions> {
    let held = |first: &Decisions| gpu.holds_unplanned(scheme.weights.code, first.operand, n as u32);
    first_release::plan(&scheme, gpu.target().ok()?.capability(), k).filter(held)
}

#[cfg(all(test, feature = "sim"))]
mod tests {
    use bittile::{Bundle, Cache, Device};

    use super::*;

    /// Today's planner is not asked at all, so it is free to change.
    #[test]
    fn a_bundle_of_the_first_release_decides_the_plan_of_its_own_layers() {
        let device = Device::open("sim:b200").unwrap();
        device.set_cache(Cache::in_memory());
        let scheme: Scheme = "w=e4m3:b128x128:f32,a=e4m3:g128:ue8m0,out=bf16".parse().unwrap();
        let recorded = |shape| Plan::recorded(scheme, device.info(), shape).unwrap();
        assert_eq!(recorded([136, 320]), None);
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/data/release-0.1/b200.bundle");
        device.cache().add_bundle(Bundle::open(path).unwrap());
        let input = Some(InputForm { values: DType::Bf16, group: Some(128), layout: None, packs_e4m3: false });
        let widened = Decisions {
            operand: DType::Bf16,
            packing: 1,
            block_scaled: false,
            input,
            packs_by_values: false,
            nibbles: false,
        };
        assert_eq!(recorded([136, 320]).unwrap().decisions(), widened);
        assert_eq!(recorded([4096, 320]), None);
    }
}
