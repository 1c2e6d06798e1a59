//! Running clusters take over those that have not started, and Blackwell's other small instructions.

use bittile_sim::HazardKind::BulkCopyNotAwaited;

use crate::kernel::{Kernel, kernel};

const WAIT: &str = "full: mbarrier.try_wait.parity.shared.b64 %p0, [bars], %r1; @!%p0 bra full;";

/// Each block adds one to the word of every block whose work it does, and counts itself in word 100.
fn stealing(cluster: u32) -> Kernel {
    let body = format!(
        ".reg .b128 %response; mbarrier.init.shared.b64 [bars], 1; mov.u32 %r1, 0; mov.u32 %r2, %cluster_ctarank;
         setp.eq.u32 %p1, %r2, 0; red.global.add.u32 [%out+400], 1;
         work: mad.wide.u32 %d0, %b, 4, %out; red.global.add.u32 [%d0], 1;
         mbarrier.arrive.expect_tx.shared.b64 _, [bars], 16;
         fence.proxy.async; barrier.cluster.arrive; barrier.cluster.wait;
         @%p1 clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes.multicast::cluster::all.b128
             [smem], [bars];
         {WAIT} xor.b32 %r1, %r1, 1; ld.shared.b128 %response, [smem];
         mov.b128 {{%d1, %d2}}, %response; mov.b128 %response, {{%d1, %d2}};
         clusterlaunchcontrol.query_cancel.is_canceled.pred.b128 %p2, %response;
         @%p2 clusterlaunchcontrol.query_cancel.get_first_ctaid.v4.b32.b128 {{%b, _, _, _}}, %response;
         add.u32 %b, %b, %r2; @%p2 bra work;"
    );
    kernel(1, &body).blocks(12).with(|k| {
        (k.target, k.launch.cluster, k.launch.max_resident_blocks) = ("sm_100a", Some([cluster, 1, 1]), Some(cluster));
    })
}

#[test]
fn a_cancelled_cluster_does_not_run_and_its_work_is_done_once() {
    for cluster in [1, 2] {
        stealing(cluster).gives(101, |word| if word == 100 { cluster } else { (word < 12).into() });
    }
    let early = stealing(1).replace("get_first_ctaid.v4.b32.b128 {%b, _, _, _}", "get_first_ctaid::x.b32.b128 %b");
    early.gives(12, |_| 1);
    early.replace(WAIT, "").with(|k| k.launch.instruction_limit = 1000).has(BulkCopyNotAwaited);
}

#[test]
fn a_bulk_store_writes_zeros() {
    let body = "st.shared.u32 [%mine], 7; bar.sync 0; @%leader st.bulk.weak.shared::cta [%s+8], 64, 0; bar.sync 0;
        ld.shared.u32 %r0, [%mine]; st.global.u32 [%slot], %r0;";
    kernel(32, body).with(|k| k.target = "sm_100").gives(32, |word| if (2..18).contains(&word) { 0 } else { 7 });
}
