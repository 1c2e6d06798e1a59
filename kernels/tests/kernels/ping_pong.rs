//! The library's GEMMs with two teams that take tiles in turn.

use bittile::{RowRange, Tiling};
use bittile_kernels::{Linear, LinearOptions, LinearPlan, MoeOptions};
use bittile_tools::verify::{self, moe};

use crate::common::*;

fn in_turn(blocks: i32) -> Tiling {
    Tiling::new(32, 64, 128).persistent(blocks).stream_k(false).ping_pong(true)
}

/// Nine tiles, so that blocks have odd and even numbers of them. A tile's five trips end anywhere in the ring.
#[test]
fn teams_give_the_bits_of_one_warpgroup() {
    for (gpu, text, tiling) in [
        ("h100", "W4A16", in_turn(2)),
        ("h100", "W4A16", in_turn(8).stages(8)),
        ("h100", "FP8_BLOCK", in_turn(2).cluster([1, 2, 1])),
        ("h100", "W8A8", in_turn(4).stream_k(true)),
        ("h100", "W4A16", in_turn(2).batch_invariant(true)),
        ("rtx5090", "MXFP8", in_turn(1).stages(2)),
    ] {
        let k = if tiling.batch_invariant { 1152 } else { 640 };
        let layer = with_bias(random_layer(with_f32_output(scheme(text)), [144, k], 3), 1);
        let x = verify::random_input(&layer, 70, 1);
        let [teams, alone] = [tiling, tiling.ping_pong(false)].map(|t| {
            let options = LinearOptions::default().tiling(t).batch_invariant(t.batch_invariant);
            let out = forward(&Linear::with_options(&device(gpu), &layer, options).unwrap(), &x);
            out.unwrap_or_else(|error| panic!("{gpu} {text} {t}: {error}"))
        });
        assert_matches_reference(&layer, &x, &teams);
        assert!(bits(&teams) == bits(&alone), "{gpu} {text} {tiling}");
    }
}

#[test]
fn experts_take_turns_too() {
    let block = moe::random_block(scheme("W4A16"), [4, 256, 128], 2, 0).unwrap();
    let options = MoeOptions::default().tilings(in_turn(3), in_turn(3));
    let accuracy = moe::verify(&device("h100"), &block, options, Default::default(), 40, 0).unwrap();
    assert!(accuracy.passed(), "{accuracy:?}");
}

#[test]
fn short_k_has_an_early_candidate_that_assembles_cleanly() {
    for text in ["W4A16", "FP8_BLOCK", "W8A8"] {
        let plan =
            LinearPlan::for_shape(device("h100").info(), scheme(text), [32768, 512], Default::default()).unwrap();
        let candidates = plan.candidates(RowRange::of(4096));
        let place = candidates.iter().position(|t| t.ping_pong);
        assert!(matches!(place, Some(1..=3)), "{text}: {place:?}");
        let t = candidates[place.unwrap()];
        let variant = plan.gemm(t).build(&device("h100"), t).unwrap();
        assert_eq!((variant.launch_plan().threads, assembly_fault(variant.ptx())), (384, None), "{text} {t}");
    }
}

#[test]
fn what_cannot_take_turns_is_refused() {
    let mut on_tcgen05 = in_turn(2);
    on_tcgen05.pins.mma = Some(bittile::planning::MmaKind::Tcgen05);
    for (gpu, tiling, cause) in [
        ("h100", in_turn(0), "needs a loop over tiles"),
        ("h100", in_turn(0).split(2).cluster([1, 1, 2]), "has no sums across a cluster"),
        ("h100", in_turn(2).warps(8), "two teams of 4 warps"),
        ("b200", on_tcgen05, "ping-pong on `tcgen05`"),
        ("a100", in_turn(2), "asks for a loader"),
    ] {
        let plan = LinearPlan::for_shape(device(gpu).info(), scheme("W4A16"), [256, 1024], Default::default()).unwrap();
        assert_refused(plan.gemm(tiling).build(&device(gpu), tiling), cause);
    }
}
