//! Looks for LLVM where llvm-sys will.

use std::env::var_os;
use std::path::PathBuf;
use std::process::Command;

const PREFIX: &str = "LLVM_SYS_221_PREFIX";
const NAMES: [&str; 6] =
    ["llvm-config-22", "llvm-config22", "llvm22-config", "llvm-config-22.1", "llvm-config221", "llvm-config"];
const ADVICE: &str = "\
Debian or Ubuntu: apt install llvm-22-dev libpolly-22-dev libzstd-dev zlib1g-dev libxml2-dev libffi-dev
Elsewhere: conda create -p DIR -c conda-forge llvmdev=22 zlib zstd libxml2-devel, then set LLVM_SYS_221_PREFIX=DIR
In a checkout of bittile, `make build` does one of these. Without the `jit` feature no LLVM is needed.";

fn major_version(program: PathBuf) -> Option<u32> {
    let output = Command::new(program).arg("--version").output().ok()?;
    String::from_utf8_lossy(&output.stdout).split('.').next()?.parse().ok()
}

fn main() {
    println!("cargo::rerun-if-env-changed={PREFIX}");
    let folder = var_os(PREFIX).map(|prefix| PathBuf::from(prefix).join("bin"));
    let found = NAMES.iter().any(|name| major_version(folder.clone().unwrap_or_default().join(name)) >= Some(22));
    // On other systems llvm-sys has more places to look, and docs.rs links nothing.
    if found || !cfg!(target_os = "linux") || var_os("DOCS_RS").is_some() {
        return;
    }
    let place = folder.map_or("on PATH".into(), |folder| format!("in {}, where {PREFIX} points", folder.display()));
    println!("cargo::error=bittile needs LLVM 22, and there is no llvm-config of that version {place}.");
    ADVICE.lines().for_each(|line| println!("cargo::error={line}"));
}
