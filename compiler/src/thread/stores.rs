//! Keeps scratch space as it is while TMA stores from it.

use super::{Block, Memory, Op, Section, Statement, Team, Touch};

const WAIT: Op = Op::WaitStores { only_reads: true };

/// Has the next write to scratch space, and the end of the kernel, wait until TMA has read it. Only the thread that
/// started the copies can tell, so the wait is marked as a read, which makes a barrier follow.
pub(crate) fn await_stores(body: &mut Block) {
    if body.iter().any(|statement| statement.count(|op| matches!(op, Op::StoreTensor { .. })) > 0) {
        before_the_other_team(body);
    }
    if before_writes(body, false) {
        body.push(Statement::effect(WAIT, 0));
    }
}

/// That team cannot wait for this one's copies, and may store to the same place.
fn before_the_other_team(block: &mut Block) {
    for mut statement in std::mem::take(block) {
        match &mut statement {
            Statement::Do(one) if one.op == Op::Team(Team::Give(Section::Rest)) => {
                block.push(Statement::effect(Op::WaitStores { only_reads: false }, one.origin));
            }
            Statement::If(_, sides) => sides.iter_mut().for_each(before_the_other_team),
            Statement::For { body, .. } => before_the_other_team(body),
            Statement::Do(_) | Statement::Touch(..) => {}
        }
        block.push(statement);
    }
}

/// Takes whether a store may be in flight before `block`, and gives whether one may be after it.
fn before_writes(block: &mut Block, mut in_flight: bool) -> bool {
    for mut statement in std::mem::take(block) {
        let stores = statement.count(|op| matches!(op, Op::StoreTensor { .. })) > 0;
        match &mut statement {
            Statement::Touch(Touch { memory: memory @ Memory::Shared(_), writes: true }, origin) if in_flight => {
                let read = Touch { memory: memory.clone(), writes: false };
                block.extend([Statement::effect(WAIT, *origin), Statement::Touch(read, *origin)]);
                in_flight = false;
            }
            Statement::If(_, [yes, no]) => in_flight = before_writes(yes, in_flight) | before_writes(no, in_flight),
            // A trip may follow another, and there may be none.
            Statement::For { body, .. } => in_flight |= before_writes(body, in_flight || stores),
            Statement::Do(_) | Statement::Touch(..) => in_flight |= stores,
        }
        block.push(statement);
    }
    in_flight
}
