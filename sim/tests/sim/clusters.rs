//! Blocks of a cluster reach each other's shared memory, and the ways of doing so too early or too late are found.

use bittile_sim::HazardKind::*;
use bittile_sim::{Error, FaultKind};

use crate::kernel::{Kernel, kernel};

const SYNC: &str = "barrier.cluster.arrive; barrier.cluster.wait;";
const RELAXED: &str = "barrier.cluster.arrive.relaxed; barrier.cluster.wait;";
const INIT: &str = "@%leader mbarrier.init.shared.b64 [bars], 1;
    fence.mbarrier_init.release.cluster; fence.proxy.async; barrier.cluster.arrive.relaxed; barrier.cluster.wait;";
const WAIT: &str = "full: mbarrier.try_wait.parity.shared.b64 %p0, [bars], 0; @!%p0 bra full;";
const OUTPUT: &str = "ld.shared.u32 %r0, [%mine]; st.global.u32 [%slot], %r0;";

/// Two clusters of two warps. `%r100` is the peer's rank, `%r101` this thread's word there and `%r102` its mbarrier.
fn pairs(body: &str) -> Kernel {
    let start = "mov.u32 %r103, %cluster_ctarank; xor.b32 %r100, %r103, 1; mad.wide.u32 %slot, %b, 128, %slot;
        mapa.shared::cluster.u32 %r101, %mine, %r100; mov.u32 %r104, bars; mapa.shared::cluster.u32 %r102, %r104, %r100;";
    kernel(32, &format!("{start}\n{body}")).blocks(4).with(|kernel| kernel.directives = ".reqnctapercluster 2")
}

fn expect(bytes: u32) -> String {
    format!("@%leader mbarrier.arrive.expect_tx.shared.b64 _, [bars], {bytes};")
}

#[test]
fn special_registers_place_a_block_in_its_cluster() {
    let names =
        ["%cluster_ctarank", "%cluster_nctarank", "%cluster_ctaid.y", "%clusterid.x", "%nclusterid.x", "%warpid"];
    let digits = names.map(|name| format!("mov.u32 %r1, {name}; mad.lo.u32 %r0, %r0, 10, %r1;")).concat();
    let body = format!(
        "getctarank.shared::cluster.u32 %r0, %s; {digits} mov.u32 %r1, %ctaid.y; mad.lo.u32 %r1, %r1, 4, %b;
         mad.wide.u32 %d0, %r1, 4, %out; st.global.u32 [%d0], %r0;"
    );
    let kernel = kernel(1, &body).with(|k| (k.launch.grid, k.launch.cluster) = ([4, 3, 1], Some([2, 3, 1])));
    kernel.gives(12, |block| {
        let (x, y) = (block % 4, block / 4);
        let rank = x % 2 + 2 * y;
        [rank, rank, 6, y, x / 2, 2, 0].into_iter().fold(0, |all, digit| 10 * all + digit)
    });
}

#[test]
fn a_cluster_must_suit_the_grid_the_kernel_and_the_gpu() {
    let open = kernel(32, "").blocks(16);
    let asking = |blocks| open.clone().with(|k| k.launch.cluster = Some([blocks, 1, 1]));
    for (kernel, words) in [
        (pairs("").blocks(3), "whole clusters"),
        (asking(0), "not 1 to 8"),
        (asking(16), "not 1 to 8"),
        (asking(4).with(|k| k.directives = ".reqnctapercluster 2"), "requires [2, 1, 1]"),
        (asking(4).with(|k| k.directives = ".maxclusterrank 2"), "not 1 to 2"),
        (asking(2).with(|k| k.target = "sm_80"), "not 1 to 1"),
        (open.clone().with(|k| k.directives = ".explicitcluster"), "no cluster shape"),
    ] {
        let error = kernel.run().err().unwrap();
        assert!(matches!(&error, Error::InvalidLaunch(reason) if reason.contains(words)), "{error}");
    }
}

#[test]
fn remote_loads_and_stores_need_order_and_a_running_peer() {
    let store = pairs(&format!("{RELAXED} st.shared::cluster.u32 [%r101], %b; {SYNC} {OUTPUT}"));
    store.gives(128, |i| (i / 32) ^ 1);
    store.replace(RELAXED, "").has(PeerNotRunning);
    store.replace(SYNC, RELAXED).has(SharedRace);
    store.replace(SYNC, "bar.sync 0;").has(SharedRace);
    store.replace("st.shared::cluster", "st.shared").has(AddressOfPeer);
    store.replace("%r103, 1;", "%r103, 2;").faults(FaultKind::OutOfBounds, "out of bounds");

    let load = pairs(&format!(
        "st.shared.u32 [%mine], %b; {SYNC} cvt.u64.u32 %d0, %mine; cvta.shared.u64 %d0, %d0; mapa.u64 %d0, %d0, %r100;
         ld.u32 %r0, [%d0]; st.global.u32 [%slot], %r0; {RELAXED}"
    ));
    load.gives(128, |i| (i / 32) ^ 1);
    load.replace(RELAXED, "").has(PeerNotRunning);
    load.replace(RELAXED, "barrier.cluster.arrive;").has(PeerNotRunning);
}

#[test]
fn a_flag_orders_blocks_only_at_the_scope_of_the_cluster() {
    let flag = pairs(
        "setp.eq.u32 %p1, %r103, 0; @!%leader ret;
         @%p1 st.global.u32 [%slot], 7; @%p1 st.release.cluster.global.u32 [%slot+4], 1; @%p1 ret;
         spin: ld.acquire.cluster.global.u32 %r0, [%slot+-124]; setp.eq.u32 %p0, %r0, 0; @%p0 bra spin;
         ld.global.u32 %r0, [%slot+-128]; st.global.u32 [%slot], %r0;",
    );
    assert_eq!(flag.output()[32], 7);
    flag.replace("release.cluster", "release.cta").has(GlobalRace);
}

#[test]
fn a_remote_arrival_publishes_and_must_be_awaited() {
    let signal = pairs(&format!(
        "{INIT} st.shared::cluster.u32 [%r101], %b; bar.sync 0;
         @%leader mbarrier.arrive.release.cluster.shared::cluster.b64 _, [%r102]; {WAIT} {OUTPUT}"
    ));
    signal.gives(128, |i| (i / 32) ^ 1);
    signal.replace("fence.mbarrier_init.release.cluster;", "").has(MbarrierMisuse);
    signal.replace(&format!("{WAIT} {OUTPUT}"), "").has(PeerNotRunning);
}

#[test]
fn a_multicast_reads_once_and_reaches_every_block_of_its_mask() {
    let multicast = pairs(&format!(
        "{INIT} {} mad.wide.u32 %d0, %r103, 64, %in; mad.lo.u32 %r1, %r103, 64, %s; mov.b16 %h0, 3;
         @%leader cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster
             [%r1], [%d0], 64, [bars], %h0;
         {WAIT} {OUTPUT}",
        expect(128)
    ));
    multicast.gives(128, |i| i % 32);
    let profile = multicast.clone().with(|k| k.launch.profile = true).run().unwrap().report.profile.unwrap();
    assert_eq!(profile.global_bytes_read, 4 * 64);
    let early = multicast.replace(RELAXED, "bar.sync 0;");
    early.has(MbarrierMisuse);
    early.has(PeerNotRunning);
    multicast.replace(WAIT, SYNC).has(BulkCopyNotAwaited);
    multicast.replace("%h0, 3", "%h0, 5").faults(FaultKind::IllegalOperand, "multicast mask");
    multicast.replace(INIT, &format!("{INIT} st.shared.u32 [%mine], 0; bar.sync 0;")).has(SharedRace);
}

#[test]
fn asynchronous_stores_and_reductions_complete_through_the_peers_mbarrier() {
    let to_peer = "shared::cluster.mbarrier::complete_tx::bytes";
    let store = pairs(&format!("{INIT} {} st.async.{to_peer}.u32 [%r101], %b, [%r102]; {WAIT} {OUTPUT}", expect(128)));
    store.gives(128, |i| (i / 32) ^ 1);
    store.replace(WAIT, SYNC).has(BulkCopyNotAwaited);
    store.replace("%b, [%r102]", "%b, [%r104]").faults(FaultKind::IllegalOperand, "different blocks");
    let reduce = store.replace(&format!("st.async.{to_peer}"), &format!("red.async.relaxed.cluster.{to_peer}.add"));
    reduce.replace(INIT, &format!("st.shared.u32 [%mine], %t; {INIT} {SYNC}")).gives(128, |i| i % 32 + ((i / 32) ^ 1));
}

#[test]
fn a_bulk_copy_between_blocks_needs_both_to_stay() {
    let copy = pairs(&format!(
        "st.shared.u32 [%mine+128], %b; st.shared.u32 [%mine], %t; {INIT} {}
         @%leader cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%r101], [%s+128], 128, [%r102];
         {WAIT} {OUTPUT} {SYNC}",
        expect(128)
    ));
    copy.gives(128, |i| (i / 32) ^ 1);
    copy.replace(SYNC, "").has(PeerNotRunning);
    copy.replace("fence.proxy.async;", "").has(StoreWithoutProxyFence);
    copy.replace("cp.async", "cp.reduce.async")
        .replace("::bytes", "::bytes.add.u32")
        .gives(128, |i| i % 32 + ((i / 32) ^ 1));
}

#[test]
fn a_deadlock_names_the_blocks() {
    pairs(&format!("{INIT} {WAIT}")).faults(FaultKind::Deadlock, "warp 0 of rank 1");
}
