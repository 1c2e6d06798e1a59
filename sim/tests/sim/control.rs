//! Divergence, instructions between lanes, barriers, and kernels that cannot finish.

use bittile_sim::FaultKind::{Deadlock, IllegalOperand, InstructionLimit, Trap};
use bittile_sim::HazardKind::{BarrierMisuse, DivergentBarrier, SetmaxnregMisuse};

use crate::kernel::{Kernel, kernel};

fn storing(threads: u32, code: &str) -> Kernel {
    kernel(threads, &format!("{code}\nst.global.u32 [%slot], %r0;"))
}

#[test]
fn lanes_exchange_values() {
    storing(32, "shfl.sync.up.b32 %r0, %t, 3, 0x1800, -1;").gives(32, |t| if t % 8 < 3 { t } else { t - 3 });
    storing(32, "shfl.sync.down.b32 %r1|%p1, %t, 3, 0x101f, -1; selp.b32 %r0, %r1, 99, %p1;")
        .gives(32, |t| if t % 16 < 13 { t + 3 } else { 99 });
    storing(32, "shfl.sync.idx.b32 %r0, %t, 9, 0x1c1f, -1;").gives(32, |t| t / 4 * 4 + 1);
    storing(32, "vote.sync.ballot.b32 %r0, !%leader, -1;").gives(32, |_| !1);
    storing(32, "vote.sync.uni.pred %p1, %leader, -1; selp.b32 %r0, 1, 2, %p1;").gives(32, |_| 2);
    storing(32, "and.b32 %r1, %t, 16; shl.b32 %r1, 0xffff, %r1; redux.sync.add.u32 %r0, %t, %r1;")
        .gives(32, |t| if t < 16 { 120 } else { 376 });
    storing(32, "shr.u32 %r1, %t, 2; match.any.sync.b32 %r0, %r1, -1;").gives(32, |t| 15 << (t / 4 * 4));
    storing(32, "elect.sync _|%p1, -1; selp.b32 %r0, 1, 0, %p1;").gives(32, |t| (t == 0).into());
    storing(32, "mov.u32 %r0, %lanemask_gt;").gives(32, |t| u32::MAX << t << 1);
    let pair = |a: u32, b: u32| a | b << 16;
    storing(32, "mad.lo.u32 %r1, %t, 0x20002, 0x10000; movmatrix.sync.aligned.m8n8.trans.b16 %r0, %r1;")
        .gives(32, |t| pair(16 * (t % 4) + t / 4, 16 * (t % 4) + 8 + t / 4));
}

#[test]
fn lanes_meet_again_after_loops_and_out_of_line_blocks() {
    let body = "mov.b32 %r1, 0; setp.lt.u32 %p2, %t, 7;
        LOOP: add.u32 %r1, %r1, 1; setp.le.u32 %p1, %r1, %t; @%p1 bra LOOP;
        @%p2 bra COLD;
        JOIN: activemask.b32 %r2; add.u32 %r0, %r1, %r2; st.global.u32 [%slot], %r0; ret;
        COLD: add.u32 %r1, %r1, 100; bra JOIN;";
    kernel(32, body).gives(32, |t| if t < 7 { t + 100 } else { t });
}

#[test]
fn scopes_have_their_own_registers_and_labels() {
    let scope = |n| format!("{{ .reg .b32 %t; mov.b32 %t, {n}; bra SKIP; trap; SKIP: add.u32 %r0, %r0, %t; }}");
    storing(32, &format!("mov.b32 %r0, %t; {} {} add.u32 %r0, %r0, %t;", scope(10), scope(200)))
        .gives(32, |t| 2 * t + 210);
}

#[test]
fn local_arrays_and_module_constants_are_indexed() {
    let body = ".local .align 4 .b32 own[2]; .const .align 4 .b32 table[3] = {7, 8, 9}; .global .b8 more[] = {1, 20};
        st.local.u32 [own+4], %t; cvta.local.u64 %d1, own; ld.u32 %r1, [%d1+4];
        rem.u32 %r2, %t, 3; mov.u64 %d2, table; mad.wide.u32 %d2, %r2, 4, %d2; ld.const.u32 %r2, [%d2];
        ld.global.nc.u8 %r3, [more+1]; add.u32 %r0, %r1, %r2; add.u32 %r0, %r0, %r3;";
    storing(40, body).gives(40, |t| t + 27 + t % 3);
}

const FUNCTIONS: &str = "
    .extern .func (.param .b32 count) vprintf(.param .b64 format, .param .b64 values);
    .extern .func __assertfail(.param .b64 text, .param .b64 file, .param .b32 line, .param .b64 f, .param .b64 size);
    .func (.param .b32 result) clamp(.param .b32 a, .param .b32 b) {
        .reg .pred %p1; .reg .b32 %r<2>; ld.param.b32 %r0, [a]; ld.param.b32 %r1, [b]; st.param.b32 [result], %r0;
        setp.le.u32 %p1, %r0, %r1; @%p1 ret; st.param.b32 [result+0], %r1; ret;
    }
    .func (.param .b32 b) at_most_20(.param .b32 result) {
        { .param .b32 a; st.param.b32 [a], 20; call.uni (b), clamp, (result, a); }
    }
    .func forever() { call forever; }";

#[test]
fn functions_are_called_with_their_own_registers() {
    let call = |text: &str| {
        let body = format!("mov.b32 %r1, 100; .param .b32 a, b; st.param.b32 [a], %t; st.param.b32 [b], 77;\n{text};");
        storing(32, &(body + "ld.param.b32 %r0, [b]; add.u32 %r0, %r0, %r1;")).with(|k| k.functions = FUNCTIONS)
    };
    call("call (b), at_most_20, (a)").gives(32, |t| 100 + t.min(20));
    call("@!%leader call (b), at_most_20, (a)").gives(32, |t| if t == 0 { 177 } else { 100 + t.min(20) });
    // The text is "%d;", and the one value is `a`.
    let pointers = ".global .b8 text[4] = {37, 100, 59}; .param .b64 p, q; .local .b32 own; st.local.b32 [own], %t;
        cvta.global.u64 %d1, text; st.param.b64 [p], %d1; cvta.local.u64 %d1, own; st.param.b64 [q], %d1;";
    let printed = call(&format!("{pointers} call (a), vprintf, (p, q)")).run().unwrap().report.printed;
    assert_eq!(printed, String::from_iter((0..32).map(|t| format!("{t};"))));
    call(&format!("{pointers} @%leader call __assertfail, (p, p, b, p, p)")).faults(Trap, "`%d;` at %d;:77 failed");
    for (text, why) in [
        ("call forever", "recursion"),
        ("call __assertfail, (a)", "not those that the driver declares"),
        ("call missing, ()", "does not define it"),
        ("call clamp, (a)", "3 results and parameters, not 1"),
        ("call (b), at_most_20, (%r1)", "not a .param variable"),
    ] {
        let error = call(text).run().err().unwrap().to_string();
        assert!(error.contains(why), "{error}");
    }
}

#[test]
fn matrices_of_bytes_are_transposed_and_widened() {
    let with = |code: &str| {
        let fill = "mad.lo.u32 %r1, %t, 0x08080808, 0x03020100; add.u32 %r2, %r1, 0x04040404;
            mad.lo.u32 %r3, %t, 8, %s; st.shared.v2.u32 [%r3], {%r1, %r2}; mad.lo.u32 %r3, %t, 16, %s; bar.sync 0;";
        storing(32, &format!("{fill} {code}")).with(|kernel| kernel.target = "sm_120a")
    };
    let word = |byte: &dyn Fn(u32) -> u32| (0..4).map(|j| byte(j) << (8 * j)).sum::<u32>();
    with("ldmatrix.sync.aligned.m16n16.x1.trans.shared.b8 {%r4, %r0}, [%r3];")
        .gives(32, |t| word(&|j| 16 * (4 * (t % 4) + j) + 8 + t / 4));
    with("ldmatrix.sync.aligned.m8n16.x1.shared.b8x16.b4x16_p64 {%r0}, [%r3];")
        .gives(32, |t| word(&|j| (16 * (t / 4) + 2 * (t % 4) + j / 2) >> (4 * (j % 2)) & 15));
    let stored = |at: u32| 8 * (4 * (at % 8) + at / 32) + at / 16 % 2 + at / 8 % 2 * 2;
    with("stmatrix.sync.aligned.m16n8.x1.trans.shared.b8 [%r3], {%r1}; bar.sync 0; ld.shared.u32 %r0, [%mine];")
        .gives(32, |t| word(&|j| stored(4 * t + j)));
}

#[test]
fn barriers_reduce_over_the_block() {
    storing(96, "bar.red.popc.u32 %r0, 0, %first_lane;").gives(96, |_| 3);
    storing(96, "bar.red.or.pred %p1, 1, 96, %leader; selp.b32 %r0, 1, 0, %p1;").gives(96, |_| 1);
    storing(96, "barrier.red.and.pred %p1, 1, !%leader; selp.b32 %r0, 1, 0, %p1;").gives(96, |_| 0);
}

#[test]
fn an_early_return_and_unaligned_barriers_in_branches_are_legal() {
    storing(64, "setp.ge.u32 %p1, %t, 20; @%p1 ret; bar.sync 0; mov.b32 %r0, 1;").gives(64, |t| (t < 20).into());
    for sync in ["barrier.sync 0;", "bar.warp.sync -1;"] {
        let body = format!(
            "@%leader bra OTHER; {sync} bra END; OTHER: st.shared.u32 [smem], 6; {sync} END: ld.shared.u32 %r0, [smem];"
        );
        storing(32, &body).gives(32, |_| 6);
    }
}

#[test]
fn divergent_barriers_are_reported() {
    kernel(32, "@%leader bar.sync 0;").has(DivergentBarrier);
    kernel(32, "@%leader bra OTHER; bar.sync 0; ret;\nOTHER: bar.sync 0;").has(DivergentBarrier);
    kernel(64, "@%first_warp bra OTHER; bar.sync 0; ret;\nOTHER: bar.sync 0;").has(DivergentBarrier);
    storing(32, "@%leader bra END; bar.sync 0; END: mov.b32 %r0, 1;").has(DivergentBarrier);
    storing(64, "@%first_warp bra END; bar.sync 0; END: mov.b32 %r0, 1;").has(DivergentBarrier);
    kernel(32, "@%leader ret; ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r0}, [smem];").has(DivergentBarrier);
    kernel(32, "shfl.sync.idx.b32 %r0, %t, 0, 31, 0xffff;").has(DivergentBarrier);
}

#[test]
fn misused_named_barriers_are_reported() {
    kernel(96, "selp.b32 %r1, 64, 96, %first_warp; bar.sync 1, %r1;").has(BarrierMisuse);
    kernel(64, "@%first_warp bar.arrive 1, 96; bar.sync 1, 96;").has(BarrierMisuse);
    kernel(64, "@%first_warp bar.sync 1, 64; @!%first_warp bar.red.popc.u32 %r0, 1, 64, %leader;").has(BarrierMisuse);
    kernel(64, "add.u32 %r1, %b, 16; bar.sync %r1;").faults(IllegalOperand, "no barrier 16");
    kernel(64, "add.u32 %r1, %b, 48; bar.sync 0, %r1;").faults(IllegalOperand, "48 threads");
}

#[test]
fn a_kernel_that_cannot_finish_is_stopped() {
    kernel(64, "bar.sync %warp, 64;").faults(Deadlock, "warps 0 to 1 are at `bar.sync`");
    kernel(32, "SPIN: ld.volatile.global.u32 %r0, [%out]; setp.eq.u32 %p1, %r0, 0; @%p1 bra SPIN;")
        .blocks(3)
        .faults(Deadlock, "no thread can advance");
    kernel(32, "SPIN: bra SPIN;").with(|k| k.launch.instruction_limit = 10_000).faults(InstructionLimit, "10000");
    kernel(32, "@%leader trap;").faults(Trap, "trapped");
}

#[test]
fn only_resident_blocks_can_wait_for_each_other() {
    let gather = kernel(
        1,
        "red.global.add.u32 [%out], 1; mov.u32 %r1, %nctaid.x;
         SPIN: ld.relaxed.gpu.global.u32 %r0, [%out]; setp.lt.u32 %p1, %r0, %r1; @%p1 bra SPIN;",
    );
    // A T4 has 40 SMs, each with shared memory for one of these blocks.
    let gather = gather.with(|k| (k.target, k.launch.dynamic_shared_bytes) = ("sm_75", 20_000));
    gather.clone().blocks(40).gives(1, |_| 40);
    gather.clone().blocks(41).faults(Deadlock, "no thread can advance");
    gather.clone().blocks(2).with(|k| k.launch.max_resident_blocks = Some(1)).faults(Deadlock, "no thread can advance");
    let error = gather.blocks(41).with(|k| k.launch.cooperative = true).run().err().unwrap();
    assert!(error.to_string().contains("where 40 fit"), "{error}");
}

#[test]
fn a_lock_taken_by_lanes_of_one_warp_makes_progress() {
    let body = "TRY: atom.acquire.gpu.global.cas.b32 %r1, [%out+4], 0, 1; setp.ne.u32 %p1, %r1, 0; @%p1 bra TRY;
        ld.global.u32 %r0, [%out]; add.u32 %r0, %r0, 1; st.global.u32 [%out], %r0;
        st.release.gpu.global.u32 [%out+4], 0;";
    kernel(40, body).blocks(3).gives(1, |_| 120);
}

#[test]
fn registers_come_from_the_pool_of_the_block() {
    let body = "setp.lt.u32 %p1, %t, 128;
        @%p1 setmaxnreg.inc.sync.aligned.u32 232; @!%p1 setmaxnreg.dec.sync.aligned.u32 24; mov.b32 %r0, 1;";
    let balanced = storing(256, body).with(|kernel| kernel.directives = ".maxnreg 128");
    balanced.gives(256, |_| 1);
    balanced.replace("232", "240").faults(Deadlock, "setmaxnreg.inc");
    balanced.replace("dec.sync.aligned.u32 24", "dec.sync.aligned.u32 136").has(SetmaxnregMisuse);
    // The assembler starts no thread with more registers than the largest increase asks for.
    balanced.replace("232", "64").gives(256, |_| 1);
    balanced.replace("%t, 128", "%t, 96").has(SetmaxnregMisuse);
    balanced
        .with(|kernel| kernel.directives = "")
        .replace("@%p1 setmaxnreg.inc.sync.aligned.u32 232;", "")
        .warns(SetmaxnregMisuse);
}
