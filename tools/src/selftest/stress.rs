//! Full-size launches of each schedule, hundreds of times over. A race shows as bits that change between them.

use bittile::{Device, Result, Stream, Tensor};

use super::Check;
use crate::choice::Choice;
use crate::invalid;
use crate::subject::{Input, Subject, is_rehearsal};
use crate::verify::Accuracy;

/// Launches that are queued with nothing between them, so that each overlaps the end of the one before.
const BURST: usize = 10;
const BURSTS: usize = 30;

const INT4: &str = "w=int4:g128,a=f16";
const INT8: &str = "w=int8:channel,a=int8:token,dtype=f16";
const FP8_BLOCK: &str = "w=e4m3:b128x128:f32,a=e4m3:g128:deepgemm,dtype=f16";

/// Every stress check, in the order in which to run them.
pub fn checks() -> Vec<Check> {
    let square = |scheme, rows| Subject::layer(scheme, [rows, 8192, 8192]);
    let deep = |scheme, rows| Subject::layer(scheme, [rows, 4096, 14336]);
    let all = [
        ("plain grid", square(INT4, 16), Choice::PlainGrid),
        ("split-K", deep(INT4, 16), Choice::SplitK),
        ("stream-K", square(INT4, 1000), Choice::StreamK),
        ("moe", Subject::block(INT4, 4), Choice::Default),
        // The last block of gate and up quantizes what all the others have stored.
        ("fused", Subject::mlp(INT8, [1, 14336, 4096]), Choice::Default),
        ("fused", Subject::mlp(FP8_BLOCK, [16, 3584, 8192]), Choice::Default),
        // Its consumers read scales from the ring late in a step, close to where they release the slot.
        ("default tiling", square("MXFP8", 16), Choice::Default),
        ("plain grid", square(FP8_BLOCK, 1000), Choice::PlainGrid),
        // TMA reads one tile from shared memory while the next is on its way there.
        ("whole tiles", Subject::layer(INT4, [2000, 8192, 256]), Choice::WholeTiles(None)),
        ("moe", Subject::block(INT4, 1024), Choice::Default),
        ("plain grid", square(INT4, 1000), Choice::PlainGrid),
        ("split-K", deep(INT4, 256), Choice::SplitK),
        ("split-K", deep(FP8_BLOCK, 16), Choice::SplitK),
        ("stream-K", square(INT8, 1000), Choice::StreamK),
        ("multicast", square(FP8_BLOCK, 1000), Choice::Multicast(true)),
        ("cluster split-K", deep(INT4, 256), Choice::ClusterSplitK),
        ("ping-pong", Subject::layer(INT4, [4096, 8192, 512]), Choice::PingPong),
        ("batch-invariant", deep(INT4, 16), Choice::BatchInvariant),
        ("batch-invariant", deep(INT4, 1000), Choice::BatchInvariant),
        ("moe", Subject::block(FP8_BLOCK, 256), Choice::Default),
        ("default tiling", square("NVFP4", 1000), Choice::Default),
    ];
    let check = |(family, subject, choice): (_, Subject, _)| {
        Check::new(family, subject.to_string(), move |device| stress(device, &subject.sized_for(device), choice))
    };
    all.into_iter().map(check).collect()
}

fn stress(device: &Device, subject: &Subject, choice: Choice) -> Result<Accuracy> {
    let (options, _gemm) = choice.options(device, subject)?;
    let weights = subject.weights()?;
    let rows = subject.shape[0];
    let inputs = [weights.input(device, rows, 2)?, weights.input(device, rows, 3)?];
    let loaded = weights.load(&inputs[0], options)?;
    let workspace = loaded.workspace(&inputs[0])?;
    let stream = Stream::new(device)?;
    workspace.poison(&stream)?;
    let counts = if is_rehearsal(device) { [2, 1] } else { [BURST, BURSTS] };
    repeat(&stream, &inputs, counts, |x, out| loaded.forward(&stream, x, out, &workspace))?;
    inputs[0].accuracy(&stream)
}

/// The inputs take turns, so that what one launch leaves in the workspace is wrong for the next.
fn repeat(
    stream: &Stream,
    inputs: &[Input; 2],
    [burst, bursts]: [usize; 2],
    mut forward: impl FnMut(&Tensor, &Tensor) -> Result<()>,
) -> Result<()> {
    let mut first_bits = Vec::new();
    for input in inputs {
        input.out.buffer().poison(stream)?;
        forward(&input.x, &input.out)?;
        if let Some(mismatch) = input.mismatch(stream)? {
            return Err(invalid(format!("the first answer is wrong: {mismatch}")));
        }
        first_bits.push(input.out.to_bytes(stream)?);
    }

    let new_output = |_| Tensor::new(stream.device(), inputs[0].out.dtype(), inputs[0].out.shape());
    let outputs: Vec<_> = (0..burst).map(new_output).collect::<Result<_>>()?;
    for round in 0..bursts {
        outputs.iter().try_for_each(|out| out.buffer().poison(stream))?;
        outputs.iter().zip(inputs.iter().cycle()).try_for_each(|(out, input)| forward(&input.x, out))?;
        for (index, (out, expected)) in outputs.iter().zip(first_bits.iter().cycle()).enumerate() {
            if let Some(place) = first_difference(out, &out.to_bytes(stream)?, expected) {
                let launch = round * burst + index + 1;
                return Err(invalid(format!("repeat {launch} differs from the first launch, from {place} on")));
            }
        }
    }
    Ok(())
}

fn first_difference(out: &Tensor, actual: &[u8], expected: &[u8]) -> Option<String> {
    // Comparing whole slices is many times faster than searching them.
    if actual == expected {
        return None;
    }
    let byte = actual.iter().zip(expected).position(|(a, b)| a != b)?;
    let column = byte % out.row_bytes() / out.dtype().bytes_for(1);
    Some(format!("row {}, column {column}", byte / out.row_bytes()))
}

#[cfg(all(test, feature = "jit", feature = "sim"))]
mod tests {
    use super::*;

    #[test]
    fn one_flipped_bit_in_the_last_of_300_repeats_is_found() -> Result<()> {
        let device = Device::open("sim:a100")?;
        let stream = Stream::new(&device)?;
        let weights = Subject::layer(INT4, [2, 16, 128]).weights()?;
        let inputs = [weights.input(&device, 2, 2)?, weights.input(&device, 2, 3)?];
        let loaded = weights.load(&inputs[0], Default::default())?;
        let workspace = loaded.workspace(&inputs[0])?;
        let mut launches = 0;
        let found = repeat(&stream, &inputs, [BURST, BURSTS], |x, out| {
            loaded.forward(&stream, x, out, &workspace)?;
            launches += 1;
            let mut bytes = out.to_bytes(&stream)?;
            bytes[out.row_bytes() + 2 * 5] ^= u8::from(launches == inputs.len() + 300);
            out.upload(&stream, &bytes)
        });
        let message = found.unwrap_err().to_string();
        assert!(message.contains("repeat 300 differs from the first launch, from row 1, column 5"), "{message}");
        Ok(())
    }
}
