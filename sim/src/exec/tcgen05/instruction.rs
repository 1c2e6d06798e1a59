//! The descriptors that give a `tcgen05.mma` its shape and types at run time.

use super::matrix::Storage;
use crate::number::*;
use crate::program::{Accumulator, Element, MatrixA, MmaKind, Program, TensorMma};

/// A or B.
#[derive(Clone, Copy)]
pub struct Operand {
    pub element: Element,
    pub storage: Storage,
    /// The byte of its first scale within a column.
    pub scale_byte: usize,
}

pub struct Instruction {
    /// Over both blocks of a pair, as is `n`.
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub operands: [Operand; 2],
    pub accumulator: Accumulator,
    pub negate: bool,
    pub ue4m3_scales: bool,
}

fn element(kind: MmaKind, code: u32, in_tensor_memory: bool) -> Option<Element> {
    use MmaKind as K;
    let (format, bits) = match (kind, code) {
        (K::I8, 0 | 1) => return Some(Element::Integer { bits: 8, signed: code == 1 }),
        (K::F16, 0) => (F16, 16),
        (K::F16, 1) => (BF16, 16),
        (K::Tf32, 2) => (TF32, 32),
        (K::F8F6F4 | K::MxF8F6F4, 0) => (E4M3, 8),
        (K::F8F6F4 | K::MxF8F6F4, 1) => (E5M2, 8),
        (K::F8F6F4 | K::MxF8F6F4, 3) => (E2M3, 8),
        (K::F8F6F4 | K::MxF8F6F4, 4) => (E3M2, 8),
        (K::F8F6F4 | K::MxF8F6F4, 5) => (E2M1, 8),
        (K::MxF4 | K::MxF4NvF4, 1) => (E2M1, 4),
        _ => return None,
    };
    let shift = match (format, bits) {
        (TF32, _) => 13,
        (E2M1, 8) if in_tensor_memory => 2,
        _ => 0,
    };
    Some(Element::Float { format, bits, shift })
}

impl Instruction {
    pub fn new(bits: u32, mma: &TensorMma, program: &Program) -> Result<Instruction, String> {
        let field = |start: u32, width: u32| bits >> start & ((1 << width) - 1);
        let (kind, scaled) = (mma.kind, mma.scales.is_some());
        let dense_fp4 = matches!(kind, MmaKind::MxF4 | MmaKind::MxF4NvF4);
        let reserved = match kind {
            MmaKind::I8 => 1 << 6 | 3 << 13 | 1 << 23 | 1 << 29,
            _ if dense_fp4 => 0b1011 | 1 << 6 | 1 << 12 | 3 << 15 | 7 << 24,
            _ if scaled => 0b1011 | 1 << 6 | 7 << 24 | 1 << 31,
            _ => 1 << 3 | 1 << 6 | 1 << 23 | 1 << 29,
        };
        let long = dense_fp4 && field(31, 1) == 1;
        if bits & reserved != 0 {
            return Err(format!("the bits {:#x} are reserved in this kind", bits & reserved));
        } else if field(2, 1) == 1 {
            return Err("the bit for sparsity is set in a dense product".into());
        } else if long && (program.target != "sm_103a" || matches!(mma.a, MatrixA::Tensor(_))) {
            return Err("K = 96 needs sm_103a, and A in shared memory".into());
        }
        let operand = |index: u32, name: &str| {
            let (code, transposed) = (field(7 + 3 * index, 3), field(15 + index, 1) == 1);
            let in_tensor_memory = index == 0 && matches!(mma.a, MatrixA::Tensor(_));
            let element =
                element(kind, code, in_tensor_memory).ok_or(format!("this kind has no type {code} for {name}"))?;
            if transposed && in_tensor_memory {
                return Err("A in tensor memory cannot be MN-major".to_string());
            }
            let packed_bits = match element {
                Element::Float { format, bits: 8, .. } if format.bits() < 8 => Some(format.bits()),
                _ => None,
            };
            let transposed = transposed.then_some(element.bits() as usize / 8);
            let scale_byte = if scaled { field([29, 4][index as usize], 2) as usize } else { 0 };
            Ok(Operand {
                element,
                storage: Storage { lines: 2 + usize::from(long), packed_bits, transposed },
                scale_byte,
            })
        };
        let operands = [operand(0, "A")?, operand(1, "B")?];
        let [a, b] = operands.map(|operand| operand.element);
        let accumulator = match (kind, field(4, 2), a) {
            _ if scaled => Accumulator::F32,
            _ if kind == MmaKind::F16 && a != b => return Err("one operand is f16 and the other bf16".into()),
            (MmaKind::I8, 2, _) => Accumulator::S32 { saturate: field(3, 1) == 1 },
            (MmaKind::F16 | MmaKind::Tf32 | MmaKind::F8F6F4, 1, _) => Accumulator::F32,
            (MmaKind::F8F6F4, 0, _) | (MmaKind::F16, 0, Element::Float { format: F16, .. }) => Accumulator::F16,
            (_, code, _) => return Err(format!("these operands have no D of type {code}")),
        };
        let instruction = Instruction {
            m: 16 * field(24, 5) as usize,
            n: 8 * field(17, 6) as usize,
            k: 128 * operands[0].storage.lines / a.bits() as usize,
            operands,
            accumulator,
            negate: field(13, 1) != field(14, 1),
            ue4m3_scales: scaled && field(23, 1) == 0,
        };
        instruction.check_shape(mma, program.paired == Some(true))?;
        mma.scales.iter().try_for_each(|scales| instruction.check_scales(scales.block))?;
        Ok(instruction)
    }

    fn check_shape(&self, mma: &TensorMma, paired: bool) -> Result<(), String> {
        let Instruction { m, n, .. } = *self;
        let heights: &[usize] = match (paired, mma.weight_stationary) {
            (true, _) => &[128, 256],
            (_, Some(_)) => &[32, 64, 128],
            _ if mma.scales.is_some() => &[128],
            _ => &[64, 128],
        };
        let coarse = self.operands[1].storage.transposed == Some(1) || (mma.kind == MmaKind::I8 && (paired || n > 32));
        let step = 8 << usize::from(paired) << usize::from(coarse);
        if !heights.contains(&m) {
            Err(format!("M is {m}, not one of {heights:?}"))
        } else if mma.shifts_a && m < 128 {
            Err(format!("M is {m}, but .ashift needs 128 or 256"))
        } else if mma.weight_stationary.is_some() && !matches!(n, 64 | 128 | 256) {
            Err(format!("N is {n}, but .ws needs 64, 128 or 256"))
        } else if !(step..=256).contains(&n) || n % step != 0 {
            Err(format!("N is {n}, not a multiple of {step} up to 256"))
        } else {
            Ok(())
        }
    }

    fn check_scales(&self, block: usize) -> Result<(), String> {
        // The largest power of two that divides the count.
        let step = 1 << (self.k / block).trailing_zeros();
        if self.ue4m3_scales && block != 16 {
            return Err("blocks of 32 have ue8m0 scales, so bit 23 must be set".into());
        }
        match self.operands.iter().find(|operand| operand.scale_byte % step != 0) {
            Some(operand) => {
                Err(format!("the scales start at byte {}, not at a multiple of {step}", operand.scale_byte))
            }
            None => Ok(()),
        }
    }
}

/// The descriptor with which a `.ws` MMA moves B along N and takes runs of its columns as zero.
#[derive(Clone, Copy)]
pub struct ZeroColumns(pub u64);

impl ZeroColumns {
    fn field(self, start: usize, width: usize) -> usize {
        (self.0 >> start) as usize & ((1 << width) - 1)
    }

    /// The column of the stored B that counts as the first.
    pub fn shift(self) -> usize {
        self.field(56, 6)
    }

    /// Whether a column is zero, counting within one of the parts into which N is folded.
    pub fn masks(self, part: usize, column: usize) -> bool {
        let (zeroed, used) = (self.field(40, 8) + 1, self.field(48, 8) + 1);
        let start = self.field(8 * part, 8) + if self.field(32 + part, 1) == 1 { used } else { 0 };
        self.field(39, 1) == 1 && (start + column) % (used + zeroed) >= used
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The ISA's fourth example.
    #[test]
    fn zero_column_masks_follow_their_spans() {
        let descriptor = ZeroColumns(0x0102_0100 | 0b0011 << 32 | 1 << 39 | 2 << 40 | 3 << 48 | 2 << 56);
        let mask = |part| (0..10).map(|column| u32::from(descriptor.masks(part, column)) << column).sum::<u32>();
        assert_eq!([0, 1, 2, 3].map(mask), [0b11_1000_0111, 0b01_1100_0011, 0b10_0001_1100, 0b00_0011_1000]);
        assert_eq!(descriptor.shift(), 2);
    }
}
