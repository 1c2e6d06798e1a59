//! `tcgen05` on the simulator, with its hazard checks: each scheme in its own kind, on every grid, alone and in pairs.

use std::collections::HashSet;

use bittile::Tiling;
use bittile::planning::{Engine, MmaKind};
use bittile_kernels::{LinearOptions, LinearPlan, MoeOptions, RowRange};
use bittile_tools::verify::moe::{self, random_block};

use crate::common::*;

/// Each scheme, its kind of MMA, and whether its weights pass through registers.
const KINDS: [(&str, &str, bool); 11] = [
    ("W4A16", "f16", true),
    ("w=int3:g32:zp,a=bf16", "f16", true),
    ("MXFP4A16", "f16", true),
    ("W8A8", "i8", false),
    ("W4AFP8", "f8f6f4", true),
    ("FP8_DYNAMIC", "f8f6f4", false),
    ("FP8_BLOCK", "f8f6f4", false),
    ("MXFP8", "mxf8f6f4.block_scale.block32", false),
    ("MXFP4XFP8", "mxf8f6f4.block_scale.block32", true),
    ("MXFP4", "mxf4.block_scale.block32", false),
    ("NVFP4", "mxf4nvf4.block_scale.block16", false),
];
const ROWS: [usize; 3] = [1, 77, 300];

fn pinned(mut tiling: Tiling) -> Tiling {
    tiling.pins.mma = Some(MmaKind::Tcgen05);
    tiling
}

fn ptx(gpu: &str, text: &str, tiling: Tiling) -> String {
    let plan = LinearPlan::for_shape(device(gpu).info(), scheme(text), [1024; 2], Default::default()).unwrap();
    plan.gemm(tiling).build(&device(gpu), tiling).unwrap().ptx().into()
}

/// Ragged in M and N, with more trips than any ring has slots, and more tiles than blocks.
fn faults(text: &str, tiling: Tiling) -> Option<String> {
    let layer = with_bias(random_layer(scheme(text), [272, 896], 3), 5);
    fault("b200", &layer, LinearOptions::default().tiling(pinned(tiling)), tiling.m as usize + 5)
}

#[test]
fn each_scheme_runs_in_its_own_kind() {
    let tiling = pinned(Tiling::new(32, 128, 128).stages(3).persistent(2).stream_k(false));
    for (text, kind, decodes) in KINDS {
        let ptx = ptx("b200", text, tiling);
        let mmas: Vec<&str> = ptx.split_whitespace().filter(|word| word.contains("mma.")).collect();
        assert!(
            !mmas.is_empty() && mmas.iter().all(|mma| *mma == format!("tcgen05.mma.cta_group::1.kind::{kind}")),
            "{text}: {mmas:?}"
        );
        assert_eq!(ptx.contains("tcgen05.st"), decodes, "{text}");
        assert!(ptx.contains(if kind == "i8" { ".target sm_100a" } else { ".target sm_100f" }), "{text}");
        assert_no_faults(assembly_fault(&ptx).into_iter().chain(faults(text, tiling)));
    }
}

#[test]
fn each_scheme_runs_in_pairs() {
    let tiling = pinned(Tiling::new(64, 128, 128).warps(8).stages(3).cluster([1, 2, 1]).persistent(2).stream_k(false));
    for (text, kind, _) in KINDS {
        let ptx = ptx("b200", text, tiling);
        assert!(ptx.contains(&format!("tcgen05.mma.cta_group::2.kind::{kind} ")), "{text}");
        assert_no_faults(assembly_fault(&ptx).into_iter().chain(faults(text, tiling)));
    }
}

#[test]
fn tiles_of_every_shape_are_right() {
    let tile = |m, n, k, warps| Tiling::new(m, n, k).warps(warps).stages(2);
    let cases = [
        ("W4A16", tile(8, 128, 256, 4)),
        ("W4A16", tile(72, 256, 64, 8)),
        ("W4A16", tile(256, 128, 64, 8).cluster([1, 2, 1])),
        ("W4A16", tile(40, 32, 64, 4)),
        ("MXFP8", tile(16, 16, 128, 4)),
        ("NVFP4", tile(16, 16, 128, 8)),
        ("NVFP4", tile(16, 64, 128, 4)),
        ("FP8_DYNAMIC", tile(24, 256, 64, 4)),
        ("FP8_BLOCK", tile(40, 128, 256, 4)),
        ("FP8_BLOCK", tile(256, 128, 128, 8)),
        ("MXFP8", tile(8, 128, 64, 4)),
        ("MXFP4", tile(136, 128, 512, 8)),
        ("NVFP4", tile(24, 256, 64, 8)),
        ("NVFP4", tile(208, 128, 256, 8).cluster([1, 2, 1])),
    ];
    assert_no_faults(cases.into_iter().filter_map(|(text, tiling)| faults(text, tiling)));
}

/// Of nine slices of seven steps, some have no trip at all.
#[test]
fn blocks_that_share_a_tile_or_its_operands_are_right() {
    let tile = Tiling::new(32, 128, 128).stages(2);
    let grids = [
        tile.split(9),
        tile.split(9).cluster([1, 2, 1]),
        tile.persistent(4),
        tile.cluster([2, 1, 1]),
        tile.cluster([2, 2, 1]),
    ];
    let cases = ["W4A16", "FP8_BLOCK", "NVFP4"].into_iter().flat_map(|text| grids.map(|tiling| (text, tiling)));
    assert_no_faults(cases.filter_map(|(text, tiling)| faults(text, tiling)));
}

#[test]
fn any_engine_and_either_number_of_loaders_feed_it() {
    let choices = [(Engine::Plain, 1), (Engine::CpAsync, 1), (Engine::CpAsync, 2), (Engine::Tma, 2)];
    let cases = ["W4A16", "MXFP8"].into_iter().flat_map(|text| choices.map(|choice| (text, choice)));
    assert_no_faults(cases.filter_map(|(text, (copy, loaders))| {
        let mut tiling = Tiling::new(16, 128, 128).persistent(2);
        (tiling.pins.copy, tiling.pins.loaders) = (Some(copy), Some(loaders));
        faults(text, tiling)
    }));
}

#[test]
fn experts_run_on_it() {
    for text in ["W4A16", "FP8_BLOCK", "MXFP4XFP8", "NVFP4"] {
        let block = random_block(scheme(text), [4, 256, 256], 2, 0).unwrap();
        let tiling = pinned(Tiling::new(32, 128, 128).stages(2).persistent(3).stream_k(false));
        let options = MoeOptions::default().tilings(tiling, tiling);
        let accuracy = moe::verify(&device("b200"), &block, options, Default::default(), 70, 0).unwrap();
        assert!(accuracy.passed(), "{text}: {accuracy:?}");
    }
}

/// Any scheme on any tiling that the tuner may try for a real layer, here on a small and ragged one.
#[test]
fn random_candidates_are_right() {
    let more =
        ["W4A8", "w=int8:channel,a=int8:token:zp,dtype=f16", "w=e4m3:b128x128:e8m0,a=e4m3:g128:ue8m0,dtype=bf16"];
    let schemes = Vec::from_iter(KINDS.map(|(text, ..)| text).into_iter().chain(more));
    let case = |seed: usize| {
        let (mut rng, scheme) = (fastrand::Rng::with_seed(seed as u64), scheme(schemes[seed % schemes.len()]));
        let real = rng.choice([[4096, 4096], [1280, 8192], [28672, 1024]]).unwrap();
        let plan = LinearPlan::for_shape(device("b200").info(), scheme, real, Default::default()).unwrap();
        let candidates = plan.candidates(RowRange::of(rng.choice([3, 40, 200, 4096]).unwrap()));
        let tiling = candidates[rng.usize(..candidates.len().min(40))];
        let tiling = tiling.persistent(tiling.persistent.min(2 * tiling.cluster_size()));
        let tiling = tiling.stream_k(rng.bool());
        let layer = with_bias(random_layer(scheme, [8 * rng.usize(10..70), 64 * rng.usize(2..20)], seed as u64), 1);
        fault("b200", &layer, LinearOptions::default().tiling(tiling), rng.usize(1..2 * tiling.m as usize))
    };
    assert_no_faults((0..effort(28, 280)).filter_map(case));
}

/// Of a checkpoint's layers that differ only in their values, the first stands for all.
#[test]
fn published_layers_and_blocks_run_with_few_rows_and_many() {
    let (mut seen, mut faults) = (HashSet::new(), Vec::new());
    for case in Case::all() {
        for layer in case.layers() {
            if seen.insert(format!("{} {} {}", case.name, layer.scheme, layer.weights.cols())) {
                faults.extend(ROWS.map(|m| fault("b200", &layer, LinearOptions::default(), m)).into_iter().flatten());
            }
        }
        for block in case.checkpoint.moe_names().iter().map(|name| case.checkpoint.moe(name).unwrap()) {
            for m in ROWS {
                match moe::verify(&device("b200"), &block, MoeOptions::default(), Default::default(), m, 0) {
                    Ok(accuracy) if accuracy.passed() => {}
                    other => faults.push(format!("{}, M = {m}: {other:?}", case.name)),
                }
            }
        }
    }
    assert_no_faults(faults);
}

/// Release 0.1 ran these tilings, on `mma.sync`.
#[test]
fn a_tiling_that_it_cannot_take_still_runs() {
    let tilings = [Tiling::new(16, 96, 128), Tiling::new(32, 128, 128).warps(2)];
    let cases = ["FP8_BLOCK", "MXFP8", "NVFP4"].into_iter().flat_map(|text| tilings.map(|tiling| (text, tiling)));
    assert_no_faults(cases.chain([("FP8_BLOCK", tilings[1].batch_invariant(true))]).filter_map(|(text, tiling)| {
        fault("b200", &random_layer(scheme(text), [144, 384], 3), LinearOptions::default().tiling(tiling), 21)
    }));
}

#[test]
fn a_pin_that_cannot_be_honoured_is_refused() {
    for (gpu, tiling, cause) in [
        ("h100", Tiling::new(64, 128, 64), "no product that `tcgen05` can take on sm_90"),
        ("b200", Tiling::new(64, 96, 64), "no product that `tcgen05` can take on sm_100"),
        ("b200", Tiling::new(256, 256, 64).warps(8), "more than the 512 columns of tensor memory"),
    ] {
        let plan = LinearPlan::for_shape(device(gpu).info(), scheme("W4A16"), [256, 1024], Default::default()).unwrap();
        assert_refused(plan.gemm(pinned(tiling)).build(&device(gpu), pinned(tiling)), cause);
    }
}

#[test]
fn inputs_with_zero_points_stay_on_tcgen05() {
    let tile = |m, n, warps| Tiling::new(m, n, 128).warps(warps).stages(2);
    let cases = [
        ("w=int8:channel,a=int8:token:zp", tile(24, 256, 4).persistent(3)),
        ("w=int8:channel,a=int8:token:zp", tile(64, 128, 8).cluster([1, 2, 1])),
        ("w=int4:g64,a=int8:token:zp", tile(32, 128, 4)),
        ("w=int4:g128,a=int8:g64:zp", tile(16, 256, 8)),
    ];
    assert_no_faults(cases.into_iter().filter_map(|(text, tiling)| faults(text, tiling)));
}

#[test]
fn batch_invariant_layers_keep_one_instruction() {
    let options = LinearOptions::default().batch_invariant(true);
    for (text, expected) in [("FP8_BLOCK", true), ("NVFP4", true), ("W4A16", false)] {
        let plan = LinearPlan::for_shape(device("b200").info(), scheme(text), [512, 1024], options).unwrap();
        let tilings = [1, 77, 4096].into_iter().flat_map(|m| plan.candidates(RowRange::of(m)));
        let pins = HashSet::from_iter(tilings.map(|tiling| tiling.pins.mma == Some(MmaKind::Tcgen05)));
        assert_eq!(pins, HashSet::<bool>::from([expected]), "{text}");
    }
}

#[test]
fn no_more_blocks_of_clusters_start_than_tensor_memory_holds() {
    let b200 = device("b200");
    let plan = LinearPlan::for_shape(b200.info(), scheme("W4A16"), [256, 2048], Default::default()).unwrap();
    for k in [64, 256] {
        let tiling = pinned(Tiling::new(32, 128, k).stages(2).blocks(2).split(2).cluster([1, 1, 2]));
        let variant = plan.gemm(tiling).build(&b200, tiling).unwrap();
        let line = variant.ptx().lines().find(|line| line.contains("tcgen05.dealloc")).unwrap();
        let columns: u32 = line.trim_end_matches(';').rsplit([' ', ',']).next().unwrap().parse().unwrap();
        let blocks = 228 * 1024 / (variant.launch_plan().shared_bytes + 1024);
        assert!(blocks * columns <= 512, "{blocks} blocks of {columns} columns");
    }
}

#[test]
fn tma_on_geforce_cards_makes_no_call() {
    let ptx = ptx("rtx5090", "NVFP4", Tiling::new(128, 128, 128).warps(8).stages(3));
    assert!(ptx.contains("cp.async.bulk.tensor") && ptx.contains("setmaxnreg"));
    assert_eq!(assembly_fault(&ptx), None);
}
