//! Running the command, always against a driver of the test's choosing, so that a real GPU changes nothing.

use std::path::{Path, PathBuf};
use std::process::Output;

use bittile_test_driver::TestDriver;

pub const BITTILE: &str = env!("CARGO_BIN_EXE_bittile");

#[derive(Debug)]
pub struct Run {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

/// Runs on a machine with no driver.
pub fn bittile(args: &[&str]) -> Run {
    bittile_with(&TestDriver::absent(), args)
}

pub fn bittile_with(driver: &TestDriver, args: &[&str]) -> Run {
    Run::of(driver.command(BITTILE).args(args).output().unwrap())
}

impl Run {
    pub fn of(output: Output) -> Self {
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Run { status: output.status.code(), stdout: text(output.stdout), stderr: text(output.stderr) }
    }

    #[track_caller]
    pub fn succeeds(self) -> Self {
        assert_eq!(self.status, Some(0), "{self:#?}");
        self
    }

    #[track_caller]
    pub fn fails(self, status: i32, words: &str) -> Self {
        assert!(self.status == Some(status) && self.stderr.contains(words), "expected {status}, `{words}`: {self:#?}");
        self
    }

    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.stdout).unwrap()
    }
}

/// A path under `tests/data`.
pub fn data(path: &str) -> String {
    format!("{}/../tests/data/{path}", env!("CARGO_MANIFEST_DIR"))
}

/// A folder that is removed at the end of the test.
pub struct Scratch(tempfile::TempDir);

impl Scratch {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    /// Holds a writable copy of the files in `folder`.
    pub fn copy_of(folder: impl AsRef<Path>) -> Self {
        let scratch = Self::new();
        for file in folder.as_ref().read_dir().unwrap().map(Result::unwrap) {
            std::fs::write(scratch.0.path().join(file.file_name()), std::fs::read(file.path()).unwrap()).unwrap();
        }
        scratch
    }

    pub fn path(&self, name: &str) -> String {
        PathBuf::from(self.0.path()).join(name).display().to_string()
    }
}
