//! Each pass alone, from text to text. A schedule's layout on the page does not matter.

use super::*;

/// Runs `pass` on the declarations and the body, and checks the body that it leaves. Gives the whole text.
#[track_caller]
fn check(pass: Pass, declarations: &str, before: &str, after: &str) -> String {
    let mut schedule = Schedule::parse(&format!("{declarations}\n{before}"));
    schedule.verify().unwrap();
    pass(&mut schedule).unwrap();
    schedule.verify().unwrap();
    let text = schedule.to_string();
    assert_eq!(Schedule::parse(&text), schedule, "the text does not hold the whole schedule:\n{text}");
    assert!(schedule.body == Schedule::parse(after).body, "the pass gave:\n{text}");
    text
}

const ONE_ROLE: &str = "role0: warps 0..4 registers 128";
const TWO_ROLES: &str = "role0: warps 0..8 registers 240  role1: warps 8..12 registers 24";

/// A ring of three slots, with tokens in `buf0` and weights in `buf1`, and a dot of two steps on them.
fn gemm(roles: &str, [tokens, weights]: [&str; 2], dot: &str) -> String {
    let early = if weights.ends_with("early") { "starts_early" } else { "" };
    format!(
        "schedule shared_limit 65536 spare_registers 0 {early}
         {roles}
         ring0: for %9 slots 3
         buf0: shared size 2048 align 1024 in ring0 from %1 by {tokens}
         buf1: shared size 640 align 128 in ring0 from %2 by {weights}
         buf2: registers size 16
         dot0: %3 by {dot}"
    )
}

const SYNC: &str = "mma.sync step 16 depth 32 in_flight 2 into buf2 operands buf0,buf1";
const WGMMA: &str = "wgmma step 16 depth 32 in_flight 2 into buf2 direct buf0 operands buf1";
const BY_ALL: [&str; 2] = ["cp.async of role0"; 2];
const BY_LOADER: [&str; 2] = ["tma of role1", "tma of role1 early"];
const FILL: &str = "acquire ring0  copy buf0  copy buf1  commit ring0";
const SYNC_STEPS: &str = "begin dot0  fetch dot0 0  fetch dot0 16  mma dot0 0  mma dot0 16  end dot0";
const WGMMA_STEPS: &str =
    "begin dot0  fetch dot0 0  mma dot0 0  fetch dot0 16  mma dot0 16  commit_mmas dot0 token0  wait_mmas dot0 token0";

fn in_loop(body: &str) -> String {
    format!("using ring0 {{ for %9 {{ {body} }} }}")
}

fn reading(work: &str) -> String {
    format!("wait ring0  open ring0  {work}  release ring0")
}

fn plainest(work: &str) -> String {
    in_loop(&format!("{FILL} {}", reading(work)))
}

fn two_roles(computing: &str, loading: &str) -> String {
    format!("roles role0 {{ {computing} }} role1 {{ {loading} }}")
}

mod slicing {
    use super::*;

    #[track_caller]
    fn slices(dot: &str, steps: &str) {
        check(slice_k::run, &gemm(ONE_ROLE, BY_ALL, dot), &plainest("multiply dot0"), &plainest(steps));
    }

    #[test]
    fn a_step_is_fetched_before_the_one_before_it_is_issued() {
        slices(SYNC, SYNC_STEPS);
    }

    #[test]
    fn each_run_is_promoted_with_its_scales_and_sums_of_weights() {
        slices(
            "mma.sync step 32 depth 64 run 32 in_flight 2 zero_points into buf2",
            "begin dot0  fetch dot0 0
             fetch_scales dot0 0   sum_weights dot0 0   fetch dot0 32  mma dot0 0  promote dot0
             fetch_scales dot0 32  sum_weights dot0 32  mma dot0 32  promote dot0  end dot0",
        );
    }

    #[test]
    fn asynchronous_steps_that_fit_the_registers_are_one_group() {
        slices(WGMMA, &format!("{WGMMA_STEPS} end dot0"));
    }

    #[test]
    fn a_part_is_promoted_before_the_next_is_multiplied() {
        slices(
            "wgmma step 32 depth 64 run 64 parts 2 by 1 in_flight 2 into buf2 direct buf0",
            "begin dot0  fetch dot0 0  mma dot0 0  fetch dot0 32  mma dot0 32  commit_mmas dot0 token0
             part dot0 1  fetch dot0 0  part dot0 0  wait_mmas dot0 token0  fetch_scales dot0 0  promote dot0
             part dot0 1  mma dot0 0  fetch dot0 32  mma dot0 32  commit_mmas dot0 token1
             wait_mmas dot0 token1  fetch_scales dot0 0  promote dot0  end dot0",
        );
    }

    #[test]
    fn a_fetch_waits_for_the_step_whose_registers_it_takes() {
        slices(
            "wgmma step 16 depth 48 in_flight 2 into buf2 direct buf0",
            "begin dot0  fetch dot0 0
             mma dot0 0   commit_mmas dot0 token0  fetch dot0 16
             mma dot0 16  commit_mmas dot0 token1  wait_mmas dot0 token0  fetch dot0 32
             mma dot0 32  commit_mmas dot0 token2  wait_mmas dot0 token2  end dot0",
        );
    }
}

mod partitioning {
    use super::*;

    #[test]
    fn a_loader_follows_only_the_control_flow_that_leads_to_its_copies() {
        let whole = |ring: &str| {
            format!("carry %5  for %5 {{ if %6 {{ {ring} }} else {{ run store %7 }} }}  for %8 {{ run store %10 }}")
        };
        let loading = format!("for %5 {{ if %6 {{ {} }} }}", in_loop(FILL));
        let after = two_roles(&whole(&in_loop(&reading("multiply dot0"))), &loading);
        check(partition::run, &gemm(TWO_ROLES, BY_LOADER, WGMMA), &whole(&plainest("multiply dot0")), &after);
    }

    #[test]
    fn any_number_of_roles_share_the_filling_of_a_ring() {
        let roles = format!("{TWO_ROLES}  role2: warps 12..16 registers 72");
        check(
            partition::run,
            &gemm(&roles, ["cp.async of role2", "tma of role1"], SYNC),
            &plainest("multiply dot0"),
            "roles role0 { using ring0 { for %9 { wait ring0  open ring0  multiply dot0  release ring0 } } }
                   role1 { using ring0 { for %9 { acquire ring0  copy buf1  commit ring0 } } }
                   role2 { using ring0 { for %9 { acquire ring0  copy buf0  commit ring0 } } }",
        );
    }
}

mod pipelining {
    use super::*;

    #[test]
    fn readers_copy_ahead_and_turn_to_the_next_slot_before_their_last_mma() {
        check(
            pipeline::run,
            &gemm(ONE_ROLE, ["cp.async of role0", "cp.async of role0 early"], SYNC),
            &plainest(SYNC_STEPS),
            "using ring0 {
               acquire ring0 slot 0  in_trip ring0 0 { copy buf1 }
               acquire ring0 slot 1  in_trip ring0 1 { copy buf1 }
               wait_for_previous
               acquire ring0 slot 0  in_trip ring0 0 { copy buf0 }  commit ring0
               acquire ring0 slot 1  in_trip ring0 1 { copy buf0 }  commit ring0
               rewind ring0
               for %9 entry { wait ring0  preload ring0 to buf3 } each {
                 acquire ring0  ahead ring0 2 { copy buf0  copy buf1 }  commit ring0
                 open ring0  begin dot0  fetch dot0 0 from buf3  fetch dot0 16  mma dot0 0
                 release ring0  wait ring0  preload ring0 to buf3
                 mma dot0 16  end dot0
               }
             }",
        );
    }

    #[test]
    fn a_copy_through_registers_is_stored_last_and_a_slot_is_kept_for_its_last_reader() {
        check(
            pipeline::run,
            &gemm(ONE_ROLE, ["ld.global of role0", "cp.async of role0"], SYNC),
            &plainest("run reduce %4 reads buf0  run store %5"),
            "using ring0 {
               acquire ring0 slot 0  in_trip ring0 0 { copy buf0  copy buf1 }  commit ring0
               acquire ring0 slot 1  in_trip ring0 1 { copy buf0  copy buf1 }  commit ring0
               rewind ring0
               for %9 entry { wait ring0 } each {
                 acquire ring0  ahead ring0 2 { copy buf3  copy buf1 }  commit ring0
                 open ring0  run reduce %4 reads buf0
                 ahead ring0 2 { store buf3 to buf0 }  release ring0  wait ring0
                 run store %5
               }
             }",
        );
    }

    #[test]
    fn a_loader_starts_its_weights_early_only_in_the_first_run_of_a_loop() {
        let declarations = gemm(TWO_ROLES, BY_LOADER, WGMMA);
        let computing = in_loop(&reading(&format!("{WGMMA_STEPS} promote dot0  end dot0")));
        let released = in_loop(&format!("{} promote dot0  end dot0", reading(WGMMA_STEPS)));
        let early = "using ring0 {
               acquire ring0 slot 0  in_trip ring0 0 { copy buf1 }
               acquire ring0 slot 1  in_trip ring0 1 { copy buf1 }
               acquire ring0 slot 2  in_trip ring0 2 { copy buf1 }
               wait_for_previous
               for %9 { acquire ring0  after_first_round ring0 { copy buf1 }  copy buf0  commit ring0 }
             }";
        check(pipeline::run, &declarations, &two_roles(&computing, &in_loop(FILL)), &two_roles(&released, early));

        let repeated = format!("for %5 {{ {} }}", in_loop(FILL));
        let late = format!("for %5 {{ using ring0 {{ wait_for_previous  for %9 {{ {FILL} }} }} }}");
        check(pipeline::run, &declarations, &two_roles(&computing, &repeated), &two_roles(&released, &late));
    }

    #[test]
    fn readers_that_drive_tma_acquire_only_the_slots_that_they_fill() {
        check(
            pipeline::run,
            &gemm(ONE_ROLE, ["tma of role0"; 2], SYNC).replace("spare_registers 0", "spare_registers 8"),
            &format!("{} run store %5", plainest("multiply dot0")),
            &format!(
                "using ring0 {{
                   in_trip ring0 0 {{ {FILL} }}  in_trip ring0 1 {{ {FILL} }}
                   for %9 {{ ahead ring0 2 {{ {FILL} }}  wait ring0  open ring0  multiply dot0  release ring0 }}
                 }}
                 run store %5  hoist_loads"
            ),
        );
    }
}

mod allocation {
    use super::*;

    const RINGS: &str = "schedule shared_limit 16384 spare_registers 0
        role0: warps 0..4 registers 128
        ring0: for %1 slots 2  ring1: for %2 slots 2  ring2: for %3 slots 3
        buf0: shared size 640 align 128 in ring0
        buf1: shared size 1024 align 1024 in ring0
        buf2: shared size 512 align 128 in ring1
        buf3: shared size 1024 align 128 in ring2";

    #[track_caller]
    fn places(declarations: &str, body: &str, lines: &[&str]) {
        let text = check(allocate::run, declarations, body, body);
        lines.iter().for_each(|line| assert!(text.lines().any(|own| own == *line), "no `{line}` in:\n{text}"));
    }

    #[test]
    fn rings_share_memory_unless_one_runs_inside_the_other() {
        places(
            RINGS,
            "using ring0 { for %1 { using ring1 { } } }  using ring2 { }",
            &[
                "ring0: for %1 slots 2 at 0 stride 2048",
                "ring1: for %2 slots 2 at 4096 stride 512",
                "ring2: for %3 slots 3 at 0 stride 1024",
                "buf0: shared size 640 align 128 in ring0 at 1024",
                "buf1: shared size 1024 align 1024 in ring0 at 0",
            ],
        );
    }

    #[test]
    fn what_other_blocks_or_engines_reach_lives_as_long_as_the_kernel() {
        places(
            &format!("{} buf4: cluster size 256", RINGS.replace("buf3: shared", "buf3: cluster")),
            "using ring1 { }  using ring2 { }",
            &[
                "ring2: for %3 slots 3 at 1024 stride 1024 mbarriers 0",
                "buf4: cluster size 256 at 4096",
                "ring1: for %2 slots 2 at 5120 stride 512",
            ],
        );
    }

    #[test]
    fn tensor_memory_is_counted_apart_in_columns() {
        let two_accumulators = "schedule shared_limit 0 spare_registers 0
            ring0: for %1 slots 2  buf0: tensor size 176 align 16 in ring0  buf1: tensor size 16";
        let lines = ["ring0: for %1 slots 2 at 0 stride 176 mbarriers 0", "buf1: tensor size 16 at 352"];
        places(two_accumulators, "", &lines);

        let error = allocate::run(&mut Schedule::parse(&two_accumulators.replace("176", "256"))).unwrap_err();
        assert_eq!(error.diagnostic.message, "this kernel needs 528 columns of tensor memory, and a block has 512");
    }

    #[test]
    fn a_ring_that_does_not_fit_is_told_how_many_stages_would() {
        let mut schedule = Schedule::parse(&format!("{} using ring2 {{ }}", RINGS.replace("slots 3", "slots 17")));
        assert_eq!(
            allocate::run(&mut schedule).unwrap_err().diagnostic.to_string(),
            "this loop, with 17 stages, needs 17408 bytes of shared memory, and a block has 16384; \
             use at most 16 stages, or a smaller tile"
        );
    }
}

mod synchronisation {
    use super::*;

    fn set_up(full: u32) -> String {
        format!(
            "only thread 0 {{ init_mbarriers ring0 full {full} empty 8  proxy_fence }}
             only thread 32 {{ prefetch_tensor_maps }}  barrier  rewind ring0"
        )
    }

    #[test]
    fn readers_that_fill_a_ring_meet_after_each_wait_and_fence_for_wgmma() {
        for (dot, after_wait) in [(SYNC, "barrier"), (WGMMA, "proxy_fence  barrier")] {
            let after = in_loop(&format!("{FILL} wait ring0 {after_wait} open ring0  multiply dot0  release ring0"));
            check(synchronise::run, &gemm(ONE_ROLE, BY_ALL, dot), &plainest("multiply dot0"), &after);
        }
    }

    #[test]
    fn the_loader_fences_where_a_finished_mma_has_consumed_every_load() {
        let computing = in_loop(&format!("{} end dot0", reading(WGMMA_STEPS)));
        let loading = in_loop("acquire ring0  proxy_fence  expect ring0 2688  copy buf0  copy buf1  commit ring0");
        let after = format!("{} {}", set_up(1), two_roles(&computing, &format!("only elected {{ {loading} }}")));
        check(synchronise::run, &gemm(TWO_ROLES, BY_LOADER, WGMMA), &two_roles(&computing, &in_loop(FILL)), &after);
    }

    #[test]
    fn readers_fence_before_the_release_where_a_load_may_be_pending() {
        let computing = |before_release| {
            in_loop(&format!("{} end dot0", reading(&format!("{WGMMA_STEPS} fetch_scales dot0 0 {before_release}"))))
        };
        let loading = in_loop("acquire ring0  expect ring0 2688  copy buf0  copy buf1  commit ring0");
        let after = two_roles(&computing("proxy_fence  sync_warp"), &format!("only elected {{ {loading} }}"));
        check(
            synchronise::run,
            &gemm(TWO_ROLES, BY_LOADER, &format!("{WGMMA} scales buf1")),
            &two_roles(&computing(""), &in_loop(FILL)),
            &format!("{} {after}", set_up(1)),
        );
    }

    #[test]
    fn one_thread_drives_tma_while_all_gather() {
        let before = two_roles(
            &in_loop(&reading("multiply dot0")),
            &in_loop("acquire ring0  copy buf1  copy buf0  commit ring0"),
        );
        let after = two_roles(
            &in_loop("wait ring0  proxy_fence  open ring0  multiply dot0  proxy_fence  sync_warp  release ring0"),
            "using ring0 { for %9 {
               acquire ring0  only elected { expect ring0 640  copy buf1 }  copy buf0  commit ring0
             } }
             drain_copies",
        );
        let declarations = gemm(TWO_ROLES, ["cp.async of role1", "tma of role1"], WGMMA);
        check(synchronise::run, &declarations, &before, &format!("{} {after}", set_up(129)));
    }

    #[test]
    fn one_thread_expects_the_bytes_of_copies_that_started_early() {
        let declarations = gemm(ONE_ROLE, ["cp.async of role0", "tma of role0 early"], SYNC);
        let mut schedule = Schedule::parse(&format!("{declarations}\n{}", plainest(SYNC_STEPS)));
        run(&mut schedule).unwrap();
        let text = schedule.to_string().split_whitespace().collect::<Vec<_>>().join(" ");
        assert_eq!(text.matches("only elected { expect ring0 640 } copy buf0").count(), 2, "{text}");

        for (right, wrong, cause) in [
            ("only elected { expect ring0 640 }", "expect ring0 640", "is for one thread of role0"),
            ("only elected { expect ring0 640 }", "", "a slot of ring0 needs 1 `expect`"),
            ("sync_warp", "only elected { sync_warp }", "is for all threads of role0"),
            ("init_mbarriers ring0 full 129 empty 4", "", "ring0 has no mbarriers"),
        ] {
            let refusal = Schedule::parse(&text.replace(right, wrong)).verify_synchronised().expect_err(right);
            assert!(refusal.diagnostic.message.contains(cause), "{refusal:?}");
        }
    }

    #[test]
    fn the_verifier_wants_a_barrier_after_a_wait_for_copies() {
        let schedule = Schedule::parse(&format!("{}\n{}", gemm(ONE_ROLE, BY_ALL, SYNC), plainest(SYNC_STEPS)));
        assert!(schedule.verify_synchronised().unwrap_err().diagnostic.message.contains("no barrier follows the wait"));
    }
}

#[test]
fn a_multicast_extends_its_ring_over_all_who_write_it() {
    // In a cluster of 2 x 2, a block shares tokens with one neighbour and weights with the other.
    let declarations = gemm(TWO_ROLES, ["tma of role1 multicast 5", "tma of role1 multicast 3"], WGMMA);
    let schedule = |empty: u32, barrier: &str, last: &str| {
        let roles = two_roles(&in_loop(&reading("multiply dot0")), &format!("{} {last}", in_loop(FILL)));
        format!("only thread 0 {{ init_mbarriers ring0 full 1 empty {empty} }} {barrier} {roles}")
    };
    let (before, after) = (schedule(8, "barrier", ""), schedule(24, "cluster_barrier", "only elected { drain ring0 }"));
    check(multicast::run, &declarations, &before, &after);
    let refusal = Schedule::parse(&format!("{declarations}\n{before}")).verify_synchronised().unwrap_err();
    assert!(refusal.diagnostic.message.contains("peers may reach ring0"), "{refusal:?}");
}

#[test]
fn a_sum_across_a_cluster_takes_the_rings_only_after_their_last_use() {
    let declarations = format!("{} sum: %20 blocks 2  sum: %21 blocks 2", gemm(ONE_ROLE, BY_ALL, SYNC));
    let (product, set_up) = (plainest("multiply dot0"), "only thread 0 { init_sum %20  init_sum %21 } cluster_barrier");
    for (body, over_rings) in [
        (format!("run cluster_sum %20 if %5 {{ {product} run cluster_sum %21 }}"), "%21 blocks 2 over_rings"),
        (format!("for %5 {{ {product} run cluster_sum %21 }} run cluster_sum %20"), "%20 blocks 2 over_rings"),
    ] {
        let text = check(cluster_sums::run, &declarations, &body, &format!("{set_up} {body}"));
        assert!(text.contains(over_rings) && text.matches("over_rings").count() == 1, "{text}");
    }
}

#[test]
fn teams_take_the_tiles_in_turn_on_every_path() {
    let declarations = gemm(TWO_ROLES, BY_LOADER, WGMMA).replace("starts_early", "starts_early teams");
    let schedule = |empty: u32, computing: &str| {
        let roles = two_roles(computing, &format!("for %4 {{ if %5 {{ {} }} }}", in_loop(FILL)));
        format!("only thread 0 {{ init_mbarriers ring0 full 1 empty {empty} }} barrier {roles}")
    };
    let product = in_loop(&reading("multiply dot0"));
    let before = format!("for %4 {{ if %5 {{ carry %9 {product} run store %20 }} run store %21 }}");
    let after = format!(
        "by_turn {{ }} else {{ give rings  give rest }}
         for %4 {{
           by_turn {{
             if %5 {{ carry %9  take rings  {product}  give rings  take rest  run store %20 }}
             else {{ take rings  give rings  take rest }}
             run store %21  give rest
           }} else {{ if %5 {{ for %9 {{ step_over ring0 }} }} }}
           next_turn
         }}
         by_turn {{ take rings  take rest }} else {{ }}"
    );
    check(ping_pong::run, &declarations, &schedule(8, &before), &schedule(4, &after));
}

#[test]
fn the_verifier_names_each_broken_protocol() {
    let sound = format!("{}\n{}", gemm(ONE_ROLE, BY_ALL, WGMMA), plainest(&format!("{WGMMA_STEPS} end dot0")));
    Schedule::parse(&sound).verify().unwrap();
    for (right, wrong, cause) in [
        ("acquire ring0", "", "buf0 is copied to with no slot acquired"),
        ("commit ring0", "", "in another state than it found"),
        ("wait ring0", "", "ring0 is Idle, not Full"),
        ("open ring0", "", "ring0 is Full, not Open"),
        ("release ring0", "", "in another state than it found"),
        ("fetch dot0 16", "", "dot0 has no operands for column 16"),
        ("commit_mmas dot0 token0", "", "token0 is not pending"),
        ("wait_mmas dot0 token0", "", "the sums of dot0 are used before their wait"),
        ("wait_mmas", "release ring0 wait_mmas", "ring0 is released while dot0 still reads it"),
        ("buf2: registers", "buf2: shared", "the accumulator of dot0 is in shared memory"),
        ("buf1: shared", "buf1: tensor", "ring0 does not lie in one memory"),
        ("direct buf0", "", "dot0 has operands that its MMA cannot read"),
        ("in ring0 from", "in ring0 at 0 from", "buf1 overlaps buf0"),
        ("in ring0 from %2", "in ring0 at 64 from %2", "buf1 is not aligned"),
        ("warps 0..4", "warps 1..4", "the roles' warps leave a gap"),
    ] {
        assert!(sound.contains(right), "{right}");
        let error = Schedule::parse(&sound.replace(right, wrong)).verify().expect_err(right).diagnostic.message;
        assert!(error.contains(cause), "without `{right}`: {error}");
    }
}

mod handing_over {
    use super::*;

    const ROLES: &str = "role0: warps 0..4 registers 128  role1: warps 4..8 registers 24
        role2: warps 8..12 registers 40  role3: warps 12..16 registers 72";
    const RINGS: &str = "ring1: for %9 slots 2 filled_by role2  ring2: for %9 slots 2 filled_by role3
        buf3: tensor size 32 in ring1  buf4: tensor size 16 in ring2";

    fn roles(bodies: [&str; 4]) -> String {
        let each = (0..).zip(bodies).map(|(role, body)| format!("role{role} {{ {body} }}"));
        format!("roles {}", each.collect::<Vec<_>>().join(" "))
    }

    fn hands_over(dot: &str, [computing, issuing, feeding]: [&str; 3]) {
        let dot = format!("tcgen05 step 16 depth 32 {dot} operands buf1\n{RINGS}");
        let (before, loading) = (in_loop(&reading("multiply dot0")), in_loop(FILL));
        let after = roles([computing, &loading, &format!("only elected {{ {issuing} }}"), feeding]);
        check(hand_over::run, &gemm(ROLES, BY_LOADER, &dot), &roles([&before, &loading, "", ""]), &after);
    }

    const FEED: &str = "acquire ring2  tensor fence_after  tensor store_weights dot0  tensor wait_stores
        tensor fence_before  sync_warp  tensor arrive ring2  commit ring2";
    const WAIT: &str = "wait ring0  open ring0  wait ring2  open ring2";
    const MMAS: &str = "tensor fence_after  tensor mma dot0 0  tensor mma dot0 16
        tensor release_after_mmas ring2  tensor release_after_mmas ring0";
    const COMMIT: &str = "tensor arrive_after_mmas ring1  commit ring1";
    const TAKE: &str = "wait ring1  open ring1  tensor fence_after  tensor load_sums dot0  tensor wait_loads
        tensor fence_before  release ring1";

    #[test]
    fn held_sums_leave_once_after_the_loop() {
        let issuing = format!("acquire ring1 {} {COMMIT}", in_loop(&format!("{WAIT} {MMAS}")));
        let bodies = [&format!("{} {TAKE}", in_loop("")), &issuing, &in_loop(&reading(FEED))];
        hands_over("in_flight 2 into buf3 direct buf0 tensor weights buf4 held", bodies.map(String::as_str));
    }

    #[test]
    fn other_sums_leave_after_each_run() {
        let computing = in_loop(&format!("begin dot0 {TAKE} promote dot0  end dot0"));
        let bodies = [&computing, &in_loop(&format!("{WAIT} acquire ring1 {MMAS} {COMMIT}")), &in_loop(&reading(FEED))];
        hands_over("run 32 in_flight 2 into buf3 direct buf0 tensor weights buf4", bodies.map(String::as_str));
    }
}
