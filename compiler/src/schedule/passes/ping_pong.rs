//! Gives the trips of the loop over tiles to two teams in turn, so that one multiplies while the other stores.
//!
//! A trip has two *sections*: its loops over K, which read the rings, and the rest, which has the scratch space and
//! writes all results. A team takes each section over from the other, so both keep the order of the trips. The loader's
//! code stays as it is, and a team steps over the slots of a trip that is not its own.

use crate::error::Diagnostic;
use crate::ir::Value;
use crate::schedule::op::edit_bodies;
use crate::schedule::{Body, Op, Refusal, RoleId, Schedule};
use crate::thread::Section;

pub(super) fn run(schedule: &mut Schedule) -> Result<(), Refusal> {
    if !schedule.has_teams {
        return Ok(());
    }
    if let Some(sum) = schedule.sums.first() {
        return Err(refusal(Some(sum.value), "has no sums across a cluster"));
    }
    if schedule.roles.len() == 1 {
        return Err(refusal(None, "needs a loop of products that a loader can follow"));
    }
    // One team reads each slot.
    edit_bodies(&mut schedule.body, &mut |body| {
        for op in body {
            if let Op::InitMbarriers { empty, .. } = op {
                *empty /= 2;
            }
        }
    });
    let mut done = Ok(());
    schedule.edit_roles(|_, role, body| {
        if role == RoleId::COMPUTE {
            done = alternate(body);
            // The first trip has a team before it, and the last one after it.
            let both = |op: fn(Section) -> Op| [Section::Rings, Section::Rest].map(op).to_vec();
            body.insert(0, Op::ByTurn([Vec::new(), both(Op::Give)]));
            body.push(Op::ByTurn([both(Op::Take), Vec::new()]));
        }
    });
    done
}

fn refusal(value: Option<Value>, cause: &str) -> Refusal {
    let help = "let each block loop over its tiles, and in each trip first multiply and then store";
    Refusal { value, diagnostic: Diagnostic::new(format!("ping-pong {cause}")).help(help) }
}

fn has_ring(op: &Op) -> bool {
    op.any(&|op| matches!(op, Op::Using(..)))
}

/// Both teams run what lies outside the loops over tiles, so it must do nothing but lead there.
fn alternate(body: &mut Body) -> Result<(), Refusal> {
    for op in body {
        let multiplies = has_ring(op);
        match op {
            Op::For { of, body: trip, .. } if multiplies => {
                if trip.iter().any(|op| matches!(op, Op::Yield { .. })) {
                    return Err(refusal(Some(*of), "cannot carry values from one tile to the next"));
                }
                let (mut own, other) = (trip.clone(), stepping_over(trip));
                divide(&mut own)?;
                own.push(Op::Give(Section::Rest));
                *trip = vec![Op::ByTurn([own, other]), Op::NextTurn];
            }
            Op::If { branches, .. } => branches.iter_mut().try_for_each(alternate)?,
            Op::Carry { .. } | Op::HoistLoads => {}
            Op::Using(..) => return Err(refusal(None, "needs a loop over tiles around the loop of products")),
            _ => return Err(refusal(first_effect(op), "has no work outside the loop over tiles")),
        }
    }
    Ok(())
}

/// Marks where a trip's sections start, on each of its paths.
fn divide(trip: &mut Body) -> Result<(), Refusal> {
    let first = trip.iter().position(has_ring).unwrap_or(0);
    let end = trip.iter().rposition(has_ring).map_or(0, |last| last + 1);
    let is_one_branch = matches!(trip[first..end], [Op::If { .. }]);
    if let Some(value) = trip[..if is_one_branch { first } else { end }].iter().find_map(first_effect) {
        return Err(refusal(Some(value), "cannot do this before a tile's last product"));
    }
    if is_one_branch {
        return trip[first].bodies_mut().into_iter().try_for_each(divide);
    }
    trip.splice(end..end, [Op::Give(Section::Rings), Op::Take(Section::Rest)]);
    trip.insert(first, Op::Take(Section::Rings));
    Ok(())
}

fn first_effect(op: &Op) -> Option<Value> {
    match *op {
        Op::Run { value, .. } => Some(value),
        _ => op.bodies().into_iter().flatten().find_map(first_effect),
    }
}

/// The loops and branches that lead to each release, which becomes a step.
fn stepping_over(trip: &Body) -> Body {
    let stepping = |op: &Op| match *op {
        Op::Release(ring) => vec![Op::StepOver(ring)],
        Op::Using(_, ref body) => stepping_over(body),
        Op::For { of, ref body, .. } => vec![Op::For { of, entry: Vec::new(), body: stepping_over(body) }],
        Op::If { of, ref branches, .. } => {
            vec![Op::If { of, reads: Vec::new(), branches: branches.each_ref().map(stepping_over) }]
        }
        _ => Vec::new(),
    };
    trip.iter().filter(|op| op.any(&|op| matches!(op, Op::Release(_)))).flat_map(stepping).collect()
}
