//! The issuer's work: `tcgen05.mma`, the copies of its scales, and the descriptors that both take.

use bittile_formats::{DType, PackedLayout};

use crate::error::Result;
use crate::ir::{Binary, Compare};
use crate::layout::{CHUNK_BYTES, CHUNK_COLUMNS, CHUNK_GROUPS, Coord, ONES_ROWS, TENSOR_LANES, WEIGHT_SUM_COLUMNS};
use crate::lower::Lowerer;
use crate::plan::tensor::Weights;
use crate::schedule::{BufferId, DotId};
use crate::thread::{Mma, Reg, Tensor};

/// A descriptor keeps this many bits of an address, and counts in units of 16 bytes.
const ADDRESS_BITS: u32 = 18;
const UNIT_BYTES: u32 = 16;
/// Without a swizzle, operands lie in matrices of 8 rows of one unit.
const MATRIX_BYTES: u32 = 8 * UNIT_BYTES;

/// An operand in shared memory, K along its rows. All are bytes.
struct Matrix {
    /// From the start of its buffer.
    start: u32,
    /// To the next 16 bytes of K, without a swizzle. Of a transposed operand, to the next block of the swizzle.
    along_k: u32,
    /// To the next 8 rows.
    along_rows: u32,
    swizzle: u32,
}

impl Lowerer<'_> {
    pub(super) fn copy_scales(&mut self, id: DotId) {
        let (Some(chunks), Some([shared, columns])) =
            (self.tensor_dot(id).footprint.scales, self.schedule.tensor_dot(id).block_scales)
        else {
            unreachable!("only block scales are copied")
        };
        for chunk in 0..chunks.count() {
            let matrix = Matrix { start: chunk * CHUNK_BYTES, along_k: 0, along_rows: MATRIX_BYTES, swizzle: 0 };
            let [low, high] = self.describe(shared, &matrix);
            let target = self.chunk_address(columns, chunk);
            self.tensor(Tensor::CopyScales, &[target, low, high]);
        }
    }

    /// One instruction for each band of N.
    pub(super) fn tensor_mma(&mut self, id: DotId, k: u32) -> Result<()> {
        let (form, declared, planned) = (self.form(id), &self.schedule[id], self.tensor_dot(id));
        let (plan, buffers) = (form.plan, self.schedule.tensor_dot(id));
        let [rows, cols, depth] = plan.size;
        let group = plan.group_in_mma();
        let scale_type = form.dot.b_scales.or(form.dot.a_scales).map(|scales| self.kernel.dtype(scales));
        let scales = scale_type.zip(group).map(|(dtype, group)| (dtype, plan.step() / group));
        let lanes = TENSOR_LANES << u32::from(self.tensor_plan().is_paired);
        let transposed = [
            matches!(planned.weights, Weights::Plain(_)) && !self.kernel.untransposed(form.dot.b).1,
            self.kernel.untransposed(form.dot.a).1,
        ];
        let mma = Mma { shape: [lanes, rows, plan.step()], operands: form.operands, scales, transposed };
        let first_group = group.map_or(0, |group| k / group);
        let instruction = self.b.constant(instruction_descriptor(mma, first_group % CHUNK_GROUPS));

        let accumulates = match declared.run {
            None if planned.continues.is_some() => self.b.constant(1),
            None if k == 0 => {
                let (start, index) = (self.bounds(planned.owner)?[0], self.scalar(self.index_of(planned.owner))?);
                self.b.compare(Compare::Ne, index, start)
            }
            run => self.b.constant(u32::from(!k.is_multiple_of(run.unwrap_or(depth)))),
        };
        let tokens =
            self.swizzled(declared.direct.expect("`tcgen05` reads its tokens from a ring"), [0, k], transposed[1]);
        let sums = self.acquired(self.schedule.ring_of(declared.accumulator)).address;
        for (band, n) in (0..).zip((0..cols).step_by(TENSOR_LANES as usize)) {
            let mut arguments = vec![self.b.with(Binary::Add, sums, band * rows), instruction, accumulates];
            arguments.extend(tokens);
            match planned.weights {
                Weights::Plain(_) => arguments.extend(self.swizzled(buffers.weights, [n, k], transposed[0])),
                Weights::Packed(_, bits) => {
                    arguments.extend(self.describe(buffers.weights, &in_planes([cols, depth], bits, [n, k])));
                }
                Weights::Decoded => {
                    let slot = self.open_buffer(buffers.weights).0;
                    arguments.push(self.b.with(Binary::Add, slot, (band * depth + k) / plan.per_word));
                }
            }
            if let Some((chunks, [_, columns])) = planned.footprint.scales.zip(buffers.block_scales) {
                for (side, row) in [(1, n), (0, 0)] {
                    arguments
                        .push(self.chunk_address(columns, chunks.first(side) + chunks.chunk(side, [row, first_group])));
                }
            }
            let decoded = planned.weights == Weights::Decoded;
            self.tensor(Tensor::Mma { mma, decoded }, &arguments);
            // The same weights by ones give their sums, which the tokens' zero points multiply.
            if let Some((first, ones)) = planned.footprint.weight_sums.zip(self.ones()) {
                let mma = Mma {
                    shape: [lanes, ONES_ROWS * lanes / TENSOR_LANES, plan.step()],
                    transposed: [transposed[0], false],
                    ..mma
                };
                let matrix = Matrix { start: 0, along_k: MATRIX_BYTES, along_rows: 2 * MATRIX_BYTES, swizzle: 0 };
                arguments[0] = self.b.with(Binary::Add, sums, first + band * WEIGHT_SUM_COLUMNS);
                arguments[1] = self.b.constant(instruction_descriptor(mma, 0));
                arguments[3..5].copy_from_slice(&self.describe_at((ones, 0), &matrix));
                self.tensor(Tensor::Mma { mma, decoded }, &arguments);
            }
        }
        Ok(())
    }

    fn chunk_address(&mut self, columns: BufferId, chunk: u32) -> Reg {
        let (base, first) = (self.tensor_base(), self.schedule[columns].offset.expect("it has been allocated"));
        self.b.with(Binary::Add, base, first + chunk * CHUNK_COLUMNS)
    }

    /// The descriptor of a staged matrix, from a row of the operand and a column of K on.
    fn swizzled(&mut self, buffer: BufferId, first: Coord, is_transposed: bool) -> [Reg; 2] {
        let layout = self.tile_of(buffer).layout;
        let ((start, along_k), swizzle) = (layout.for_descriptor(first, is_transposed), layout.swizzle);
        self.describe(buffer, &Matrix { start, along_k, along_rows: 8 * swizzle, swizzle })
    }

    /// The two halves of a descriptor.
    fn describe(&mut self, buffer: BufferId, matrix: &Matrix) -> [Reg; 2] {
        let place = self.open_buffer(buffer);
        self.describe_at(place, matrix)
    }

    fn describe_at(&mut self, (slot, offset): (Reg, u32), matrix: &Matrix) -> [Reg; 2] {
        const VERSION: u32 = 1 << 14;
        let in_block = self.b.with(Binary::And, slot, (1 << ADDRESS_BITS) - 1);
        let start = self.b.with(Binary::ShrUnsigned, in_block, UNIT_BYTES.ilog2());
        let low = (offset + matrix.start) / UNIT_BYTES + ((matrix.along_k / UNIT_BYTES) << 16);
        // 2, 4 and 6 stand for 128, 64 and 32 bytes.
        let swizzle = matrix.swizzle.checked_ilog2().map_or(0, |power| 2 * (8 - power));
        [
            self.b.with(Binary::Add, start, low),
            self.b.constant((matrix.along_rows / UNIT_BYTES) | VERSION | swizzle << 29),
        ]
    }
}

/// Packed weights of `n` x `k` as [`Lowerer::copy_planes`] leaves them, from a row and a column on.
fn in_planes([n, k]: [u32; 2], bits: u32, [row, col]: Coord) -> Matrix {
    let (of_unit, unit) = (n * UNIT_BYTES, PackedLayout::UNIT);
    let plane = k / unit * of_unit;
    let start = col % unit * bits / 8 / UNIT_BYTES * plane + col / unit * of_unit + row * UNIT_BYTES;
    Matrix { start, along_k: plane, along_rows: MATRIX_BYTES, swizzle: 0 }
}

/// The instruction's types and shape. Block scales start at that byte of their column.
fn instruction_descriptor(Mma { shape: [m, n, _], operands, scales, transposed }: Mma, first_byte: u32) -> u32 {
    let [a, b] = operands.map(|dtype| u32::from(!matches!(dtype, DType::F16 | DType::E4m3)));
    let [a_major, b_major] = transposed.map(u32::from);
    let common = a << 7 | b << 10 | a_major << 15 | b_major << 16 | (n / 8) << 17 | (m / 16) << 24;
    match scales {
        Some((dtype, _)) => common | first_byte << 4 | u32::from(dtype == DType::E8m0) << 23 | first_byte << 29,
        None if operands[0].is_float() => common | 1 << 4,
        None => common | 2 << 4,
    }
}
