//! Races between lanes, warps, blocks and launches. Each test has a correct kernel, and breaks it one step at a time.

use bittile_sim::HazardKind::{AccessBeforeGriddepWait, GlobalRace, SharedRace, UninitializedOutput};
use bittile_sim::{Gpu, Machine};

use crate::kernel::{Kernel, WORDS, kernel, kinds, upload};

/// Each thread passes its number to the one whose number differs in `bit`, and then reuses its word.
fn exchange(threads: u32, bit: u32, sync: &str) -> Kernel {
    let body = format!(
        "xor.b32 %r1, %mine, {};
         st.shared.u32 [%mine], %t;
         {sync} // publish
         ld.shared.u32 %r0, [%r1];
         {sync} // release
         st.shared.u32 [%mine], 999;
         st.global.u32 [%slot], %r0;",
        4 * bit
    );
    kernel(threads, &body)
}

#[test]
fn shared_memory_needs_a_barrier_after_writes_and_after_reads() {
    let cluster = "barrier.cluster.arrive; barrier.cluster.wait;";
    for (bit, sync) in [(32, "bar.sync 0;"), (32, "bar.sync 3, 64;"), (32, cluster), (1, "bar.warp.sync -1;")] {
        let correct = exchange(64, bit, sync);
        correct.gives(64, |t| t ^ bit);
        correct.replace(&format!("{sync} // publish"), "").has(SharedRace);
        correct.replace(&format!("{sync} // release"), "").has(SharedRace);
    }
    exchange(64, 32, "bar.warp.sync -1;").has(SharedRace);
    exchange(64, 1, "shfl.sync.idx.b32 %r2, %t, 0, 31, -1;").has(SharedRace);
    exchange(64, 32, "membar.cta;").has(SharedRace);
}

#[test]
fn a_report_names_both_lines_and_both_threads() {
    let racy = exchange(64, 32, "bar.sync 0;").replace("bar.sync 0; // release", "");
    let report = racy.run().unwrap().report;
    let hazard = report.hazards.iter().find(|hazard| hazard.access.line == racy.line_of("999")).unwrap();
    let other = hazard.other.unwrap();
    assert_eq!(other.line, racy.line_of("ld.shared"));
    assert_eq!(hazard.access.thread.unwrap().thread ^ other.thread.unwrap().thread, 32);
    assert!(hazard.to_string().starts_with("shared_race at PTX line"), "{hazard}");
    assert!(racy.with(|kernel| kernel.launch.hazards = false).run().unwrap().report.hazards.is_empty());
}

#[test]
fn bytes_are_told_apart_and_equal_stores_are_let_pass() {
    let bytes = "add.u32 %r1, %s, %t; st.shared.u8 [%r1], %t; ld.shared.u8 %r0, [%r1]; st.global.u32 [%slot], %r0;";
    kernel(64, bytes).gives(64, |t| t);
    let equal =
        kernel(64, "st.shared.u32 [smem], 7; bar.sync 0; ld.shared.u32 %r0, [smem]; st.global.u32 [%slot], %r0;");
    equal.gives(64, |_| 7);
    equal.replace("[smem], 7", "[smem], %warp").has(SharedRace);
    equal.replace("[smem], 7", "[smem], %lane").has(SharedRace);
}

#[test]
fn every_reader_of_a_broadcast_is_remembered() {
    let body = "ld.shared.u32 %r0, [smem]; setp.ne.u32 %p1, %warp, 1;
        @%p1 bar.sync 1, 96; @%leader st.shared.u32 [smem], 1;";
    kernel(128, body).has(SharedRace);
}

#[test]
fn an_arrival_releases_but_does_not_acquire() {
    let body = "@%first_warp bra READ; st.shared.u32 [%mine], %t; bar.arrive 1, 64; ret;
        READ: bar.sync 1, 64; ld.shared.u32 %r0, [%mine+128]; st.global.u32 [%slot], %r0;";
    kernel(64, body).gives(32, |t| t + 32);
    kernel(64, body).replace("bar.sync 1, 64", "bar.arrive 1, 64").has(SharedRace);
}

/// The last of four blocks to draw a ticket sums what all of them stored, and resets the counter.
fn last_block_sums(ticket: &str) -> Kernel {
    let body = format!(
        "mad.wide.u32 %d1, %b, 256, %slot; st.global.u32 [%d1+256], %t;
         bar.sync 0; // stored
         @!%leader bra WAIT; {ticket} st.shared.u32 [smem], %r1;
         WAIT: bar.sync 0; // drawn
         ld.shared.u32 %r1, [smem]; setp.ne.u32 %p1, %r1, 3; @%p1 ret;
         ld.global.u32 %r1, [%slot+256]; ld.global.u32 %r2, [%slot+512];
         ld.global.u32 %r3, [%slot+768]; ld.global.u32 %r4, [%slot+1024];
         add.u32 %r1, %r1, %r2; add.u32 %r3, %r3, %r4; add.u32 %r0, %r1, %r3; st.global.u32 [%slot], %r0;
         @%leader st.global.u32 [%in], 0;"
    );
    kernel(64, &body).blocks(4)
}

#[test]
fn blocks_are_ordered_by_an_acquiring_and_releasing_atomic() {
    let correct = last_block_sums("atom.acq_rel.gpu.global.inc.u32 %r1, [%in], 3;");
    correct.gives(64, |t| 4 * t);
    for weaker in ["relaxed.gpu", "acquire.gpu", "release.gpu", "acq_rel.cta"] {
        correct.replace("acq_rel.gpu", weaker).has(GlobalRace);
    }
    correct.replace("bar.sync 0; // stored", "").has(GlobalRace);
    correct.replace("bar.sync 0; // drawn", "").has(SharedRace);
    correct.replace("ld.global.u32 %r2", "ld.global.nc.u32 %r2").has(GlobalRace);
}

#[test]
fn blocks_are_ordered_by_fences_around_a_relaxed_atomic() {
    let correct = last_block_sums("membar.gl; atom.global.add.u32 %r1, [%in], 1; fence.acq_rel.gpu;");
    correct.gives(64, |t| 4 * t);
    correct.replace("membar.gl;", "").has(GlobalRace);
    correct.replace("membar.gl;", "membar.cta;").has(GlobalRace);
    correct.replace("fence.acq_rel.gpu;", "").has(GlobalRace);
    let each_fences = correct.replace("membar.gl;", "").replace("bar.sync 0; // stored", "membar.gl; bar.sync 0;");
    each_fences.gives(64, |t| 4 * t);
    each_fences.replace("membar.gl; bar.sync 0;", "membar.gl;").with(|k| k.launch.block[0] = 32).has(GlobalRace);
}

#[test]
fn a_flag_orders_a_block_that_spins_on_it() {
    let body = "@%first_block bra WAIT; st.global.u32 [%out+4], 5; st.release.gpu.global.u32 [%in], 1; ret;
        WAIT: ld.acquire.gpu.global.u32 %r1, [%in]; setp.eq.u32 %p1, %r1, 0; @%p1 bra WAIT;
        ld.global.u32 %r0, [%out+4]; st.global.u32 [%out], %r0;";
    let correct = kernel(1, body).blocks(2);
    correct.gives(2, |_| 5);
    correct.replace("ld.acquire.gpu", "ld.volatile").has(GlobalRace);
    correct.replace("st.release.gpu", "st.volatile").has(GlobalRace);
}

#[test]
fn a_thread_that_saw_a_signal_may_reset_it() {
    let signals = ["red.relaxed.SCOPE.add.u32 [%out], 1;", "st.relaxed.SCOPE.u32 [%out], 1;"];
    let polls =
        ["ld.acquire.SCOPE.u32 %r1, [%out];", "ld.volatile.u32 %r1, [%out];", "atom.SCOPE.or.b32 %r1, [%out], 0;"];
    let lock = "setp.eq.u32 %p2, WAITER; @%p2 bra WAIT; fence.acq_rel.SCOPE; SIGNAL ret;
        WAIT: POLL setp.ne.u32 %p1, %r1, 1; @%p1 bra WAIT; st.global.u32 [%out], 7;";
    for (signal, poll) in signals.into_iter().flat_map(|signal| polls.map(|poll| (signal, poll))) {
        let between = |role: &str, scope| {
            lock.replace("SIGNAL", signal).replace("POLL", poll).replace("WAITER", role).replace("SCOPE", scope)
        };
        for waiter in 0..2 {
            let blocks = kernel(1, &between(&format!("%b, {waiter}"), "gpu")).blocks(2);
            blocks.gives(1, |_| 7);
            // Nothing has seen a second signal.
            blocks
                .replace(" ret;", " red.relaxed.gpu.or.b32 [%out+4], 0; ret;")
                .replace("[%out], 7", "[%out+4], 7")
                .has(GlobalRace);
            for scope in ["gpu", "cta"] {
                kernel(2, &between(&format!("%t, {waiter}"), scope)).gives(1, |_| 7);
                kernel(64, &format!("@!%first_lane ret; {}", between(&format!("%warp, {waiter}"), scope)))
                    .gives(1, |_| 7);
            }
        }
    }
}

#[test]
fn blocks_race_on_plain_accesses_but_not_on_atomics() {
    kernel(32, "st.global.u32 [%slot], 1;").blocks(2).has(GlobalRace);
    kernel(32, "ld.global.u32 %r0, [%in+64]; and.pred %p1, %leader, %first_block; @%p1 st.global.u8 [%in+67], 1;")
        .blocks(3)
        .has(GlobalRace);
    kernel(32, "red.global.add.u32 [%slot], 1;").blocks(50).gives(32, |_| 50);
    kernel(32, "red.cta.global.add.u32 [%slot], 1;").blocks(2).has(GlobalRace);
}

#[test]
fn fresh_global_memory_is_uninitialised_until_written() {
    let machine = Machine::new(Gpu::named("h100").unwrap());
    let (input, output) = (machine.alloc(256).unwrap(), machine.alloc(256).unwrap());
    let copy = kernel(1, "ld.global.u32 %r0, [%in]; st.global.u32 [%out], %r0;");
    let found = |kernel: &Kernel| kinds(&kernel.launch_on(&machine, input, output).unwrap().hazards);
    assert_eq!(found(&copy), [UninitializedOutput]);
    assert_eq!(found(&kernel(1, "red.global.add.u32 [%in+8], 1;")), [UninitializedOutput]);
    machine.fill(input, 4, 0).unwrap();
    assert_eq!(found(&copy), []);
    machine.copy(input + 3, input + 100, 1).unwrap();
    assert_eq!(found(&copy), [UninitializedOutput]);
    machine.fill(input, 256, 0).unwrap();
    machine.mark_uninitialized(input, 1).unwrap();
    assert_eq!(found(&copy), [UninitializedOutput]);
}

#[test]
fn a_dependent_launch_touches_only_settled_memory_before_its_wait() {
    let machine = Machine::new(Gpu::named("h100").unwrap());
    let (input, output) = (upload(&machine, &[0; WORDS]), upload(&machine, &[0; WORDS]));
    let run = |dependent, body: &str| {
        let kernel = kernel(64, body).with(|kernel| kernel.launch.dependent = dependent);
        kinds(&kernel.launch_on(&machine, input, output).unwrap().hazards)
    };
    let after_producer = |body: &str| {
        run(false, "@%leader st.global.u32 [%in], 1;");
        run(true, body)
    };
    let (read, early) = ("ld.global.u32 %r0, [%in];", [AccessBeforeGriddepWait]);
    assert_eq!(after_producer(&format!("ld.global.u32 %r0, [%in+4]; griddepcontrol.wait; {read}")), []);
    assert_eq!(after_producer(&format!("{read} griddepcontrol.wait;")), early);
    assert_eq!(after_producer("st.global.u32 [%slot], 0; griddepcontrol.wait;"), early);
    assert_eq!(after_producer("griddepcontrol.wait; ld.global.nc.u32 %r0, [%in];"), early);
    assert_eq!(after_producer(&format!("@%leader griddepcontrol.wait; {read}")), early);
    assert_eq!(after_producer(&format!("@%leader griddepcontrol.wait; bar.sync 0; {read}")), []);

    // A kernel that signals before it waits lets its successor overlap its predecessor.
    after_producer("griddepcontrol.wait; griddepcontrol.launch_dependents;");
    assert_eq!(run(true, read), []);
    after_producer("griddepcontrol.launch_dependents; griddepcontrol.wait; @%leader st.global.u32 [%in+8], 1;");
    assert_eq!(run(true, read), early);
    machine.synchronize();
    assert_eq!(run(true, read), []);
    after_producer("");
    machine.write(input, &[0; 4]).unwrap();
    assert_eq!(run(true, read), []);
}
