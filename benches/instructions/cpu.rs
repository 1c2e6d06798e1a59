//! CPU time, which other work on the machine disturbs less than it does the clock.

use std::io;

/// Of this process and the children that it has waited for.
pub fn seconds() -> io::Result<f64> {
    let stat = std::fs::read_to_string("/proc/self/stat")?;
    let fields = stat.rsplit(')').next().unwrap_or_default().split_whitespace();
    let ticks: Result<f64, _> = fields.skip(11).take(4).map(str::parse::<f64>).sum();
    Ok(ticks.map_err(io::Error::other)? / 100.0)
}
