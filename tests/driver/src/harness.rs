//! Starts processes that find this driver in place of NVIDIA's. A process loads one driver and keeps it, so each
//! configuration needs a process of its own.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs, thread};

use libloading::Library;
use tempfile::TempDir;

use crate::settings::{PREFIX, Plant};

/// Set in every process that was started with the driver.
const INSIDE: &str = "BITTILE_TEST_DRIVER_ACTIVE";

/// A configuration of the driver. Keep it until the processes that it started have ended.
///
/// ```no_run
/// # use bittile_test_driver::TestDriver;
/// let driver = TestDriver::new().gpu("h100");
/// let output = driver.command("bittile").args(["--device", "cuda", "doctor"]).output();
/// ```
#[derive(Debug)]
pub struct TestDriver {
    folder: TempDir,
    settings: BTreeMap<&'static str, String>,
    absent: bool,
    stub: bool,
}

impl Default for TestDriver {
    fn default() -> Self {
        Self::new()
    }
}

impl TestDriver {
    /// One A100, with a driver for CUDA 13.0.
    pub fn new() -> Self {
        // Beside the build, because the system's temporary folder may forbid running code.
        let folder = tempfile::tempdir_in(built_library().parent().unwrap()).unwrap();
        Self { folder, settings: BTreeMap::new(), absent: false, stub: false }
    }

    /// No driver at all, even on a machine that has one.
    pub fn absent() -> Self {
        Self { absent: true, ..Self::new() }
    }

    /// Puts a library that cannot start in the place of `libcuda.so`, as the toolkit's stubs do.
    pub fn behind_a_stub(self) -> Self {
        Self { stub: true, ..self }
    }

    /// Sets the model, as in `sim:G`.
    pub fn gpu(self, model: &str) -> Self {
        self.set("GPU", model)
    }

    /// Sets how many GPUs there are.
    pub fn gpus(self, count: u32) -> Self {
        self.set("GPUS", count)
    }

    /// Sets the CUDA version, which also limits the PTX version.
    pub fn version(self, major: u32, minor: u32) -> Self {
        self.set("VERSION", major * 1000 + minor * 10)
    }

    /// Sets the bytes of device memory.
    pub fn memory(self, bytes: u64) -> Self {
        self.set("MEMORY", bytes)
    }

    /// Hides a function, from both the dynamic loader and `cuGetProcAddress`.
    pub fn without(mut self, symbol: &str) -> Self {
        *self.settings.entry("MISSING").or_default() += &format!("{symbol},");
        self
    }

    /// Lets kernels with hazards pass, as a GPU would.
    pub fn ignore_hazards(self) -> Self {
        self.set("HAZARDS", false)
    }

    /// Makes launches return at once and do nothing.
    pub fn null(self) -> Self {
        self.set("NULL", true)
    }

    /// Plants a time, a fault or a hang on the launches that match `pattern`, which may not hold a `;`.
    pub fn plant(mut self, pattern: &str, plant: Plant) -> Self {
        *self.settings.entry("PLANTS").or_default() += &format!("{pattern}={};", plant.spelling());
        self
    }

    fn set(mut self, name: &'static str, value: impl ToString) -> Self {
        self.settings.insert(name, value.to_string());
        self
    }

    /// A command that will run with this driver.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        self.install();
        let inherited = env::var_os("LD_LIBRARY_PATH");
        let search = [self.folder.path().to_owned()].into_iter().chain(inherited.iter().flat_map(env::split_paths));
        let mut command = Command::new(program);
        command.env("LD_LIBRARY_PATH", env::join_paths(search).unwrap()).env(INSIDE, "1");
        command.envs(self.settings.iter().map(|(name, value)| (format!("{PREFIX}{name}"), value)));
        command
    }

    /// Runs `body` with this driver, by running the calling `#[test]` again in a new process. Call it once, as the
    /// whole of the test.
    #[track_caller]
    pub fn run(self, body: impl FnOnce()) {
        if Self::is_active() {
            return body();
        }
        let test = thread::current().name().expect("tests run in threads that bear their names").to_owned();
        let output =
            self.command(env::current_exe().unwrap()).args(["--exact", "--nocapture", &test]).output().unwrap();
        let (stdout, stderr) = (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
        assert!(output.status.success() && stdout.contains(" 1 passed"), "{}\n{stdout}\n{stderr}", output.status);
    }

    /// Whether this process was started by [`command`](Self::command) or [`run`](Self::run).
    pub fn is_active() -> bool {
        env::var_os(INSIDE).is_some()
    }

    fn install(&self) {
        let library = self.folder.path().join("libcuda.so.1");
        if library.exists() {
            return;
        }
        match self.settings.get("MISSING") {
            // The loader stops at a file that is not a library, and so never reaches a real driver.
            _ if self.absent => fs::write(&library, []),
            Some(symbols) => fs::write(&library, with_hidden(&built_library(), symbols)),
            None => fs::hard_link(built_library(), &library),
        }
        .unwrap();
        let for_linking = self.folder.path().join("libcuda.so");
        if self.stub {
            fs::write(for_linking, with_hidden(&built_library(), "cuInit")).unwrap();
        } else {
            std::os::unix::fs::symlink(&library, for_linking).unwrap();
        }
    }
}

/// Cargo builds the library into the folder of the test executables that depend on this crate.
fn built_library() -> PathBuf {
    let library = env::current_exe().unwrap().with_file_name("libbittile_test_driver.so");
    assert!(library.exists(), "{} has not been built", library.display());
    library
}

/// The library's bytes, with each of `symbols` misspelt in its symbol table.
fn with_hidden(library: &Path, symbols: &str) -> Vec<u8> {
    let mut bytes = fs::read(library).unwrap();
    for symbol in symbols.split_terminator(',') {
        let start = memchr::memmem::find(&bytes, format!("\0{symbol}\0").as_bytes());
        bytes[start.unwrap_or_else(|| panic!("the test driver has no {symbol} to hide")) + 1] = b'X';
    }
    bytes
}

/// A function of the driver that this process runs with, for a test that plays the part of a CUDA application.
///
/// # Safety
/// `F` must be the function's pointer type. [`cu!`](crate::cu) is shorter.
pub unsafe fn symbol<F: Copy>(name: &str) -> F {
    static LOADED: LazyLock<Library> = LazyLock::new(|| {
        assert!(TestDriver::is_active(), "this process does not run with the test driver");
        // SAFETY: the library has no initialisers of its own.
        unsafe { Library::new("libcuda.so.1") }.unwrap()
    });
    // SAFETY: the caller vouches for `F`, and the library is never unloaded.
    *unsafe { LOADED.get::<F>(name) }.unwrap()
}

/// Calls a function of the driver and gives its status. The arguments' types make the signature, so they must be right;
/// handles are `usize`. It must stand in an `unsafe` block.
#[macro_export]
macro_rules! cu {
    (@infer $argument:expr) => { _ };
    ($name:ident($($argument:expr),*)) => {
        $crate::symbol::<unsafe extern "C" fn($($crate::cu!(@infer $argument)),*) -> u32>(stringify!($name))($($argument),*)
    };
}

/// How often this process has called a function of the driver, such as `cuMemAlloc_v2`.
pub fn calls(name: &str) -> u64 {
    // SAFETY: that is the signature in this crate.
    unsafe { symbol::<extern "C" fn(&&str) -> u64>("bittileTestDriverCalls")(&name) }
}

/// How many contexts, allocations, streams, events, modules and graphs this process holds.
pub fn live_objects() -> usize {
    // SAFETY: that is the signature in this crate.
    unsafe { symbol::<extern "C" fn() -> usize>("bittileTestDriverLiveObjects")() }
}
