//! Tensor-core instructions.

use bittile_formats::DType;
use inkwell::values::IntValue;

use super::emit::{Built, Emitter, Words, operand_list};
use crate::thread::{Mma, Op};

impl<'c> Emitter<'c, '_> {
    pub(super) fn tensor_core(&self, op: Op, args: &[IntValue<'c>]) -> Built<Words<'c>> {
        // The intrinsics for the fence and the wait take no registers, so LLVM could move a use across them.
        let around_registers = |text: String| self.assembly(text, args.len() as u32, args.len() as u32, args, true);
        match op {
            Op::Mma(mma) => self.mma(mma, args),
            Op::Wgmma { mma, accumulates } => self.wgmma(mma, accumulates, args),
            Op::WgmmaFence(_) => around_registers("wgmma.fence.sync.aligned;".into()),
            Op::WgmmaCommit => self.intrinsic("nvvm.wgmma.commit_group.sync.aligned", &[], &[]),
            Op::WgmmaWait { pending, .. } => around_registers(format!("wgmma.wait_group.sync.aligned {pending};")),
            _ => unreachable!("{op:?} is emitted elsewhere"),
        }
    }

    fn mma(
        &self,
        Mma { shape: [m, n, k], operands: [a, b], scales, .. }: Mma,
        args: &[IntValue<'c>],
    ) -> Built<Words<'c>> {
        let shape = format!("m{m}n{n}k{k}.row.col");
        if let Some((scale, count)) = scales {
            let kind = if a == DType::E2m1 { "mxf4nvf4" } else { "mxf8f6f4" };
            let name = format!("nvvm.mma.block.scale.{shape}.{kind}.scale.{count}x.f32.{a}.{b}.f32.u{scale}");
            return self.intrinsic(&name, &[], args);
        }
        let types = match a {
            DType::F16 => "f32.f32".into(),
            DType::F32 => "tf32".into(),
            DType::E4m3 | DType::E5m2 => format!("f32.{a}.{b}.f32"),
            _ => ptx_type(a),
        };
        self.intrinsic(&format!("nvvm.mma.{shape}.{types}"), &[], args)
    }

    /// A shared-memory descriptor from its halves.
    pub(super) fn descriptor(&self, low: IntValue<'c>, high: IntValue<'c>) -> Built<IntValue<'c>> {
        let wide = self.context.i64_type();
        let [low, high] = [low, high].map(|half| self.builder.build_int_z_extend(half, wide, ""));
        self.builder.build_or(self.builder.build_left_shift(high?, wide.const_int(32, false), "")?, low?, "")
    }

    fn wgmma(
        &self,
        Mma { shape: [m, n, k], operands: [a, b], transposed, .. }: Mma,
        accumulates: bool,
        args: &[IntValue<'c>],
    ) -> Built<Words<'c>> {
        let (fragment, descriptor, earlier) = (&args[..4], self.descriptor(args[4], args[5])?, &args[6..]);
        // Floats take the signs of A and B, and 16-bit ones a flag that B is transposed.
        let (sum_type, options) = match a.bits() {
            16 if transposed[1] => ("f32", ", 1, 1, 1"),
            16 => ("f32", ", 1, 1, 0"),
            _ if a.is_float() => ("f32", ", 1, 1"),
            _ => ("s32", ""),
        };
        let (sums, tied) = (n / 2, earlier.len() as u32);
        let opcode = format!("wgmma.mma_async.sync.aligned.m{m}n{n}k{k}.{sum_type}.{}.{}", ptx_type(a), ptx_type(b));
        let operands = format!("{}, {}, ${}", operand_list(0, sums), operand_list(sums + tied, 4), sums + tied + 4);
        let text = format!("{opcode} {operands}, {}{options};", u8::from(accumulates));
        self.assembly(text, sums, tied, &[earlier, fragment, &[descriptor]].concat(), true)
    }
}

fn ptx_type(dtype: DType) -> String {
    if dtype.is_float() { dtype.to_string() } else { format!("s{}", dtype.bits()) }
}
