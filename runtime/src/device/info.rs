//! What a device is and how much it holds, as plain data.

use std::fmt;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::DeviceSpec;
use crate::Cache;

/// A `major.minor` version: of PTX, of the CUDA driver, or a compute capability.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Version {
    /// The number before the dot.
    pub major: u32,
    /// The number after the dot.
    pub minor: u32,
}

impl Version {
    /// The version `major.minor`.
    pub const fn new(major: u32, minor: u32) -> Self {
        Self { major, minor }
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}

impl Serialize for Version {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Version {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        let parse = |(major, minor): (&str, &str)| Some(Self::new(major.parse().ok()?, minor.parse().ok()?));
        text.split_once('.').and_then(parse).ok_or_else(|| D::Error::custom(format!("{text:?} is no version")))
    }
}

/// The model and limits of a [`Device`](super::Device).
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The name that opens this device.
    #[serde(rename = "device")]
    pub spec: DeviceSpec,
    /// The GPU's model.
    pub name: String,
    /// 9.0 for sm_90.
    pub compute_capability: Version,
    /// The number of streaming multiprocessors.
    pub sm_count: u32,
    /// The most shared memory that one block can have, in bytes.
    pub shared_bytes_per_block: u32,
    /// The shared memory of one multiprocessor, in bytes.
    pub shared_bytes_per_sm: u32,
    /// The size of the GPU's memory, in bytes.
    pub memory_bytes: u64,
    /// The newest CUDA version that the driver supports. The simulator has no driver.
    pub driver_version: Option<Version>,
    /// The newest PTX version that the device loads.
    pub max_ptx_version: Version,
    /// Layers are planned from this info alone, and have to follow the plans of loaded bundles.
    #[serde(skip)]
    pub(crate) cache: CacheSlot,
}

/// A device's cache, which is the global one until it is set. Clones share it.
#[derive(Clone, Debug, Default)]
pub(crate) struct CacheSlot(Arc<AssertUnwindSafe<parking_lot::Mutex<Option<Cache>>>>);

impl CacheSlot {
    pub fn get(&self) -> Cache {
        self.0.lock().get_or_insert_with(Cache::global).clone()
    }

    pub fn set(&self, cache: Cache) {
        *self.0.lock() = Some(cache);
    }
}

impl DeviceInfo {
    /// The compute capability as PTX writes it: 90 for sm_90.
    pub fn sm(&self) -> u32 {
        self.compute_capability.major * 10 + self.compute_capability.minor
    }
}
