//! A fused SwiGLU: two quantized products that share their activations, and the gate applied before the store.
//!
//! Run it with `cargo run --example swiglu`. It uses the first GPU, and without one the simulator.

use bittile::formats::reference;
use bittile::prelude::*;

/// `out = silu(x · gateᵀ) * (x · upᵀ)`.
#[quant_kernel(
    bits = 2..=8,
    scales = [channel, group(32), group(128)],
    tune(m = [8, 16, 64], n = [64, 128], k = [128], warps = [4, 8], stages = [3, 4]),
    grid = [out.rows().div_ceil(t.m), out.cols().div_ceil(t.n)],
)]
pub fn swiglu<T: Float>(x: Matrix<T>, gate: Weights, up: Weights, out: MatrixMut<T>, t: Tiling) {
    let (row, col) = (block_id(0) * t.m, block_id(1) * t.n);
    let mut g = Tile::<f32>::zeros([t.m, t.n]);
    let mut u = g;
    for k in range(0, x.cols(), t.k) {
        let a = x.load([row, k], [t.m, t.k]);
        g = dot_scaled(a, gate.load([col, k], [t.n, t.k]).t(), g);
        u = dot_scaled(a, up.load([col, k], [t.n, t.k]).t(), u);
    }
    out.store([row, col], (silu(g) * u).cast());
}

/// Runs the kernel on random weights, and compares it with the f64 reference.
pub fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (m, n, k) = (13, 200, 512);
    let scheme: Scheme = "w=int4:g128,a=f16".parse()?;
    let host_gate = QuantizedMatrix::random(scheme.weights, n, k, 1)?;
    let host_up = QuantizedMatrix::random(scheme.weights, n, k, 2)?;
    let input: Vec<f32> = (0..m * k).map(|i| scheme.dtype.round((i as f32 * 0.7).sin())).collect();

    let device = Device::open_default()?;
    let stream = Stream::new(&device)?;
    let x = Tensor::from_f32(&device, scheme.dtype, [m, k], &input)?;
    let gate = DeviceWeights::new(&device, &host_gate, scheme.dtype)?;
    let up = DeviceWeights::new(&device, &host_up, scheme.dtype)?;
    let mut out = Tensor::new(&device, scheme.dtype, [m, n])?;

    let kernel = swiglu::prepare(&device, &x, &gate, &up, &out)?;
    kernel.launch(&stream, &x, &gate, &up, &mut out)?;

    let input: Vec<f64> = input.into_iter().map(f64::from).collect();
    let (g, u) = (reference::matmul(&input, &host_gate)?, reference::matmul(&input, &host_up)?);
    let expected: Vec<f64> = g.iter().zip(u).map(|(g, u)| g / (1.0 + (-g).exp()) * u).collect();
    let error = reference::relative_l2(&out.to_f32(&stream)?, &expected);
    println!("swiglu on {device}, {}: relative error {error:.1e}", kernel.tiling());
    if error < 1e-3 { Ok(()) } else { Err("the kernel disagrees with the reference".into()) }
}
