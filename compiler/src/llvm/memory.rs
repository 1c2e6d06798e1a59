//! Instructions that move data or order threads.

use bittile_formats::DType;
use inkwell::types::BasicTypeEnum;
use inkwell::values::{BasicValue, BasicValueEnum, IntValue, PointerValue};

use super::emit::{Built, Emitter, GLOBAL, SHARED, Words, operand_list};
use crate::ir::Atomic;
use crate::layout::{LANES, WARPGROUP_WARPS};
use crate::thread::{Global, Op, Shared, Team, Width};

impl<'c> Emitter<'c, '_> {
    pub(super) fn memory(&self, op: Op, args: &[IntValue<'c>]) -> Built<Words<'c>> {
        let call = |name: &str, args: &[IntValue<'c>]| self.intrinsic(&format!("nvvm.{name}"), &[], args);
        match op {
            Op::LoadGlobal(global) if global.guarded => self.guarded_load(global, args),
            Op::LoadGlobal(global) => self.load(self.pointer(args[0], GLOBAL, global.offset)?, global.bytes),
            Op::StoreGlobal(global) if global.guarded => {
                self.write_global("st.global", &vector_type(global.bytes), global, args)
            }
            Op::StoreGlobal(global) => {
                self.store(self.pointer(args[0], GLOBAL, global.offset)?, global.bytes, &args[1..])
            }
            Op::Atomic(op, global, dtype) => {
                let operation = match op {
                    Atomic::Add if dtype == DType::F32 => "add.f32",
                    Atomic::Add => "add.s32",
                    Atomic::Min => "min.s32",
                    Atomic::Max => "max.s32",
                    Atomic::MinUnsigned => "min.u32",
                    Atomic::MaxUnsigned => "max.u32",
                };
                self.write_global("red.relaxed.gpu.global", operation, global, args)
            }
            Op::Assert => self.assembly("@!$0 trap;".into(), 0, 0, &[self.truth(args[0])?], true),
            Op::Prefetch(global) => {
                let (guard, mut args) = (if global.guarded { "@$1 " } else { "" }, args.to_vec());
                if let Some(guard) = args.get_mut(1) {
                    *guard = self.truth(*guard)?;
                }
                self.assembly(format!("{guard}prefetch.global.L2 [$0+{}];", global.offset), 0, 0, &args, true)
            }
            // LLVM 22 drops the ordering and the scope of `atomicrmw`.
            Op::AtomicCount => self.assembly("atom.acq_rel.gpu.global.inc.u32 $0, [$1], $2;".into(), 1, 0, args, true),
            Op::LoadShared(shared) => self.shared("ldmatrix", shared, args),
            Op::StoreShared(shared) => self.shared("stmatrix", shared, args),
            Op::Barrier(None) => call("barrier.cta.sync.aligned.all", &[self.word(0)]),
            Op::Barrier(Some((number, threads))) => {
                call("barrier.cta.sync.aligned.count", &[self.word(number), self.word(threads)])
            }
            Op::Team(op) => self.team_barrier(op),
            Op::SyncWarp => call("bar.warp.sync", &[self.word(u32::MAX)]),
            Op::Elect => Ok(call("elect.sync", &[self.word(u32::MAX)])?.split_off(1)),
            Op::PrefetchMaps => {
                // Only tensor maps are passed as pointers.
                for map in self.function.get_param_iter().filter(|parameter| parameter.is_pointer_value()) {
                    self.call("nvvm.prefetch.tensormap", &[map.get_type()], &[map])?;
                }
                Ok(vec![])
            }
            Op::CopyAsync(global, offset) => self.copy_async(global, offset, args),
            Op::CommitCopies => call("cp.async.commit.group", &[]),
            Op::WaitCopies(pending) => call("cp.async.wait.group", &[self.word(pending)]),
            Op::CopyTensor { parameter, dependent, multicast } => {
                self.copy_tensor(parameter, multicast, self.policy(dependent), args)
            }
            Op::StoreTensor { parameter } => {
                // No cache hint, and the flag for it.
                let [source, col, row, none] = [args[0], args[1], args[2], self.word(0)].map(BasicValueEnum::from);
                let operands = [source, self.parameter(parameter), col, row, none, none];
                self.call("nvvm.cp.async.bulk.tensor.s2g.tile.2d", &[], &operands)
            }
            Op::CommitStores => call("cp.async.bulk.commit.group", &[]),
            Op::WaitStores { only_reads: true } => call("cp.async.bulk.wait.group.read", &[self.word(0)]),
            Op::WaitStores { only_reads: false } => call("cp.async.bulk.wait.group", &[self.word(0)]),
            Op::Keep => self.assembly(String::new(), 0, 0, args, true),
            Op::Cluster(op) => self.cluster(op, args),
            Op::InitBarrier { arrivals } => call("mbarrier.init.shared", &[args[0], self.word(arrivals)]),
            Op::Arrive { bytes: 0 } => call("mbarrier.arrive.shared", args),
            Op::Arrive { bytes } => call("mbarrier.arrive.expect.tx.scope.cta.space.cta", &[args[0], self.word(bytes)]),
            Op::ArriveAfterCopies => call("cp.async.mbarrier.arrive.noinc.shared", args),
            Op::WaitBarrier => self.wait_barrier(args),
            Op::ProxyFence => call("fence.proxy.async.shared_cta", &[]),
            Op::SetRegisters { count, grows } => {
                call(&format!("setmaxnreg.{}.sync.aligned.u32", if grows { "inc" } else { "dec" }), &[self.word(count)])
            }
            // The intrinsic is declared to touch no memory, so loads could move above it.
            Op::WaitForPrevious => self.assembly("griddepcontrol.wait;".into(), 0, 0, &[], true),
            Op::ReleaseNext => call("griddepcontrol.launch.dependents", &[]),
            _ => unreachable!("{op:?} is emitted elsewhere"),
        }
    }

    pub(super) fn pointer(&self, address: IntValue<'c>, space: u16, offset: u32) -> Built<PointerValue<'c>> {
        let base = self.builder.build_int_to_ptr(address, self.context.ptr_type(space.into()), "")?;
        // SAFETY: one index into bytes is well-formed for any pointer, and nothing is dereferenced on the host.
        unsafe { self.builder.build_gep(self.context.i8_type(), base, &[self.word(offset)], "") }
    }

    fn access_type(&self, bytes: u32) -> BasicTypeEnum<'c> {
        match bytes {
            1 => self.context.i8_type().into(),
            2 => self.context.i16_type().into(),
            4 => self.context.i32_type().into(),
            _ => self.context.i32_type().vec_type(bytes / 4).into(),
        }
    }

    /// Each kind has a pair of named barriers, after those of the roles.
    fn team_barrier(&self, op: Team) -> Built<Words<'c>> {
        const THREADS: u32 = LANES * WARPGROUP_WARPS;
        let (kind, first, threads) = match op {
            Team::Meet => ("sync", 4, THREADS),
            Team::Take(section) => ("sync", 6 + 2 * section as u32, 2 * THREADS),
            // That of the other team.
            Team::Give(section) => ("arrive", 7 + 2 * section as u32, 2 * THREADS),
        };
        let thread = self.intrinsic("nvvm.read.ptx.sreg.tid.x", &[], &[])?[0];
        let team = self.builder.build_right_shift(thread, self.word(THREADS.ilog2()), false, "")?;
        let number = self.builder.build_xor(team, self.word(first), "")?;
        self.intrinsic(&format!("nvvm.barrier.cta.{kind}.aligned.count"), &[], &[number, self.word(threads)])
    }

    fn load(&self, pointer: PointerValue<'c>, bytes: u32) -> Built<Words<'c>> {
        let value = self.builder.build_load(self.access_type(bytes), pointer, "")?;
        value
            .as_instruction_value()
            .expect("a load is an instruction")
            .set_alignment(bytes)
            .expect("sizes are powers of two");
        match value {
            BasicValueEnum::VectorValue(vector) => (0..bytes / 4)
                .map(|index| self.to_word(self.builder.build_extract_element(vector, self.word(index), "")?))
                .collect(),
            one => Ok(vec![self.to_word(one)?]),
        }
    }

    fn store(&self, pointer: PointerValue<'c>, bytes: u32, words: &[IntValue<'c>]) -> Built<Words<'c>> {
        let value = match self.access_type(bytes) {
            BasicTypeEnum::VectorType(vector) => {
                let insert =
                    |vector, (index, &word)| self.builder.build_insert_element(vector, word, self.word(index), "");
                (0..).zip(words).try_fold(vector.get_poison(), insert)?.into()
            }
            integer => self.coerce(words[0], integer)?,
        };
        self.builder.build_store(pointer, value)?.set_alignment(bytes).expect("sizes are powers of two");
        Ok(vec![])
    }

    /// LLVM has no predicated access, and a branch around each would keep loads from being issued together.
    fn guarded_load(&self, global: Global, args: &[IntValue<'c>]) -> Built<Words<'c>> {
        let words = global.bytes.div_ceil(4);
        let (ty, results) = (vector_type(global.bytes), operand_list(0, words));
        let text = format!("@${} ld.global.{ty} {results}, [${}+{}];", 2 * words + 1, 2 * words, global.offset);
        let args = [vec![self.word(0); words as usize], vec![args[0], self.truth(args[1])?]].concat();
        self.assembly(text, words, words, &args, true)
    }

    fn write_global(&self, opcode: &str, ty: &str, global: Global, args: &[IntValue<'c>]) -> Built<Words<'c>> {
        let (words, mut args) = (global.bytes.div_ceil(4), args.to_vec());
        let data = if words == 1 { "$1".into() } else { operand_list(1, words) };
        let mut text = format!("{opcode}.{ty} [$0+{}], {data};", global.offset);
        if let Some(guard) = args.get_mut(1 + words as usize) {
            *guard = self.truth(*guard)?;
            text = format!("@${} {text}", 1 + words);
        }
        self.assembly(text, 0, 0, &args, true)
    }

    fn shared(&self, matrix_opcode: &str, shared: Shared, args: &[IntValue<'c>]) -> Built<Words<'c>> {
        let (pointer, words) = (self.pointer(args[0], SHARED, shared.offset)?, &args[1..]);
        match shared.width {
            Width::Bytes(bytes) if words.is_empty() => self.load(pointer, bytes),
            Width::Bytes(bytes) => self.store(pointer, bytes, words),
            Width::Matrices { count, transposed } => {
                let name = format!(
                    "nvvm.{matrix_opcode}.sync.aligned.m8n8.x{count}{}.b16",
                    if transposed { ".trans" } else { "" }
                );
                let args: Vec<BasicValueEnum> =
                    [pointer.into()].into_iter().chain(words.iter().map(|&word| word.into())).collect();
                self.call(&name, &[pointer.get_type().into()], &args)
            }
        }
    }

    /// The cache policy of a copy. Only weights do not depend on the previous kernel.
    fn policy(&self, dependent: bool) -> Option<IntValue<'c>> {
        self.evict_first.filter(|_| !dependent)
    }

    /// A policy has 64 bits, which no word holds.
    pub(super) fn evict_first_policy(&self) -> Built<IntValue<'c>> {
        let signature = self.context.i64_type().fn_type(&[], false);
        let text = "createpolicy.fractional.L2::evict_first.b64 $0, 1.0;".into();
        let code = self.context.create_inline_asm(signature, text, "=l".into(), false, false, None, false);
        let policy = self.builder.build_indirect_call(signature, code, &[], "")?.try_as_basic_value().basic();
        Ok(policy.expect("it returns a value").into_int_value())
    }

    /// A masked copy reads nothing and writes zeros. Only whole 16 bytes may bypass L1. The intrinsics
    /// take no predicate.
    fn copy_async(&self, global: Global, offset: u32, args: &[IntValue<'c>]) -> Built<Words<'c>> {
        let (bytes, cache) = (global.bytes, if global.bytes == 16 { "cg" } else { "ca" });
        let policy = self.policy(global.dependent);
        let hint = if policy.is_some() { ".L2::cache_hint" } else { "" };
        let mut text = format!("cp.async.{cache}.shared.global{hint} [$0+{offset}], [$1+{}], {bytes}", global.offset);
        let mut args = args.to_vec();
        if let Some(guard) = args.get_mut(2) {
            *guard =
                self.builder.build_select(self.truth(*guard)?, self.word(bytes), self.word(0), "")?.into_int_value();
            text += ", $2";
        }
        if let Some(policy) = policy {
            text += &format!(", ${}", args.len());
            args.push(policy);
        }
        if let Some(predicate) = self.predicate {
            text = format!("@${} {text}", args.len());
            args.push(predicate);
        }
        self.assembly(text + ";", 0, 0, &args, true)
    }

    fn copy_tensor(
        &self,
        parameter: u32,
        multicast: bool,
        policy: Option<IntValue<'c>>,
        args: &[IntValue<'c>],
    ) -> Built<Words<'c>> {
        let (args, mask) = args.split_at(args.len() - usize::from(multicast));
        let (addresses, coordinates) = args.split_at(2);
        let as_values = |words: &[IntValue<'c>]| words.iter().map(|&word| word.into()).collect::<Vec<BasicValueEnum>>();
        let none = self.word(0);
        let flags = [multicast, policy.is_some()].map(|is_given| self.word(is_given.into()));
        // On sm_120 a copy to the cluster's memory becomes a call into the driver, which disables `setmaxnreg`.
        let (form, options) = if self.copies_to_block && !multicast {
            ("g2s.cta", vec![policy.unwrap_or(none), flags[1]])
        } else {
            // The multicast mask, the cache policy, a flag for each of the two, and no group of blocks.
            ("g2s", vec![mask.first().copied().unwrap_or(none), policy.unwrap_or(none), flags[0], flags[1], none])
        };
        let operands =
            [as_values(addresses), vec![self.parameter(parameter)], as_values(coordinates), as_values(&options)];
        self.call(&format!("nvvm.cp.async.bulk.tensor.{form}.tile.{}d", coordinates.len()), &[], &operands.concat())
    }

    fn wait_barrier(&self, args: &[IntValue<'c>]) -> Built<Words<'c>> {
        let (again, done) = (self.new_block(), self.new_block());
        self.builder.build_unconditional_branch(again)?;
        self.builder.position_at_end(again);
        let passed = self.intrinsic("nvvm.mbarrier.try.wait.parity.scope.cta.space.cta", &[], args)?[0];
        self.builder.build_conditional_branch(self.truth(passed)?, done, again)?;
        self.builder.position_at_end(done);
        Ok(vec![])
    }
}

fn vector_type(bytes: u32) -> String {
    match bytes {
        ..=4 => format!("u{}", 8 * bytes),
        _ => format!("v{}.u32", bytes / 4),
    }
}
