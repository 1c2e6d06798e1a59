//! Repairs a race in the `wgmma` kernels of release 0.1.
//!
//! A warp could hand a ring's slot back while one of its loads from that slot was still in flight, and TMA could then
//! overwrite what it was reading. Each lane now fences, and the warp meets, before its first lane arrives.

use bittile_compiler::Ptx;

const FENCE: [&str; 2] = ["\tfence.proxy.async.shared::cta;", "\tbar.warp.sync \t-1;"];

pub(super) fn repair(ptx: &mut Ptx) {
    if !ptx.text.contains("cp.async.bulk.tensor") {
        return;
    }
    let lines: Vec<&str> = ptx.text.lines().collect();
    let releases: Vec<usize> = (0..lines.len()).filter(|&index| starts_release(&lines[index..])).collect();
    let mut text = String::new();
    for (index, line) in lines.iter().enumerate() {
        let fence = FENCE.iter().filter(|_| releases.contains(&index));
        fence.chain([line]).for_each(|line| text.extend([line, "\n"]));
    }
    for (number, _) in &mut ptx.operations {
        let earlier = releases.iter().filter(|&&index| index + 1 < *number as usize).count();
        *number += (FENCE.len() * earlier) as u32;
    }
    ptx.text = text;
}

/// A release is a branch that takes all lanes but one around an arrival. A producer's threads all arrive.
fn starts_release(lines: &[&str]) -> bool {
    let [guard, arrival, next, ..] = lines else { return false };
    if !arrival.trim_start().starts_with("mbarrier.arrive.shared") {
        return false;
    }
    let [guard, next] = [guard, next].map(|line| line.trim_end_matches([';', ':']).split_whitespace());
    matches!(guard.collect::<Vec<_>>()[..], [_predicate, "bra", label] if next.last() == Some(label))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_releases_are_fenced_and_later_lines_keep_their_operations() {
        let release = "\t@%p1 bra \t$L1;\n\tmbarrier.arrive.shared.b64 \t%rd1, [%r1];\n\tbra.uni \t$L1;\n";
        let producer = "\t@%p2 bra \t$L2;\n\tmbarrier.arrive.shared.b64 \t%rd2, [%r2];\n\tcp.async.bulk.tensor;\n";
        let mut ptx = Ptx { text: [release, producer].concat(), operations: vec![(1, 7), (4, 8)] };
        repair(&mut ptx);
        assert_eq!(ptx.text, [&FENCE.join("\n"), "\n", release, producer].concat());
        assert_eq!(ptx.operations, [(1, 7), (6, 8)]);
    }
}
