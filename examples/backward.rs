//! The gradient of a quantized layer's input, `dx = dy · W`, from the same packed weights as the forward product.
//! `Linear::backward` is this kernel with split K.
//!
//! Run it with `cargo run --example backward`. It uses the first GPU, and without one the simulator.

use bittile::formats::reference;
use bittile::prelude::*;

/// `dx = dy · w`. The weights are N x K, so this time they need no `.t()`.
#[quant_kernel(
    tune(m = [16, 64], n = [128], k = [64], stages = [3, 4]),
    grid = [dx.rows().div_ceil(t.m), dx.cols().div_ceil(t.n)],
)]
pub fn backward<T: Float>(dy: Matrix<T>, w: Weights, dx: MatrixMut<T>, t: Tiling) {
    let (row, col) = (block_id(0) * t.m, block_id(1) * t.n);
    let mut sum = Tile::<f32>::zeros([t.m, t.n]);
    for n in range(0, dy.cols(), t.k) {
        sum = dot_scaled(dy.load([row, n], [t.m, t.k]), w.load([n, col], [t.k, t.n]), sum);
    }
    dx.store([row, col], sum.cast());
}

/// Runs the kernel on `m` rows and random weights of `n` x `k`, and gives its relative error against f64.
pub fn check(device: &Device, tiling: Tiling, scheme: Scheme, [m, n, k]: [usize; 3]) -> bittile::Result<f64> {
    let matrix = QuantizedMatrix::random(scheme.weights, n, k, 1)?;
    let gradient = Vec::from_iter((0..m * n).map(|i| scheme.dtype.round((i as f32 * 0.7).sin())));
    let weights = matrix.dequantize()?;
    let sum = |row: &[f32], col: usize| row.iter().zip(weights.chunks(k)).map(|(dy, w)| f64::from(dy * w[col])).sum();
    let expected: Vec<f64> = gradient.chunks(n).flat_map(|row| (0..k).map(move |col| sum(row, col))).collect();

    let stream = Stream::new(device)?;
    let dy = Tensor::from_f32(device, scheme.dtype, [m, n], &gradient)?;
    let (w, mut dx) = (DeviceWeights::new(device, &matrix, scheme.dtype)?, Tensor::new(device, scheme.dtype, [m, k])?);
    backward::prepare_with(device, tiling, &dy, &w, &dx)?.launch(&stream, &dy, &w, &mut dx)?;
    Ok(reference::relative_l2(&dx.to_f32(&stream)?, &expected))
}

/// Checks int4 weights.
pub fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (device, tiling) = (Device::open_default()?, Tiling::new(64, 128, 64));
    let error = check(&device, tiling, "W4A16".parse()?, [70, 200, 256])?;
    println!("backward on {device}, {tiling}: relative error {error:.1e}");
    if error < 1e-3 { Ok(()) } else { Err("the kernel disagrees with the reference".into()) }
}
