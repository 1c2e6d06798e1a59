//! Runs a test with the test driver. That crate's own harness cannot serve here: linking it would put a second copy of
//! the driver into this executable, which candle would call while bittile loads the library.

use std::process::Command;
use std::{env, thread};

use libloading::Library;

const INSIDE: &str = "BITTILE_TEST_DRIVER_ACTIVE";

/// Runs the calling `#[test]` again in a process that has the driver, and there runs `body`.
pub fn run(body: impl FnOnce()) {
    if env::var_os(INSIDE).is_some() {
        return body();
    }
    let (tests, folder) = (env::current_exe().unwrap(), tempfile::tempdir().unwrap());
    for name in ["libcuda.so", "libcuda.so.1"] {
        std::os::unix::fs::symlink(tests.with_file_name("libbittile_test_driver.so"), folder.path().join(name))
            .unwrap();
    }
    let inherited = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let search = env::join_paths([folder.path().to_owned()].into_iter().chain(env::split_paths(&inherited))).unwrap();
    let mut command = Command::new(tests);
    command.env("LD_LIBRARY_PATH", search).env(INSIDE, "1");
    let output = command.args(["--exact", "--nocapture", thread::current().name().unwrap()]).output().unwrap();
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success() && stdout.contains(" 1 passed"), "{}\n{stdout}\n{stderr}", output.status);
}

/// How often this process has called a function of the driver.
pub fn calls(name: &str) -> u64 {
    // SAFETY: the library is loaded already, and that is the function's signature.
    unsafe {
        let driver = Library::new("libcuda.so.1").unwrap();
        driver.get::<extern "C" fn(&&str) -> u64>("bittileTestDriverCalls").unwrap()(&name)
    }
}
