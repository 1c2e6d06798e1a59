//! Takes tensor memory before the roles use it, and gives it back after the last sums are out.
//!
//! The previous kernel may still hold the columns, so the loaders do not wait for them.

use crate::schedule::TensorOp::*;
use crate::schedule::{Body, Op, Refusal, RoleId, Schedule};

pub(super) fn run(schedule: &mut Schedule) -> Result<(), Refusal> {
    let Some(issuer) = schedule.issuer() else { return Ok(()) };
    let is_paired = schedule.meeting().is_some();
    let mut rewinds = Body::new();
    for op in std::mem::take(&mut schedule.body) {
        match op {
            Op::Rewind(ring) if schedule.is_in_tensor_memory(ring) => rewinds.push(op),
            Op::Barrier if is_paired => schedule.body.push(Op::ClusterBarrier),
            _ => schedule.body.push(op),
        }
    }
    schedule.edit_roles(|schedule, role, body| {
        let mut start = Body::new();
        if role == RoleId::COMPUTE {
            start.extend([Allocate, FenceBefore].map(Op::Tensor));
            // Every store and every MMA has led to sums that this role has waited for.
            let together = if is_paired { Op::Tensor(MeetPeer) } else { Op::Barrier };
            body.extend([together, Op::Tensor(FenceAfter), Op::Tensor(Free)]);
        } else if role < issuer {
            return;
        }
        start.extend([Locate, FenceAfter].map(Op::Tensor).into_iter().chain(rewinds.iter().cloned()));
        // The next kernel starts from here, and so cannot take the columns that this one waits for.
        start.extend((role == issuer && schedule.starts_early).then_some(Op::WaitForPrevious));
        body.splice(..0, start);
    });
    Ok(())
}
