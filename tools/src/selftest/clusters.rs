//! Blocks that reach each other's shared memory, and teams that take tiles in turn.

use bittile::Tiling;
use bittile::planning::Engine;
use bittile_kernels::LinearOptions;

use super::{Check, W8A8, dense};

const INT4: &str = "W4A16";
const FP8_BLOCK: &str = "w=e4m3:b128x128:f32,a=e4m3:g128:deepgemm,dtype=f16";

/// Each shape leaves some blocks of a cluster without a tile, or one team with a tile more than the other.
pub(super) fn checks() -> Vec<Check> {
    let mut loaded = Tiling::new(64, 128, 128).stages(2);
    (loaded.pins.copy, loaded.pins.loaders) = (Some(Engine::Tma), Some(1));
    let in_turn = loaded.persistent(2).stream_k(false);
    // Too narrow for `tcgen05`, which has no ping-pong.
    let in_teams = Tiling::new(64, 64, 64).persistent(2).stream_k(false).ping_pong(true);
    [
        ("multicast", FP8_BLOCK, [150, 272, 384], loaded.cluster([1, 2, 1])),
        ("multicast", W8A8, [150, 272, 384], in_turn.cluster([2, 1, 1])),
        ("cluster split-K", INT4, [5, 144, 2048], Tiling::new(8, 64, 128).split(8).cluster([1, 1, 8])),
        ("cluster split-K", INT4, [70, 144, 1024], loaded.split(4).cluster([1, 1, 2])),
        ("ping-pong", INT4, [150, 272, 384], in_teams),
    ]
    .into_iter()
    .map(|(family, scheme, shape, tiling)| Check {
        least_sm: 90,
        ..dense(family, scheme, shape, LinearOptions::default().tiling(tiling))
    })
    .collect()
}
