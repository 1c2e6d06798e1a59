//! Parsers of the values that several commands take.

use bittile_runtime::DeviceSpec;
use bittile_runtime::lang::MatrixSpec;

/// Sizes with an `x` between them, of which the last two are N and K.
pub fn shape<const SIDES: usize>(text: &str) -> Result<[usize; SIDES], String> {
    let side = |side: &str| side.parse().ok().filter(|side| (1..=MatrixSpec::LARGEST_EXTENT as usize).contains(side));
    let sides: Option<Vec<usize>> = text.split(['x', 'X', '×']).map(side).collect();
    let example = ["16", "4096", "14336"][3 - SIDES..].join("x");
    match sides.and_then(|sides| <[usize; SIDES]>::try_from(sides).ok()) {
        Some(sides) if sides[SIDES - 2] * sides[SIDES - 1] <= 1 << 33 => Ok(sides),
        Some(_) => Err("N x K is past the limit of 2^33 weights".into()),
        None => Err(format!("write {SIDES} sizes from 1 to 2^30, as in {example}")),
    }
}

/// A model of GPU, which need not be present, or a device.
pub fn gpu(name: &str) -> Result<DeviceSpec, String> {
    name.parse().or_else(|_| format!("sim:{name}").parse()).map_err(|_| {
        let names = [DeviceSpec::simulated_gpus(), vec!["sm_75 to sm_121", "cuda", "cuda:N"]].concat();
        format!("use one of {}", names.join(", "))
    })
}
