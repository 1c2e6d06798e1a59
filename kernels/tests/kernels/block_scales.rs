//! The block-scaled `mma.sync`, whose scales share registers in ways that depend on the tile.

use bittile::Tiling;
use bittile::planning::Engine;
use bittile_kernels::{LinearOptions, MoeOptions};
use bittile_tools::verify::moe::{self, random_block};

use crate::common::*;

#[test]
fn every_block_and_panel_finds_its_scales() {
    let by_tma = |mut tiling: Tiling| {
        tiling.pins.copy = Some(Engine::Tma);
        tiling
    };
    let tilings = [
        Tiling::new(128, 128, 128).warps(8).stages(2),
        Tiling::new(96, 64, 256).warps(4).stages(2),
        Tiling::new(48, 32, 64).warps(4),
        by_tma(Tiling::new(24, 96, 128).warps(2)),
        Tiling::new(16, 256, 128).warps(8).stages(2),
        Tiling::new(8, 64, 256).warps(8),
    ];
    let mut faults = Vec::new();
    for text in ["NVFP4", "MXFP4", "MXFP8"] {
        for tiling in tilings {
            let layer = random_layer(scheme(text), [tiling.n as usize - 8, 288], 3);
            faults.extend(fault("rtx5090", &layer, LinearOptions::default().tiling(tiling), tiling.m as usize - 1));
        }
    }
    assert_no_faults(faults);
}

#[test]
fn experts_take_packed_scales_from_any_row() {
    let block = random_block(scheme("NVFP4"), [3, 160, 96], 2, 0).unwrap();
    for tokens in [3, 90] {
        let accuracy = moe::verify(&device("rtx5090"), &block, MoeOptions::default(), Default::default(), tokens, 0);
        assert!(accuracy.as_ref().is_ok_and(|accuracy| accuracy.passed()), "{tokens}: {accuracy:?}");
    }
}
