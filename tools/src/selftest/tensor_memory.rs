//! Each kind of `tcgen05` MMA, alone and in pairs. Other GPUs run such tiles with their own instructions.

use bittile::Tiling;
use bittile_kernels::LinearOptions;

use super::{Check, W8A8, random_layer};
use crate::verify;

/// Decoded weights; weights that TMA hands to the MMA; sums that are promoted; and each kind of block scales.
const SCHEMES: [&str; 9] = [
    "W4A16",
    "Q4_K",
    W8A8,
    "w=e4m3:channel,a=e4m3:token,dtype=f16",
    "w=e4m3:b128x128:f32,a=e4m3:g128:deepgemm,dtype=f16",
    "w=e4m3:g32:e8m0,a=e4m3:g32:mx,dtype=f16",
    "w=e2m1:g32:e8m0,a=e4m3:g128,dtype=f16",
    "w=e2m1:g32:e8m0,a=e2m1:g32:mx,dtype=f16",
    "w=e2m1:g16:e4m3:global,a=e2m1:g16:nvfp4,dtype=f16",
];

/// Each block takes several tiles, so that it uses both of its slots of sums again.
pub(super) fn checks() -> impl Iterator<Item = Check> {
    let check = |scheme: &'static str, blocks: i32| {
        let name = format!("{scheme} 150x272x640{}", if blocks == 2 { ", in pairs" } else { "" });
        Check::new("tensor memory", name, move |device| {
            let (n, blocks) = if device.info().target()?.architecture().clusters { (128, blocks) } else { (64, 1) };
            let tiling = Tiling::new(64, n, 128).stages(2).persistent(2).stream_k(false).cluster([1, blocks, 1]);
            let layer = random_layer(scheme.parse()?, [272, 640], 1)?;
            verify::layer(device, &layer, LinearOptions::default().tiling(tiling), 150, 2)
        })
    };
    SCHEMES.into_iter().flat_map(move |scheme| [1, 2].map(|blocks| check(scheme, blocks)))
}
