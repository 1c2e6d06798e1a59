//! The library's GEMMs on clusters of blocks.

use bittile::Tiling;
use bittile::planning::Engine;
use bittile_kernels::{LinearOptions, LinearPlan, MoeOptions};
use bittile_tools::verify::moe::{self, random_block};

use crate::common::*;

const SMALL: [i32; 3] = [32, 64, 128];

fn tile([m, n, k]: [i32; 3], cluster: [i32; 3]) -> Tiling {
    Tiling::new(m, n, k).cluster(cluster)
}

fn ptx(gpu: &str, text: &str, shape: [usize; 2], tiling: Tiling) -> String {
    let plan = LinearPlan::for_shape(device(gpu).info(), scheme(text), shape, Default::default()).unwrap();
    plan.gemm(tiling).build(&device(gpu), tiling).unwrap().ptx().into()
}

/// Three tiles down and three across, the last of each ragged, so that some blocks of a cluster have none.
fn multicast_fault(gpu: &str, text: &str, tiling: Tiling) -> Option<String> {
    assert!(ptx(gpu, text, [144, 640], tiling).contains("multicast::cluster"), "{text} {tiling}");
    fault(gpu, &random_layer(scheme(text), [144, 640], 3), LinearOptions::default().tiling(tiling), 70)
}

#[test]
fn multicast_runs_on_every_kind_of_grid() {
    let mut faults = Vec::new();
    for (cluster, text) in [([2, 1, 1], "W4A16"), ([1, 2, 1], "FP8_BLOCK"), ([2, 2, 1], "W8A8")] {
        let t = tile(SMALL, cluster);
        let size = t.cluster_size();
        for tiling in [t, t.split(2), t.persistent(size).stream_k(false), t.persistent((7 - size) * size)] {
            faults.extend(multicast_fault("h100", text, tiling));
        }
    }
    faults.extend(multicast_fault("h100", "W4A16", tile([48, 64, 64], [1, 3, 1])));
    faults.extend(multicast_fault("h100", "W4A16", tile([32, 64, 64], [4, 1, 1])));
    assert_no_faults(faults);
}

#[test]
fn multicast_runs_with_any_roles() {
    let faults = [("h100", 0), ("h100", 2), ("rtx5090", 0), ("rtx5090", 1)].map(|(gpu, loaders)| {
        let mut tiling = tile(SMALL, [2, 2, 1]).persistent(4 * i32::from(loaders % 2));
        (tiling.pins.copy, tiling.pins.loaders) = (Some(Engine::Tma), Some(loaders));
        multicast_fault(gpu, "W4A16", tiling)
    });
    assert_no_faults(faults.into_iter().flatten());
}

#[test]
fn slices_of_k_are_added_up_in_the_cluster() {
    let faults = [
        ("h100", "W4A16", tile(SMALL, [1, 1, 2]).split(2), 37),
        // Strips of columns, from warps that share K, with no loader.
        ("h100", "W4A16", tile([8, 64, 256], [1, 1, 8]).split(8), 3),
        ("rtx5090", "MXFP8", tile([16, 128, 128], [1, 1, 4]).split(4), 19),
        ("b200", "W4A16", tile([24, 64, 64], [1, 1, 3]).split(3), 19),
        // From tensor memory.
        ("b200", "W4A16", tile([64, 128, 64], [1, 1, 4]).split(4), 37),
        ("b200", "FP8_BLOCK", tile([8, 128, 128], [1, 1, 2]).split(2), 5),
        // With multicast, and then on through global memory.
        ("h100", "FP8_BLOCK", tile(SMALL, [2, 1, 2]).split(4), 70),
        ("h100", "W8A8", tile([16, 64, 128], [1, 2, 2]).split(6), 19),
    ]
    .map(|(gpu, text, tiling, rows)| {
        let layer = with_bias(random_layer(scheme(text), [136, 1280], 3), 1);
        let code = ptx(gpu, text, [136, 1280], tiling);
        assert!(code.contains("st.async") && code.contains("atom.") == (tiling.split > tiling.cluster[2]), "{tiling}");
        assert_eq!(code.contains("tcgen05.mma"), gpu == "b200" && tiling.n == 128, "{tiling}");
        fault(gpu, &layer, LinearOptions::default().tiling(tiling), rows)
    });
    assert_no_faults(faults.into_iter().flatten());
}

/// The compiler would take `mma.sync` for a tiling that `tcgen05` has no room for.
#[test]
fn blackwell_keeps_its_instruction_on_the_planners_clusters() {
    for (text, rows) in [("W4A16", 256), ("FP8_BLOCK", 128), ("NVFP4", 16), ("NVFP4", 4096)] {
        let plan =
            LinearPlan::for_shape(device("b200").info(), scheme(text), [4096, 14336], Default::default()).unwrap();
        let candidates = plan.candidates(bittile::RowRange::of(rows));
        let clustered = Vec::from_iter(candidates.into_iter().filter(|t| t.cluster_size() > 1 && t.n >= 128).take(2));
        assert_eq!(clustered.len(), 2, "{text}");
        for t in clustered {
            let scheduled = plan.gemm(t).trace(plan.arithmetic().target, t).unwrap().schedule().unwrap();
            assert!(scheduled.schedule_ir().contains("by tcgen05"), "{text} {t}");
        }
    }
}

#[test]
fn experts_share_their_tokens_along_n() {
    for (text, persistent) in [("W4A16", 0), ("FP8_BLOCK", 4)] {
        let block = random_block(scheme(text), [4, 256, 256], 2, 0).unwrap();
        let tiling = tile(SMALL, [1, 2, 1]).persistent(persistent).stream_k(false);
        let options = MoeOptions::default().tilings(tiling, tiling);
        let accuracy = moe::verify(&device("h100"), &block, options, Default::default(), 40, 0).unwrap();
        assert!(accuracy.passed(), "{tiling}: {accuracy:?}");
    }
}

#[test]
fn large_tiles_on_clusters_assemble_cleanly() {
    let faults = [
        ("W4A16", tile([176, 256, 64], [1, 2, 1]).persistent(132)),
        ("W8A8", tile([128, 256, 128], [2, 1, 1]).persistent(132).stream_k(false)),
        ("FP8_BLOCK", tile([192, 128, 128], [1, 2, 1]).persistent(132)),
        ("FP8_DYNAMIC", tile([192, 128, 128], [1, 2, 1])),
        ("W4A16", tile([128, 256, 64], [1, 1, 2]).split(4)),
        ("W4A16", tile([176, 256, 64], [1, 1, 4]).split(4)),
    ]
    .map(|(text, t)| {
        assembly_fault(&ptx("h100", text, [8192; 2], t.warps(8).stages(4))).map(|why| format!("{t}: {why}"))
    });
    assert_no_faults(faults.into_iter().flatten());
}

#[test]
fn a_cluster_that_does_not_suit_the_grid_is_refused() {
    let plan = LinearPlan::for_shape(device("h100").info(), scheme("W4A16"), [256, 1024], Default::default()).unwrap();
    for (tiling, cause) in [
        (tile(SMALL, [2, 1, 1]).persistent(5), "a whole number of clusters"),
        (tile(SMALL, [1, 1, 2]).split(3), "a multiple of the cluster's blocks along K"),
        (tile([16, 64, 128], [1, 1, 3]).split(3), "a 16x64 tile is not 3 strips of 16x21"),
    ] {
        assert_refused(plan.gemm(tiling).build(&device("h100"), tiling), cause);
    }
}
