//! The counters of a launch.

use bittile_sim::Profile;

use crate::kernel::kernel;

fn profile(threads: u32, blocks: u32, body: &str) -> Profile {
    kernel(threads, body)
        .blocks(blocks)
        .with(|kernel| kernel.launch.profile = true)
        .run()
        .unwrap()
        .report
        .profile
        .unwrap()
}

#[test]
fn instructions_are_counted_for_each_warp() {
    let body = "mov.b32 %r1, 0; LOOP: add.f32 %r2, 1.0, 1.0; bar.sync 0; add.u32 %r1, %r1, 1; setp.lt.u32 %p1, %r1, 5; @%p1 bra LOOP;";
    let counted = profile(64, 3, body);
    assert_eq!((counted.instructions["float"], counted.instructions["sync"]), (30, 30));
    assert_eq!(counted.warp_instructions, profile(64, 3, "").warp_instructions + 6 * 26);
    assert_eq!(counted.lines.iter().find(|line| line.mnemonic == "add.f32").unwrap().executions, 30);
}

#[test]
fn global_traffic_counts_bytes_and_sectors() {
    for (stride, bytes, sectors) in [(0, 4, 1), (4, 128, 4), (8, 128, 8), (64, 128, 32)] {
        let counted = profile(32, 2, &format!("mad.wide.u32 %d1, %t, {stride}, %in; ld.global.u32 %r0, [%d1];"));
        assert_eq!((counted.global_bytes_read, counted.global_sectors), (2 * bytes, 2 * sectors));
        assert_eq!(counted.sector_efficiency(), bytes as f64 / (32 * sectors) as f64);
    }
    let counted = profile(32, 1, "cp.async.ca.shared.global [%mine], [%in], 4; st.global.u32 [%slot], 0;");
    let traffic: Vec<_> = counted.allocations.iter().map(|each| (each.bytes_read, each.bytes_written)).collect();
    assert_eq!(traffic, [(4, 0), (0, 128)]);
}

#[test]
fn bank_conflicts_are_extra_passes() {
    let (word, pair) = ("ld.shared.u32 %r0, [%r1];", "ld.shared.u64 %d0, [%r1];");
    let matrices = "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%r2, %r3, %r4, %r5}, [%r1];";
    for (load, stride, conflicts) in [
        (word, 0, 0),
        (word, 4, 0),
        (word, 8, 1),
        (word, 128, 31),
        (word, 132, 0),
        ("ld.shared.u8 %r0, [%r1];", 1, 0),
        (pair, 8, 0),
        (pair, 16, 2),
        (matrices, 16, 0),
        (matrices, 128, 28),
        (matrices, 144, 0),
        ("cp.async.cg.shared.global [%r1], [%in], 16;", 32, 4),
    ] {
        let counted = profile(32, 1, &format!("mad.lo.u32 %r1, %t, {stride}, %s; {load}"));
        assert_eq!(counted.bank_conflicts, conflicts, "{load} with stride {stride}");
        assert_eq!(counted.lines.iter().rev().nth(1).unwrap().bank_conflicts, conflicts);
    }
}
