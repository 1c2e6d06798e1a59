//! Operations on each element alone. 16-bit floats are worked on in pairs, in the order in which they are asked for.

use bittile_formats::DType;

use super::fields::{whole, words};
use super::{Field, Lowerer};
use crate::error::Result;
use crate::ir::{self, Binary, BitField, Compare, Value};
use crate::layout::Layout;
use crate::thread::{Builder, Op, Reg};

impl Builder {
    /// `a op b` on words of `dtype`.
    pub(super) fn arithmetic(&mut self, op: Binary, dtype: DType, a: Reg, b: Reg) -> Reg {
        self.pure(if dtype.is_float() { Op::Float(op, dtype) } else { Op::Integer(op) }, &[a, b])
    }

    /// Chooses among as many elements as a word holds: all at once, if they are a word and share their condition.
    fn select_word(&mut self, conditions: &[Field], sides: [&[Field]; 2], bits: u32) -> Vec<Field> {
        let is_one_word = sides[0] == Field::all(&[sides[0][0].word], bits, conditions.len());
        let together =
            if is_one_word && conditions.iter().all(|own| *own == conditions[0]) { conditions.len() } else { 1 };
        let choose = |first: usize| {
            let [yes, no] = sides.map(|side| self.pack(&side[first..][..together], bits)[0]);
            Field::all(&[self.select(conditions[first].word, yes, no)], bits, together)
        };
        (0..conditions.len()).step_by(together).flat_map(choose).collect()
    }

    /// The `field` of two elements of `bits` each, as a pair of f16. It goes into the mantissa of the power of two in
    /// which its lowest bit is worth 1, and that power is subtracted with the zero.
    pub(super) fn unpack_pair(&mut self, mut pair: [Field; 2], bits: u32, field: BitField) -> Reg {
        if pair[0].word != pair[1].word {
            let word = self.pack(&pair, bits)[0];
            pair = [0, 1].map(|slot| Field { word, slot });
        }
        let (shift, [low, high]) = (field.at % 8, pair.map(|element| (element.slot * bits + field.at) / 8));
        let (power, spread) = ((25 - shift) << 10, Op::Permute((0x5050 | low | high << 8) as u16));
        let powers = self.constant(power * 0x1_0001);
        let raised = if field.bits == 8 {
            self.pure(spread, &[pair[0].word, powers])
        } else {
            let none = self.constant(0);
            let bytes = self.pure(spread, &[pair[0].word, none]);
            self.mask_or(bytes, (((1 << field.bits) - 1) << shift) * 0x1_0001, powers)
        };
        let zeros = self.constant((power + (field.zero << shift)) * 0x1_0001);
        self.arithmetic(Binary::Sub, DType::F16, raised, zeros)
    }
}

impl Lowerer<'_> {
    pub(super) fn elementwise(&mut self, op: &ir::Op, dtype: DType, layout: &Layout) -> Result<Vec<Field>> {
        if let (&ir::Op::Cast(x), DType::F16 | DType::Bf16 | DType::F32) = (op, dtype)
            && let Some(halves) = self.fields_of_bytes(x, layout)?
        {
            return Ok(self.cast(&halves, DType::F16, dtype));
        }
        let operands = op.operands();
        let inputs = operands.iter().map(|&operand| self.pull(operand, layout)).collect::<Result<Vec<_>>>()?;
        let from = self.kernel.dtype(operands[0]);
        let each = |b: &mut Builder, op: Op| {
            let arguments = |index: usize| inputs.iter().map(|input| input[index].word).collect::<Vec<_>>();
            whole((0..layout.registers.len()).map(|index| b.pure(op, &arguments(index))))
        };
        Ok(match *op {
            ir::Op::Unary(op, _) => each(&mut self.b, Op::Unary(op)),
            ir::Op::Compare(op, ..) => each(&mut self.b, Op::Compare(op, from)),
            ir::Op::Binary(op, ..) => {
                let [left, right] = [0, 1].map(|side| self.b.pack(&inputs[side], dtype.bits()));
                let results: Vec<Reg> =
                    left.into_iter().zip(right).map(|(a, b)| self.b.arithmetic(op, dtype, a, b)).collect();
                Field::all(&results, dtype.bits(), layout.registers.len())
            }
            ir::Op::Fma(_) => {
                let [a, b, c] = [0, 1, 2].map(|term| self.b.pack(&inputs[term], dtype.bits()));
                let op = if dtype == DType::F32 { Op::Fma } else { Op::PairFma(dtype) };
                let results: Vec<Reg> = (0..a.len()).map(|at| self.b.pure(op, &[a[at], b[at], c[at]])).collect();
                Field::all(&results, dtype.bits(), layout.registers.len())
            }
            ir::Op::Unpack(field, _) => {
                let pair = |pair: &[Field]| self.b.unpack_pair([pair[0], pair[pair.len() - 1]], from.bits(), field);
                Field::all(&inputs[0].chunks(2).map(pair).collect::<Vec<_>>(), 16, layout.registers.len())
            }
            ir::Op::Select(..) => {
                let [conditions, yes, no] = [0, 1, 2].map(|operand| inputs[operand].chunks(32 / dtype.bits() as usize));
                let words = conditions.zip(yes).zip(no);
                words
                    .flat_map(|((conditions, yes), no)| self.b.select_word(conditions, [yes, no], dtype.bits()))
                    .collect()
            }
            ir::Op::Cast(x) if (from, dtype) == (DType::E8m0, DType::Bf16) && self.is_finite(x) => {
                self.finite_e8m0_to_bf16(&inputs[0])
            }
            ir::Op::Cast(_) => self.cast(&inputs[0], from, dtype),
            ir::Op::Inline(text, _) => each(&mut self.b, Op::Inline(text)),
            ir::Op::Bitcast(_) if from.bits() == dtype.bits() => inputs[0].clone(),
            ir::Op::Bitcast(_) if from.bits() < 32 => {
                whole(inputs[0].iter().map(|&field| self.b.extract(field, from.bits())))
            }
            ir::Op::Bitcast(_) => whole(words(&inputs[0])),
            ir::Op::Lookup(ref table, _) => {
                let entry = self.own_entry(table);
                whole(inputs[0].iter().map(|index| self.b.pure(Op::Shuffle, &[entry, index.word])))
            }
            _ => unreachable!("only elementwise operations come here"),
        })
    }

    fn is_finite(&self, value: Value) -> bool {
        match self.kernel[value].op {
            ir::Op::Reindex(_, source) => self.is_finite(source),
            ir::Op::Load(access) => self.kernel[access.view].is_finite(),
            _ => false,
        }
    }

    /// A table lives in one register, an entry per lane, and a shuffle looks it up.
    fn own_entry(&mut self, table: &[u32]) -> Reg {
        let lane = self.lane();
        (0..).zip(table).fold(self.b.constant(0), |others, (index, &bits)| {
            let (mine, entry) = (self.b.compare_with(Compare::Eq, lane, index), self.b.constant(bits));
            self.b.select(mine, entry, others)
        })
    }
}
