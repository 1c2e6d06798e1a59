//! Causal attention for one head, written as its formula reads. The compiler turns both products round, so that the
//! queries and the probabilities stay in registers, and `wgmma` reads keys and values as they are stored.
//!
//! Run it with `cargo run --example prefill`. It uses the first GPU, and without one the simulator.

use bittile::formats::reference;
use bittile::prelude::*;

/// `out = softmax(q · kᵀ / √d) · v`, where each row sees the keys up to its own. All are tokens x `d`.
#[quant_kernel(
    tune(m = [64, 128], n = [64], warps = [4, 8], stages = [2, 3]),
    grid = [q.rows().div_ceil(t.m)],
)]
pub fn prefill<T: Float>(q: Matrix<T>, k: Matrix<T>, v: Matrix<T>, out: MatrixMut<T>, t: Tiling) {
    let (row, d) = (block_id(0) * t.m, q.width());
    let queries = q.load((row, 0), [t.m, d]);
    let mut top = Tile::<f32>::full([t.m, 1], f32::NEG_INFINITY);
    let mut total = Tile::<f32>::zeros([t.m, 1]);
    let mut sum = Tile::<f32>::zeros([t.m, d]);
    for key in range(0, row + t.m, t.n) {
        let scores = dot(queries, k.load((key, 0), [t.n, d]).t(), Tile::<f32>::zeros([t.m, t.n]));
        let is_seen = (key + Tile::col_indices(t.n)).le(row + Tile::row_indices(t.m));
        let scores = is_seen.select(scores * (d as f32).sqrt().recip(), f32::NEG_INFINITY);
        let now = top.max(scores.max_along(1));
        let (weights, fade) = ((scores - now).exp(), (top - now).exp());
        (top, total) = (now, total * fade + weights.sum(1));
        sum = dot(weights.cast(), v.load((key, 0), [t.n, d]), sum * fade);
    }
    out.store((row, 0), (sum * total.recip()).cast());
}

/// Runs the kernel on `tokens` x `d` inputs, and gives its relative error against f64.
pub fn check(device: &Device, tiling: Tiling, [tokens, d]: [usize; 2]) -> bittile::Result<f64> {
    let wave = |pace: f32| Vec::from_iter((0..tokens * d).map(|i| DType::F16.round(2.0 * (i as f32 * pace).sin())));
    let host @ [q, k, v] = &[0.7, 1.3, 2.9].map(wave);
    let mut expected = Vec::new();
    for (row, query) in q.chunks(d).enumerate() {
        let score = |key: &[f32]| query.iter().zip(key).map(|(&a, &b)| f64::from(a * b)).sum::<f64>();
        let weights = Vec::from_iter(k.chunks(d).take(row + 1).map(|key| (score(key) / (d as f64).sqrt()).exp()));
        let column = |col: usize| weights.iter().zip(v.chunks(d)).map(|(w, v)| w * f64::from(v[col])).sum::<f64>();
        expected.extend((0..d).map(|col| column(col) / weights.iter().sum::<f64>()));
    }

    let stream = Stream::new(device)?;
    let [q, k, v] = host.each_ref().map(|values| Tensor::from_f32(device, DType::F16, [tokens, d], values));
    let (q, k, v, mut out) = (q?, k?, v?, Tensor::new(device, DType::F16, [tokens, d])?);
    prefill::prepare_with(device, tiling, &q, &k, &v, &out)?.launch(&stream, &q, &k, &v, &mut out)?;
    Ok(reference::relative_l2(&out.to_f32(&stream)?, &expected))
}

/// Checks tiles of 128 queries and 64 keys.
pub fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (device, tiling) = (Device::open_default()?, Tiling::new(128, 64, 128).warps(8).stages(2));
    let error = check(&device, tiling, [200, 128])?;
    println!("prefill on {device}, {tiling}: relative error {error:.1e}");
    if error < 1e-3 { Ok(()) } else { Err("the kernel disagrees with the reference".into()) }
}
