//! Assembles PTX as the driver does for bittile. The runtime hands a kernel to the driver's linker, so that it can keep
//! the cubin, unless it uses `wgmma` or `setmaxnreg`. The linker assembles relocatable code, which can be longer.

use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

/// What `ptxas` made of a module.
pub struct Cubin {
    folder: TempDir,
    /// All that `ptxas -v` printed.
    pub report: String,
}

impl Cubin {
    /// Assembles `ptx` for its own target. The error is what `ptxas` printed.
    pub fn assemble(ptx: &str) -> Result<Self, String> {
        let target = ptx.lines().find_map(|line| line.strip_prefix(".target ")).ok_or("the PTX names no target")?;
        let folder = tempfile::tempdir().map_err(|error| error.to_string())?;
        std::fs::write(folder.path().join("kernel.ptx"), ptx).map_err(|error| error.to_string())?;
        let mut arguments = vec!["-v", "-arch", target.trim(), "kernel.ptx", "-o", "cubin"];
        if !ptx.contains("wgmma") && !ptx.contains("setmaxnreg") {
            arguments.push("-c");
        }
        let report = run("ptxas", &arguments, folder.path())?;
        Ok(Self { folder, report })
    }

    /// The registers of a thread.
    pub fn registers(&self) -> Option<u32> {
        self.report.split("Used ").nth(1)?.split(' ').next()?.parse().ok()
    }

    /// What would make the kernel slower than its PTX asks for.
    pub fn faults(&self) -> Vec<&'static str> {
        let faults = [
            ("spills", !self.report.contains(" 0 bytes spill stores, 0 bytes spill loads")),
            ("serialised", self.report.contains("serialized")),
            ("setmaxnreg ignored", self.report.contains("'setmaxnreg' ignored")),
            ("calls the driver", self.calls_driver()),
        ];
        faults.into_iter().filter_map(|(fault, found)| found.then_some(fault)).collect()
    }

    /// Whether an instruction has become a call, for which the driver sets gigabytes of stack aside.
    fn calls_driver(&self) -> bool {
        let cubin = std::fs::read(self.folder.path().join("cubin")).unwrap_or_default();
        String::from_utf8_lossy(&cubin).contains("__cuda_syscall")
    }

    /// The machine instructions, as `cuobjdump` lists them.
    pub fn sass(&self) -> Result<String, String> {
        run("cuobjdump", &["-sass", "cubin"], self.folder.path())
    }
}

/// Runs one of NVIDIA's tools, the one from `make tools` before any other, and gives both output streams.
fn run(tool: &str, arguments: &[&str], folder: &Path) -> Result<String, String> {
    let path = format!("{}/../../.tools/bin:{}", env!("CARGO_MANIFEST_DIR"), std::env::var("PATH").unwrap_or_default());
    let output = Command::new(tool).args(arguments).env("PATH", path).current_dir(folder).output();
    let output = output.map_err(|error| format!("cannot run {tool}, which `make tools` installs: {error}"))?;
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    if output.status.success() { Ok(text) } else { Err(text) }
}
