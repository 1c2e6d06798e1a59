//! The text of `--profile`.

use std::cmp::Reverse;

use bittile_runtime::LaunchProfile;

use crate::output::table;

const WORST_LINES: usize = 5;

pub fn describe(launch: &LaunchProfile) -> String {
    let LaunchProfile { kernel, grid, block, shared_bytes, counters, .. } = launch;
    let mut conflicted: Vec<_> = counters.lines.iter().filter(|line| line.bank_conflicts > 0).collect();
    conflicted.sort_by_key(|line| Reverse(line.bank_conflicts));

    let row = |name: &str, count: u64| [name.to_owned(), count.to_string()];
    let mut rows = vec![row("warp instructions", counters.warp_instructions)];
    rows.extend(counters.instructions.iter().map(|(class, &count)| row(&format!("  {class}"), count)));
    rows.extend((counters.tcgen05_mmas > 0).then(|| row("tcgen05 MMAs issued", counters.tcgen05_mmas)));
    rows.push(row("global bytes read", counters.global_bytes_read));
    rows.push(row("global bytes written", counters.global_bytes_written));
    rows.push(["sector efficiency".into(), format!("{:.1}%", 100.0 * counters.sector_efficiency())]);
    rows.push(row("bank conflicts", counters.bank_conflicts));
    for line in conflicted.iter().take(WORST_LINES) {
        rows.push(row(&format!("  PTX line {}, {}", line.line, line.mnemonic), line.bank_conflicts));
    }
    let title = format!("{kernel}: grid {grid:?}, block {block:?}, {shared_bytes} bytes of dynamic shared memory");
    format!("{title} (simulated counts)\n{}\n{launch}", table(&[], rows))
}
