//! What the environment asks the driver to be. It is read once.

use std::str::FromStr;
use std::sync::LazyLock;

use bittile_sim::Gpu;

pub(crate) const PREFIX: &str = "BITTILE_TEST_DRIVER_";
/// The kernel that empties L2 before each timing. There is no L2 here, and simulating its 512 MB would take minutes.
const CACHE_FLUSH: &str = "sweep_rows grid=";

/// What to do with the launches that match a pattern.
///
/// A pattern is looked for in `NAME grid=XxYxZ block=XxYxZ shared=N`, and in the module's PTX. Every matching plant
/// applies, and the first matching time counts. A launch with no planted time takes 10 µs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Plant {
    /// Events see the launch take this long.
    Microseconds(f64),
    /// The kernel is not run, so its answer is wrong.
    Skip,
    /// The kernel faults.
    Fault,
    /// The kernel never ends, and so neither does a wait for it.
    Hang,
}

impl Plant {
    pub(crate) fn spelling(self) -> String {
        match self {
            Self::Microseconds(time) => time.to_string(),
            Self::Skip => "skip".into(),
            Self::Fault => "fault".into(),
            Self::Hang => "hang".into(),
        }
    }

    fn parse(text: &str) -> Option<(String, Self)> {
        let (pattern, plant) = text.rsplit_once('=')?;
        let plant = match plant {
            "skip" => Self::Skip,
            "fault" => Self::Fault,
            "hang" => Self::Hang,
            time => Self::Microseconds(time.parse().ok()?),
        };
        Some((pattern.to_owned(), plant))
    }
}

pub(crate) struct Settings {
    pub gpu: Gpu,
    pub gpus: i32,
    pub version: i32,
    pub memory: u64,
    pub missing: Vec<String>,
    pub hazards: bool,
    pub null: bool,
    pub plants: Vec<(String, Plant)>,
}

pub(crate) static SETTINGS: LazyLock<Settings> = LazyLock::new(|| {
    let gpu = Gpu::named(&read("GPU", "a100".to_owned())).expect("GPU should name a simulated model");
    let plants = format!("{CACHE_FLUSH}=skip;{}", read("PLANTS", String::new()));
    Settings {
        gpu,
        gpus: read("GPUS", 1),
        version: read("VERSION", 13_000),
        memory: read("MEMORY", gpu.memory_bytes),
        missing: read("MISSING", String::new()).split_terminator(',').map(str::to_owned).collect(),
        hazards: read("HAZARDS", true),
        null: read("NULL", false),
        plants: plants.split_terminator(';').map(|text| Plant::parse(text).expect("PLANTS is malformed")).collect(),
    }
});

fn read<T: FromStr>(name: &str, default: T) -> T {
    let Ok(text) = std::env::var(format!("{PREFIX}{name}")) else { return default };
    text.parse().unwrap_or_else(|_| panic!("{PREFIX}{name} cannot be `{text}`"))
}

impl Settings {
    /// From the release history in the PTX ISA.
    pub fn max_ptx_version(&self) -> (u32, u32) {
        match (self.version as u32 / 1000, self.version as u32 % 1000 / 10) {
            (11, minor) => (7, minor),
            (12, minor @ 0..=5) => (8, minor),
            (12, minor) => (8, minor - 1),
            (_, minor) => (9, minor),
        }
    }
}
