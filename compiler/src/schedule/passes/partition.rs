//! Gives each role a body of its own. A loader gets its copies, and the loops and branches that lead to them; the
//! computing role keeps the rest.

use crate::schedule::op::edit_bodies;
use crate::schedule::{Body, Op, Refusal, RoleId, Schedule};

pub(super) fn run(schedule: &mut Schedule) -> Result<(), Refusal> {
    if schedule.roles.len() > 1 {
        let whole = std::mem::take(&mut schedule.body);
        let roles = (0..schedule.roles.len() as u32).map(RoleId);
        schedule.body = vec![Op::Roles(roles.map(|role| share_of(schedule, role, whole.clone())).collect())];
    }
    Ok(())
}

fn share_of(schedule: &Schedule, role: RoleId, mut body: Body) -> Body {
    let computes = role == RoleId::COMPUTE;
    edit_bodies(&mut body, &mut |body| {
        body.retain(|op| match *op {
            Op::Copy(buffer) => schedule[buffer].source.is_some_and(|source| source.role == role),
            Op::Acquire(ring, _) | Op::Commit(ring) => schedule.sources(ring).any(|source| source.role == role),
            // What is inside has been thinned out already.
            _ => computes || op.bodies().into_iter().any(|inner| !inner.is_empty()),
        });
    });
    body
}
