//! `tcgen05`. All of it is inline assembly: LLVM's MMA is declared to read no memory, and two equal ones are merged.

use bittile_formats::DType;
use inkwell::values::IntValue;

use super::emit::{Built, Emitter, Words, operand_list};
use crate::thread::{Mma, Tensor};

impl<'c> Emitter<'c, '_> {
    pub(super) fn tensor_memory(&self, op: Tensor, is_paired: bool, args: &[IntValue<'c>]) -> Built<Words<'c>> {
        let group = if is_paired { "cta_group::2" } else { "cta_group::1" };
        let run = |text: String, args: &[IntValue<'c>]| self.assembly(format!("tcgen05.{text};"), 0, 0, args, true);
        match op {
            Tensor::Allocate { columns } => {
                run(format!("alloc.{group}.sync.aligned.shared::cta.b32 [$0], {columns}"), args)?;
                run(format!("relinquish_alloc_permit.{group}.sync.aligned"), &[])
            }
            Tensor::Free { columns } => run(format!("dealloc.{group}.sync.aligned.b32 $0, {columns}"), args),
            Tensor::Load { words, offset } => {
                let (repeats, results) = (words / 4, operand_list(0, words));
                let text = format!("tcgen05.ld.sync.aligned.16x256b.x{repeats}.b32 {results}, [${words}+{offset}];");
                self.assembly(text, words, 0, args, true)
            }
            Tensor::Store { words, offset } => run(
                format!("st.sync.aligned.16x128b.x{}.b32 [$0+{offset}], {}", words / 2, operand_list(1, words)),
                args,
            ),
            Tensor::WaitLoads => run("wait::ld.sync.aligned".into(), args),
            Tensor::WaitStores => run("wait::st.sync.aligned".into(), args),
            Tensor::FenceBefore => run("fence::before_thread_sync".into(), args),
            Tensor::FenceAfter => run("fence::after_thread_sync".into(), args),
            Tensor::CopyScales => {
                run(format!("cp.{group}.32x128b.warpx4 [$0], $1"), &[args[0], self.descriptor(args[1], args[2])?])
            }
            Tensor::Mma { mma, decoded } => {
                let (a, scales) = match args[5..] {
                    [address, ref scales @ ..] if decoded => (address, scales),
                    _ => (self.descriptor(args[5], args[6])?, &args[7..]),
                };
                let common = [args[0], a, self.descriptor(args[3], args[4])?, args[1], self.truth(args[2])?];
                let (a, of_scales) =
                    (if decoded { "[$1]" } else { "$1" }, if scales.is_empty() { "" } else { "[$5], [$6], " });
                run(
                    format!("mma.{group}.kind::{} [$0], {a}, $2, $3, {of_scales}$4", kind(mma)),
                    &[&common, scales].concat(),
                )
            }
            Tensor::Commit { multicast } => {
                let opcode = format!("commit.{group}.mbarrier::arrive::one.shared::cluster");
                if !multicast {
                    return run(format!("{opcode}.b64 [$0]"), args);
                }
                let ranks = self.builder.build_int_truncate(args[1], self.context.i16_type(), "")?;
                run(format!("{opcode}.multicast::cluster.b64 [$0], $1"), &[args[0], ranks])
            }
        }
    }
}

fn kind(Mma { operands: [a, _], scales, .. }: Mma) -> &'static str {
    match (a, scales) {
        (DType::E2m1, Some((DType::E4m3, _))) => "mxf4nvf4.block_scale.block16",
        (DType::E2m1, _) => "mxf4.block_scale.block32",
        (_, Some(_)) => "mxf8f6f4.block_scale.block32",
        (DType::I8, _) => "i8",
        (DType::F16 | DType::Bf16, _) => "f16",
        _ => "f8f6f4",
    }
}
