//! Tensor memory and the `tcgen05` instructions.

mod forms;
mod movement;
mod ordering;
mod products;

use crate::kernel::{Kernel, kernel};

const BEFORE: &str = "tcgen05.fence::before_thread_sync;";
const AFTER: &str = "tcgen05.fence::after_thread_sync;";
const WAIT_LD: &str = "tcgen05.wait::ld.sync.aligned;";
const WAIT_ST: &str = "tcgen05.wait::st.sync.aligned;";
const SYNC: &str = "barrier.cluster.arrive; barrier.cluster.wait;";
const ALLOC: &str = "@%first_warp tcgen05.alloc.GROUP.sync.aligned.shared::cta.b32 [bars+24], 128;";
const DEALLOC: &str = "@%first_warp tcgen05.dealloc.GROUP.sync.aligned.b32 %base, 128;";
const COMMIT: &str =
    "@%issuer tcgen05.commit.GROUP.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64 [bars], %all;";
const WAIT: &str = "{ done: mbarrier.try_wait.parity.shared.b64 %p0, [bars], 0; @!%p0 bra done; }";

/// Four warps in each of one or two blocks, with 128 columns at `%base` and an mbarrier at `bars`. `%tm` is the warp's
/// own lanes, `%desc` an unswizzled descriptor of `smem`, and `%issuer` the cluster's first thread.
fn with_tensor_memory(blocks: u32, body: &str) -> Kernel {
    let body = format!(
        ".reg .b32 %base, %tm; .reg .b64 %desc; .reg .b16 %all; .reg .pred %issuer;
         and.pred %issuer, %leader, %first_block; mov.b16 %all, {};
         bfe.u32 %r0, %s, 4, 14; cvt.u64.u32 %desc, %r0; or.b64 %desc, %desc, {:#x};
         @%leader mbarrier.init.shared.b64 [bars], 1; {SYNC} {ALLOC} bar.sync 0;
         ld.shared.u32 %base, [bars+24]; mad.lo.u32 %tm, %warp, 0x200000, %base;
         {body}
         {SYNC} {DEALLOC}",
        (1 << blocks) - 1,
        descriptor(0, 128, 256, 0),
    );
    kernel(128, &grouped(&body, blocks)).blocks(blocks).with(|kernel| {
        (kernel.target, kernel.version, kernel.launch.cluster) = ("sm_100a", "8.8", Some([blocks, 1, 1]));
    })
}

fn grouped(text: &str, blocks: u32) -> String {
    text.replace("GROUP", &format!("cta_group::{blocks}"))
}

fn descriptor(start: u64, leading: u64, stride: u64, swizzle_mode: u64) -> u64 {
    start >> 4 | leading >> 4 << 16 | stride >> 4 << 32 | 1 << 46 | swizzle_mode << 61
}

/// `{%r1, .., %r<count>}`.
fn registers(count: usize) -> String {
    format!("{{{}}}", Vec::from_iter((1..=count).map(|i| format!("%r{i}"))).join(", "))
}

/// Stores the thread's first `count` registers to the output, thread after thread and block after block.
fn output(count: usize) -> String {
    let stores: String = (0..count).map(|i| format!("st.global.u32 [%d0+{}], %r{};", 4 * i, i + 1)).collect();
    format!("mad.lo.u32 %r0, %b, 128, %t; mad.wide.u32 %d0, %r0, {}, %out; {stores}", 4 * count)
}

/// Outputs the first `count` columns, lane after lane.
fn dump(count: usize) -> String {
    format!("tcgen05.ld.sync.aligned.32x32b.x{count}.b32 {}, [%tm]; {WAIT_LD} {}", registers(count), output(count))
}

/// Makes `count` columns hold `1000 * lane + column`.
fn number_cells(count: usize) -> String {
    let values: String = (0..count).map(|i| format!("mad.lo.u32 %r{}, %t, 1000, {i};", i + 1)).collect();
    format!("{values} tcgen05.st.sync.aligned.32x32b.x{count}.b32 [%tm], {}; {WAIT_ST}", registers(count))
}

/// Copies `words` words from the block's part of the input to the shared address `to`, for the tensor core to read.
fn fill_shared(to: &str, words: usize, part: usize) -> String {
    format!(
        "mov.u32 %r150, %t; {{ more: mad.lo.u32 %r151, %b, {part}, %r150; mad.wide.u32 %d0, %r151, 4, %in;
         ld.global.u32 %r151, [%d0]; mad.lo.u32 %r152, %r150, 4, {to}; st.shared.u32 [%r152], %r151;
         add.u32 %r150, %r150, 128; setp.lt.u32 %p0, %r150, {words}; @%p0 bra more; }} fence.proxy.async;"
    )
}
