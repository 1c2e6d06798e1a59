//! Turns a kernel's syntax tree into a [`Program`]. Each instruction family has a file; an instruction that none of them
//! knows, or that the target lacks, is an error with its line.

mod bits;
mod compare;
mod compute;
mod convert;
mod copy;
mod float;
mod flow;
mod integer;
mod launch_control;
mod memory;
mod operands;
mod symbols;
mod sync;
mod tcgen05;
mod tensor;
mod types;
mod video;

use std::collections::hash_map::Entry;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::program::{Instr, Meeting, Op, Param, Program, SHARED_START};
use crate::ptx::{FAIL, Instruction, Kernel, Operand, PRINT, Source, Space, Statement, Variable, check_available};
use crate::{Error, Result};
use operands::Decoder;
use symbols::{Labels, Symbols, element_type};
use types::Refusal;

fn at<T>(line: u32, result: Result<T, Refusal>) -> Result<T> {
    result.map_err(|message| Error::Parse { line, message })
}

/// Decodes one kernel of `source`, and lays out its parameters.
pub fn decode<'a>(source: &'a Source<'a>, kernel: &'a Kernel<'a>) -> Result<(Program, Vec<Param>)> {
    let mut symbols = Symbols::new();
    symbols.program.target = source.target.name;
    let mut addresses = place_variables(&mut symbols, source, kernel)?.into_iter();
    symbols.open(Labels::default());
    let mut params = Vec::new();
    for param in &kernel.params {
        let (offset, size) = at(param.line, symbols.place(param))?;
        at(param.line, symbols.bind(param, offset))?;
        params.push(Param { name: param.name.into(), offset: offset as usize, size: size as usize });
    }
    let mut labels = collect_labels(kernel)?.into_iter();
    let (mut code, mut available) = (Vec::new(), FxHashSet::default());
    for &(line, ref statement) in &kernel.body {
        match statement {
            Statement::Open => symbols.open(labels.next().unwrap_or_default()),
            Statement::Close => symbols.close(),
            Statement::Label(_) | Statement::BranchTargets(..) | Statement::Call(_) => {}
            Statement::Aliases(aliases) => at(line, symbols.alias(aliases))?,
            Statement::Registers { type_name, name, count } => {
                at(line, symbols.declare_registers(type_name, name, *count))?;
            }
            Statement::Variable(variable) => at(line, symbols.bind(variable, addresses.next().unwrap_or_default()))?,
            Statement::Instruction(text) => {
                code.push(at(line, instruction(&mut symbols, text, line))?);
                if available.insert(&text.words) {
                    at(line, check_available(&text.words, source.target, source.version))?;
                }
            }
        }
    }
    // Running off the end of the body returns.
    let end = kernel.body.last().map_or(kernel.line, |last| last.0);
    code.push(bare(Op::Exit, end, "control", "ret".into()));
    flow::rank(&mut code);
    let has_bulk_loads = code.iter().any(|instr| matches!(&instr.op, Op::Bulk(bulk) if bulk.mbarrier.is_some()));
    flow::watch_wgmma_registers(&mut code);
    let tensor_columns = tcgen05::largest_allocation(&code, &symbols.program.presets);
    Ok((Program { code, has_bulk_loads, tensor_columns, bounds: kernel.bounds, ..symbols.program }, params))
}

/// Places the module's variables that the kernel names, then its own, whose addresses are returned in order.
fn place_variables<'a>(symbols: &mut Symbols<'a>, source: &'a Source<'a>, kernel: &'a Kernel<'a>) -> Result<Vec<u64>> {
    let (mut named, mut own) = (FxHashSet::default(), Vec::new());
    for (_, statement) in &kernel.body {
        match statement {
            Statement::Instruction(text) => text.operands.iter().for_each(|operand| names_in(operand, &mut named)),
            Statement::Variable(variable) => own.push(variable),
            _ => {}
        }
    }
    let is_dynamic = |variable: &&Variable| variable.space == Space::Shared && variable.elements.is_none();
    let (dynamic, fixed): (Vec<_>, Vec<_>) =
        source.variables.iter().filter(|variable| named.contains(variable.name)).partition(is_dynamic);
    for variable in fixed {
        let (address, _) = at(variable.line, symbols.place(variable))?;
        at(variable.line, symbols.bind(variable, address))?;
    }
    // A function that is inlined twice still has each variable once, which its place in the text identifies.
    let (mut placed, mut addresses) = (FxHashMap::default(), Vec::new());
    for variable in own {
        addresses.push(match placed.entry(variable.name.as_ptr()) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(new) => *new.insert(at(variable.line, symbols.place(variable))?.0),
        });
    }
    let mut start = u64::from(SHARED_START + symbols.program.static_shared_bytes);
    for variable in &dynamic {
        start = start.next_multiple_of(at(variable.line, element_type(variable))?.1);
    }
    symbols.program.dynamic_shared_start = start as u32;
    dynamic.iter().try_for_each(|variable| at(variable.line, symbols.bind(variable, start)))?;
    Ok(addresses)
}

fn names_in<'a>(operand: &Operand<'a>, names: &mut FxHashSet<&'a str>) {
    match operand {
        Operand::Name(name, _) => drop(names.insert(name)),
        Operand::Address(base, _) => names_in(base, names),
        Operand::Vector(items) => items.iter().for_each(|item| names_in(item, names)),
        _ => {}
    }
}

/// The labels of each scope, in the order in which the scopes open.
fn collect_labels<'a>(kernel: &'a Kernel<'a>) -> Result<Vec<Labels<'a>>> {
    let (mut scopes, mut open, mut pc) = (Vec::<Labels>::new(), Vec::new(), 0);
    for (line, statement) in &kernel.body {
        let current = open.last().copied().unwrap_or(0);
        match statement {
            Statement::Open => {
                open.push(scopes.len());
                scopes.push(Labels::default());
            }
            Statement::Close => drop(open.pop()),
            Statement::Label(name) if scopes[current].places.insert(name, pc).is_some() => {
                return at(*line, Err(format!("the label `{name}` is defined twice")));
            }
            Statement::BranchTargets(name, labels) => drop(scopes[current].tables.insert(name, labels)),
            Statement::Instruction(_) => pc += 1,
            _ => {}
        }
    }
    Ok(scopes)
}

fn bare(op: Op, line: u32, class: &'static str, mnemonic: String) -> Instr {
    Instr {
        op,
        guard: None,
        meeting: Meeting::None,
        line,
        rank: 0,
        registers: Vec::new(),
        watched: Vec::new(),
        copy: None,
        class,
        mnemonic,
    }
}

fn instruction<'a>(symbols: &mut Symbols<'a>, text: &'a Instruction<'a>, line: u32) -> Result<Instr, Refusal> {
    let mnemonic = text.words.join(".");
    let (opcode, modifiers) = (text.words[0], text.words[1..].to_vec());
    let reaches_peers = modifiers.contains(&"shared::cluster");
    let mut decoder = Decoder {
        symbols,
        opcode,
        modifiers,
        operands: &text.operands,
        reaches_peers,
        meeting: Meeting::None,
        copy: None,
    };
    let Some((class, family)) = family(&decoder) else {
        return Err(format!("the instruction `{mnemonic}` is unknown or not simulated"));
    };
    let guard = text.guard.as_ref().map(|guard| decoder.predicate_of(guard)).transpose()?;
    let op = family(&mut decoder).and_then(|op| decoder.finish().map(|()| op));
    let op = op.map_err(|why| format!("in `{mnemonic}`, {why}"))?;
    let (meeting, copy, registers) = (decoder.meeting, decoder.copy, std::mem::take(&mut decoder.symbols.mentions));
    Ok(Instr { guard, meeting, copy, registers, ..bare(op, line, class, mnemonic) })
}

type Family = fn(&mut Decoder) -> Result<Op, Refusal>;

/// An instruction's class in the profile, and its decoder.
fn family(decoder: &Decoder) -> Option<(&'static str, Family)> {
    let named = |prefix: &str| decoder.modifiers.iter().any(|word| word.starts_with(prefix));
    let memory_class = ["global", "shared"].into_iter().find(|space| named(space)).unwrap_or("memory");
    Some(match decoder.opcode {
        "add" | "sub" | "mul" | "mad" | "fma" | "div" if decoder.is_float() => ("float", float::arithmetic),
        "min" | "max" if decoder.is_float() => ("float", float::min_max),
        "abs" | "neg" | "copysign" if decoder.is_float() => ("float", float::sign),
        "rcp" | "sqrt" | "rsqrt" | "sin" | "cos" | "lg2" | "ex2" | "tanh" => ("float", float::function),
        "testp" => ("float", compare::test),
        "setp" | "set" => (if decoder.is_float() { "float" } else { "integer" }, compare::set),
        "selp" | "slct" => ("move", compare::select),
        "addc" | "subc" | "madc" => ("integer", integer::with_carry),
        "add" | "sub" | "mad" if named("cc") => ("integer", integer::with_carry),
        "mul" | "mad" | "mul24" | "mad24" => ("integer", integer::multiply),
        "add" | "sub" | "div" | "rem" | "min" | "max" | "abs" | "neg" | "sad" => ("integer", integer::arithmetic),
        "dp4a" | "dp2a" => ("integer", integer::dot),
        "and" | "or" | "xor" | "not" | "cnot" => ("integer", bits::logic),
        "lop3" => ("integer", bits::lookup),
        "shl" | "shr" => ("integer", bits::shift),
        "shf" => ("integer", bits::funnel_shift),
        "prmt" => ("integer", bits::permute),
        "bfe" | "bfi" | "bmsk" | "szext" => ("integer", bits::field),
        "popc" | "clz" | "brev" | "bfind" => ("integer", bits::scan),
        "vadd2" | "vsub2" | "vavrg2" | "vabsdiff2" | "vmin2" | "vmax2" | "vset2" => ("integer", video::simd),
        "vadd4" | "vsub4" | "vavrg4" | "vabsdiff4" | "vmin4" | "vmax4" | "vset4" => ("integer", video::simd),
        "fns" => ("integer", bits::nth_set),
        "mov" => ("move", bits::mov),
        "cvt" => ("convert", convert::convert),
        "cvta" | "isspacep" | "mapa" | "getctarank" => ("move", memory::address),
        "st" | "red" if named("async") => ("shared", memory::store_async),
        "st" if named("bulk") => ("shared", memory::zero),
        "ld" | "ldu" | "st" => (memory_class, memory::transfer),
        "atom" | "red" => (memory_class, memory::atomic),
        "ldmatrix" | "stmatrix" => ("shared", memory::matrices),
        "prefetch" | "prefetchu" | "createpolicy" | "applypriority" | "discard" => ("memory", memory::hint),
        "cp" => ("async_copy", copy::copy),
        "tensormap" => ("memory", copy::tensor_map),
        "bra" | "brx" | "ret" | "exit" | "trap" | "brkpt" | "nanosleep" => ("control", flow::control),
        PRINT | FAIL => ("control", flow::driver_call),
        "setmaxnreg" => ("control", sync::set_max_registers),
        "shfl" | "vote" | "redux" | "match" | "elect" | "activemask" | "movmatrix" => ("warp", sync::collective),
        "bar" | "barrier" => ("sync", sync::barrier),
        "fence" | "membar" => ("sync", sync::fence),
        "mbarrier" => ("sync", sync::mbarrier),
        "griddepcontrol" => ("sync", sync::grid_dependency),
        "mma" => ("mma", tensor::mma),
        "wgmma" if named("mma_async") => ("mma", tensor::wgmma),
        "wgmma" => ("sync", tensor::wgmma_sync),
        "tcgen05" => match decoder.modifiers.first().copied() {
            Some("mma") => ("mma", tcgen05::tcgen05),
            Some("ld" | "st" | "cp" | "shift") => ("tensor_memory", tcgen05::tcgen05),
            _ => ("sync", tcgen05::tcgen05),
        },
        "clusterlaunchcontrol" => ("control", launch_control::launch_control),
        _ => return None,
    })
}
