//! What a GPU can do at best, as kernels in the language find it: one that only copies, and one that only multiplies.

use bittile::lang::*;
use bittile::{Device, Result, Stream, Tensor, Tiling, quant_kernel};
use bittile_formats::DType;

/// Words in a row of the memory that is copied.
const WIDTH: i32 = 1024;
/// How many tiles the multiplying blocks go round. Together they stay in L2.
const RESIDENT_TILES: i32 = 32;

#[quant_kernel(grid = [from.rows().div_ceil(t.m)])]
fn copy_rows(from: Matrix<i32>, to: MatrixMut<i32>, t: Tiling) {
    let row = block_id(0) * t.m;
    to.store((row, 0), from.load((row, 0), [t.m, WIDTH]));
}

/// A GEMM's main loop with nothing to decode and nothing to fetch from memory: `b` stays in registers and `a` in L2.
/// Each block leaves the column sums of its product.
#[quant_kernel(grid = [out.rows()])]
fn multiply_only(a: Matrix<Any>, b: Matrix<Any>, out: MatrixMut<f32>, steps: Scalar<i32>, t: Tiling) {
    let (block, right) = (block_id(0), b.load([0, 0], [t.n, t.k]));
    let left = |step: Scalar<i32>| a.load((0, ((block + step) & (RESIDENT_TILES - 1)) * t.k), [t.m, t.k]);
    let sum = if a.dtype().is_float() {
        let operand = |values: Tile<Any>, rows: i32| match a.dtype() {
            DType::E2m1 => Scaled::new(values, Tile::<f32>::full([rows, t.k / 32], 1.0).cast_to(DType::E8m0)),
            _ => values.into(),
        };
        let mut sum = Tile::<f32>::zeros([t.m, t.n]);
        for step in range(0, steps, 1) {
            sum = dot_scaled(operand(left(step), t.m), operand(right, t.n).t(), sum);
        }
        sum
    } else {
        let mut sum = Tile::<i32>::zeros([t.m, t.n]);
        for step in range(0, steps, 1) {
            sum = dot(left(step), right.t(), sum);
        }
        sum.cast()
    };
    out.store((block, 0), sum.sum(0));
}

/// One way to copy random memory.
pub(super) struct Copier {
    from: Tensor,
    to: Tensor,
    kernel: copy_rows::Kernel,
}

impl Copier {
    /// One for each of a few block sizes. `bytes` are whole rows.
    pub fn candidates(device: &Device, bytes: usize) -> Result<Vec<Self>> {
        let mut random = vec![0; bytes];
        fastrand::Rng::with_seed(0).fill(&mut random);
        let from = &Tensor::from_bytes(device, DType::I32, [bytes / (4 * WIDTH as usize), WIDTH as usize], &random)?;
        let to = Tensor::new(device, DType::I32, from.shape())?;
        let candidate = |[rows, warps]: [i32; 2]| {
            let kernel = copy_rows::prepare_with(device, Tiling::new(rows, WIDTH, 64).warps(warps), from, &to)?;
            Ok(Self { from: from.clone(), to: to.clone(), kernel })
        };
        [[1, 4], [4, 8], [8, 8]].into_iter().map(candidate).collect()
    }

    /// Read and written by one launch.
    pub fn bytes(&self) -> f64 {
        2.0 * self.from.buffer().len() as f64
    }

    pub fn launch(&mut self, stream: &Stream) -> Result<()> {
        self.kernel.launch(stream, &self.from, &mut self.to)
    }
}

/// One way to keep every multiprocessor's tensor cores busy on random operands.
pub(super) struct Multiplier {
    a: Tensor,
    b: Tensor,
    out: Tensor,
    steps: i32,
    kernel: multiply_only::Kernel,
}

impl Multiplier {
    /// One for each of a few tilings that `device` can hold, with `blocks` blocks of `steps` steps.
    pub fn candidates(device: &Device, operand: DType, blocks: usize, steps: i32) -> Result<Vec<Self>> {
        let mut rng = fastrand::Rng::with_seed(0);
        let size = if operand.is_float() { 1.0 } else { operand.max_value() };
        let mut random = |shape: [i32; 2]| {
            let values: Vec<f32> = (0..shape[0] * shape[1]).map(|_| size * (2.0 * rng.f32() - 1.0)).collect();
            Tensor::from_f32(device, operand, shape.map(|side| side as usize), &values)
        };
        let k = 1024 / operand.bits() as i32;
        let (a, b) = (random([128, RESIDENT_TILES * k])?, random([256, k])?);
        let (mut candidates, mut refusal) = (Vec::new(), None);
        for [m, n] in [[128, 256], [128, 128], [64, 256]] {
            let out = Tensor::new(device, DType::F32, [blocks, n as usize])?;
            match multiply_only::prepare_with(device, Tiling::new(m, n, k).warps(8).stages(4), &a, &b, &out, steps) {
                Ok(kernel) => candidates.push(Self { a: a.clone(), b: b.clone(), out, steps, kernel }),
                Err(error @ bittile::Error::Compile(_)) => refusal = Some(error),
                Err(error) => return Err(error),
            }
        }
        refusal.filter(|_| candidates.is_empty()).map_or(Ok(candidates), Err)
    }

    /// Twice the multiply-adds of one launch.
    pub fn flops(&self) -> f64 {
        let t = self.kernel.tiling();
        2.0 * self.out.rows() as f64 * [t.m, t.n, t.k, self.steps].map(f64::from).iter().product::<f64>()
    }

    pub fn launch(&mut self, stream: &Stream) -> Result<()> {
        self.kernel.launch(stream, &self.a, &self.b, &mut self.out, self.steps)
    }
}

#[cfg(all(test, feature = "jit", feature = "sim"))]
mod tests {
    use bittile_formats::reference::relative_l2;

    use super::*;

    #[test]
    fn the_copy_moves_the_bytes_that_it_claims() -> Result<()> {
        let device = Device::open("sim:a100")?;
        let stream = Stream::new(&device)?;
        device.start_profile()?;
        for mut copy in Copier::candidates(&device, 20 << 12)? {
            copy.to.buffer().poison(&stream)?;
            copy.launch(&stream)?;
            let counts = device.take_profile().remove(0).counters;
            assert_eq!((counts.global_bytes_read + counts.global_bytes_written) as f64, copy.bytes());
            assert_eq!(copy.to.to_bytes(&stream)?, copy.from.to_bytes(&stream)?);
        }
        Ok(())
    }

    #[test]
    fn the_loop_does_the_products_that_it_claims_on_the_fastest_instruction() -> Result<()> {
        for (gpu, operand, instruction) in [
            ("t4", DType::F16, "mma."),
            ("a100", DType::Bf16, "mma.m16n8k16"),
            ("a100", DType::I4, "mma.m16n8k64"),
            ("h100", DType::F16, "wgmma."),
            ("h100", DType::I8, "wgmma."),
            ("h100", DType::E4m3, "wgmma."),
            ("rtx5090", DType::E2m1, "mma.m16n8k64"),
        ] {
            let device = Device::open(&format!("sim:{gpu}"))?;
            let (stream, steps) = (Stream::new(&device)?, 5);
            let mut it = Multiplier::candidates(&device, operand, 1, steps)?.remove(0);
            let used = &it.kernel.summary().instructions;
            assert!(used.iter().any(|name| name.starts_with(instruction)), "{gpu}, {operand}: {used:?}");
            it.launch(&stream)?;

            let t = it.kernel.tiling();
            let [m, n, k] = [t.m, t.n, t.k].map(|side| side as usize);
            let depth = steps as usize * k;
            assert_eq!(it.flops(), (2 * m * n * depth) as f64);
            let (a, b) = (it.a.to_f32(&stream)?, it.b.to_f32(&stream)?);
            let column = |col: usize| a.chunks(it.a.cols()).take(m).map(|row| f64::from(row[col])).sum();
            let columns: Vec<f64> = (0..depth).map(column).collect();
            let product = |row: &[f32]| columns.iter().zip(row.iter().cycle()).map(|(a, &b)| a * f64::from(b)).sum();
            let expected: Vec<f64> = b.chunks(k).take(n).map(product).collect();
            let error = relative_l2(&it.out.to_f32(&stream)?, &expected);
            assert!(error < 1e-3, "{gpu}, {operand}: {error}");
        }
        Ok(())
    }
}
