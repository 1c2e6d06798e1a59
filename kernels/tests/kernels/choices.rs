//! The compiler's plan: that its three choices are independent, and that the cost model is told what is then built.

use bittile::planning::{Engine, MmaKind};
use bittile::{CostModel, Tiling};
use bittile_kernels::{LinearOptions, LinearPlan, MoeOptions};
use bittile_tools::verify::moe::{self, random_block};

use crate::common::*;

fn pinned(mut tiling: Tiling, mma: MmaKind, copy: Engine, loaders: u8) -> Tiling {
    (tiling.pins.mma, tiling.pins.copy, tiling.pins.loaders) = (Some(mma), Some(copy), Some(loaders));
    tiling
}

/// Each combination on a layer with more trips than stages, and with blocks that run its loop several times.
fn every_combination(gpu: &str, text: &str, kinds: &[MmaKind], persistent: i32) {
    let layer = random_layer(scheme(text), [144, 640], 3);
    let mut faults = Vec::new();
    for (&mma, copy) in kinds.iter().flat_map(|mma| [Engine::Plain, Engine::CpAsync, Engine::Tma].map(|e| (mma, e))) {
        for loaders in 0..=2 {
            let tiling = pinned(Tiling::new(32, 64, 128).persistent(persistent), mma, copy, loaders);
            let options = LinearOptions::default().tiling(tiling);
            faults.extend(fault(gpu, &layer, options, 37));

            let plan = LinearPlan::new(device(gpu).info(), &layer, options).unwrap();
            let variant = plan.gemm(tiling).build(&device(gpu), tiling).unwrap();
            let ptx = variant.ptx();
            assert_eq!(ptx.contains("wgmma.mma_async"), mma == MmaKind::Wgmma, "{tiling}");
            assert_eq!(ptx.contains("cp.async.bulk.tensor.2d.shared"), copy == Engine::Tma, "{tiling}");
            assert!(copy == Engine::Tma || ptx.contains("cp.async.c") == (copy == Engine::CpAsync), "{tiling}");
            assert_eq!(variant.launch_plan().threads, 128 + 128 * u32::from(loaders), "{tiling}");
            if loaders == 0 || persistent == 0 && copy == Engine::Tma {
                faults.extend(assembly_fault(ptx).map(|fault| format!("{tiling}: {fault}")));
            }
        }
    }
    assert_no_faults(faults);
}

#[test]
fn on_hopper_any_mma_runs_with_any_engine_and_any_roles() {
    every_combination("h100", "W4A16", &[MmaKind::Sync, MmaKind::Wgmma], 0);
}

#[test]
fn they_do_so_with_scales_on_the_sums_and_a_persistent_grid() {
    every_combination("h100", "FP8_BLOCK", &[MmaKind::Wgmma], 2);
}

#[test]
fn tma_and_loaders_need_no_wgmma() {
    every_combination("rtx5090", "MXFP8", &[MmaKind::Sync], 0);
}

/// TMA takes the weights, but not rows of `x` that start on 8 bytes, nor gathered ones.
#[test]
fn engines_mix_in_one_ring() {
    let layer = random_layer(scheme("W4A16"), [144, 516], 3);
    let block = random_block(scheme("W4A16"), [4, 256, 256], 2, 0).unwrap();
    let mut faults = Vec::new();
    for (mma, loaders) in [MmaKind::Sync, MmaKind::Wgmma].into_iter().flat_map(|mma| [0, 1, 2].map(|n| (mma, n))) {
        let tiling = pinned(Tiling::new(32, 64, 64), mma, Engine::Tma, loaders);
        faults.extend(fault("h100", &layer, LinearOptions::default().tiling(tiling), 37));
        let options = MoeOptions::default().tilings(tiling, tiling);
        let accuracy = moe::verify(&device("h100"), &block, options, Default::default(), 40, 0).unwrap();
        assert!(accuracy.passed(), "{tiling}: {accuracy:?}");
    }
    assert_no_faults(faults);
}

#[test]
fn a_pin_that_cannot_be_honoured_is_refused() {
    let (sync, tile) = (MmaKind::Sync, Tiling::new(32, 64, 128));
    for (gpu, tiling, cause) in [
        ("a100", pinned(tile, MmaKind::Wgmma, Engine::CpAsync, 0), "no product that `wgmma` can take on sm_80"),
        ("h100", pinned(tile.warps(8), MmaKind::Wgmma, Engine::Tma, 1), "no product that `wgmma` can take on sm_90"),
        ("a100", pinned(tile, sync, Engine::Tma, 0), "asks for tma, which sm_80 lacks"),
        ("t4", pinned(tile, sync, Engine::CpAsync, 0), "asks for cp.async, which sm_75 lacks"),
        ("a100", pinned(tile, sync, Engine::CpAsync, 1), "whose mbarriers sm_80 lacks"),
        ("h100", pinned(tile.warps(2), sync, Engine::Tma, 1), "needs from 4 to 16 other warps"),
        ("h100", pinned(tile, sync, Engine::Tma, 3), "loaders = 3, outside 0 to 2"),
    ] {
        let plan = LinearPlan::for_shape(device(gpu).info(), scheme("W4A16"), [256, 1024], Default::default()).unwrap();
        assert_refused(plan.gemm(tiling).build(&device(gpu), tiling), cause);
    }
}

#[test]
fn the_outline_of_a_gemm_is_what_the_compiler_builds() {
    let schemes = ["W4A16", "w=int3:g32:zp,a=f16", "W8A8", "W4A8", "FP8_BLOCK", "MXFP4A16", "MXFP8", "NVFP4"];
    let tiles = [(8, 64, 512, 8), (16, 128, 128, 4), (32, 64, 256, 4), (72, 64, 128, 4), (128, 128, 128, 8)];
    let mut compared = 0;
    for (gpu, text) in GPUS.into_iter().flat_map(|gpu| schemes.map(|text| (gpu, text))) {
        let device = device(gpu);
        let Ok(plan) = LinearPlan::for_shape(device.info(), scheme(text), [1024; 2], Default::default()) else {
            continue;
        };
        let target = plan.arithmetic().target;
        for (m, n, k, warps) in tiles {
            let tiling = Tiling::new(m, n, k).warps(warps).stages(2);
            let Ok(built) = plan.gemm(tiling).trace(target, tiling).unwrap().schedule() else { continue };
            let outline = CostModel::new(device.info(), target).outline(&plan.workload_at(256), tiling).unwrap();
            let (text, case) = (built.schedule_ir(), format!("{text} on {gpu}, {tiling}"));
            let after = |key: &str, line: &str| -> Option<u32> {
                let mut words = text.lines().find(|own| own.starts_with(line))?.split(' ');
                words.find(|word| *word == key).and(words.next()?.parse().ok())
            };
            // Block scales have a last ring in shared memory.
            let chunks = text.lines().find(|line| line.contains(": shared") && line.contains("# scales of"));
            let ring = format!(
                "{}:",
                chunks.and_then(|line| line.split(' ').find(|word| word.starts_with("ring"))).unwrap_or("ring0")
            );
            let ring_end =
                after("at", &ring).unwrap() + after("slots", &ring).unwrap() * after("stride", &ring).unwrap();
            // The issuer, and a feeder that decodes nothing, share the loader's warpgroup unless all of that copies.
            let others = outline.tensor.map_or(0, |tensor| if tensor.decodes { tensor.feeders } else { 0 });
            let others = others + if outline.tensor.is_some() && text.contains("by cp.async") { 4 } else { 0 };

            assert!(text.contains(&format!(" by {} step", outline.mma)), "{case}");
            assert!(built.summary().instructions.contains(&outline.engine.to_string()), "{case}");
            assert_eq!(outline.promotes_every, after("run", "dot0:"), "{case}");
            assert_eq!(outline.registers, built.summary().least_registers, "{case}");
            assert_eq!(outline.shared_bytes, ring_end.next_multiple_of(1024), "{case}");
            assert_eq!(32 * (warps as u32 + others) + 128 * outline.loaders, built.launch().threads, "{case}");
            compared += 1;
        }
    }
    assert!(compared > 150, "only {compared} tilings fit");
}

#[test]
fn the_compilers_table_of_gpus_agrees_with_the_simulators() {
    let numbered = (75..=121).map(|sm| format!("sm_{sm}"));
    for gpu in bittile::DeviceSpec::simulated_gpus().into_iter().map(String::from).chain(numbered) {
        let device = device(&gpu);
        let (info, target) = (device.info(), device.info().target().unwrap());
        let row = target.gpu_named(&info.name);
        assert!(row.capability <= info.sm(), "{gpu}");
        assert_eq!(row.shared_kib_per_block * 1024, info.shared_bytes_per_block, "{gpu}");
        assert_eq!(row.shared_kib_per_sm * 1024, info.shared_bytes_per_sm, "{gpu}");

        // The simulator knows by itself which architecture has which instruction.
        let has = |instruction: &str, suffix: &str| {
            let ptx = format!(
                ".version 9.0\n.target sm_{}{suffix}\n.address_size 64\n\
                 .visible .entry k() {{ .reg .b32 %r; .reg .b64 %d; {instruction}; ret; }}",
                row.capability
            );
            bittile::Module::load(&device, &ptx).and_then(|module| module.function("k")).is_ok()
        };
        assert!(has("mov.b32 %r, 0", ""), "{gpu}");
        assert_eq!(has("cp.async.commit_group", ""), row.best_copy >= Engine::CpAsync, "{gpu}");
        assert_eq!(has("cp.async.bulk.commit_group", ""), row.best_copy >= Engine::Tma, "{gpu}");
        assert_eq!(has("griddepcontrol.wait", ""), row.dependent_launch, "{gpu}");
        assert_eq!(has("wgmma.fence.sync.aligned", "a"), row.wgmma, "{gpu}");
        // The ISA gave Thor the number 101 for a while, so code for the sm_100 family is not trusted there.
        let is_trusted = !(101..103).contains(&info.sm());
        assert_eq!(is_trusted && has("tcgen05.fence::before_thread_sync", "f"), row.tensor_memory, "{gpu}");
    }
}
