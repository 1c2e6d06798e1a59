//! Attention for one new token of each sequence, over a paged cache of fp8 or int4 with a scale for each cached row.
//! The compiler copies the block table ahead of the keys and values that it points to.
//!
//! Run it with `cargo run --example paged`. It uses the first GPU, and without one the simulator.

use bittile::formats::reference;
use bittile::prelude::*;

/// The tokens of a page, and the query heads that share a head of the cache.
const PAGE: i32 = 16;
const GROUP: i32 = 4;

/// `q` and `out` have a group of rows for each sequence. `k` and `v` have a row for each place in each page, and
/// `scales` has theirs. A row of `table` lists a sequence's pages.
#[quant_kernel(tune(m = [8], n = [64], stages = [2, 3]), grid = [lengths.rows()])]
#[allow(clippy::too_many_arguments)]
pub fn paged(
    q: Matrix<f16>,
    k: Matrix<Any>,
    v: Matrix<Any>,
    scales: Matrix<f32>,
    table: Matrix<i32>,
    lengths: Matrix<i32>,
    out: MatrixMut<f16>,
    t: Tiling,
) {
    let (sequence, d) = (block_id(0), q.width());
    let (queries, length) = (q.narrow(sequence * GROUP, GROUP).load([0, 0], [t.m, d]), lengths.get((sequence, 0)));
    let mut top = Tile::<f32>::full([t.m, 1], f32::NEG_INFINITY);
    let mut total = Tile::<f32>::zeros([t.m, 1]);
    let mut sum = Tile::<f32>::zeros([t.m, d]);
    for first in range(0, length, t.n).pipelined() {
        let token = first + Tile::row_indices(t.n);
        let rows = token.lt(length).select(table.gather((sequence, token / PAGE)) * PAGE + token % PAGE, -1);
        let [keys, values] = [k, v].map(|cache| cache.load((rows, 0), [t.n, d]).cast::<f16>());
        let [key_scales, value_scales] = [0, 1].map(|col| scales.load((rows, col), [t.n, 1]).t());

        let scores = dot(queries, keys.t(), Tile::<f32>::zeros([t.m, t.n])) * key_scales * (d as f32).sqrt().recip();
        let scores = token.t().lt(length).select(scores, f32::NEG_INFINITY);
        let now = top.max(scores.max_along(1));
        let (weights, fade) = ((scores - now).exp(), (top - now).exp());
        (top, total) = (now, total * fade + weights.sum(1));
        sum = dot((weights * value_scales).cast(), values, sum * fade);
    }
    out.narrow(sequence * GROUP, GROUP).store([0, 0], (sum * total.recip()).cast());
}

/// Runs the kernel on sequences of these `lengths` in a cache of `dtype`, and gives its relative error against f64.
pub fn check(device: &Device, tiling: Tiling, dtype: DType, d: usize, lengths: &[i32]) -> bittile::Result<f64> {
    let (page, group, sequences) = (PAGE as usize, GROUP as usize, lengths.len());
    let pages = (lengths.iter().copied().max().unwrap_or(0) as usize).div_ceil(page);
    let cached = sequences * pages * page;
    let wave =
        |dtype: DType, count, pace: f32| Vec::from_iter((0..count).map(|i| dtype.round(7.0 * (i as f32 * pace).sin())));
    let (q, [k, v]) =
        (wave(DType::F16, sequences * group * d, 0.7), [1.3, 2.9].map(|pace| wave(dtype, cached * d, pace)));
    let scales = Vec::from_iter((0..2 * cached).map(|i| 0.05 + (i % 7) as f32 / 50.0));
    let table = Vec::from_iter((0..(sequences * pages) as i32).rev());

    let mut expected = Vec::new();
    for (head, query) in q.chunks(d).enumerate() {
        let row = |token: usize| table[head / group * pages + token / page] as usize * page + token % page;
        let rows = Vec::from_iter((0..lengths[head / group] as usize).map(row));
        let product = |row: usize| query.iter().zip(&k[row * d..]).map(|(&a, &b)| f64::from(a * b)).sum::<f64>();
        let weights = Vec::from_iter(
            rows.iter().map(|&row| (product(row) * f64::from(scales[2 * row]) / (d as f64).sqrt()).exp()),
        );
        let value = |row: usize, col: usize| f64::from(v[row * d + col] * scales[2 * row + 1]);
        let column = |col| weights.iter().zip(&rows).map(|(weight, &row)| weight * value(row, col)).sum::<f64>();
        expected.extend((0..d).map(|col| column(col) / weights.iter().sum::<f64>()));
    }

    let stream = Stream::new(device)?;
    let integers = |cols: usize, values: &[i32]| {
        Tensor::from_bytes(
            device,
            DType::I32,
            [sequences, cols],
            &Vec::from_iter(values.iter().flat_map(|x| x.to_le_bytes())),
        )
    };
    let (table, lengths) = (integers(pages, &table)?, integers(1, lengths)?);
    let q = Tensor::from_f32(device, DType::F16, [sequences * group, d], &q)?;
    let (k, v) = (Tensor::from_f32(device, dtype, [cached, d], &k)?, Tensor::from_f32(device, dtype, [cached, d], &v)?);
    let scales = Tensor::from_f32(device, DType::F32, [cached, 2], &scales)?;
    let mut out = Tensor::new(device, DType::F16, q.shape())?;
    let kernel = paged::prepare_with(device, tiling, &q, &k, &v, &scales, &table, &lengths, &out)?;
    kernel.launch(&stream, &q, &k, &v, &scales, &table, &lengths, &mut out)?;
    Ok(reference::relative_l2(&out.to_f32(&stream)?, &expected))
}

/// Checks both types of cache.
pub fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (device, tiling) = (Device::open_default()?, Tiling::new(8, 64, 128));
    for dtype in [DType::E4m3, DType::I4] {
        let error = check(&device, tiling, dtype, 128, &[400, 1, 77])?;
        println!("paged {dtype} on {device}, {tiling}: relative error {error:.1e}");
        if error >= 2e-3 {
            return Err("the kernel disagrees with the reference".into());
        }
    }
    Ok(())
}
