//! Instructions that compute one word from others.

use bittile_formats::DType;
use inkwell::types::{BasicType, BasicTypeEnum, VectorType};
use inkwell::values::{BasicValue, FloatMathValue, FloatValue, IntValue, VectorValue};
use inkwell::{FloatPredicate, IntPredicate};

use super::emit::{Built, Emitter};
use crate::ir::{Binary, Compare, Unary};
use crate::thread::{Conversion, Op};

const ALL_LANES: u32 = u32::MAX;
const LAST_LANE: u32 = 31;

impl<'c> Emitter<'c, '_> {
    /// `None` if `op` is not arithmetic.
    pub(super) fn arithmetic(&self, op: Op, args: &[IntValue<'c>]) -> Built<Option<IntValue<'c>>> {
        let (b, float) = (&self.builder, self.context.f32_type().as_basic_type_enum());
        let shuffle = |mode: &str, lane| {
            let args = [self.word(ALL_LANES), args[0], lane, self.word(LAST_LANE)];
            self.one(&format!("nvvm.shfl.sync.{mode}.i32"), &[], &args)
        };
        let result = match op {
            Op::Integer(op) => self.integer(op, args[0], args[1]),
            Op::Float(op @ (Binary::Min | Binary::Max), dtype) => {
                let ty = if dtype == DType::F32 { float } else { self.pair_type(dtype).into() };
                self.one(if op == Binary::Min { "minnum" } else { "maxnum" }, &[ty], args)
            }
            Op::Float(op, DType::F32) => self.floating(op, self.float(args[0])?, self.float(args[1])?),
            Op::Float(op, dtype) => self.floating(op, self.pair(args[0], dtype)?, self.pair(args[1], dtype)?),
            Op::Unary(op) => self.unary(op, float, args),
            Op::Fma => self.one("fma", &[float], args),
            Op::PairFma(dtype) => self.one("fma", &[self.pair_type(dtype).into()], args),
            Op::Compare(op, dtype) => self.compare(op, dtype, args[0], args[1]),
            Op::Select => Ok(b.build_select(self.truth(args[0])?, args[1], args[2], "")?.into_int_value()),
            Op::Logic(table) => {
                Ok(self.assembly(format!("lop3.b32 $0, $1, $2, $3, {table:#x};"), 1, 0, args, false)?[0])
            }
            Op::Permute(selector) => self.one("nvvm.prmt", &[], &[args[0], args[1], self.word(selector.into())]),
            Op::PermuteBy => self.one("nvvm.prmt", &[], args),
            Op::Halves([low, high]) => {
                let mask = VectorType::const_vector(&[self.word(low.into()), self.word(2 + u32::from(high))]);
                self.to_word(b.build_shuffle_vector(
                    self.pair(args[0], DType::F16)?,
                    self.pair(args[1], DType::F16)?,
                    mask,
                    "",
                )?)
            }
            Op::Inline(text) => Ok(self.assembly(format!("{text};"), 1, 0, args, false)?[0]),
            Op::Convert(conversion) => self.convert(conversion, args),
            Op::Advance => {
                let [count, size] =
                    [args[1], args[2]].map(|word| b.build_int_s_extend(word, self.context.i64_type(), ""));
                b.build_int_add(args[0], b.build_int_mul(count?, size?, "")?, "")
            }
            Op::Follow => {
                let (word, wide) = (self.context.i32_type(), self.context.i64_type());
                let signature = wide.fn_type(&[wide.into(), word.into(), word.into()], false);
                let (text, classes) = ("mad.wide.s32 $0, $2, $3, $1;".to_string(), "=l,l,r,r".to_string());
                let code = self.context.create_inline_asm(signature, text, classes, false, false, None, false);
                let call =
                    b.build_indirect_call(signature, code, &[args[0].into(), args[1].into(), args[2].into()], "")?;
                Ok(call.try_as_basic_value().basic().expect("it gives an address").into_int_value())
            }
            Op::ShuffleXor(lanes) => shuffle("bfly", self.word(lanes)),
            Op::Shuffle => shuffle("idx", args[1]),
            Op::TransposeMatrix => {
                Ok(self.assembly("movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;".into(), 1, 0, args, true)?[0])
            }
            Op::ReduceWarp(op) => {
                let name = format!("nvvm.redux.sync.{op:?}").to_lowercase();
                self.one(&name, &[], &[args[0], self.word(ALL_LANES)])
            }
            _ => return Ok(None),
        };
        result.map(Some)
    }

    fn one(&self, name: &str, overloads: &[BasicTypeEnum<'c>], args: &[IntValue<'c>]) -> Built<IntValue<'c>> {
        Ok(self.intrinsic(name, overloads, args)?[0])
    }

    fn float(&self, word: IntValue<'c>) -> Built<FloatValue<'c>> {
        Ok(self.coerce(word, self.context.f32_type().into())?.into_float_value())
    }

    fn pair_type(&self, dtype: DType) -> VectorType<'c> {
        if dtype == DType::Bf16 { self.context.bf16_type() } else { self.context.f16_type() }.vec_type(2)
    }

    fn pair(&self, word: IntValue<'c>, dtype: DType) -> Built<VectorValue<'c>> {
        Ok(self.coerce(word, self.pair_type(dtype).into())?.into_vector_value())
    }

    fn integer(&self, op: Binary, x: IntValue<'c>, y: IntValue<'c>) -> Built<IntValue<'c>> {
        let b = &self.builder;
        let distance = || b.build_and(y, self.word(31), "");
        // LLVM may assume that a divisor is not zero, and a division may have left the branch that made sure of it.
        let divisor = || Built::Ok(b.build_select(self.truth(y)?, y, self.word(1), "")?.into_int_value());
        match op {
            Binary::Add => b.build_int_add(x, y, ""),
            Binary::Sub => b.build_int_sub(x, y, ""),
            Binary::Mul => b.build_int_mul(x, y, ""),
            Binary::Div => b.build_int_signed_div(x, divisor()?, ""),
            Binary::DivUnsigned => b.build_int_unsigned_div(x, divisor()?, ""),
            Binary::Rem => b.build_int_signed_rem(x, divisor()?, ""),
            Binary::Min => self.one("smin", &[x.get_type().into()], &[x, y]),
            Binary::Max => self.one("smax", &[x.get_type().into()], &[x, y]),
            Binary::And => b.build_and(x, y, ""),
            Binary::Or => b.build_or(x, y, ""),
            Binary::Xor => b.build_xor(x, y, ""),
            Binary::Shl => b.build_left_shift(x, distance()?, ""),
            Binary::Shr => b.build_right_shift(x, distance()?, true, ""),
            Binary::ShrUnsigned => b.build_right_shift(x, distance()?, false, ""),
        }
    }

    /// Without fast-math flags, each operation rounds by itself, in LLVM and in the assembler.
    fn floating<T: FloatMathValue<'c> + BasicValue<'c>>(&self, op: Binary, x: T, y: T) -> Built<IntValue<'c>> {
        self.to_word(match op {
            Binary::Add => self.builder.build_float_add(x, y, ""),
            Binary::Sub => self.builder.build_float_sub(x, y, ""),
            Binary::Mul => self.builder.build_float_mul(x, y, ""),
            Binary::Div => self.builder.build_float_div(x, y, ""),
            _ => unreachable!("the language has no {op:?} on floats"),
        }?)
    }

    fn unary(&self, op: Unary, float: BasicTypeEnum<'c>, args: &[IntValue<'c>]) -> Built<IntValue<'c>> {
        match op {
            Unary::Abs => self.one("fabs", &[float], args),
            Unary::Sqrt => self.one("nvvm.sqrt.rn.f", &[], args),
            Unary::RoundEven => self.one("roundeven", &[float], args),
            Unary::Floor => self.one("floor", &[float], args),
            Unary::Exp2 => self.one("nvvm.ex2.approx", &[float], args),
            Unary::Log2 => self.one("nvvm.lg2.approx.f", &[], args),
            Unary::Rsqrt => self.one("nvvm.rsqrt.approx.f", &[], args),
            Unary::Sin => self.one("nvvm.sin.approx.f", &[], args),
            Unary::Cos => self.one("nvvm.cos.approx.f", &[], args),
            Unary::RoundToTf32 => self.one("nvvm.f2tf32.rna", &[], args),
            Unary::Reciprocal => self.one("nvvm.rcp.approx.ftz.f", &[], args),
        }
    }

    fn compare(&self, op: Compare, dtype: DType, x: IntValue<'c>, y: IntValue<'c>) -> Built<IntValue<'c>> {
        let (on_integers, on_floats) = match op {
            Compare::Eq => (IntPredicate::EQ, FloatPredicate::OEQ),
            Compare::Ne => (IntPredicate::NE, FloatPredicate::UNE),
            Compare::Lt => (IntPredicate::SLT, FloatPredicate::OLT),
            Compare::Le => (IntPredicate::SLE, FloatPredicate::OLE),
            Compare::Below => (IntPredicate::ULT, FloatPredicate::OLT),
        };
        self.to_word(match dtype {
            DType::F32 => self.builder.build_float_compare(on_floats, self.float(x)?, self.float(y)?, ""),
            _ => self.builder.build_int_compare(on_integers, x, y, ""),
        }?)
    }

    fn convert(&self, conversion: Conversion, args: &[IntValue<'c>]) -> Built<IntValue<'c>> {
        let (b, float) = (&self.builder, self.context.f32_type());
        match conversion {
            Conversion::IntegerToFloat => self.to_word(b.build_signed_int_to_float(args[0], float, "")?),
            Conversion::FloatToInteger => self.one("nvvm.f2i.rn", &[], args),
            Conversion::Widen(DType::Bf16, 0) => b.build_left_shift(args[0], self.word(16), ""),
            Conversion::Widen(DType::Bf16, _) => b.build_and(args[0], self.word(0xffff_0000), ""),
            Conversion::Widen(from, half) => {
                let element = b.build_extract_element(self.pair(args[0], from)?, self.word(half.into()), "")?;
                self.to_word(b.build_float_ext(element.into_float_value(), float, "")?)
            }
            // The instruction puts its first source in the upper half.
            Conversion::Narrow(to @ (DType::E4m3 | DType::E5m2)) => {
                self.one(&format!("nvvm.ff.to.{to}x2.rn"), &[], &[args[1], args[0]])
            }
            Conversion::Narrow(DType::E2m1) => self.one("nvvm.ff.to.e2m1x2.rn.satfinite", &[], &[args[1], args[0]]),
            Conversion::Narrow(to) => {
                let ty = self.pair_type(to);
                let pair = (0..).zip(args).try_fold(ty.get_poison(), |pair, (half, &wide)| {
                    let narrow = b.build_float_trunc(self.float(wide)?, ty.get_element_type().into_float_type(), "")?;
                    b.build_insert_element(pair, narrow, self.word(half), "")
                })?;
                self.to_word(pair)
            }
            Conversion::E4m3ToF16 => self.one("nvvm.e4m3x2.to.f16x2.rn", &[], args),
            // The intrinsic takes the lowest byte alone. Named like this, any byte is free.
            Conversion::E2m1ToF16(byte) => {
                let text =
                    format!("{{ .reg .b8 b<4>; mov.b32 {{b0, b1, b2, b3}}, $1; cvt.rn.f16x2.e2m1x2 $0, b{byte}; }}");
                Ok(self.assembly(text, 1, 0, args, false)?[0])
            }
        }
    }
}
