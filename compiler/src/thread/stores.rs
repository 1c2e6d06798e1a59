//! Keeps scratch space as it is while TMA stores from it.

use super::{Block, Memory, Op, Statement, Touch};

/// Has every write to scratch space, and the end of the kernel, wait until TMA has read it. Only the thread that
/// started the copies can tell, so the wait is marked as a read, which makes a barrier follow.
pub(crate) fn await_stores(body: &mut Block) {
    if body.iter().any(|statement| statement.count(|op| matches!(op, Op::StoreTensor { .. })) > 0) {
        before_writes(body);
        body.push(Statement::effect(WAIT, 0));
    }
}

const WAIT: Op = Op::WaitStores { only_reads: true };

fn before_writes(block: &mut Block) {
    for mut statement in std::mem::take(block) {
        match &mut statement {
            Statement::Touch(Touch { memory: memory @ Memory::Shared(_), writes: true }, origin) => {
                let read = Touch { memory: memory.clone(), writes: false };
                block.extend([Statement::effect(WAIT, *origin), Statement::Touch(read, *origin)]);
            }
            Statement::If(_, sides) => sides.iter_mut().for_each(before_writes),
            Statement::For { body, .. } => before_writes(body),
            Statement::Do(_) | Statement::Touch(..) => {}
        }
        block.push(statement);
    }
}
