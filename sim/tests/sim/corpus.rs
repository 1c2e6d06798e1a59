//! PTX from other compilers gives the expected values, and only the hazards that it is known to have.

use std::collections::BTreeSet;

use crate::case::Case;

#[test]
fn every_case_matches_under_several_schedules() {
    let mut problems = Vec::new();
    for case in Case::all() {
        for (seed, hazards) in [(0, true), (1, true), (2, true), (3, false)] {
            let outcome = match case.run(&case.ptx, |launch| (launch.seed, launch.hazards) = (seed, hazards)) {
                Ok(outcome) => outcome,
                Err(error) => {
                    problems.push(format!("{}, seed {seed}: {error}", case.name));
                    break;
                }
            };
            let found: BTreeSet<_> = outcome.report.hazards.iter().map(|hazard| hazard.kind.name()).collect();
            let listed = case.spec["deviations"].as_array().into_iter().flatten().filter(|_| hazards);
            if found != listed.map(|name| name.as_str().unwrap()).collect() || outcome.mismatch.is_some() {
                let hazards: String = outcome.report.hazards.iter().take(5).map(|h| format!("\n  {h}")).collect();
                problems.push(format!("{}, seed {seed}: {:?}{hazards}", case.name, outcome.mismatch));
                break;
            }
        }
    }
    assert!(problems.is_empty(), "{}", problems.join("\n"));
}

#[test]
fn deleting_a_barrier_wait_or_fence_is_noticed() {
    let needed: [(_, &[_]); 3] = [
        ("sm80_split_k_last_block", &["cp.async.wait_group", "cp.async.commit_group", "bar.sync"]),
        ("sm90_tma_wgmma", &["fence.proxy", "wgmma.fence", "wgmma.commit", "wgmma.wait", "bulk.wait", "bar.sync"]),
        ("sm90_bulk_griddep", &["fence.proxy", "bulk.commit", "bulk.wait", "bar.sync"]),
    ];
    for (name, instructions) in needed {
        let case = Case::bundled(name);
        for instruction in instructions {
            let kept: Vec<_> = case.ptx.lines().filter(|line| !line.contains(instruction)).collect();
            assert!(kept.len() < case.ptx.lines().count(), "{name} has no {instruction}");
            match case.run(&kept.join("\n"), |_| {}) {
                Ok(outcome) => assert!(!outcome.report.hazards.is_empty(), "{name} without {instruction}"),
                Err(error) => assert!(matches!(error, bittile_sim::Error::Fault { .. }), "{error}"),
            }
        }
    }
}
