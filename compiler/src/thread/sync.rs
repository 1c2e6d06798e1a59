//! Places what orders memory: barriers between threads of a block, and the wait for the previous kernel.

use super::{Block, Memory, Op, Section, Statement, Team, Touch};

impl Touch {
    fn conflicts_with(&self, other: &Self) -> bool {
        let overlap = match (&self.memory, &other.memory) {
            (Memory::Shared(a), Memory::Shared(b)) => a.start < b.end && b.start < a.end,
            (a, b) => a == b,
        };
        overlap && (self.writes || other.writes)
    }
}

/// Puts `barrier` before every touch that conflicts with one since the last barrier, on any path.
pub(crate) fn place_barriers(block: &mut Block, barrier: Op) {
    separate(block, barrier, &mut Vec::new());
}

fn separate(block: &mut Block, barrier: Op, pending: &mut Vec<Touch>) {
    for mut statement in std::mem::take(block) {
        match &mut statement {
            Statement::Do(instruction) if instruction.op == barrier => pending.clear(),
            Statement::Do(instruction) if instruction.op == Op::Team(Team::Take(Section::Rest)) => pending.clear(),
            Statement::Do(_) => {}
            Statement::Touch(touch, origin) => {
                if pending.iter().any(|earlier| earlier.conflicts_with(touch)) {
                    block.push(Statement::effect(barrier, *origin));
                    pending.clear();
                }
                pending.push(touch.clone());
            }
            Statement::If(_, [yes, no]) => {
                let mut other = pending.clone();
                separate(yes, barrier, pending);
                separate(no, barrier, &mut other);
                merge(pending, other);
            }
            // The second round sees what the first left over. It can only add barriers, so no third is needed.
            Statement::For { body, .. } => {
                for _ in 0..2 {
                    let mut after = pending.clone();
                    separate(body, barrier, &mut after);
                    merge(pending, after);
                }
            }
        }
        block.push(statement);
    }
}

fn merge(pending: &mut Vec<Touch>, more: Vec<Touch>) {
    for touch in more {
        if !pending.contains(&touch) {
            pending.push(touch);
        }
    }
}

/// Makes every path wait for the previous kernel before it touches what that one may use. A wait that is already there
/// marks a good place. With `always`, a path that touches nothing waits before it ends: the next kernel's wait must
/// cover all earlier ones, so some thread of each block has to.
pub(crate) fn place_dependency_wait(block: &mut Block, always: bool) {
    let first = block.iter().position(|statement| statement.count(Op::is_dependent) > 0);
    let Some(first) = first.or(always.then_some(block.len())) else { return };
    let mut rest = block.split_off(first);
    let is_wait = |op: &Op| *op == Op::WaitForPrevious;
    let used_later = rest.iter().skip(1).any(|statement| statement.count(Op::is_dependent) > 0);
    match rest.first_mut() {
        Some(branch @ Statement::If(..)) if branch.count(is_wait) > 0 => {
            let Statement::If(_, branches) = branch else { unreachable!("matched above") };
            branches.iter_mut().for_each(|side| place_dependency_wait(side, always || used_later));
            block.push(rest.remove(0));
        }
        _ => block.extend([Op::WaitForPrevious, Op::ReleaseNext].map(|op| Statement::effect(op, 0))),
    }
    remove(&mut rest, Op::WaitForPrevious);
    block.append(&mut rest);
}

/// Takes `op` out, wherever it is.
pub(crate) fn remove(block: &mut Block, op: Op) {
    block.retain_mut(|statement| {
        match statement {
            Statement::Do(instruction) => return instruction.op != op,
            Statement::If(_, branches) => branches.iter_mut().for_each(|side| remove(side, op)),
            Statement::For { body, .. } => remove(body, op),
            Statement::Touch(..) => {}
        }
        true
    });
}
