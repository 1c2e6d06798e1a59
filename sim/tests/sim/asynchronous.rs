//! `cp.async`, mbarriers, bulk copies and `wgmma`: values, and each rule of their ordering.

use bittile_sim::FaultKind::{Deadlock, IllegalOperand, Misaligned, OutOfBounds};
use bittile_sim::HazardKind::*;
use bittile_sim::TensorMap;

use crate::kernel::{Kernel, MAP, kernel};

fn wait(barrier: &str, parity: &str) -> String {
    format!(
        "{{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared.b64 done, [{barrier}], {parity}; @!done bra AGAIN; }}"
    )
}

fn copy_and_exchange() -> Kernel {
    let body = "mad.wide.u32 %d1, %t, 4, %in; xor.b32 %r1, %mine, 128;
        cp.async.ca.shared.global [%mine], [%d1], 4;
        cp.async.commit_group; cp.async.commit_group;
        cp.async.wait_group 1;
        bar.sync 0; // landed
        ld.shared.u32 %r0, [%r1]; st.global.u32 [%slot], %r0;
        bar.sync 0; // read
        cp.async.ca.shared.global [%mine], [%d1+4], 4;";
    kernel(64, body)
}

#[test]
fn cp_async_needs_its_commit_its_wait_and_a_barrier() {
    let correct = copy_and_exchange();
    correct.gives(64, |t| t ^ 32);
    correct.replace("wait_group 1", "wait_all").gives(64, |t| t ^ 32);
    for (from, to) in [
        ("wait_group 1", "wait_group 2"),
        ("cp.async.commit_group; cp.async.commit_group;", ""),
        ("bar.sync 0; // landed", ""),
        ("cp.async.wait_group 1;", "bar.sync 0; cp.async.wait_group 1; ld.shared.u32 %r0, [%r1];"),
        ("cp.async.wait_group 1;", "st.global.u32 [%d1], 0; cp.async.wait_group 1;"),
        ("cp.async.commit_group;", "cp.async.ca.shared.global [%mine], [%d1], 4; cp.async.commit_group;"),
    ] {
        correct.replace(from, to).has(CpAsyncNotAwaited);
    }
    correct.replace("bar.sync 0; // read", "").has(SharedRace);
}

#[test]
fn cp_async_lands_no_earlier_than_its_wait() {
    let early =
        copy_and_exchange().replace("wait_group 1", "wait_group 2").with(|kernel| kernel.launch.hazards = false);
    assert_eq!(early.run().unwrap().output[..64], [u32::MAX; 64]);
}

#[test]
fn a_short_source_is_filled_with_zeros_and_an_empty_one_is_not_read() {
    let body = "mad.lo.u32 %r1, %t, 16, %s; shl.b32 %r2, %t, 2; selp.b64 %d1, 0, %in, %leader;
        cp.async.cg.shared.global [%r1], [%d1+16], 16, %r2; cp.async.wait_all;
        ld.shared.v4.u32 {%r3, %r4, %r5, %r6}, [%r1];
        mad.wide.u32 %d2, %t, 16, %out; st.global.v4.u32 [%d2], {%r3, %r4, %r5, %r6};";
    kernel(5, body).gives(20, |i| if i % 4 < i / 4 { 4 + i % 4 } else { 0 });
    kernel(5, body).replace("16, %r2;", "16, %leader;").gives(20, |i| if i < 4 { 0 } else { 4 + i % 4 });
    kernel(6, body).faults(IllegalOperand, "source size 20");
}

/// Warp 0 refills one stage four times, and warps 1 and 2 each sum one word of it.
fn ring(arrivals: u32, fill: &str) -> Kernel {
    let (wait_empty, wait_full) = (wait("bars+8", "%r3"), wait("bars", "%r2"));
    let body = format!(
        "@%leader mbarrier.init.shared.b64 [bars], {arrivals};
         @%leader mbarrier.init.shared.b64 [bars+8], 2;
         fence.proxy.async; // initialised
         bar.sync 0;
         mov.b32 %r0, 0; mov.b32 %r1, 0;
         LOOP: and.b32 %r2, %r1, 1; xor.b32 %r3, %r2, 1; @!%first_warp bra CONSUME;
         {wait_empty}
         mad.wide.u32 %d1, %r1, 128, %in; mad.wide.u32 %d2, %lane, 4, %d1;
         {fill}
         bra NEXT;
         CONSUME: {wait_full}
         xor.b32 %r4, %lane, 1; mad.lo.u32 %r4, %r4, 4, %s; ld.shared.u32 %r4, [%r4]; add.u32 %r0, %r0, %r4;
         fence.proxy.async; // loaded
         bar.warp.sync -1; // read
         @%first_lane mbarrier.arrive.shared.b64 _, [bars+8];
         NEXT: add.u32 %r1, %r1, 1; setp.lt.u32 %p1, %r1, 4; @%p1 bra LOOP;
         st.global.u32 [%slot], %r0;"
    );
    kernel(96, &body)
}

fn ring_sums(t: u32) -> u32 {
    if t < 32 { 0 } else { 192 + 4 * ((t % 32) ^ 1) }
}

fn bulk_ring() -> Kernel {
    let fill = "// refill
        @%leader mbarrier.arrive.expect_tx.shared.b64 _, [bars], 128;
        @%leader cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [smem], [%d1], 128, [bars];";
    ring(1, fill)
}

#[test]
fn a_ring_of_bulk_copies_needs_every_wait() {
    let correct = bulk_ring();
    correct.gives(96, ring_sums);
    // Consumers that never wait either read a copy in flight, or run through the phases before there is one.
    correct.replace(&wait("bars", "%r2"), "").has_one_of(&[BulkCopyNotAwaited, MbarrierPhase]);
    correct.replace(&wait("bars+8", "%r3"), "").has(BulkCopyNotAwaited);
    correct.replace("bar.warp.sync -1; // read", "").has(SharedRace);
    correct.replace("[bars+8], 2", "[bars+8], 1").has(MbarrierPhase);
    correct.replace("bar.sync 0;", "").has(MbarrierMisuse);
    correct.replace("[bars], 128;", "[bars], 144;").faults(Deadlock, "lacks 0 arrivals and 16 bytes");
    correct.replace("[bars], 128;", "[bars], 112;").faults(Deadlock, "-16 bytes");
    correct.replace("@%first_lane mbarrier.arrive", "@%leader mbarrier.arrive").faults(Deadlock, "lacks 2 arrivals");
}

#[test]
fn a_load_must_finish_before_its_reader_releases_the_slot() {
    let (fence, release) = ("fence.proxy.async; // loaded", "@%first_lane mbarrier.arrive.shared.b64 _, [bars+8];");
    let unfenced = bulk_ring().replace(fence, "// loaded");
    let producer_fences = unfenced.replace("// refill", "fence.proxy.async;");
    unfenced.has(LoadWithoutProxyFence);
    producer_fences.has(LoadWithoutProxyFence);
    unfenced.replace(release, &format!("@%first_lane fence.proxy.async; {release}")).gives(96, ring_sums);

    let store = "st.global.u32 [%slot], %r0;";
    for finishes in [store, "bar.sync 1, 64;", "fence.acq_rel.cta;"] {
        producer_fences.replace("// loaded", finishes).gives(96, ring_sums);
        unfenced.replace("// loaded", finishes).warns(ProxyFenceAdvised);
    }
    for too_late in [store, "fence.proxy.async;"] {
        producer_fences.replace(release, &format!("{release} {too_late}")).has(LoadWithoutProxyFence);
    }
    for no_help in [
        "fence.proxy.async.global;",
        "st.global.u32 [%slot], %t;",
        "mov.b32 %r4, 0; st.global.u32 [%slot], %r4;",
        "ld.shared.u32 %r5, [smem]; st.global.u32 [%slot], %r5;",
        "mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%r5, %r6}, {%r4}, {%r4}, {%r0, %r0};",
    ] {
        producer_fences.replace("// loaded", no_help).has(LoadWithoutProxyFence);
    }
}

#[test]
fn a_warp_that_refills_what_it_read_needs_the_fence_too() {
    let body = format!(
        "@%leader mbarrier.init.shared.b64 [bars], 1; st.shared.u32 [%mine], %t; fence.proxy.async; bar.sync 0;
         ldmatrix.sync.aligned.m8n8.x1.shared.b16 {{%r0}}, [smem]; fence.proxy.async; // loaded
         bar.warp.sync -1; @%leader mbarrier.arrive.expect_tx.shared.b64 _, [bars], 128;
         @%leader cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [smem], [%in], 128, [bars];
         {} st.global.u32 [%slot], %r0;",
        wait("bars", "0")
    );
    kernel(32, &body).gives(32, |t| t % 4);
    kernel(32, &body).replace("fence.proxy.async; // loaded", "").has(LoadWithoutProxyFence);
}

#[test]
fn an_arrival_after_cp_async_publishes_the_copies_alone() {
    let copy = "cp.async.ca.shared.global [%mine], [%d2], 4;";
    let store = "ld.global.u32 %r5, [%d2]; st.shared.u32 [%mine], %r5;";
    let (arrive, after_copies) =
        ("mbarrier.arrive.shared.b64 _, [bars];", "cp.async.mbarrier.arrive.noinc.shared.b64 [bars];");
    ring(32, &format!("{copy} {after_copies}")).gives(96, ring_sums);
    ring(32, &format!("{copy} cp.async.mbarrier.arrive.shared.b64 [bars]; {arrive}")).gives(96, ring_sums);
    ring(32, &format!("{store} {arrive}")).gives(96, ring_sums);
    ring(32, &format!("{copy} {arrive}")).has(CpAsyncNotAwaited);
    ring(32, &format!("{store} {after_copies}")).has(SharedRace);
    ring(32, &format!("{store} mbarrier.arrive.relaxed.cta.shared.b64 _, [bars];")).has(SharedRace);
}

#[test]
fn misused_mbarriers_are_reported() {
    let with = |code: &str| kernel(1, &format!("mbarrier.init.shared.b64 [bars], 1; {code}"));
    with("mbarrier.test_wait.parity.shared.b64 %p1, [bars], 0; mbarrier.arrive.shared.b64 %d1, [bars];
          mbarrier.test_wait.shared.b64 %p2, [bars], %d1; mbarrier.inval.shared.b64 [bars];
          selp.b32 %r1, 1, 0, %p1; selp.b32 %r2, 1, 0, %p2; st.global.v2.u32 [%out], {%r1, %r2}; st.shared.u32 [bars], 0;")
    .gives(2, |i| i);
    for code in [
        "st.shared.u32 [bars+4], 0;",
        "mbarrier.init.shared.b64 [bars], 1;",
        "mbarrier.init.shared.b64 [bars+8], %t; mbarrier.test_wait.parity.shared.b64 %p1, [bars+8], 1;",
        "add.u32 %r1, %t, 0x100000; mbarrier.init.shared.b64 [bars+8], %r1;",
        "mbarrier.arrive.shared.b64 _, [bars+8];",
        "mbarrier.arrive.shared.b64 _, [bars], 2;",
        "mbarrier.arrive.noComplete.shared.b64 %d1, [bars], 1;",
        "add.u32 %r1, %t, 0x100000; mbarrier.expect_tx.shared.b64 [bars], %r1;",
    ] {
        with(code).has(MbarrierMisuse);
    }
    with("mbarrier.init.shared.b64 [bars+8], %t;").warns(MbarrierMisuse);
    with("mbarrier.arrive.shared.b64 _, [bars]; mbarrier.arrive.shared.b64 _, [bars];").has(MbarrierPhase);
    with("mbarrier.arrive.shared.b64 _, [bars+4];").faults(Misaligned, "multiple of 8");
    with("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [smem], [%in], 16, [bars];")
        .has(BulkCopyNotAwaited);
    let load = "mbarrier.arrive.expect_tx.shared.b64 _, [bars], 16;
        cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [smem], [%in], 16, [bars];";
    with(&format!("{load} {}", wait("bars", "0"))).warns(ProxyFenceAdvised);
}

#[test]
fn a_waiter_that_nothing_holds_back_can_miss_a_phase() {
    let waited = wait("bars", "0");
    let body = format!(
        "@%leader mbarrier.init.shared.b64 [bars], 1; bar.sync 0;
         @%leader mbarrier.arrive.shared.b64 _, [bars]; {waited} bar.sync 1, 64;
         @%leader mbarrier.arrive.shared.b64 _, [bars]; st.global.u32 [%slot], 1;"
    );
    kernel(64, &body).gives(64, |_| 1);
    // Here the second warp runs its wait in time, but only by luck.
    let lucky = kernel(64, &body).replace(
        &format!("{waited} bar.sync 1, 64;"),
        &format!(
            "{waited} @!%first_warp st.volatile.shared.u32 [smem], 1;
         SPIN: ld.volatile.shared.u32 %r1, [smem]; setp.ne.u32 %p1, %r1, 1; @%p1 bra SPIN;"
        ),
    );
    lucky.has(MbarrierPhase);
}

#[test]
fn a_bulk_store_needs_a_fence_a_barrier_and_a_wait() {
    let body = "st.shared.u32 [%mine], %t;
        fence.proxy.async.shared::cta; bar.sync 0;
        @%leader cp.async.bulk.global.shared::cta.bulk_group [%out], [smem], 256;
        cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;";
    let correct = kernel(64, body);
    correct.gives(64, |t| t);
    correct.replace("fence.proxy.async.shared::cta; bar.sync 0;", "bar.sync 0; fence.proxy.async;").gives(64, |t| t);
    correct.replace("fence.proxy.async.shared::cta;", "").has(StoreWithoutProxyFence);
    correct.replace("fence.proxy", "@%leader fence.proxy").has(StoreWithoutProxyFence);
    correct.replace("async.shared::cta;", "async.global;").has(StoreWithoutProxyFence);
    correct.replace("bar.sync 0;", "").has(SharedRace);
    correct.replace("cp.async.bulk.commit_group;", "").has(BulkCopyNotAwaited);
    correct.replace(".read 0;", ".read 0; st.shared.u32 [%mine], 0;").has(BulkCopyNotAwaited);
    correct.replace(".read 0;", ".read 0; @%leader ld.global.u32 %r0, [%out];").has(BulkCopyNotAwaited);
    correct.replace(".read 0;", " 0; @%leader ld.global.u32 %r0, [%out];").gives(64, |t| t);
    correct.replace("256;", "272;").has(UninitializedOutput);
    let sum = "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.u32";
    correct.replace("cp.async.bulk.global.shared::cta.bulk_group", sum).blocks(3).gives(64, |t| 3 * t);
}

/// A 16 x 3 x 3 x 3 x 3 tensor of words, or its first dimensions, with a box of 8 x 2 x 2 x 2 x 2.
fn tensor<const RANK: usize, const SWIZZLE: u32>(address: u64, _: u64) -> TensorMap {
    TensorMap {
        data_type: 2,
        address,
        dims: [16, 3, 3, 3, 3][..RANK].into(),
        strides: [64, 192, 576, 1728][..RANK - 1].into(),
        box_dims: [8, 2, 2, 2, 2][..RANK].into(),
        element_strides: vec![1; RANK],
        swizzle: SWIZZLE,
        ..TensorMap::default()
    }
}

fn load_box(origin: &[i32], map: fn(u64, u64) -> TensorMap) -> Kernel {
    let (rank, waited) = (origin.len(), wait("bars", "0"));
    let (words, origin) = (8 << (rank - 1), format!("{origin:?}").replace('[', "{").replace(']', "}"));
    let body = format!(
        "{MAP} prefetch.tensormap [%map]; @%leader mbarrier.init.shared.b64 [bars], 1; fence.proxy.async; bar.sync 0;
         @%leader mbarrier.arrive.expect_tx.shared.b64 _, [bars], {words} * 4;
         @%leader cp.async.bulk.tensor.{rank}d.shared::cluster.global.mbarrier::complete_tx::bytes [smem+0], [%map, {origin}], [bars];
         {waited} ld.shared.u32 %r0, [%mine]; st.global.u32 [%slot], %r0;"
    );
    kernel(words, &body).with(|kernel| kernel.map = Some(map))
}

#[test]
fn tensor_loads_of_every_rank_fill_the_outside_with_zeros() {
    let origin = [12, 1, -1, 2, 0];
    let element = |rank: usize, i: u32| {
        let offsets = [i % 8, i / 8 % 2, i / 16 % 2, i / 32 % 2, i / 64];
        let position =
            |dim: usize| u32::try_from(origin[dim] + offsets[dim] as i32).ok().filter(|&x| x < [16, 3, 3, 3, 3][dim]);
        (0..rank).map(|dim| Some(position(dim)? * [1, 16, 48, 144, 432][dim])).sum::<Option<u32>>().unwrap_or(0)
    };
    for (rank, map) in (1..).zip([tensor::<1, 0>, tensor::<2, 0>, tensor::<3, 0>, tensor::<4, 0>, tensor::<5, 0>]) {
        load_box(&origin[..rank], map).gives(8 << (rank - 1), |i| element(rank, i));
    }
    // The 32-byte swizzle swaps neighbouring 16 bytes in every second 128.
    load_box(&origin, tensor::<5, 1>).gives(128, |i| element(5, i ^ (i / 32 % 2 * 4)));
}

#[test]
fn strides_may_shrink_overlap_or_be_zero() {
    fn strided<const ROW: u64, const PLANE: u64>(input: u64, output: u64) -> TensorMap {
        TensorMap { strides: vec![4 * ROW, 4 * PLANE], ..tensor::<3, 0>(input, output) }
    }
    let gives = |map, row: u32, plane: u32| {
        load_box(&[0, 0, 1], map).gives(32, |i| i % 8 + i / 8 % 2 * row + (1 + i / 16) * plane)
    };
    gives(strided::<48, 16>, 48, 16);
    gives(strided::<4, 8>, 4, 8);
    gives(strided::<16, 0>, 16, 0);
}

#[test]
fn tensor_copies_keep_the_rules_of_the_hardware() {
    let correct = load_box(&[0, 0], tensor::<2, 0>);
    correct.replace("[smem+0]", "[smem+64]").faults(Misaligned, "multiple of 128");
    correct.replace("{0, 0}", "{1, 0}").faults(Misaligned, "multiple of 16 bytes");
    correct.replace("[smem+0]", "[smem+16384]").faults(OutOfBounds, "shared");
    correct.replace("[%map, {", "[%in, {").faults(IllegalOperand, "no tensor map");
    load_box(&[0, 0], tensor::<3, 0>).faults(IllegalOperand, "rank 3");
    let swizzled = load_box(&[0, 0], tensor::<2, 1>);
    swizzled.replace("[smem+0]", "[smem+128]").replace("[%mine]", "[%mine+128]").warns(SwizzleMisaligned);
}

#[test]
fn a_kernel_can_build_a_tensor_map_of_its_own() {
    let fields = [
        "rank.shared::cta.b1024.b32 [smem+1024], 1",
        "global_address.shared::cta.b1024.b64 [smem+1024], %in",
        "elemtype.shared::cta.b1024.b32 [smem+1024], 10",
        "global_stride.shared::cta.b1024.b64 [smem+1024], 0, 256",
        "global_dim.shared::cta.b1024.b32 [smem+1024], 0, 12",
        "global_dim.shared::cta.b1024.b32 [smem+1024], 1, 9",
        "box_dim.shared::cta.b1024.b32 [smem+1024], 0, 16",
        "box_dim.shared::cta.b1024.b32 [smem+1024], 1, 2",
        "element_stride.shared::cta.b1024.b32 [smem+1024], 0, 1",
        "element_stride.shared::cta.b1024.b32 [smem+1024], 1, 1",
    ];
    let edits = fields.map(|field| format!("@%leader tensormap.replace.tile.{field};")).concat();
    let build = format!(
        "st.shared.u32 [%mine+1024], 0; bar.warp.sync -1; {edits} add.u64 %map, %out, 1024;
         tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned [%map], [smem+1024], 128;
         fence.proxy.tensormap::generic.acquire.gpu [%map], 128;"
    );
    let built = load_box(&[0, 1], tensor::<2, 0>).replace(MAP, &build).with(|kernel| kernel.launch.block[0] = 32);
    let built = built.replace("ld.shared", "setp.ge.u32 %p1, %t, 16; @%p1 ret; ld.shared");
    built.gives(16, |i| if i % 8 < 6 { 64 * (1 + i / 8) + i % 8 } else { 0 });
    built.replace("0, 256", "0, 250").faults(IllegalOperand, "not a multiple of 16");
}

/// A 64 x 8 x 16 product of ones: A in registers, and B written to shared memory by the threads.
fn product_of_ones() -> Kernel {
    let body = "mov.b64 %d1, 0x0000001000080040; mov.b32 %r9, 0x3c003c00; st.shared.u32 [%mine], %r9;
        fence.proxy.async; bar.sync 0; // written
        add.u32 %r4, %r9, 0; mov.b32 %r0, 0; mov.b32 %r1, 0; mov.b32 %r2, 0; mov.b32 %r3, 0;
        wgmma.fence.sync.aligned;
        wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%r0, %r1, %r2, %r3}, {%r4, %r9, %r9, %r9}, %d1, 1, 1, 1, 0;
        wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%r0, %r1, %r2, %r3}, {%r4, %r9, %r9, %r9}, %d1, 1, 1, 1, 0;
        wgmma.commit_group.sync.aligned;
        wgmma.wait_group.sync.aligned 0;
        st.global.u32 [%slot], %r0;
        bar.sync 0; // read
        st.shared.u32 [%mine], 0;";
    kernel(128, body)
}

#[test]
fn wgmma_needs_its_fences_and_its_wait() {
    let correct = product_of_ones();
    correct.gives(128, |_| 32f32.to_bits());
    let (fence, commit) = ("wgmma.fence.sync.aligned;", "wgmma.commit_group.sync.aligned;");
    for (from, to, kind) in [
        ("fence.proxy.async;", "", StoreWithoutProxyFence),
        ("bar.sync 0; // written", "", SharedRace),
        (fence, "", WgmmaWithoutFence),
        (fence, &format!("{fence} add.u32 %r4, %r9, 0;"), WgmmaWithoutFence),
        (fence, &format!("{fence} add.f32 %r1, %r1, 1.0;"), WgmmaWithoutFence),
        (commit, "", WgmmaNotAwaited),
        (commit, &format!("{commit} add.u32 %r4, %r9, 0;"), WgmmaNotAwaited),
        ("aligned 0;", "aligned 1;", WgmmaNotAwaited),
        ("bar.sync 0; // read", "", WgmmaNotAwaited),
        (fence, &format!("@%first_warp add.u64 %d1, %d1, 16; {fence}"), WgmmaMismatch),
        ("wgmma.mma_async", "@%first_warp wgmma.mma_async", WgmmaMismatch),
        (
            "st.shared.u32 [%mine], %r9;",
            "cp.async.ca.shared.global [%mine], [%in], 4; cp.async.wait_all;",
            CpAsyncWithoutProxyFence,
        ),
    ] {
        let mutant = correct.replace(from, to);
        if kind == CpAsyncWithoutProxyFence { mutant.replace("fence.proxy.async;", "") } else { mutant }.has(kind);
    }
}

#[test]
fn a_mov_renames_a_running_accumulator() {
    let commit = "wgmma.commit_group.sync.aligned;";
    let renamed = product_of_ones()
        .replace(commit, &format!("{commit} mov.b32 %r20, %r0;"))
        .replace("[%slot], %r0", "[%slot], %r20");
    renamed.gives(128, |_| 32f32.to_bits());
    renamed.replace("aligned 0;", "aligned 1;").replace("st.shared.u32 [%mine], 0;", "").has(WgmmaNotAwaited);
}
