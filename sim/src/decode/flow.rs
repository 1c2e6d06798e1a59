//! Control-flow instructions, and the two analyses that need a whole kernel.

use rustc_hash::FxHashSet;

use super::operands::Decoder;
use super::types::{B32, Refusal};
use crate::program::{Instr, Op};
use crate::ptx::{PRINT, Space};

pub fn control(d: &mut Decoder) -> Result<Op, Refusal> {
    d.has("uni");
    Ok(match d.opcode {
        "bra" => {
            let label = d.name()?;
            Op::Branch(d.symbols.label(label)?)
        }
        "brx" => {
            d.need("idx")?;
            let (index, table) = (d.word()?, d.name()?);
            Op::BranchIndexed(index, d.symbols.branch_targets(table)?)
        }
        "nanosleep" => {
            d.need("u32")?;
            d.source(B32)?;
            Op::Nothing
        }
        "ret" | "exit" => Op::Exit,
        _ => Op::Trap,
    })
}

/// The operands are the call's `.param` variables, with the result first. That of `vprintf` is never written.
pub fn driver_call(d: &mut Decoder) -> Result<Op, Refusal> {
    let mut places = Vec::new();
    while d.more() {
        places.push(d.address(Space::Param)?.offset);
    }
    match (d.opcode == PRINT, &places[..]) {
        (true, &[_, format, values]) => Ok(Op::Print { format, values }),
        (false, &[message, file, line, _, _]) => Ok(Op::Fail { message, file, line }),
        _ => Err("the results and parameters are not those that the driver declares".into()),
    }
}

/// Ranks instructions in reverse postorder, so that a join comes after every path to it wherever it lies in the text.
pub fn rank(code: &mut [Instr]) {
    let mut visited = vec![false; code.len()];
    let (mut stack, mut next_rank) = (vec![(0, false)], code.len() as u32);
    while let Some((pc, finished)) = stack.pop() {
        if finished {
            next_rank -= 1;
            code[pc].rank = next_rank;
        } else if !std::mem::replace(&mut visited[pc], true) {
            stack.push((pc, true));
            let (targets, continues) = match &code[pc].op {
                Op::Branch(target) => (std::slice::from_ref(target), false),
                Op::BranchIndexed(_, targets) => (targets.as_slice(), false),
                Op::Exit | Op::Trap | Op::Fail { .. } => (&[][..], false),
                _ => (&[][..], true),
            };
            if continues || code[pc].guard.is_some() {
                stack.push((pc + 1, false));
            }
            stack.extend(targets.iter().map(|&target| (target as usize, false)));
        }
    }
}

/// Lists those registers of each instruction that a `wgmma` uses, or that a `mov` links to such a one.
pub fn watch_wgmma_registers(code: &mut [Instr]) {
    let mut watched = FxHashSet::default();
    for instr in code.iter() {
        if let Op::Wgmma(wgmma) = &instr.op {
            watched.extend(wgmma.d.iter().chain(&wgmma.a_registers).map(|reg| reg[0]));
        }
    }
    let mut known = 0;
    while known != watched.len() {
        known = watched.len();
        for (to, from) in code.iter().filter_map(|instr| instr.copy) {
            if watched.contains(&to) || watched.contains(&from) {
                watched.extend([to, from]);
            }
        }
    }
    for instr in code.iter_mut().filter(|instr| !matches!(instr.op, Op::Wgmma(_))) {
        instr.watched = instr.registers.iter().copied().filter(|(slot, _)| watched.contains(slot)).collect();
    }
}
