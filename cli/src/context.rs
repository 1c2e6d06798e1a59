//! The options that every command takes, and the device and the report that they decide.

use std::cell::{OnceCell, RefCell};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use bittile_formats::destination;
use bittile_runtime::{Bundle, Cache, Device, DeviceSpec, LaunchProfile};
use serde::Serialize;

use crate::output;

/// The `version` of every JSON report. It changes only when a key is removed or changes its meaning.
const REPORT_VERSION: u32 = 1;

#[derive(clap::Args)]
#[command(next_help_heading = "Global options")]
pub struct Context {
    /// cuda, cuda:N or sim:G, where G is a model such as a100, h100 or b200 (`bittile doctor` lists them), or sm_75 to
    /// sm_121 [default: the first GPU, else sim:a100]
    #[arg(long, global = true)]
    device: Option<DeviceSpec>,
    /// Print the report as JSON
    #[arg(long, global = true)]
    json: bool,
    /// Also report each launch's instruction, memory and bank-conflict counts (simulator only)
    #[arg(long, global = true)]
    profile: bool,
    /// Take kernels and tilings from this file of `cache export`; may repeat
    #[arg(long, global = true, value_name = "FILE")]
    bundle: Vec<PathBuf>,
    /// Fail on a kernel that no --bundle holds, as a build without a compiler would on a new machine
    #[arg(long, global = true)]
    no_compile: bool,
    #[arg(skip)]
    opened: OnceCell<Device>,
    #[arg(skip)]
    taken: RefCell<Vec<LaunchProfile>>,
}

impl Context {
    /// The device that was asked for, else the default one. It is opened once.
    pub fn device(&self) -> Result<&Device> {
        self.device_or(Device::open_default)
    }

    /// As [`device`](Self::device), for a command that has a default of its own.
    pub fn device_or(&self, default: impl FnOnce() -> bittile_runtime::Result<Device>) -> Result<&Device> {
        if let Some(device) = self.opened.get() {
            return Ok(device);
        }
        let device = self.device.as_ref().map_or_else(default, Device::from_spec)?;
        self.add_bundles(&device.cache())?;
        if self.profile {
            device.start_profile()?;
        }
        Ok(self.opened.get_or_init(|| device))
    }

    /// Applies `--bundle` and `--no-compile`, as opening the [device](Self::device) does.
    pub fn add_bundles(&self, cache: &Cache) -> Result<()> {
        for path in &self.bundle {
            cache.add_bundle(Bundle::open(path)?);
        }
        if self.no_compile {
            cache.forbid_compiling();
        }
        Ok(())
    }

    /// Refuses an `output` that would replace a `--bundle`, or a file that `is_input`, which gets a canonical path.
    pub fn expect_apart(&self, output: &Path, is_input: impl FnOnce(&Path) -> bool) -> Result<()> {
        let file = destination(output);
        let is_read = is_input(&file) || is_among(&file, &self.bundle);
        ensure!(!is_read, "{} is one of the inputs; write to another file", output.display());
        Ok(())
    }

    /// Keeps for `--profile` the launches that a command has taken from the device itself.
    #[cfg(feature = "jit")]
    pub fn add_profile(&self, launches: impl Iterator<Item = LaunchProfile>) {
        self.taken.borrow_mut().extend(launches);
    }

    /// Prints a command's result, once: `report` under `--json`, which must serialise as an object, and else `text`.
    pub fn report(&self, report: &impl Serialize, text: impl FnOnce() -> String) -> Result<()> {
        #[derive(Serialize)]
        struct Document<'a, T> {
            version: u32,
            #[serde(flatten)]
            report: &'a T,
            #[serde(skip_serializing_if = "Option::is_none")]
            profile: Option<Vec<LaunchProfile>>,
        }
        let launches = |device: &Device| [self.taken.take(), device.take_profile()].concat();
        let profile = self.opened.get().filter(|_| self.profile).map(launches);
        if self.json {
            return output::print(serde_json::to_string_pretty(&Document {
                version: REPORT_VERSION,
                report,
                profile,
            })?);
        }
        output::print(text().trim_end())?;
        #[cfg(feature = "sim")]
        for launch in profile.iter().flatten() {
            output::print(format_args!("\n{}", crate::profile::describe(launch)))?;
        }
        Ok(())
    }
}

/// Whether one of `paths` leads to `file`, which is canonical.
pub fn is_among(file: &Path, paths: impl IntoIterator<Item: AsRef<Path>>) -> bool {
    paths.into_iter().any(|path| path.as_ref().canonicalize().is_ok_and(|path| path == file))
}
