//! Counts that stand in for timings, against their limits: `make instructions`. It needs no GPU.
//!
//! docs/performance.md explains them. The run fails if a limit is missed. Arguments name the parts to run: `loops`,
//! `moe`, or a file in `counts/`. `--all` checks every default for spills, `--others` sweeps other models' layers,
//! and `--each` lists every case.

mod counts;
mod cpu;
mod loops;
mod models;
mod moe;
mod sass;

use std::process::ExitCode;

type Error = Box<dyn std::error::Error + Send + Sync>;
type Result<T> = std::result::Result<T, Error>;

fn has_flag(flag: &str) -> bool {
    std::env::args().any(|argument| argument == flag)
}

fn main() -> Result<ExitCode> {
    let named: Vec<String> = std::env::args().skip(1).filter(|argument| !argument.starts_with("--")).collect();
    let parts = Vec::from_iter(["loops", "moe"].into_iter().chain(counts::names()));
    if let Some(unknown) = named.iter().find(|name| !parts.contains(&name.as_str())) {
        return Err(format!("`{unknown}` is none of {}", parts.join(", ")).into());
    }
    let is_wanted = |part: &str| named.is_empty() || named.iter().any(|name| name == part);

    let mut met = !is_wanted("loops") || loops::table()?;
    met &= !is_wanted("moe") || moe::table()?;
    met &= counts::table(is_wanted)?;
    Ok(if met { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
