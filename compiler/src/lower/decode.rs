//! Packed words to operands, by the bit-placement table that the packer used. Most need no conversion:
//! an integer placed in the mantissa of a suitable power of two *is* that power plus the integer.

use bittile_formats::{Code, DType, Encoding, PackedLayout, Placement, Register};

use super::fields::words;
use super::{Field, Lowerer};
use crate::error::Result;
use crate::ir::{Binary, Value};
use crate::layout::{Coord, LANE_BITS, Layout, fragment_lanes};
use crate::thread::{Builder, Op, Reg};

const PANEL: u32 = PackedLayout::PANEL;
const UNIT: u32 = PackedLayout::UNIT;

/// Where one element comes from.
pub(super) struct Source<'a> {
    pub words: &'a [Reg],
    pub register: &'a Register,
    pub slot: u32,
}

impl Lowerer<'_> {
    /// Lanes can decode only the elements whose words they are given. This is a layout that respects that, if
    /// `wanted` does not.
    pub(super) fn fragment_instead_of(&self, packing: &PackedLayout, value: Value, wanted: &Layout) -> Option<Layout> {
        let per_word = 32 / packing.operand.bits();
        let (lanes, warps) = wanted.threads.split_at(LANE_BITS);
        let whole_units = |&[n, k]: &Coord| n.is_multiple_of(PANEL) && k.is_multiple_of(UNIT);
        if lanes == fragment_lanes(per_word) && warps.iter().all(whole_units) {
            return None;
        }
        let [n, k] = self.kernel.shape(value);
        let units = Layout::blocked([n / PANEL, k / UNIT], 1, warps.len()).map(|[n, k]| [n * PANEL, k * UNIT]);
        let in_unit = |[n, k]: Coord| {
            let words = (k..k + UNIT).step_by(4 * per_word as usize).flat_map(move |k| [[n, k], [n + 8, k]]);
            words.flat_map(move |[n, k]| (k..k + per_word).map(move |k| [n, k]))
        };
        let registers = units.registers.into_iter().flat_map(in_unit).collect();
        Some(Layout {
            registers,
            threads: fragment_lanes(per_word).into_iter().chain(units.threads).collect(),
            partial: 0,
        })
    }

    pub(super) fn codes(&mut self, packing: &PackedLayout, packed: Value, layout: &Layout) -> Result<Vec<Field>> {
        let table = packing.placement();
        let (top, spare) = (1 << (table.bits - 1), (table.slot - table.bits) as i32);
        self.each_element(&table, packed, layout, |b, _, source| {
            let none = b.constant(0);
            let register = b.assemble(&source, none);
            let field = b.shift(register, -((source.slot * table.slot + source.register.offset) as i32));
            Field::low(match table.encoding {
                Encoding::Unsigned => b.with(Binary::And, field, 2 * top - 1),
                Encoding::Signed => {
                    let low = b.shift(field, -spare);
                    let code = b.with(Binary::And, low, 2 * top - 1);
                    b.with(Binary::Xor, code, top)
                }
                Encoding::Float { magnitude_at } => {
                    let (sign, magnitude) = (b.shift(field, -spare), b.shift(field, -(magnitude_at as i32)));
                    let magnitude = b.with(Binary::And, magnitude, top - 1);
                    b.mask_or(sign, top, magnitude)
                }
            })
        })
    }

    pub(super) fn decode(
        &mut self,
        packing: &PackedLayout,
        packed: Value,
        zeros: Option<Value>,
        layout: &Layout,
    ) -> Result<Vec<Field>> {
        let table = packing.placement();
        let zeros = zeros.map(|zeros| self.pull(zeros, layout)).transpose()?;
        self.each_element(&table, packed, layout, |b, index, source| {
            let word = if let Code::Codebook(entries) = packing.code {
                b.looked_up(entries, packing.operand, &source)
            } else if table.encoding == Encoding::Unsigned {
                let zero = match &zeros {
                    Some(zeros) => b.extract(zeros[index], 8),
                    None => b.constant(1 << (table.bits - 1)),
                };
                b.centred(&table, packing.operand, &source, zero)
            } else {
                let none = b.constant(0);
                b.assemble(&source, none)
            };
            Field { word, slot: source.slot }
        })
    }

    /// Codes in nibbles are what `cvt` takes.
    pub(super) fn convert_nibbles(
        &mut self,
        packing: &PackedLayout,
        packed: Value,
        layout: &Layout,
    ) -> Result<Vec<Field>> {
        let codes = self.each_element(&packing.placement(), packed, layout, |_, _, source| {
            let low = source.register.pieces[0];
            Field { word: source.words[low.word as usize], slot: low.shift.unsigned_abs() / 4 + source.slot }
        })?;
        Ok(match packing.operand {
            DType::Bf16 => self.e2m1_to_raised_bf16(&codes),
            operand => self.cast(&codes, DType::E2m1, operand),
        })
    }

    /// Elements of one register come to the same instructions, which the builder shares.
    pub(super) fn each_element(
        &mut self,
        table: &Placement,
        packed: Value,
        layout: &Layout,
        mut make: impl FnMut(&mut Builder, usize, Source) -> Field,
    ) -> Result<Vec<Field>> {
        let (bits, per_word) = (table.bits, table.slots());
        let units = layout.map(|[n, k]| [k / UNIT, n / PANEL * 32 * bits]).distinct();
        let lanes = (0..LANE_BITS).map(|bit| [0, 1 << bit]);
        let registers =
            units.registers.iter().flat_map(|&[row, col]| (0..bits).map(move |word| [row, col + 32 * word]));
        let threads = lanes.chain(units.threads[LANE_BITS..].iter().copied()).collect();
        let loaded = words(&self.pull(packed, &Layout { registers: registers.collect(), threads, partial: 0 })?);

        let element = |(index, &[n, k]): (usize, &Coord)| {
            let unit = units.registers.iter().position(|&unit| unit == [k / UNIT, n / PANEL * 32 * bits]);
            let words = &loaded[unit.expect("each element's unit was loaded") * bits as usize..];
            let register = &table.registers[(2 * (k % UNIT / (4 * per_word)) + n % PANEL / 8) as usize];
            make(&mut self.b, index, Source { words, register, slot: k % per_word })
        };
        Ok(layout.registers.iter().enumerate().map(element).collect())
    }
}

impl Builder {
    /// The register's pieces, ORed with `others`.
    fn assemble(&mut self, source: &Source, others: Reg) -> Reg {
        source.register.pieces.iter().fold(others, |register, piece| {
            let word = source.words[piece.word as usize];
            if (piece.shift, piece.mask) == (-8, 0x00ff_00ff) {
                return self.pure(Op::Permute(0x7351), &[word, register]);
            }
            let shifted = self.shift(word, piece.shift);
            self.mask_or(shifted, piece.mask, register)
        })
    }

    /// Unsigned codes less their zero, as operands.
    fn centred(&mut self, table: &Placement, operand: DType, source: &Source, zero: Reg) -> Reg {
        let offset = source.register.offset;
        let zeros = self.with(Binary::Mul, zero, table.splat(1 << offset));
        let top = self.constant(table.splat(1 << (table.slot - 1)));
        match operand {
            DType::Bf16 if table.bits == 8 => {
                let piece = source.register.pieces[0];
                let codes = self.shift(source.words[piece.word as usize], piece.shift);
                let values = self.bytes_less_128(codes);
                if self.value_of(zero) == Some(128) {
                    return values;
                }
                let zeros = self.bytes_less_128(zeros);
                self.arithmetic(Binary::Sub, operand, values, zeros)
            }
            DType::F16 | DType::Bf16 => {
                // The power of two in which the bit at `offset` is worth 1.
                let power = table.splat(if operand == DType::F16 { (25 - offset) << 10 } else { (134 - offset) << 7 });
                let power = self.constant(power);
                let (raised, zeros) = (self.assemble(source, power), self.integer(Binary::Add, zeros, power));
                self.arithmetic(Binary::Sub, operand, raised, zeros)
            }
            // Sign and magnitude. With a guard bit on top, `zero - code` is already the pattern of a negative value.
            DType::E4m3 => {
                let none = self.constant(0);
                let codes = self.assemble(source, none);
                let (above, below) = (self.integer(Binary::Add, top, zeros), self.integer(Binary::Sub, top, zeros));
                let (negative, guarded) =
                    (self.integer(Binary::Sub, above, codes), self.integer(Binary::Add, below, codes));
                let positive = self.integer(Binary::Xor, guarded, top);
                let is_negative = self.pure(Op::Permute(0xba98), &[negative, none]);
                self.pure(Op::Logic(0xca), &[is_negative, negative, positive])
            }
            // A guard bit on top of each slot stops borrows between them.
            _ => {
                let guarded = self.assemble(source, top);
                let difference = self.integer(Binary::Sub, guarded, zeros);
                self.integer(Binary::Xor, difference, top)
            }
        }
    }

    /// bf16 has room for seven bits. The eighth chooses whether 128 or 256 is subtracted from 128 plus those seven.
    fn bytes_less_128(&mut self, low_bytes: Reg) -> Reg {
        let [base, eighth, twice] = [0x4300_4300, 0x0080_0080, 0x4380_4380].map(|bits| self.constant(bits));
        let raised = self.mask_or(low_bytes, 0x007f_007f, base);
        let subtrahend = self.pure(Op::Logic(0x6a), &[low_bytes, eighth, twice]);
        self.arithmetic(Binary::Sub, DType::Bf16, raised, subtrahend)
    }
}
