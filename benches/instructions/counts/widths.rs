//! What a row's width costs beside the next power of two, in the machine instructions of a whole norm.

use bittile::Target;
use bittile::prelude::*;

use super::Count;
use crate::{Result, sass};

#[quant_kernel(grid = [x.rows()])]
fn norm(x: Matrix<bf16>, out: MatrixMut<bf16>, width: i32) {
    let row = x.load((block_id(0), 0), [1, width]).cast::<f32>();
    out.store((block_id(0), 0), (row * (row * row).sum(1).rsqrt()).cast());
}

pub fn rows() -> Result<Vec<Count>> {
    let cases = [(8, 2880, 8), (9, 2880, 8), (10, 2880, 8), (9, 2880, 4), (9, 896, 4), (9, 3584, 8), (9, 11008, 8)];
    let ratio = |(major, cols, warps): (u32, u32, i32)| {
        let (x, tiling) = (MatrixSpec::new(DType::Bf16, cols, 16), Tiling::default().warps(warps));
        let count = |width: u32| {
            sass::instructions(
                &norm::trace(Target::new(major, 0)?, tiling, x, x, width as i32)?.schedule()?.ptx()?.text,
            )
        };
        let (own, next) = (count(cols)?, count(cols.next_power_of_two())?);
        Ok((own as f64 / next as f64, format!("sm_{major}0, {cols} on {warps} warps: {own} against {next}")))
    };
    let ratios = cases.into_iter().map(ratio).collect::<Result<_>>()?;
    Ok(vec![Count::worst("Instructions of a norm, over those at the next power of two", 1.15, ratios)?])
}
