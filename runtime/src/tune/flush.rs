//! Empties the L2 cache before a launch is timed, for the tuner and the benchmarks alike.
//!
//! It reads. A fill would leave L2 dirty, and the timed kernel would pay for writing it back.

use crate::lang::*;
use crate::{DType, Device, Result, Stream, Tensor, Tiling, quant_kernel};

/// Four times the largest L2 cache of any supported GPU.
const SWEPT_BYTES: u64 = 512 << 20;
/// Words in a row of the memory that is read.
const WIDTH: i32 = 1024;
const ROWS_PER_BLOCK: i32 = 4;

/// Reads all of `from` and writes next to nothing.
#[quant_kernel(grid = [from.rows().div_ceil(t.m)])]
fn sweep_rows(from: Matrix<i32>, largest: MatrixMut<i32>, t: Tiling) {
    let row = block_id(0) * t.m;
    largest.store((row, 0), from.load((row, 0), [t.m, WIDTH]).max_along(1));
}

/// Memory much larger than L2, and a kernel that reads it.
#[derive(Debug)]
pub struct CacheFlush {
    memory: Tensor,
    largest: Tensor,
    kernel: sweep_rows::Kernel,
}

impl CacheFlush {
    /// Takes at most a 32nd of the device's memory.
    pub fn new(device: &Device) -> Result<Self> {
        Self::with_bytes(device, SWEPT_BYTES.min(device.info().memory_bytes / 32) as usize)
    }

    fn with_bytes(device: &Device, bytes: usize) -> Result<Self> {
        let rows = bytes / (size_of::<i32>() * WIDTH as usize);
        let memory = Tensor::zeros(device, DType::I32, [rows, WIDTH as usize])?;
        let largest = Tensor::new(device, DType::I32, [rows, 1])?;
        let kernel = sweep_rows::prepare_with(device, Tiling::new(ROWS_PER_BLOCK, WIDTH, 64), &memory, &largest)?;
        Ok(Self { memory, largest, kernel })
    }

    /// How much each flush reads.
    pub fn bytes(&self) -> usize {
        self.memory.buffer().len()
    }

    /// Queues what leaves nothing else in L2.
    pub fn launch(&self, stream: &Stream) -> Result<()> {
        self.kernel.launch(stream, &self.memory, &mut self.largest.clone())
    }
}

#[cfg(all(test, feature = "jit", feature = "sim"))]
mod tests {
    use super::*;

    #[test]
    fn a_flush_reads_all_its_memory_and_writes_a_word_for_each_row() -> Result<()> {
        let device = Device::open("sim:a100")?;
        let flush = CacheFlush::with_bytes(&device, 20 << 12)?;
        device.start_profile()?;
        flush.launch(&Stream::new(&device)?)?;
        let counts = device.take_profile().remove(0).counters;
        assert_eq!((counts.global_bytes_read, counts.global_bytes_written), (20 << 12, 20 * 4));
        Ok(())
    }
}
