//! Per-thread code to PTX, through LLVM's NVPTX back end.

mod arithmetic;
mod cluster;
mod emit;
mod lines;
mod memory;
mod printing;
mod tensor_core;
mod tensor_memory;

use std::sync::Once;

use inkwell::OptimizationLevel;
use inkwell::context::Context;
use inkwell::module::Module;
use inkwell::passes::PassBuilderOptions;
use inkwell::targets::{CodeModel, FileType, InitializationConfig, RelocMode, Target, TargetMachine, TargetTriple};

use crate::Ptx;
use crate::error::{Diagnostic, Result};
use crate::launch::Launch;
use crate::thread::{Conversion, Op, Program, Tensor};

/// The code arrives unrolled, shared and hoisted. LLVM builds SSA and tidies; `ptxas` schedules.
const PASSES: &str = "function(mem2reg,instcombine<no-verify-fixpoint>,simplifycfg,early-cse,adce)";

/// All that LLVM needs of a kernel.
pub(crate) struct Unit<'a> {
    pub program: &'a Program,
    pub launch: &'a Launch,
    pub target: crate::Target,
    pub registers: u32,
    pub blocks: u32,
    pub evict_first: bool,
}

impl Unit<'_> {
    pub fn llvm_ir(&self) -> Result<String> {
        self.with_module(|module, _| {
            module.strip_debug_info();
            Ok(module.print_to_string().to_string())
        })
    }

    pub fn ptx(&self) -> Result<Ptx> {
        self.with_module(|module, machine| {
            let buffer = machine.write_to_memory_buffer(module, FileType::Assembly).map_err(internal)?;
            Ok(lines::separate(String::from_utf8_lossy(buffer.as_slice()).trim_end_matches('\0')))
        })
    }

    fn with_module<R>(&self, finish: impl FnOnce(&Module, &TargetMachine) -> Result<R>) -> Result<R> {
        let (context, machine) = (Context::create(), self.machine()?);
        let module = context.create_module("bittile");
        module.set_triple(&machine.get_triple());
        module.set_data_layout(&machine.get_target_data().get_data_layout());
        emit::function(&context, &module, self).map_err(internal)?;
        module.verify().map_err(internal)?;
        module.run_passes(PASSES, &machine, PassBuilderOptions::create()).map_err(internal)?;
        finish(&module, &machine)
    }

    fn uses(&self, wanted: impl Fn(&Op) -> bool) -> bool {
        self.program.body.iter().any(|statement| statement.count(&wanted) > 0)
    }

    /// For the lowest PTX version, and the widest target, that has the kernel's instructions.
    fn machine(&self) -> Result<TargetMachine> {
        initialise();
        let is_fp8 = |dtype: bittile_formats::DType| dtype.is_float() && dtype.bits() == 8;
        let warpgroups = self.uses(|op| matches!(op, Op::Wgmma { .. } | Op::SetRegisters { .. }));
        let asynchronous = self.uses(|op| matches!(op, Op::WaitBarrier | Op::StoreTensor { .. }));
        let sends = self.uses(|op| matches!(op, Op::Cluster(crate::thread::Cluster::Send { .. })));
        let block_scales = self.uses(|op| matches!(op, Op::Mma(mma) if mma.scales.is_some()));
        let fp8_mma = self.uses(|op| matches!(op, Op::Mma(mma) if is_fp8(mma.operands[0])));
        let fp8_convert = self.uses(|op| match op {
            Op::Convert(Conversion::Narrow(to)) => is_fp8(*to),
            op => *op == Op::Convert(Conversion::E4m3ToF16),
        });
        let tensor_memory = self.uses(|op| matches!(op, Op::Tensor { .. }));
        let tensor_int8 =
            self.uses(|op| matches!(op, Op::Tensor { op: Tensor::Mma { mma, .. }, .. } if !mma.operands[0].is_float()));
        let architecture = self.target.architecture();
        let fp4_convert = self.uses(|op| {
            matches!(op, Op::Convert(Conversion::E2m1ToF16(_) | Conversion::Narrow(bittile_formats::DType::E2m1)))
        });
        // That conversion takes the target of the GPU's fp4 products.
        let tensor_memory = tensor_memory || fp4_convert && architecture.tensor_memory;
        let block_scales = block_scales || fp4_convert && architecture.block_scales;
        let needs =
            [(warpgroups || asynchronous || self.launch.cluster.is_some(), 80), (fp8_convert, 81), (fp8_mma, 84)];
        let needs = needs.into_iter().chain([(self.evict_first, 74), (sends, 81), (tensor_memory, 88)]);
        // The user's instruction may be newer than the target.
        let needs = needs.chain([(self.uses(|op| matches!(op, Op::Inline(_))), 78)]);
        let version = needs.filter(|(used, _)| *used).map(|(_, version)| version).fold(architecture.ptx, u32::max);
        // An `f` target also runs on the later members of its family.
        let suffixes = [(tensor_int8, "a"), (tensor_memory, "f"), (warpgroups || block_scales, "a")];
        let suffix = suffixes.into_iter().find(|(applies, _)| *applies).map_or("", |(_, suffix)| suffix);
        let cpu = format!("sm_{}{suffix}", architecture.capability);

        let triple = TargetTriple::create("nvptx64-nvidia-cuda");
        let (level, features) = (OptimizationLevel::Less, format!("+ptx{version}"));
        Target::from_triple(&triple)
            .map_err(internal)?
            .create_target_machine(&triple, &cpu, &features, level, RelocMode::Default, CodeModel::Default)
            .ok_or_else(|| internal(format!("LLVM has no {cpu}")))
    }
}

fn initialise() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        Target::initialize_nvptx(&InitializationConfig::default());
        // Shared addresses have 32 bits. Strength reduction would trade one multiply-add per copy for a 64-bit
        // counter, which costs two instructions and two registers.
        let options =
            [c"bittile", c"-nvptx-short-ptr", c"-disable-lsr", c"-disable-machine-licm", c"-disable-machine-sink"]
                .map(|option| option.as_ptr());
        // SAFETY: the strings are static and end in NUL, and `Once` keeps other threads out of this LLVM meanwhile.
        unsafe {
            inkwell::llvm_sys::support::LLVMParseCommandLineOptions(
                options.len() as i32,
                options.as_ptr(),
                c"".as_ptr(),
            )
        };
    });
}

fn internal(error: impl std::fmt::Display) -> Diagnostic {
    Diagnostic::new(format!("internal compiler error: {error}"))
}
