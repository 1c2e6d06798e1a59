//! Packed words to operands, by the bit-placement table that the packer used. Most need no conversion:
//! an integer placed in the mantissa of a suitable power of two *is* that power plus the integer.

use bittile_formats::{Code, DType, Encoding, PackedLayout, Placement, Register};

use super::fields::words;
use super::packed_words::is_transposed;
use super::{Field, Lowerer};
use crate::error::Result;
use crate::ir::{Binary, Shape, Value};
use crate::layout::{Coord, LANE_BITS, Layout, fragment_lanes, transposed_lanes};
use crate::thread::{Builder, Op, Reg};

const PANEL: u32 = PackedLayout::PANEL;
const UNIT: u32 = PackedLayout::UNIT;

/// Where one element comes from.
pub(super) struct Source<'a> {
    pub words: &'a [Reg],
    pub register: &'a Register,
    pub slot: u32,
}

/// A register's zero points: `(word - raised_by) * ones` has the right one in every slot.
struct Zero {
    word: Reg,
    ones: u32,
    raised_by: u32,
}

impl Lowerer<'_> {
    /// Lanes can decode only the elements whose words they are given. This is a layout that respects that, if
    /// `wanted` does not.
    pub(super) fn fragment_instead_of(
        &self,
        packing: &PackedLayout,
        packed: Value,
        [n, k]: Shape,
        wanted: &Layout,
    ) -> Option<Layout> {
        let per_word = 32 / packing.operand.bits();
        let (lanes, warps) = wanted.threads.split_at(LANE_BITS);
        let (is_staged, is_turned) = (self.plan.staged(packed).is_some(), lanes == transposed_lanes(per_word));
        let can_load_turned = is_turned && is_staged && !packing.folded && !packing.nibbles;
        let can_find = |&[n, k]: &Coord| {
            let in_half = can_load_turned && k < per_word / 2;
            n.is_multiple_of(PANEL) && (k.is_multiple_of(if is_staged { PANEL } else { UNIT }) || in_half)
        };
        if warps.iter().all(can_find) {
            if lanes == fragment_lanes(per_word) || can_load_turned {
                return None;
            }
            if is_turned {
                let mut as_packed = wanted.map(|[n, k]| [n & !1, k]).in_runs(per_word);
                as_packed.threads = fragment_lanes(per_word).into_iter().chain(warps.iter().copied()).collect();
                return Some(as_packed);
            }
        }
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
        // The halves of a transposed register come from two rows, each with a zero point of its own.
        let is_paired = is_transposed(layout) && zeros.is_some();
        // Both are loaded at once.
        zeros.filter(|_| is_paired).map(|zeros| self.pull(zeros, layout)).transpose()?;
        let mut of_rows = |row: fn(u32) -> u32| {
            let registers = layout.registers.iter().map(|&[n, k]| [row(n), k]).collect();
            zeros.map(|zeros| self.pull(zeros, &layout.with_registers(registers))).transpose()
        };
        let (zeros, seconds) =
            if is_paired { (of_rows(|n| n & !1)?, of_rows(|n| n | 1)?) } else { (of_rows(|n| n)?, None) };
        let ones = table.splat(1) & if is_paired { 0xffff } else { u32::MAX };
        // The instruction that pairs them can also raise them, as f16 codes at an offset of 0 are.
        let raised_by = if is_paired && packing.operand == DType::F16 { table.splat(25 << 10) } else { 0 };
        self.each_element(&table, packed, layout, |b, index, source| {
            let word = if let Code::Codebook(entries) = packing.code {
                b.looked_up(entries, packing.operand, &source)
            } else if table.encoding == Encoding::Unsigned {
                let zero = match (&zeros, &seconds) {
                    (Some(zeros), Some(seconds)) => b.bytes_in_halves([zeros[index], seconds[index]], raised_by),
                    (Some(zeros), None) => b.extract(zeros[index], 8),
                    (None, _) => b.constant(1 << (table.bits - 1)),
                };
                b.centred(&table, packing.operand, &source, Zero { word: zero, ones, raised_by })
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
        if is_transposed(layout) || layout.threads[LANE_BITS..].iter().any(|[_, k]| !k.is_multiple_of(UNIT)) {
            let found = self.find_words(table, packed, layout)?;
            return Ok(found
                .iter()
                .enumerate()
                .map(|(index, found)| make(&mut self.b, index, found.source()))
                .collect());
        }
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

    /// Each byte at the bottom of a half, below the second byte of `above`.
    fn bytes_in_halves(&mut self, mut pair: [Field; 2], above: u32) -> Reg {
        if pair[0].word != pair[1].word {
            let word = self.pack(&pair, 8)[0];
            pair = [0, 1].map(|slot| Field { word, slot });
        }
        let above = self.constant(above);
        self.pure(Op::Permute((0x5050 | pair[0].slot | pair[1].slot << 8) as u16), &[pair[0].word, above])
    }

    /// Unsigned codes less their zero, as operands.
    fn centred(&mut self, table: &Placement, operand: DType, source: &Source, zero: Zero) -> Reg {
        let Zero { word: zero, ones, raised_by } = zero;
        let offset = source.register.offset;
        let zeros = self.with(Binary::Mul, zero, ones << offset);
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
                let (missing, power) = (power.wrapping_sub(raised_by << offset), self.constant(power));
                let (raised, zeros) = (self.assemble(source, power), self.with(Binary::Add, zeros, missing));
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
