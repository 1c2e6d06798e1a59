//! The checks of fused layers, rotations and the hints to L2.

use bittile::Tiling;
use bittile_formats::{Activation, FusedLayer, Residual, RmsNorm, Rotation};
use bittile_kernels::{FusedLinear, LinearOptions};

use super::{Check, W8A8, dense, random_layer};
use crate::verify;

const FP8_BLOCK: &str = "w=e4m3:b128x128:f32,a=e4m3:g128:deepgemm,dtype=f16";

/// Each way to hand a result on, and each kernel that rotates.
pub(super) fn checks() -> Vec<Check> {
    let plain = LinearOptions::default();
    let [few, many] = [Tiling::new(8, 128, 128).split(2), Tiling::new(64, 128, 128).warps(8).stages(2)];
    let [few, many] = [few, many].map(|t| plain.tiling(t.evict_first(true).prefetch(8)));
    vec![
        mlp("W4A16", 3, plain),
        mlp("W4A16", 70, many),
        mlp(FP8_BLOCK, 3, few),
        mlp(W8A8, 3, plain),
        mlp(W8A8, 70, plain),
        mlp("w=int4:g128,a=int8:tensor,dtype=f16", 5, plain),
        dense("evict-first", "W4A16", [5, 272, 768], few),
        rotated("W4A16", [64, 128]),
        rotated(W8A8, [1024, 256]),
        rotated(FP8_BLOCK, [256, 1024]),
    ]
}

fn mlp(scheme: &'static str, rows: usize, options: LinearOptions) -> Check {
    let ([hidden, inner], tiling) = ([256, 384], options.tiling.map(|t| format!(", {t}")).unwrap_or_default());
    Check::new("fused", format!("{scheme} MLP, {rows} rows{tiling}"), move |device| {
        let layer = |shape, seed| random_layer(scheme.parse()?, shape, seed);
        let (gate, up, down) = (layer([inner, hidden], 1)?, layer([inner, hidden], 2)?, layer([hidden, inner], 3)?);
        let norm = RmsNorm::new((0..hidden).map(|col| 0.5 + (col % 9) as f32 / 8.0).collect(), 1e-5);
        let fused =
            FusedLayer::mlp(gate, up, down, Activation::Silu)?.with_norm(norm)?.with_residual(Residual::Around)?;
        verify::fused::live(&FusedLinear::with_options(device, &fused, options)?, &fused, rows, 2)
    })
}

fn rotated(scheme: &'static str, [input, output]: [usize; 2]) -> Check {
    Check::new("rotations", format!("{scheme}, Hadamard of {input} and {output}"), move |device| {
        let layer = random_layer(scheme.parse()?, [output, 1024], 1)?;
        let layer = layer.with_rotations(Some(Rotation::hadamard(input)?), Some(Rotation::hadamard(output)?))?;
        verify::layer(device, &layer, LinearOptions::default(), 3, 2)
    })
}
