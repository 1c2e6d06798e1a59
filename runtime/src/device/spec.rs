//! The names of devices: `cuda`, `cuda:N` and `sim:G`.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::Error;

/// Which device to open.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DeviceSpec {
    /// The GPU with this number.
    Cuda(u32),
    /// The simulator, modelling the GPU of this name.
    Sim(String),
}

impl DeviceSpec {
    /// The GPUs that the simulator knows by name. It also takes `sm_75` to `sm_121`. Empty without the `sim` feature.
    pub fn simulated_gpus() -> Vec<&'static str> {
        crate::backend::simulated_gpus()
    }
}

impl FromStr for DeviceSpec {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let spec = match name.to_ascii_lowercase().as_str() {
            "cuda" => Some(Self::Cuda(0)),
            lower => match lower.split_once(':') {
                Some(("cuda", ordinal)) => ordinal.parse().ok().map(Self::Cuda),
                Some(("sim", gpu)) if crate::backend::is_simulated(gpu) => Some(Self::Sim(gpu.to_owned())),
                _ => None,
            },
        };
        spec.ok_or_else(|| Error::UnknownDevice { name: name.to_owned() })
    }
}

impl fmt::Display for DeviceSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cuda(ordinal) => write!(f, "cuda:{ordinal}"),
            Self::Sim(gpu) => write!(f, "sim:{gpu}"),
        }
    }
}

impl Serialize for DeviceSpec {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for DeviceSpec {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}
