//! Parsers of the values that several commands take.

use bittile_runtime::DeviceSpec;
use bittile_runtime::lang::MatrixSpec;

/// Sizes with an `x` between them.
pub fn shape<const SIDES: usize>(text: &str) -> Result<[usize; SIDES], String> {
    let side = |side: &str| side.parse().ok().filter(|side| (1..=MatrixSpec::LARGEST_EXTENT as usize).contains(side));
    let sides: Option<Vec<usize>> = text.split(['x', 'X', '×']).map(side).collect();
    let example = ["16", "4096", "14336"][3 - SIDES..].join("x");
    sides.and_then(|sides| sides.try_into().ok()).ok_or(format!("write {SIDES} sizes from 1 to 2^30, as in {example}"))
}

/// A model of GPU, which need not be present, or a device.
pub fn gpu(name: &str) -> Result<DeviceSpec, String> {
    name.parse().or_else(|_| format!("sim:{name}").parse()).map_err(|_| {
        let names = [DeviceSpec::simulated_gpus(), vec!["cuda", "cuda:N"]].concat();
        format!("use one of {}", names.join(", "))
    })
}
