//! Conversions between element types. Where a GPU has no instruction for one, bit operations give the same result.

use bittile_formats::DType;

use super::fields::{whole, words};
use super::{Field, Lowerer};
use crate::ir::{Binary, Compare, RAISED_BY, Unary};
use crate::thread::{Conversion, Op, Reg};

/// The exponent and mantissa bits of a float of under 16 bits.
fn small_float(dtype: DType) -> Option<(u32, u32)> {
    match dtype {
        DType::E4m3 => Some((4, 3)),
        DType::E5m2 => Some((5, 2)),
        DType::E2m1 => Some((2, 1)),
        _ => None,
    }
}

fn bias(exponent_bits: u32) -> u32 {
    (1 << (exponent_bits - 1)) - 1
}

const BOTH_HALVES: u32 = 0x1_0001;

impl Lowerer<'_> {
    pub(super) fn cast(&mut self, fields: &[Field], from: DType, to: DType) -> Vec<Field> {
        match (from, to) {
            _ if from == to => fields.to_vec(),
            (DType::E4m3 | DType::E5m2 | DType::E2m1, _) => {
                let halves = self.in_pairs(fields, |this, pair| this.small_floats_to_f16(pair, from));
                self.cast(&halves, DType::F16, to)
            }
            (DType::I8 | DType::I4 | DType::U8, DType::F16 | DType::Bf16) => {
                let halves = self.in_pairs(fields, |this, pair| this.small_integers_to_f16(pair, from));
                self.cast(&halves, DType::F16, to)
            }
            (DType::I8 | DType::I4 | DType::U8, _) => {
                let extend = if from == DType::U8 { super::Builder::extract } else { super::Builder::extract_signed };
                let integers = whole(fields.iter().map(|&field| extend(&mut self.b, field, from.bits())));
                self.cast(&integers, DType::I32, to)
            }
            (DType::I32, DType::I8 | DType::I4 | DType::U8) => {
                whole(fields.iter().map(|field| self.saturate(field.word, to)))
            }
            (DType::F32, _) => self.narrow(&words(fields), to),
            _ => {
                let floats = whole(fields.iter().map(|&field| self.widen(field, from)));
                self.cast(&floats, DType::F32, to)
            }
        }
    }

    fn widen(&mut self, field: Field, from: DType) -> Reg {
        match from {
            DType::I32 => self.b.pure(Op::Convert(Conversion::IntegerToFloat), &[field.word]),
            DType::E8m0 => {
                // Code 0 is 2^-127, a subnormal; 255 is NaN.
                let code = self.b.extract(field, 8);
                let (bits, smallest) = (self.b.with(Binary::Shl, code, 23), self.b.constant(1 << 22));
                let inner = self.b.with(Binary::Sub, code, 1);
                let (ordinary, special) =
                    (self.b.compare_with(Compare::Below, inner, 254), self.b.integer(Binary::Or, bits, smallest));
                self.b.select(ordinary, bits, special)
            }
            _ => self.b.pure(Op::Convert(Conversion::Widen(from, field.slot as u8)), &[field.word]),
        }
    }

    fn narrow(&mut self, floats: &[Reg], to: DType) -> Vec<Field> {
        let in_hardware = match to {
            DType::E4m3 | DType::E5m2 => self.kernel.target.architecture().fp8_convert,
            DType::E2m1 => self.kernel.target.architecture().converts_fp4(),
            _ => to.bits() == 16,
        };
        if in_hardware {
            let narrow = |pair: &[Reg]| {
                let word = self.b.pure(Op::Convert(Conversion::Narrow(to)), &[pair[0], pair[pair.len() - 1]]);
                Field::all(&[word], to.bits(), pair.len())
            };
            return floats.chunks(2).flat_map(narrow).collect();
        }
        match (small_float(to), to) {
            (Some(format), _) => whole(floats.iter().map(|&x| self.round_to_small_float(x, to, format))),
            (_, DType::E8m0) => whole(floats.iter().map(|&x| self.b.shift(x, -23))),
            _ => {
                let integers =
                    whole(floats.iter().map(|&x| self.b.pure(Op::Convert(Conversion::FloatToInteger), &[x])));
                self.cast(&integers, DType::I32, to)
            }
        }
    }

    fn saturate(&mut self, integer: Reg, to: DType) -> Reg {
        let low: i32 = if to == DType::U8 { 0 } else { -1 << (to.bits() - 1) };
        let raised = self.b.with(Binary::Max, integer, low as u32);
        self.b.with(Binary::Min, raised, (low + (1 << to.bits()) - 1) as u32)
    }

    /// Each element at the top of its half of a word, with nothing below it if it is a byte.
    fn spread_to_halves(&mut self, pair: [Field; 2], bits: u32) -> Reg {
        if bits == 8 && pair[0].word == pair[1].word {
            let zero = self.b.constant(0);
            return self
                .b
                .pure(Op::Permute((0x0404 | pair[0].slot << 4 | pair[1].slot << 12) as u16), &[pair[0].word, zero]);
        }
        let [low, high] = [0, 1].map(|half| {
            let alone = self.b.extract(pair[half as usize], bits);
            self.b.with(Binary::Shl, alone, 16 * half + 16 - bits)
        });
        self.b.integer(Binary::Or, low, high)
    }

    /// Each goes into the mantissa of the power of two in which its lowest bit is worth 1, with its sign flipped. That
    /// power is then subtracted, and what the flip has added.
    fn small_integers_to_f16(&mut self, pair: [Field; 2], from: DType) -> Reg {
        let bits = from.bits();
        let [low, high] = pair.map(|field| field.slot * bits / 8);
        let bytes = match pair[0].word == pair[1].word && [low, high] == [0, 2] {
            true => pair[0].word,
            false => self.b.pure(Op::Permute((low | (4 + high) << 8) as u16), &pair.map(|field| field.word)),
        };
        let sign = if from == DType::U8 { 0 } else { 1 << (bits - 1) };
        let both = |half: &dyn Fn(u32) -> u32| half(pair[0].slot * bits % 8) | half(pair[1].slot * bits % 8) << 16;
        let [mask, zeros] = [both(&|at| ((1 << bits) - 1) << at), both(&|at| (25 - at) << 10 | sign << at)]
            .map(|word| self.b.constant(word));
        let raised = self.b.pure(Op::Logic(0x6a), &[bytes, mask, zeros]);
        self.b.arithmetic(Binary::Sub, DType::F16, raised, zeros)
    }

    fn small_floats_to_f16(&mut self, pair: [Field; 2], from: DType) -> Reg {
        if from == DType::E4m3 && self.kernel.target.architecture().fp8_convert {
            let bytes = self.b.pack(&pair, 8);
            return self.b.pure(Op::Convert(Conversion::E4m3ToF16), &bytes);
        }
        if from == DType::E2m1 && self.kernel.target.architecture().converts_fp4() {
            let Field { word, slot } = pair[0];
            let is_byte = slot.is_multiple_of(2) && pair[1] == Field { word, slot: slot + 1 };
            if pair[1].word == word && pair[1].slot == slot + 4 {
                // Their bytes are converted for the elements beside them anyway.
                let both =
                    [0, 2].map(|byte| self.b.pure(Op::Convert(Conversion::E2m1ToF16(slot as u8 / 2 + byte)), &[word]));
                return self.b.pure(Op::Halves([slot as u8 % 2; 2]), &both);
            }
            let (word, byte) = if is_byte { (word, slot / 2) } else { (self.b.pack(&pair, 4)[0], 0) };
            return self.b.pure(Op::Convert(Conversion::E2m1ToF16(byte as u8)), &[word]);
        }
        let top = self.spread_to_halves(pair, from.bits());
        let Some((exponent @ ..5, _)) = small_float(from) else { return top };
        let magnitude = self.b.with(Binary::And, top, 0x7fff * BOTH_HALVES);
        let mut aligned = self.b.shift(magnitude, exponent as i32 - 5);
        if from == DType::E4m3 {
            // Only NaN, all ones, carries into the sign. That carry completes an exponent of all ones.
            let carried = self.b.with(Binary::Add, magnitude, 0x0100 * BOTH_HALVES);
            let carried = self.b.shift(carried, -1);
            aligned = self.b.mask_or(carried, 0x4000 * BOTH_HALVES, aligned);
        }
        let (signed, factor) = (self.b.mask_or(top, 0x8000 * BOTH_HALVES, aligned), (30 - bias(exponent)) << 10);
        let factor = self.b.constant(factor * BOTH_HALVES);
        self.b.arithmetic(Binary::Mul, DType::F16, signed, factor)
    }

    /// Gives `RAISED_BY + x / 32` in bf16, which no `cvt` makes before PTX 9.1. Those values share an exponent, as do
    /// the f16 with the same bits, so one multiply-add in f16 writes them.
    pub(super) fn e2m1_to_raised_bf16(&mut self, fields: &[Field]) -> Vec<Field> {
        self.in_pairs(fields, |this, pair| {
            let halves = this.small_floats_to_f16(pair, DType::E2m1);
            let [factor, base] = [DType::F16.encode(1.0 / 128.0), DType::Bf16.encode(RAISED_BY)]
                .map(|half| this.b.constant(half * BOTH_HALVES));
            this.b.pure(Op::PairFma(DType::F16), &[halves, factor, base])
        })
    }

    /// For e8m0 scales of weights, none of which is NaN. Code 0 becomes the subnormal 2^-127.
    pub(super) fn finite_e8m0_to_bf16(&mut self, fields: &[Field]) -> Vec<Field> {
        self.in_pairs(fields, |this, pair| {
            let top = this.spread_to_halves(pair, 8);
            let (exponents, smallest) = (this.b.shift(top, -1), this.b.constant(0x0040 * BOTH_HALVES));
            this.b.arithmetic(Binary::Max, DType::Bf16, exponents, smallest)
        })
    }

    fn in_pairs(&mut self, fields: &[Field], convert: impl Fn(&mut Self, [Field; 2]) -> Reg) -> Vec<Field> {
        let pairs: Vec<Reg> = fields.chunks(2).map(|pair| convert(self, [pair[0], pair[pair.len() - 1]])).collect();
        Field::all(&pairs, 16, fields.len())
    }

    fn round_to_small_float(&mut self, x: Reg, to: DType, (exponent, mantissa): (u32, u32)) -> Reg {
        let b = &mut self.b;
        let (magnitude, largest) = (b.pure(Op::Unary(Unary::Abs), &[x]), b.constant(to.max_value().to_bits()));
        let magnitude = b.arithmetic(Binary::Min, DType::F32, magnitude, largest);
        // Beside a number whose last bit is worth one step of the small type, an f32 addition does the rounding.
        let power = b.with(Binary::And, magnitude, 0x7f80_0000);
        let power = b.with(Binary::Max, power, (128 - bias(exponent)) << 23);
        let large = b.with(Binary::Add, power, (23 - mantissa) << 23);
        let sum = b.arithmetic(Binary::Add, DType::F32, magnitude, large);
        let (rounded, factor) = (b.arithmetic(Binary::Sub, DType::F32, sum, large), b.constant(bias(exponent) << 23));
        let rebiased = b.arithmetic(Binary::Mul, DType::F32, rounded, factor);
        let (code, sign) = (b.shift(rebiased, mantissa as i32 - 23), b.shift(x, to.bits() as i32 - 32));
        let signed = b.mask_or(sign, 1 << (to.bits() - 1), code);
        // As in hardware, NaN becomes all ones under a clear sign: NaN again, or in e2m1 the largest value.
        let (is_nan, nan) =
            (b.pure(Op::Compare(Compare::Ne, DType::F32), &[x, x]), b.constant((1 << (to.bits() - 1)) - 1));
        b.select(is_nan, nan, signed)
    }
}
