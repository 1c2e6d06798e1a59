//! What follows a tile's last product: nothing that waits for global memory, and a store that TMA may make.

use bittile::Tiling;
use bittile::planning::StoreEngine;
use bittile_formats::Layer;
use bittile_kernels::{LinearOptions, LinearPlan};
use bittile_test_ptxas::Cubin;

use crate::common::*;

fn ptx(gpu: &str, layer: &Layer, tiling: Tiling) -> bittile::Result<String> {
    let plan = LinearPlan::new(device(gpu).info(), layer, LinearOptions::default().tiling(tiling))?;
    Ok(plan.gemm(tiling).build(&device(gpu), tiling)?.ptx().to_owned())
}

fn storing(mut tiling: Tiling, engine: StoreEngine) -> Tiling {
    tiling.pins.store = Some(engine);
    tiling
}

#[test]
fn scales_and_biases_are_loaded_and_tiles_located_before_the_products() {
    let mut faults = Vec::new();
    for (gpu, text, tiling) in [
        ("h100", "W8A8", Tiling::new(176, 128, 128).warps(8).persistent(3).stream_k(false)),
        ("h100", "FP8_DYNAMIC", Tiling::new(72, 64, 128)),
        ("a100", "W8A8", Tiling::new(120, 128, 128).warps(8)),
        ("a100", "w=int8:channel,a=f16", Tiling::new(8, 64, 128)),
    ] {
        faults.extend(fault(
            gpu,
            &with_bias(random_layer(scheme(text), [200, 256], 1), 1),
            LinearOptions::default().tiling(tiling),
            190,
        ));
        // Its columns of tiles lie in several bands.
        let ptx = ptx(gpu, &with_bias(random_layer(scheme(text), [6000, 256], 1), 1), tiling).unwrap();
        let sass = Cubin::assemble(&ptx).unwrap().sass().unwrap();
        let end = &sass[sass.rfind("MMA.").unwrap()..];
        let end = &end[..end.rfind("STG").unwrap()];
        // A division starts from a reciprocal that is rounded up.
        let waits = [" LDG", ".RP "].into_iter().filter(|wait| end.contains(wait));
        faults.extend(waits.map(|wait| format!("{gpu} {text} {tiling}: {wait}")));
    }
    assert_no_faults(faults);
}

#[test]
fn tma_stores_the_tiles_of_a_persistent_grid_and_any_that_it_is_asked_to() {
    let (tile, tma) = (Tiling::new(40, 128, 64), StoreEngine::Tma);
    let in_turn = tile.persistent(2).stream_k(false);
    let mut faults = Vec::new();
    for (gpu, text, n, tiling, by_tma) in [
        ("h100", "W4A16", 264, tile, false),
        ("h100", "W4A16", 264, in_turn, true),
        ("h100", "W4A16", 264, storing(in_turn, StoreEngine::Plain), false),
        ("h100", "W4A16", 264, tile.persistent(5), true),
        // Rows that do not start on 16 bytes.
        ("h100", "W4A16", 260, in_turn, false),
        // The ring leaves room for only a part of the tile.
        (
            "h100",
            "W4A16,out=f32",
            264,
            Tiling::new(88, 256, 128).warps(8).stages(4).persistent(1).stream_k(false),
            true,
        ),
        ("h100", "W4A16", 264, storing(tile.split(2), tma), true),
        // Here the tile is laid out where the ring was, and will be again.
        ("rtx5090", "W4A16", 264, storing(in_turn, tma), true),
        ("rtx5090", "W4A16", 264, storing(Tiling::new(8, 32, 256).warps(8), tma), true),
    ] {
        let layer = with_bias(random_layer(scheme(text), [n, 384], 2), 2);
        faults.extend(fault(gpu, &layer, LinearOptions::default().tiling(tiling), 100));
        assert_eq!(ptx(gpu, &layer, tiling).unwrap().contains("global.shared::cta"), by_tma, "{gpu} {n} {tiling}");
    }
    assert_no_faults(faults);

    let pinned = |gpu, n| ptx(gpu, &random_layer(scheme("W4A16"), [n, 128], 2), storing(tile, tma));
    assert_refused(pinned("a100", 264), "store=tma, which sm_80 lacks");
    assert_refused(pinned("h100", 260), "store=tma, which can make none of the stores");
}
