//! RMSNorm: a kernel with a reduction and no `dot`. Run it with `cargo run --example rmsnorm`.

use bittile::formats::reference;
use bittile::prelude::*;

/// `out = x / sqrt(mean(x²) + epsilon) * gain`, row by row. `gain` has one row.
#[quant_kernel(tune(m = [1, 4], n = [512, 1024]), grid = [x.rows().div_ceil(t.m)])]
pub fn rmsnorm<T: Float>(x: Matrix<T>, gain: Matrix<T>, out: MatrixMut<T>, epsilon: Scalar<f32>, t: Tiling) {
    let row = block_id(0) * t.m;
    let mut squares = Tile::<f32>::zeros([t.m, t.n]);
    for col in range(0, x.cols(), t.n) {
        // Loads past the edge give zero, which adds nothing.
        let values = x.load([row, col], [t.m, t.n]).cast::<f32>();
        squares += values * values;
    }
    let scale = 1.0 / (squares.sum(1) / x.width() as f32 + epsilon).sqrt();
    for col in range(0, x.cols(), t.n) {
        let values = x.load([row, col], [t.m, t.n]).cast::<f32>();
        out.store([row, col], (values * scale * gain.load((0, col), [1, t.n]).cast::<f32>()).cast());
    }
}

/// Runs the kernel, and compares it with the formula in f64.
pub fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (rows, cols, epsilon) = (7, 2560, 1e-5);
    let input: Vec<f32> = (0..rows * cols).map(|i| DType::F16.round((i as f32 * 0.7).sin() * 3.0)).collect();
    let gains: Vec<f32> = (0..cols).map(|i| 0.5 + (i % 16) as f32 / 16.0).collect();

    let device = Device::open_default()?;
    let stream = Stream::new(&device)?;
    let x = Tensor::from_f32(&device, DType::F16, [rows, cols], &input)?;
    let gain = Tensor::from_f32(&device, DType::F16, [1, cols], &gains)?;
    let mut out = Tensor::new(&device, DType::F16, [rows, cols])?;

    let kernel = rmsnorm::prepare(&device, &x, &gain, &out, epsilon)?;
    kernel.launch(&stream, &x, &gain, &mut out, epsilon)?;

    let mut expected = Vec::new();
    for row in input.chunks(cols) {
        let mean = row.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>() / cols as f64;
        expected
            .extend(row.iter().zip(&gains).map(|(&x, &gain)| f64::from(x * gain) / (mean + f64::from(epsilon)).sqrt()));
    }
    let error = reference::relative_l2(&out.to_f32(&stream)?, &expected);
    println!("rmsnorm on {device}, {}: relative error {error:.1e}", kernel.tiling());
    if error < 1e-3 { Ok(()) } else { Err("the kernel disagrees with the reference".into()) }
}
