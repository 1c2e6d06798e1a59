//! What the top-k example costs beside an argmax, in the instructions that the simulator runs.

use bittile::prelude::*;

use super::Count;
use crate::Result;

#[expect(dead_code, reason = "only its check runs here")]
#[path = "../../../examples/top_k.rs"]
mod example;

/// One pass, in which each slot keeps its largest logit and where that was.
#[quant_kernel(grid = [logits.rows()])]
fn argmax(logits: Matrix<f32>, id: MatrixMut<i32>, t: Tiling) {
    let row = block_id(0);
    let (mut largest, mut starts) = (Tile::<f32>::full([1, t.n], f32::NEG_INFINITY), Tile::<i32>::zeros([1, t.n]));
    for col in range(0, logits.cols(), t.n) {
        let values = logits.load_or([row, col], [1, t.n], f32::NEG_INFINITY);
        starts = values.gt(largest).select(col, starts);
        largest = largest.max(values);
    }
    let slot = largest.argmax(1);
    id.store((row, 0), starts.gather(slot, 1) + slot);
}

pub fn rows() -> Result<Vec<Count>> {
    let cases = |sizes: &[[usize; 2]]| -> Result<Vec<_>> {
        let on = |gpu| sizes.iter().map(move |&size| ratio(gpu, size));
        ["a100", "h100", "b200"].into_iter().flat_map(on).collect()
    };
    Ok(vec![
        Count::worst("Instructions of top-50 of 128k logits, over those of argmax", 5.0, cases(&[[128_256, 50]])?)?,
        Count::worst("The same, other sizes", 5.0, cases(&[[151_936, 20], [201_088, 40], [262_144, 64]])?)?,
    ])
}

fn ratio(gpu: &str, [vocabulary, k]: [usize; 2]) -> Result<(f64, String)> {
    let device = Device::open(&format!("sim:{gpu}"))?;
    let (logits, mut id) =
        (Tensor::zeros(&device, DType::F32, [2, vocabulary])?, Tensor::new(&device, DType::I32, [2, 1])?);
    let kernel = argmax::prepare_with(&device, Tiling::new(1, 4096, 1).warps(8), &logits, &id)?;
    device.start_profile()?;
    kernel.launch(&Stream::new(&device)?, &logits, &mut id)?;
    example::check(&device, vocabulary, k).map_err(|error| error.to_string())?;
    let counts = Vec::from_iter(device.take_profile().iter().map(|launch| launch.counters.warp_instructions));
    let [one, many] = counts[..] else { return Err("expected two launches".into()) };
    Ok((many as f64 / one as f64, format!("{gpu}, top-{k} of {vocabulary}: {many} against {one}")))
}
