//! The loops of the examples whose loads are indirect or of single bytes, and the registers that summaries estimate.

use bittile::prelude::*;
use bittile::{Family, Scheduled};
use rayon::prelude::*;

use super::Count;
use super::turning::{backward, forward, prefill};
use crate::{Result, sass};

#[expect(dead_code, reason = "only its kernel is counted")]
#[path = "../../../examples/paged.rs"]
mod paged;
#[expect(dead_code, reason = "only its kernel is counted")]
#[path = "../../../examples/q4_k.rs"]
mod q4_k;

const GPUS: [&str; 3] = ["a100", "h100", "b200"];
const SIDE: u32 = 4096;

pub fn rows() -> Result<Vec<Count>> {
    let caches = Vec::from_iter(GPUS.into_iter().flat_map(|gpu| [DType::E4m3, DType::I4].map(|dtype| (gpu, dtype))));
    let waits = |(gpu, dtype): (&str, DType)| -> Result<_> {
        let code = assemble(gpu, &attention(dtype), Tiling::new(8, 64, 128))?.1;
        Ok((code.global_loads as f64, format!("{gpu} {dtype}, of {} instructions", code.instructions)))
    };
    let tilings = [Tiling::new(16, 64, 256), Tiling::new(64, 64, 256).stages(2)];
    let blocks = Vec::from_iter(GPUS.into_iter().flat_map(|gpu| tilings.map(|tiling| (gpu, tiling))));
    Ok(vec![
        Count::worst(
            "Loads from global memory in the loop of paged attention",
            0.0,
            caches.into_par_iter().map(waits).collect::<Result<_>>()?,
        )?,
        Count::worst(
            "The loop of Q4_K from its own bytes over that of `int4:g32:zp`",
            2.0,
            blocks.into_par_iter().map(ratio).collect::<Result<_>>()?,
        )?,
        Count::worst("The registers of `summary` over `ptxas`'s, or the reverse", 1.5, registers()?)?,
    ])
}

fn matrix(dtype: DType, cols: u32) -> MatrixSpec {
    MatrixSpec::new(dtype, cols, 16)
}

fn attention(dtype: DType) -> Family {
    let (rows, cache) = (matrix(DType::F16, 128), matrix(dtype, 128));
    let (scales, lengths) = (MatrixSpec::new(DType::F32, 2, 8), MatrixSpec::new(DType::I32, 1, 4));
    paged::paged::family(rows, cache, cache, scales, matrix(DType::I32, 512), lengths, rows)
}

fn from_bytes() -> Family {
    q4_k::q4_k::family(matrix(DType::F16, SIDE), matrix(DType::U8, SIDE / 256 * 144), matrix(DType::F16, SIDE))
}

fn int4() -> Result<WeightsSpec> {
    let matrix = QuantizedMatrix::placeholder("w=int4:g32:zp,a=f16".parse::<Scheme>()?.weights, SIDE as _, SIDE as _)?;
    Ok(DeviceWeights::spec_of(&[matrix], DType::F16)?)
}

fn assemble(gpu: &str, family: &Family, tiling: Tiling) -> Result<(Scheduled, sass::Assembled)> {
    let scheduled = family.trace(Device::open(&format!("sim:{gpu}"))?.info().target()?, tiling)?.schedule()?;
    let code = sass::assemble(&scheduled.ptx()?.text)?;
    Ok((scheduled, code))
}

fn ratio((gpu, tiling): (&str, Tiling)) -> Result<(f64, String)> {
    let rows = matrix(DType::F16, SIDE);
    let own = assemble(gpu, &from_bytes(), tiling)?.1.instructions;
    let base = assemble(gpu, &forward::family(rows, int4()?, rows), tiling)?.1.instructions;
    Ok((own as f64 / base as f64, format!("{gpu} {tiling}, {own} and {base}")))
}

/// On the A100, where no role changes the number that it was launched with.
fn registers() -> Result<Vec<(f64, String)>> {
    let (head, rows) = (matrix(DType::F16, 128), matrix(DType::F16, SIDE));
    let kernels = vec![
        (prefill::prefill::family(head, head, head, head), Tiling::new(128, 64, 128).warps(8).stages(2)),
        (prefill::prefill::family(head, head, head, head), Tiling::new(64, 32, 128).stages(2)),
        (attention(DType::E4m3), Tiling::new(8, 64, 128)),
        (attention(DType::I4), Tiling::new(16, 128, 128)),
        (from_bytes(), Tiling::new(16, 64, 256)),
        (forward::family(rows, int4()?, rows), Tiling::new(16, 128, 128)),
        (forward::family(rows, int4()?, rows), Tiling::new(128, 128, 64)),
        (backward::backward::family(rows, int4()?, rows), Tiling::new(64, 128, 64)),
    ];
    let compare = |(family, tiling): (Family, Tiling)| {
        let (scheduled, code) = assemble("a100", &family, tiling)?;
        let (own, real) = (scheduled.summary().registers, code.registers);
        Ok((
            f64::from(own.max(real)) / f64::from(own.min(real)),
            format!("{} {tiling}, {own} and {real}", family.name()),
        ))
    };
    kernels.into_par_iter().map(compare).collect()
}
