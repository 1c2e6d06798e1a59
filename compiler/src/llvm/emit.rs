//! Builds the LLVM function: its signature, its control flow, and the means to call intrinsics and instructions.

use inkwell::attributes::{Attribute, AttributeLoc};
use inkwell::basic_block::BasicBlock;
use inkwell::builder::{Builder, BuilderError};
use inkwell::context::Context;
use inkwell::debug_info::{
    AsDIScope, DIFlags, DIFlagsConstants, DIScope, DWARFEmissionKind, DWARFSourceLanguage, DebugInfoBuilder,
};
use inkwell::intrinsics::Intrinsic;
use inkwell::module::{FlagBehavior, Linkage, Module};
use inkwell::types::{AnyType, BasicMetadataTypeEnum, BasicType, BasicTypeEnum};
use inkwell::values::{
    BasicMetadataValueEnum, BasicValue, BasicValueEnum, CallSiteValue, FunctionValue, IntValue, PointerValue,
};
use inkwell::{AddressSpace, IntPredicate};

use super::Unit;
use crate::launch::Parameter;
use crate::layout::SharedLayout;
use crate::thread::{Block, Instruction, Op, Reg, Statement};

const COPIES_TO_BLOCK_FROM_PTX: u32 = 86;

pub(super) type Built<T> = Result<T, BuilderError>;

/// The 32-bit results of an instruction.
pub(super) type Words<'c> = Vec<IntValue<'c>>;

pub(super) const GLOBAL: u16 = 1;
pub(super) const SHARED: u16 = 3;
const PTX_KERNEL_CONVENTION: u32 = 71;

pub(super) struct Emitter<'c, 'm> {
    pub context: &'c Context,
    pub module: &'m Module<'c>,
    pub builder: Builder<'c>,
    pub function: FunctionValue<'c>,
    /// The condition of the branch whose copies are being emitted in line.
    pub predicate: Option<IntValue<'c>>,
    /// The cache policy of weights, if it is not the usual one.
    pub evict_first: Option<IntValue<'c>>,
    /// Whether TMA can name the block's own shared memory as its destination.
    pub copies_to_block: bool,
    pub texts: &'m [String],
    /// Where the values for `vprintf` lie, if the kernel prints.
    pub printed: Option<PointerValue<'c>>,
    lines: DebugInfoBuilder<'c>,
    scope: DIScope<'c>,
    registers: Vec<Option<IntValue<'c>>>,
    variables: Vec<PointerValue<'c>>,
}

pub(super) fn function<'c>(context: &'c Context, module: &Module<'c>, unit: &Unit) -> Built<()> {
    let function = declare(context, module, unit);
    let (lines, scope) = line_table(context, module, function);
    let builder = context.create_builder();
    builder.position_at_end(context.append_basic_block(function, ""));
    let variables =
        (0..unit.program.variables).map(|_| builder.build_alloca(context.i32_type(), "")).collect::<Built<_>>()?;
    let registers = vec![None; unit.program.registers as usize];
    let mut emitter = Emitter {
        context,
        module,
        builder,
        function,
        predicate: None,
        evict_first: None,
        copies_to_block: unit.target.architecture().ptx >= COPIES_TO_BLOCK_FROM_PTX,
        texts: &unit.program.texts,
        printed: None,
        lines,
        scope,
        registers,
        variables,
    };
    emitter.evict_first = unit.evict_first.then(|| emitter.evict_first_policy()).transpose()?;
    emitter.printed = unit.uses(|op| matches!(op, Op::Print { .. })).then(|| emitter.room_for_values()).transpose()?;
    emitter.block(&unit.program.body)?;
    emitter.builder.build_return(None)?;
    emitter.lines.finalize();
    Ok(())
}

fn declare<'c>(context: &'c Context, module: &Module<'c>, unit: &Unit) -> FunctionValue<'c> {
    let parameter_type = |parameter: &Parameter| -> BasicMetadataTypeEnum {
        match parameter {
            Parameter::Address(_) => context.i64_type().into(),
            Parameter::Scalar(_) => context.i32_type().into(),
            Parameter::TensorMap(_) => context.ptr_type(AddressSpace::default()).into(),
        }
    };
    let types: Vec<_> = unit.launch.parameters.iter().map(parameter_type).collect();
    let function = module.add_function(&unit.launch.entry, context.void_type().fn_type(&types, false), None);
    function.set_call_conventions(PTX_KERNEL_CONVENTION);
    // `setmaxnreg` needs the count at launch to be exact; otherwise the assembler may choose fewer.
    let limit = match unit.uses(|op| matches!(op, Op::SetRegisters { .. })) {
        true => ("nvvm.maxnreg", unit.registers),
        false => ("nvvm.minctasm", unit.blocks),
    };
    for (name, value) in [("nvvm.reqntid", unit.launch.threads), limit] {
        function.add_attribute(AttributeLoc::Function, context.create_string_attribute(name, &value.to_string()));
    }
    if let Some(cluster) = unit.launch.cluster {
        let shape = format!("{},1,1", cluster.iter().product::<u32>());
        function.add_attribute(AttributeLoc::Function, context.create_string_attribute("nvvm.cluster_dim", &shape));
    }
    function.add_attribute(AttributeLoc::Function, flag(context, "convergent", 0));
    for (index, _) in (0..).zip(&unit.launch.parameters).filter(|(_, p)| matches!(p, Parameter::TensorMap(_))) {
        let bytes = context.i8_type().array_type(128).as_any_type_enum();
        let by_value = context.create_type_attribute(Attribute::get_named_enum_kind_id("byval"), bytes);
        for attribute in
            [by_value, flag(context, "align", 64), context.create_string_attribute("nvvm.grid_constant", "")]
        {
            function.add_attribute(AttributeLoc::Param(index), attribute);
        }
    }
    function
}

fn flag(context: &Context, name: &str, value: u64) -> Attribute {
    context.create_enum_attribute(Attribute::get_named_enum_kind_id(name), value)
}

fn line_table<'c>(
    context: &'c Context,
    module: &Module<'c>,
    function: FunctionValue<'c>,
) -> (DebugInfoBuilder<'c>, DIScope<'c>) {
    module.add_basic_value_flag("Debug Info Version", FlagBehavior::Warning, context.i32_type().const_int(3, false));
    let (language, kind) = (DWARFSourceLanguage::C, DWARFEmissionKind::LineTablesOnly);
    let (lines, unit) = module
        .create_debug_info_builder(true, language, "kernel", "", "", true, "", 0, "", kind, 0, false, false, "", "");
    let (file, flags) = (unit.get_file(), DIFlags::ZERO);
    let signature = lines.create_subroutine_type(file, None, &[], flags);
    let subprogram = lines.create_function(
        file.as_debug_info_scope(),
        "kernel",
        None,
        file,
        0,
        signature,
        false,
        true,
        0,
        flags,
        true,
    );
    function.set_subprogram(subprogram);
    (lines, subprogram.as_debug_info_scope())
}

impl<'c> Emitter<'c, '_> {
    fn block(&mut self, block: &Block) -> Built<()> {
        block.iter().try_for_each(|statement| match statement {
            Statement::Do(instruction) => self.instruction(instruction),
            Statement::If(condition, [yes, no]) if no.is_empty() && yes.iter().all(Statement::only_copies) => {
                self.predicated(*condition, yes)
            }
            Statement::If(condition, branches) => self.branch(*condition, branches),
            // What is left of a loop whose work other roles do.
            Statement::For { .. } if statement.count(|op| !matches!(op, Op::Get(_))) == 0 => Ok(()),
            Statement::For { index, bounds, limit, body } => self.for_loop(*index, *bounds, *limit, body),
            Statement::Touch(..) => Ok(()),
        })
    }

    fn value(&self, register: Reg) -> IntValue<'c> {
        self.registers[register.0 as usize].expect("a register is defined before it is used")
    }

    pub fn new_block(&self) -> BasicBlock<'c> {
        self.context.append_basic_block(self.function, "")
    }

    /// Without a branch around them, the assembler can spread copies among the products.
    fn predicated(&mut self, condition: Reg, block: &Block) -> Built<()> {
        let (outer, own) = (self.predicate, self.truth(self.value(condition))?);
        self.predicate = Some(outer.map_or(Ok(own), |outer| self.builder.build_and(outer, own, ""))?);
        self.block(block)?;
        self.predicate = outer;
        Ok(())
    }

    fn branch(&mut self, condition: Reg, branches: &[Block; 2]) -> Built<()> {
        let [yes, no, after] = [(); 3].map(|()| self.new_block());
        self.builder.build_conditional_branch(self.truth(self.value(condition))?, yes, no)?;
        for (start, block) in [yes, no].into_iter().zip(branches) {
            self.builder.position_at_end(start);
            self.block(block)?;
            self.builder.build_unconditional_branch(after)?;
        }
        self.builder.position_at_end(after);
        Ok(())
    }

    fn for_loop(&mut self, index: Reg, bounds: [Reg; 3], limit: Option<Reg>, body: &Block) -> Built<()> {
        let ([start, end, step], [head, after]) =
            (bounds.map(|bound| self.value(bound)), [(); 2].map(|()| self.new_block()));
        let enter_if_below = |this: &Self, index: IntValue<'c>, bound: IntValue<'c>| {
            let below = this.builder.build_int_compare(IntPredicate::SLT, index, bound, "")?;
            let branch = this.builder.build_conditional_branch(below, head, after)?;
            Built::Ok(branch.get_parent().expect("a new branch ends a block"))
        };
        let before = enter_if_below(self, start, end)?;
        self.builder.position_at_end(head);
        let phi = self.builder.build_phi(self.context.i32_type(), "")?;
        self.registers[index.0 as usize] = Some(phi.as_basic_value().into_int_value());
        self.block(body)?;
        let next = self.builder.build_int_add(self.value(index), step, "")?;
        let last = match limit {
            Some(limit) => enter_if_below(self, self.value(index), self.value(limit))?,
            None => enter_if_below(self, next, end)?,
        };
        phi.add_incoming(&[(&start, before), (&next, last)]);
        self.builder.position_at_end(after);
        Ok(())
    }

    fn instruction(&mut self, instruction: &Instruction) -> Built<()> {
        let location = self.lines.create_debug_location(self.context, instruction.origin + 1, 0, self.scope, None);
        self.builder.set_current_debug_location(location);
        let args: Words = instruction.args.iter().map(|&arg| self.value(arg)).collect();
        let results = match instruction.op {
            Op::Constant(bits) => vec![self.word(bits)],
            Op::ThreadId => self.intrinsic("nvvm.read.ptx.sreg.tid.x", &[], &[])?,
            Op::BlockId(axis) => {
                self.intrinsic(&format!("nvvm.read.ptx.sreg.ctaid.{}", ["x", "y", "z"][axis as usize]), &[], &[])?
            }
            Op::Parameter(index) => vec![self.parameter(index).into_int_value()],
            Op::SharedBase => vec![self.builder.build_ptr_to_int(self.shared_base(), self.context.i32_type(), "")?],
            Op::Pin => args,
            Op::Print { format, floats } => self.print(format, floats, &args).map(|()| vec![])?,
            Op::Fail { texts, line } => self.fail(texts, line).map(|()| vec![])?,
            Op::Get(variable) => {
                vec![
                    self.builder
                        .build_load(self.context.i32_type(), self.variables[variable.0 as usize], "")?
                        .into_int_value(),
                ]
            }
            Op::Set(variable) => {
                self.builder.build_store(self.variables[variable.0 as usize], args[0]).map(|_| vec![])?
            }
            Op::Mma(_) | Op::Wgmma { .. } | Op::WgmmaFence(_) | Op::WgmmaCommit | Op::WgmmaWait { .. } => {
                self.tensor_core(instruction.op, &args)?
            }
            Op::Tensor { op, is_paired } => self.tensor_memory(op, is_paired, &args)?,
            op => match self.arithmetic(op, &args)? {
                Some(result) => vec![result],
                None => self.memory(op, &args)?,
            },
        };
        let first = instruction.first_result.0 as usize;
        for (register, result) in
            self.registers[first..].iter_mut().zip(results).take(instruction.op.results() as usize)
        {
            *register = Some(result);
        }
        Ok(())
    }

    pub fn parameter(&self, index: u32) -> BasicValueEnum<'c> {
        self.function.get_nth_param(index).expect("the entry has every parameter that the code uses")
    }

    fn shared_base(&self) -> PointerValue<'c> {
        let global = self.module.get_global("shared").unwrap_or_else(|| {
            let global = self.module.add_global(self.context.i8_type().array_type(0), Some(SHARED.into()), "shared");
            global.set_linkage(Linkage::External);
            global.set_alignment(SharedLayout::ALIGN);
            global
        });
        global.as_pointer_value()
    }

    pub fn word(&self, bits: u32) -> IntValue<'c> {
        self.context.i32_type().const_int(bits.into(), false)
    }

    pub fn truth(&self, word: IntValue<'c>) -> Built<IntValue<'c>> {
        self.builder.build_int_compare(IntPredicate::NE, word, self.word(0), "")
    }

    /// Any value of up to 32 bits as a word.
    pub fn to_word(&self, value: impl BasicValue<'c>) -> Built<IntValue<'c>> {
        match value.as_basic_value_enum() {
            BasicValueEnum::IntValue(value) => {
                self.builder.build_int_z_extend_or_bit_cast(value, self.context.i32_type(), "")
            }
            other => Ok(self.builder.build_bit_cast(other, self.context.i32_type(), "")?.into_int_value()),
        }
    }

    /// An integer as a value of type `wanted`: a pointer, a narrower or wider integer, or the same bits.
    pub fn coerce(&self, value: IntValue<'c>, wanted: BasicTypeEnum<'c>) -> Built<BasicValueEnum<'c>> {
        match wanted {
            BasicTypeEnum::PointerType(pointer) => Ok(self.builder.build_int_to_ptr(value, pointer, "")?.into()),
            BasicTypeEnum::IntType(integer) => {
                Ok(self.builder.build_int_cast_sign_flag(value, integer, false, "")?.into())
            }
            _ => self.builder.build_bit_cast(value, wanted, ""),
        }
    }

    /// Calls `llvm.<name>`. Integer arguments are turned into the types that it takes, and its results into words.
    pub fn call(&self, name: &str, overloads: &[BasicTypeEnum<'c>], args: &[BasicValueEnum<'c>]) -> Built<Words<'c>> {
        let declaration =
            Intrinsic::find(&format!("llvm.{name}")).and_then(|found| found.get_declaration(self.module, overloads));
        let declaration = declaration.unwrap_or_else(|| panic!("LLVM 22 has llvm.{name}"));
        let coerced = args.iter().zip(declaration.get_param_iter()).map(|(&arg, parameter)| match arg {
            BasicValueEnum::IntValue(arg) => self.coerce(arg, parameter.get_type()).map(Into::into),
            other => Ok(other.into()),
        });
        let call =
            self.builder.build_call(declaration, &coerced.collect::<Built<Vec<BasicMetadataValueEnum>>>()?, "")?;
        // LLVM does not know that these need the whole warp, and could move one into a branch.
        if name.starts_with("nvvm.mma") {
            call.add_attribute(AttributeLoc::Function, flag(self.context, "convergent", 0));
        }
        self.results(call)
    }

    pub fn intrinsic(&self, name: &str, overloads: &[BasicTypeEnum<'c>], args: &[IntValue<'c>]) -> Built<Words<'c>> {
        self.call(name, overloads, &args.iter().map(|&arg| arg.into()).collect::<Vec<_>>())
    }

    /// One instruction that has no intrinsic in the form needed. Operands count from the `outputs`; the first `tied`
    /// arguments are the outputs' old values. With `ordered` it keeps its place among memory accesses.
    pub fn assembly(
        &self,
        text: String,
        outputs: u32,
        tied: u32,
        args: &[IntValue<'c>],
        ordered: bool,
    ) -> Built<Words<'c>> {
        let class = |(index, arg): (u32, &IntValue)| match arg.get_type().get_bit_width() {
            _ if index < tied => index.to_string(),
            1 => "b".into(),
            16 => "h".into(),
            32 => "r".into(),
            _ => "l".into(),
        };
        let constraints = (0..outputs).map(|_| "=r".to_string()).chain((0..).zip(args).map(class));
        let constraints: Vec<String> = constraints.chain(ordered.then(|| "~{memory}".into())).collect();
        let (word, inputs) =
            (self.context.i32_type(), args.iter().map(|arg| arg.get_type().into()).collect::<Vec<_>>());
        let signature = match outputs {
            0 => self.context.void_type().fn_type(&inputs, false),
            1 => word.fn_type(&inputs, false),
            _ => self
                .context
                .struct_type(&vec![word.as_basic_type_enum(); outputs as usize], false)
                .fn_type(&inputs, false),
        };
        let code = self.context.create_inline_asm(signature, text, constraints.join(","), ordered, false, None, false);
        let call = self.builder.build_indirect_call(
            signature,
            code,
            &args.iter().map(|&arg| arg.into()).collect::<Vec<_>>(),
            "",
        )?;
        let traits: &[&str] = if ordered { &["nounwind", "convergent"] } else { &["nounwind", "willreturn", "memory"] };
        traits.iter().for_each(|name| call.add_attribute(AttributeLoc::Function, flag(self.context, name, 0)));
        self.results(call)
    }

    fn results(&self, call: CallSiteValue<'c>) -> Built<Words<'c>> {
        match call.try_as_basic_value().basic() {
            None => Ok(vec![]),
            Some(BasicValueEnum::StructValue(all)) => (0..all.get_type().count_fields())
                .map(|index| self.to_word(self.builder.build_extract_value(all, index, "")?))
                .collect(),
            // An mbarrier's state, which nothing reads.
            Some(BasicValueEnum::IntValue(wide)) if wide.get_type().get_bit_width() == 64 => Ok(vec![]),
            Some(one) => Ok(vec![self.to_word(one)?]),
        }
    }
}

/// `{$first, ...}` for `count` operands of an instruction.
pub(super) fn operand_list(first: u32, count: u32) -> String {
    let operands: Vec<String> = (first..first + count).map(|index| format!("${index}")).collect();
    format!("{{{}}}", operands.join(", "))
}
