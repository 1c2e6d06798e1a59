//! A weight format that the compiler is never told about: NF4, whose 4-bit codes pick entries of a table.
//!
//! The codes are stored as plain 4-bit integers, and the kernel decodes them itself before an ordinary `dot`.
//! Run it with `cargo run --example nf4`.

use bittile::formats::{NF4, reference};
use bittile::prelude::*;

/// Gives each code its entry of `table`, and applies the scales.
fn decode<T: Float>(tile: WeightTile, table: &[f32]) -> Tile<T> {
    (tile.codes().lookup(table) * tile.scales()).cast()
}

/// `out = x · wᵀ`. `table` is a plain Rust value, so each table gets a variant of its own.
#[quant_kernel(
    bits = 4,
    scales = [group(64)],
    tune(m = [16, 64], n = [64, 128], k = [64, 128]),
    grid = [out.rows().div_ceil(t.m), out.cols().div_ceil(t.n)],
)]
pub fn codebook_gemm<T: Float>(x: Matrix<T>, w: Weights, out: MatrixMut<T>, table: [f32; 16], t: Tiling) {
    let (row, col) = (block_id(0) * t.m, block_id(1) * t.n);
    let mut sum = Tile::<f32>::zeros([t.m, t.n]);
    for k in range(0, x.cols(), t.k) {
        let weights = decode::<T>(w.load([col, k], [t.n, t.k]), &table);
        sum = dot(x.load([row, k], [t.m, t.k]), weights.t(), sum);
    }
    out.store([row, col], sum.cast());
}

/// Runs the kernel on random codes, and compares it with the same decoding on the host.
pub fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (m, n, k, table) = (9, 136, 320, NF4.values());
    let scheme: Scheme = "w=int4:g64,a=f16".parse()?;
    let matrix = QuantizedMatrix::random(scheme.weights, n, k, 1)?;
    let input: Vec<f32> = (0..m * k).map(|i| scheme.dtype.round((i as f32 * 0.7).sin())).collect();

    let device = Device::open_default()?;
    let stream = Stream::new(&device)?;
    let x = Tensor::from_f32(&device, scheme.dtype, [m, k], &input)?;
    let w = DeviceWeights::new(&device, &matrix, scheme.dtype)?;
    let mut out = Tensor::new(&device, scheme.dtype, [m, n])?;

    let kernel = codebook_gemm::prepare(&device, &x, &w, &out, table)?;
    kernel.launch(&stream, &x, &w, &mut out)?;

    let (codes, scales) = (matrix.codes(0..n)?, matrix.scales(0..n)?);
    let weight = |at: usize| f64::from(table[usize::from(codes[at])] * scales[at / 64]);
    let element = |at: usize| (0..k).map(|i| f64::from(input[at / n * k + i]) * weight(at % n * k + i)).sum();
    let expected: Vec<f64> = (0..m * n).map(element).collect();
    let error = reference::relative_l2(&out.to_f32(&stream)?, &expected);
    println!("nf4 on {device}, {}: relative error {error:.1e}", kernel.tiling());
    if error < 1e-3 { Ok(()) } else { Err("the kernel disagrees with the reference".into()) }
}
