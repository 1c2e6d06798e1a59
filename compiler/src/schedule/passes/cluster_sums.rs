//! Sets up the mbarriers of sums across a cluster, and lets a sum take the memory of rings that are done with.

use crate::ir::Value;
use crate::schedule::{Body, Op, Refusal, RoleId, Schedule, Space, Threads};

pub(super) fn run(schedule: &mut Schedule) -> Result<(), Refusal> {
    if schedule.sums.is_empty() {
        return Ok(());
    }
    let inits = schedule.sums.iter().map(|sum| Op::InitSum(sum.value)).collect();
    match schedule.body.iter_mut().find(|op| matches!(op, Op::Barrier | Op::ClusterBarrier)) {
        Some(end_of_set_up) => *end_of_set_up = Op::ClusterBarrier,
        None => schedule.body.insert(0, Op::ClusterBarrier),
    }
    schedule.body.insert(0, Op::Only(Threads::Numbered(0), inits));

    let in_memory = |space| matches!(space, Space::Shared | Space::Cluster);
    if schedule.buffers.iter().all(|buffer| buffer.ring.is_some() || !in_memory(buffer.space)) {
        schedule.edit_roles(|schedule, role, body| {
            if role == RoleId::COMPUTE {
                let last = after_all_rings(body);
                schedule.sums.iter_mut().for_each(|sum| sum.over_rings = last.contains(&sum.value));
            }
        });
    }
    Ok(())
}

/// The operations of the tile IR after which no ring is used again.
fn after_all_rings(body: &Body) -> Vec<Value> {
    let mut found = Vec::new();
    for op in body.iter().rev() {
        let has_ring = op.any(&|op| matches!(op, Op::Using(..)));
        match op {
            Op::Run { value, .. } => found.push(*value),
            _ if matches!(op, Op::If { .. }) || !has_ring => {
                found.extend(op.bodies().into_iter().flat_map(after_all_rings));
            }
            _ => {}
        }
        if has_ring {
            break;
        }
    }
    found
}
