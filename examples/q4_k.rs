//! A product with GGUF's Q4_K blocks as they lie in the file, decoded by the kernel from computed byte offsets. The
//! compiler sees that all its loads of a block lie in one span, and copies that ahead as a whole.
//!
//! Run it with `cargo run --example q4_k`. It uses the first GPU, and without one the simulator.

use bittile::formats::reference;
use bittile::prelude::*;

/// A block has two f16 factors, 12 bytes of 6-bit scales and minima for its 8 groups, and 256 codes of 4 bits.
const BLOCK_BYTES: i32 = 144;

/// `out = x · wᵀ`, where each row of `w` is a run of blocks.
#[quant_kernel(
    tune(m = [16, 64], n = [64], stages = [2, 3]),
    grid = [out.rows().div_ceil(t.m), out.cols().div_ceil(t.n)],
)]
pub fn q4_k(x: Matrix<f16>, w: Matrix<u8>, out: MatrixMut<f16>, t: Tiling) {
    let (row, col) = (block_id(0) * t.m, block_id(1) * t.n);
    let mut sum = Tile::<f32>::zeros([t.m, t.n]);
    for block in range(0, x.cols() / 256, 1).pipelined() {
        let bytes = |at: Tile<i32>| w.load([col, block * BLOCK_BYTES + at], [t.n, at.shape()[1]]).cast::<i32>();
        let half = |at: i32| (bytes(at.into_tile()) | bytes((at + 1).into_tile()) << 8).bitcast::<f16>();

        let group = Tile::col_indices(8);
        let [first, second, third] = [4, 8, 12].map(|at| bytes(at + (group & 3)));
        let six_bits = |low: Tile<i32>, nibble| group.lt(4).select(low & 63, nibble | low >> 6 << 4).cast::<f16>();
        let (scales, minima) = (six_bits(first, third & 15) * half(0), six_bits(second, third >> 4) * half(2));

        let k = Tile::col_indices(256);
        let codes = bytes(16 + k / 64 * 32 + k % 32) >> (k / 32 % 2 * 4) & 15;
        let weights = codes.cast::<f16>() * scales.repeat_to([t.n, 256]) - minima.repeat_to([t.n, 256]);
        sum = dot(x.load([row, block * 256], [t.m, 256]), weights.t(), sum);
    }
    out.store([row, col], sum.cast());
}

/// The weights of one block.
fn decode(block: &[u8]) -> impl Iterator<Item = f64> {
    let [scale, minimum] = [0, 2].map(|at| f16::from_le_bytes([block[at], block[at + 1]]).to_f64());
    (0..256).map(move |k| {
        let (group, packed) = (k / 32, &block[4..16]);
        let six_bits = |at: usize, shift: u8| match group {
            ..4 => packed[at + group] & 63,
            _ => packed[group + 4] >> shift & 15 | packed[at + group - 4] >> 6 << 4,
        };
        let code = block[16 + k / 64 * 32 + k % 32] >> (group % 2 * 4) & 15;
        scale * f64::from(six_bits(0, 0)) * f64::from(code) - minimum * f64::from(six_bits(4, 4))
    })
}

/// Runs the kernel on `m` rows and weights of `n` x `k`, and gives its relative error against f64.
pub fn check(device: &Device, tiling: Tiling, [m, n, k]: [usize; 3]) -> bittile::Result<f64> {
    let row_bytes = k / 256 * BLOCK_BYTES as usize;
    let mut bytes = Vec::from_iter((0..n * row_bytes).map(|i| (i * i / 7 + i * 31) as u8));
    for (index, block) in bytes.chunks_mut(BLOCK_BYTES as usize).enumerate() {
        let factors = [1e-3, 4e-3].map(|factor| f16::from_f32(factor * (1 + index % 5) as f32).to_le_bytes());
        block[..4].copy_from_slice(factors.as_flattened());
    }
    let input = Vec::from_iter((0..m * k).map(|i| DType::F16.round((i as f32 * 0.7).sin())));
    let weights = Vec::from_iter(bytes.chunks(BLOCK_BYTES as usize).flat_map(decode));
    let sum = |x: &[f32], w: &[f64]| x.iter().zip(w).map(|(&x, w)| f64::from(x) * w).sum();
    let expected: Vec<f64> = input.chunks(k).flat_map(|x| weights.chunks(k).map(move |w| sum(x, w))).collect();

    let stream = Stream::new(device)?;
    let x = Tensor::from_f32(device, DType::F16, [m, k], &input)?;
    let w = Tensor::from_bytes(device, DType::U8, [n, row_bytes], &bytes)?;
    let mut out = Tensor::new(device, DType::F16, [m, n])?;
    q4_k::prepare_with(device, tiling, &x, &w, &out)?.launch(&stream, &x, &w, &mut out)?;
    Ok(reference::relative_l2(&out.to_f32(&stream)?, &expected))
}

/// Checks tiles of 16 rows.
pub fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (device, tiling) = (Device::open_default()?, Tiling::new(16, 64, 256));
    let error = check(&device, tiling, [13, 100, 1280])?;
    println!("q4_k on {device}, {tiling}: relative error {error:.1e}");
    if error < 2e-3 { Ok(()) } else { Err("the kernel disagrees with the reference".into()) }
}
