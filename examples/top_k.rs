//! The likeliest tokens of a vocabulary, for sampling. Run it with `cargo run --example top_k`.

use bittile::prelude::*;

/// The largest logits of each row in descending order, and their columns. `ids` has as many columns as are wanted.
///
/// The row is folded into `t.n` slots, each of which keeps its largest logit. The best `k` logits lie in the best `k`
/// slots, so only those are read again and sorted.
#[quant_kernel(tune(n = [2048, 1024], warps = [8]), grid = [logits.rows()])]
pub fn top_k<T: Float>(logits: Matrix<T>, values: MatrixMut<f32>, ids: MatrixMut<i32>, t: Tiling) {
    let (row, k) = (block_id(0), ids.width());
    // NaN loses to every number, even to minus infinity.
    let mut largest = Tile::<f32>::full([1, t.n], f32::NAN);
    for col in range(0, logits.cols(), t.n) {
        largest = largest.max(logits.load_or([row, col], [1, t.n], f32::NAN).cast::<f32>());
    }
    let [depth, width] = [(logits.width() + t.n - 1) / t.n, k].map(|side| (side as u32).next_power_of_two() as i32);
    let (_, slots) = largest.top_k(1, width);

    let cols = (Tile::row_indices(depth) * t.n + slots).reshape([1, depth * width]);
    let candidates = cols.lt(logits.cols()).select(logits.gather((row, cols)).cast::<f32>(), f32::NAN);
    let (best, places) = candidates.top_k(1, width);
    values.store((row, 0), best);
    ids.store((row, 0), cols.gather(places, 1));
}

/// Runs the kernel on two rows, and compares it with a sort on the host.
pub fn check(device: &Device, vocabulary: usize, k: usize) -> Result<(), Box<dyn std::error::Error>> {
    // No two are equal.
    let input: Vec<f32> = (0..2 * vocabulary).map(|i| (i * 48_271 % 1_000_003) as f32 / -1024.0).collect();
    let stream = Stream::new(device)?;
    let logits = Tensor::from_f32(device, DType::F32, [2, vocabulary], &input)?;
    let (mut values, mut ids) = (Tensor::new(device, DType::F32, [2, k])?, Tensor::new(device, DType::I32, [2, k])?);
    top_k::prepare(device, &logits, &values, &ids)?.launch(&stream, &logits, &mut values, &mut ids)?;

    let mut expected = Vec::new();
    for row in input.chunks(vocabulary) {
        let mut order: Vec<usize> = (0..vocabulary).collect();
        order.sort_by(|&a, &b| row[b].total_cmp(&row[a]));
        expected.extend(order[..k].iter().map(|&id| (row[id], id as f32)));
    }
    let found = values.to_f32(&stream)?.into_iter().zip(ids.to_f32(&stream)?);
    if found.eq(expected) { Ok(()) } else { Err("the kernel disagrees with the reference".into()) }
}

/// The top 50 of Llama 3's vocabulary.
pub fn main() -> Result<(), Box<dyn std::error::Error>> {
    let device = Device::open_default()?;
    check(&device, 128_256, 50)?;
    println!("top_k on {device}: the top 50 of 128256 are right");
    Ok(())
}
