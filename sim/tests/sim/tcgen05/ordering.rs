//! Each wait, fence and allocation rule is needed: a correct kernel loses one, and the simulator names it.

use bittile_sim::FaultKind::{Deadlock, IllegalOperand, OutOfBounds};
use bittile_sim::HazardKind::*;
use bittile_sim::{Error, Launch};

use super::*;

/// The f16 MMA of `blocks` blocks with A in columns 64 to 71 and N = 16.
fn mma(blocks: u32, keep_d: u32) -> String {
    let instruction = 1 << 4 | 2 << 17 | (8 * blocks) << 24;
    grouped(
        &format!("@%issuer tcgen05.mma.GROUP.kind::f16 [%base], [%base+64], %desc, {instruction}, {keep_d};"),
        blocks,
    )
}

const STORE_A: &str =
    "tcgen05.st.sync.aligned.32x32b.x8.b32 [%tm+64], {%r99, %r99, %r99, %r99, %r99, %r99, %r99, %r99};";
const STORE_B: &str = "st.shared.u32 [%mine], %r99;";

/// Multiplies ones by ones twice, outputs the sums, and then runs `more`.
fn pipeline(blocks: u32, more: &str) -> Kernel {
    let body = format!(
        "mov.u32 %r99, 0x3c003c00; {STORE_B} fence.proxy.async; {STORE_A} {WAIT_ST} {BEFORE} {SYNC} {AFTER}
         {} {} {COMMIT} {WAIT} {AFTER} // sums
         {} {more}",
        mma(blocks, 0),
        mma(blocks, 1),
        dump(16)
    );
    with_tensor_memory(blocks, &body)
}

/// Runs one more MMA once all warps have loaded the sums.
fn reusing(blocks: u32) -> Kernel {
    let again = WAIT.replace("[bars], 0", "[bars], 1");
    pipeline(blocks, &format!("{BEFORE} /* free */ {SYNC} {AFTER} // again\n{} {COMMIT} {again}", mma(blocks, 0)))
}

#[test]
fn a_correct_kernel_has_no_findings_and_counts_its_mmas() {
    for blocks in [1, 2] {
        reusing(blocks).gives(2048 * blocks, |_| 32f32.to_bits());
        let profile = reusing(blocks).with(|k| k.launch.profile = true).run().unwrap().report.profile.unwrap();
        assert_eq!(profile.tcgen05_mmas, 3);
    }
}

#[test]
fn sums_are_loaded_only_after_a_commit_that_covers_their_mma() {
    let correct = pipeline(1, "");
    correct.replace(WAIT, "bar.sync 0;").has(Tcgen05NotAwaited);
    let commit = grouped(COMMIT, 1);
    correct.replace(&format!("{} {commit}", mma(1, 1)), &format!("{commit} {}", mma(1, 1))).has(Tcgen05NotAwaited);
    let by_another = "bar.sync 0; setp.eq.u32 %p1, %t, 1; @%p1 tcgen05.commit";
    correct.replace("@%issuer tcgen05.commit", by_another).has(Tcgen05NotAwaited);
    // The ISA's own example waits with no acquire.
    correct.replace("parity.shared", "parity.relaxed.cluster.shared").gives(2048, |_| 32f32.to_bits());
}

#[test]
fn operands_stay_as_they_are_until_the_commit_arrives() {
    for blocks in [1, 2] {
        let correct = pipeline(blocks, &format!("{STORE_B} {STORE_A} {WAIT_ST}"));
        correct.gives(2048, |_| 32f32.to_bits());
        correct.replace(WAIT, &format!("{SYNC} {STORE_B} {WAIT}")).has(Tcgen05NotAwaited);
        correct.replace(WAIT, &format!("{SYNC} {STORE_A} {WAIT}")).has(Tcgen05NotAwaited);
    }
    let unread = pipeline(1, "").replace(&dump(16), "");
    unread.gives(1, |_| 0);
    unread.replace(WAIT, "").has(Tcgen05NotAwaited);
}

#[test]
fn stores_and_loads_need_their_waits_in_every_warp() {
    for blocks in [1, 2] {
        let correct = reusing(blocks);
        correct.replace(WAIT_ST, "").has(Tcgen05NotAwaited);
        correct.replace(WAIT_ST, &format!("@%first_warp {WAIT_ST}")).has(Tcgen05NotAwaited);
        correct.replace(WAIT_ST, WAIT_LD).has(Tcgen05NotAwaited);
        correct.replace(WAIT_LD, "").has(Tcgen05NotAwaited);
    }
    reusing(2).replace(&format!("/* free */ {SYNC}"), "bar.sync 0;").has(Tcgen05NotAwaited);
    with_tensor_memory(1, &format!("{} {}", number_cells(4), dump(4))).replace(WAIT_ST, "").has(Tcgen05NotAwaited);
}

#[test]
fn missing_fences_have_a_name_of_their_own() {
    let correct = reusing(1);
    for (from, to) in [
        (BEFORE.to_owned(), String::new()),
        (AFTER.to_owned(), String::new()),
        (format!("{AFTER} // sums"), String::new()),
        (format!("{WAIT} {AFTER}"), format!("{AFTER} {WAIT}")),
        (format!("{BEFORE} /* free */"), String::new()),
        (format!("{AFTER} // again"), String::new()),
    ] {
        let found = crate::kernel::kinds(&correct.replace(&from, &to).run().unwrap().report.hazards);
        assert!(!found.is_empty() && found.iter().all(|&kind| kind == NoTcgen05Fence), "{found:?} without {from}");
    }
    correct.replace("fence.proxy.async;", "").has(StoreWithoutProxyFence);
}

#[test]
fn only_the_listed_pairs_are_ordered_with_no_wait() {
    let between =
        |operation: &str| pipeline(1, "").replace(&mma(1, 1), &format!("{} {}", grouped(operation, 1), mma(1, 1)));
    between(&mma(1, 1).replace("[%base]", "[%base+8]")).has(Tcgen05NotAwaited);
    between("@%issuer tcgen05.cp.GROUP.32x128b.warpx4 [%base+64], %desc;").has(Tcgen05NotAwaited);
    between("@%issuer tcgen05.shift.GROUP.down [%base+64];").gives(2048, |_| 32f32.to_bits());

    // Another thread's MMA follows the first once both have fenced.
    let handed_on = between(&format!("{BEFORE} bar.sync 0; {AFTER} setp.eq.u32 %issuer, %t, 32;"));
    let handed_on = handed_on.replace(WAIT, &format!("@%leader {} {WAIT}", &grouped(COMMIT, 1)[9..]));
    let handed_on = handed_on.replace("[bars], 1;", "[bars], 2;");
    handed_on.gives(2048, |_| 32f32.to_bits());
    handed_on.replace(&format!("{BEFORE} bar.sync 0;"), "").has(Tcgen05NotAwaited);
}

#[test]
fn a_copy_may_replace_scales_that_the_same_threads_mma_reads() {
    let instruction = 2 << 17 | 1 << 23 | 1 << 27;
    let step = |keep_d| {
        format!(
            "@%issuer tcgen05.cp.GROUP.32x128b.warpx4 [%base+64], %desc; @%issuer
             tcgen05.mma.GROUP.kind::mxf8f6f4.block_scale [%base], %desc, %desc, {instruction}, [%base+64], [%base+64], {keep_d};"
        )
    };
    let start = format!("{} bar.sync 0;", fill_shared("%s", 1024, 0));
    let kernel =
        with_tensor_memory(1, &format!("{start} {} {} {COMMIT} {WAIT} {AFTER} {}", step(0), step(1), dump(16)));
    // As e4m3 this byte is 1, and as a scale 2^-71.
    let kernel = kernel.with(|k| k.input.fill(0x3838_3838));
    kernel.gives(2048, |_| (2f64.powi(-136) as f32).to_bits());
    kernel.replace(WAIT, &format!("bar.sync 0; {STORE_A} {WAIT}")).has(Tcgen05NotAwaited);
}

#[test]
fn an_mma_does_not_add_to_nothing_or_use_an_empty_collector() {
    pipeline(1, "").replace(&mma(1, 0), "").has(TensorMemoryMisuse);
    pipeline(1, "").replace(STORE_A, "").has(UninitializedOutput);
    let collected =
        pipeline(1, "").replace("f16 [", "f16.collector::a::fill [").replace("f16 [", "f16.collector::a::lastuse [");
    collected.gives(2048, |_| 32f32.to_bits());
    collected.replace("::fill", "::discard").has(TensorMemoryMisuse);
}

#[test]
fn allocations_follow_their_rules() {
    let [alloc, dealloc] = [ALLOC, DEALLOC].map(|text| grouped(text, 1));
    let second = |columns: u32| {
        let again = alloc.replace("+24], 128", &format!("+16], {columns}"));
        let free = dealloc.replace("%base, 128", &format!("%r1, {columns}"));
        let apart = "xor.b32 %r2, %r1, %base; setp.ge.u32 %p1, %r2, 128; @%p1 st.global.u32 [%slot], 1;";
        with_tensor_memory(1, &format!("{again} bar.sync 0; ld.shared.u32 %r1, [bars+16]; {apart} {free}"))
    };
    second(32).gives(128, |_| 1);
    second(256).has(TensorMemoryMisuse);
    second(512).faults(Deadlock, "tcgen05.alloc");
    second(48).faults(IllegalOperand, "power of two");
    let relinquish = "@%first_warp tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;";
    second(32).replace("ld.shared.u32 %base", &format!("{relinquish} ld.shared.u32 %base")).has(TensorMemoryMisuse);
    second(32).replace(&dealloc, "").has(TensorMemoryMisuse);
    second(32).replace("%base, 128", "%base, 64").faults(IllegalOperand, "not an allocation");
    with_tensor_memory(1, &format!("{dealloc} bar.sync 0; {}", number_cells(1))).faults(OutOfBounds, "not allocated");
    // Other blocks of the SM may hold column 0.
    pipeline(1, "")
        .replace("ld.shared.u32 %base, [bars+24]", "mov.u32 %base, 0")
        .with(|k| k.launch.seed = 1)
        .faults(OutOfBounds, "not allocated");
}

#[test]
fn tensor_memory_limits_the_resident_blocks() {
    let cooperative = |blocks| {
        let launch = Launch::new([blocks, 1, 1], [32, 1, 1]);
        let alloc = "mov.u32 %r1, 256; ret; tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [bars], %r1;";
        let kernel = kernel(32, alloc).with(|k| (k.target, k.launch) = ("sm_100a", launch));
        kernel.with(|k| k.launch.cooperative = true).run().map(drop)
    };
    assert!(cooperative(2 * 148).is_ok());
    assert!(matches!(cooperative(2 * 148 + 1), Err(Error::InvalidLaunch(reason)) if reason.contains("296 fit")));
}

#[test]
fn a_pair_allocates_together_and_outlives_its_commits() {
    let correct = pipeline(2, "");
    correct.replace(SYNC, "bar.sync 0;").has(PeerNotRunning);
    correct
        .replace("@%first_warp tcgen05.alloc", "@%first_block ret; @%first_warp tcgen05.alloc")
        .faults(Deadlock, "tcgen05.alloc");
    correct
        .replace(&format!("{SYNC} @%first_warp tcgen05.dealloc"), "bar.sync 0; @%first_warp tcgen05.dealloc")
        .has(Tcgen05NotAwaited);
    pipeline(2, &format!("{SYNC} {COMMIT}")).has(PeerNotRunning);
    let alone = correct.clone().with(|k| k.launch.cluster = None).run().err().unwrap();
    assert!(alone.to_string().contains("not made of pairs"), "{alone}");
    let mixed = correct.replace("commit.cta_group::2", "commit.cta_group::1").run().err().unwrap();
    assert!(mixed.to_string().contains("differ in their .cta_group"), "{mixed}");
}

#[test]
fn data_may_replace_an_mbarrier_only_once_it_is_done_with() {
    let overwrite = "bar.sync 0; @%leader st.shared.u64 [bars], 0; bar.sync 0;";
    pipeline(1, overwrite).warns(MbarrierMisuse);
    pipeline(1, &format!("{overwrite} {COMMIT}")).has(MbarrierMisuse);
}

#[test]
fn the_halves_of_a_warp_may_store_to_one_column_if_they_agree() {
    let store = format!("and.b32 %r1, %t, 15; tcgen05.st.sync.aligned.16x32bx2.x1.b32 [%tm], 0, {{%r1}}; {WAIT_ST}");
    let load = format!("tcgen05.ld.sync.aligned.16x32bx2.x1.b32 {{%r1}}, [%tm], 0; {WAIT_LD}");
    let agreeing = with_tensor_memory(1, &format!("{store} {load} {}", output(1)));
    agreeing.gives(128, |i| i % 16);
    agreeing.replace("%r1, %t, 15", "%r1, %t, 31").has(TensorMemoryMisuse);
}

#[test]
fn a_multicast_commit_is_taken_to_have_arrived_only_once_some_wait_has_seen_it() {
    let (commit, again) = (grouped(COMMIT, 2), WAIT.replace("[bars], 0", "[bars], 1"));
    pipeline(2, &again).replace(&commit, &commit.repeat(2)).has(MbarrierPhase);
}

/// Humming's loader waits for the commit, and its `cp.async` then lets another warp write the stage.
#[test]
fn a_copys_arrival_passes_on_that_the_operands_are_free() {
    let relay = format!(
        "@!%first_warp bra told; {WAIT} @%leader cp.async.mbarrier.arrive.noinc.shared.b64 [bars+8];
         told: {} {STORE_B}",
        WAIT.replace("[bars]", "[bars+8]")
    );
    let init = "mbarrier.init.shared.b64 [bars], 1;";
    let correct = pipeline(1, "").replace(WAIT, &relay);
    let correct = correct.replace(init, &format!("{init} @%leader mbarrier.init.shared.b64 [bars+8], 1;"));
    correct.gives(2048, |_| 32f32.to_bits());
    correct.replace(&format!("{WAIT} @%leader cp"), "@%leader cp").replace(&dump(16), WAIT).has(Tcgen05NotAwaited);
}
