//! Finds the loops with loads that are copied ahead, through shared memory.

use super::spans::Span;
use super::staging::{self, Staging};
use crate::error::{Diagnostic, Result};
use crate::ir::{Kernel, Op, Pipelining, RegionId, Value};

/// A loop with loads to stage.
pub(super) struct DotLoop {
    pub owner: Value,
    /// The loops and branches around the body, its own loop included.
    around: Vec<Value>,
    pub dots: Vec<Value>,
    pub loads: Vec<Value>,
    /// How many of those, from the first, dots multiply.
    pub factors: usize,
    /// The loads that position them, each with its lead.
    pub indices: Vec<(Value, u32)>,
}

/// Those whose dots are fed by loads.
pub(super) fn find(kernel: &Kernel) -> Vec<DotLoop> {
    find_all(kernel).0
}

/// Those, and the others.
pub(super) fn find_all(kernel: &Kernel) -> (Vec<DotLoop>, Vec<DotLoop>) {
    let mut found = Vec::new();
    collect(kernel, Kernel::ROOT, &mut Vec::new(), &mut found);
    found.into_iter().partition(|one| one.factors > 0)
}

fn each_loop(kernel: &Kernel) -> impl Iterator<Item = (RegionId, Staging)> {
    kernel.pinned(Kernel::ROOT).into_iter().filter_map(|owner| match kernel[owner].op {
        Op::For { body, .. } | Op::While { body, .. } => {
            Some((body, staging::of_loop(kernel, owner, &own_dots(kernel, body))))
        }
        _ => None,
    })
}

pub(crate) fn spans_of(kernel: &Kernel) -> Vec<Span> {
    each_loop(kernel).flat_map(|(_, staging)| staging.spans).collect()
}

/// What keeps loads of loops from being pipelined. It fails on the first in a loop that has asked for that.
pub(crate) fn unpipelined(kernel: &Kernel) -> Result<Vec<Diagnostic>> {
    let causes =
        each_loop(kernel).flat_map(|(body, staging)| staging.causes.into_iter().map(move |cause| (body, cause)));
    causes
        .map(|(body, cause)| if kernel[body].pipelining == Pipelining::Required { Err(cause) } else { Ok(cause) })
        .collect()
}

pub(crate) fn has_optional_copies(kernel: &Kernel) -> bool {
    each_loop(kernel).any(|(_, own)| !own.others.is_empty() || !own.indices.is_empty() || !own.spans.is_empty())
}

/// For each load that is pipelined only if there is room: that there was none.
pub(crate) fn without_room(kernel: &Kernel) -> Result<Vec<Diagnostic>> {
    let mut causes = Vec::new();
    for (body, staging) in each_loop(kernel) {
        for load in staging.others.into_iter().chain(staging.indices.into_iter().map(|(load, _)| load)) {
            let cause = kernel.error(load, "this load is not pipelined: the block has no room for its slots");
            let cause = cause.help("use a smaller tile, or fewer stages");
            if kernel[body].pipelining == Pipelining::Required {
                return Err(cause);
            }
            causes.push(cause);
        }
    }
    Ok(causes)
}

fn collect(kernel: &Kernel, region: RegionId, around: &mut Vec<Value>, found: &mut Vec<DotLoop>) {
    for &owner in &kernel[region].body {
        around.push(owner);
        if let Op::For { body, .. } = kernel[owner].op {
            let dots = own_dots(kernel, body);
            let Staging { factors, others, indices, .. } = staging::of_loop(kernel, owner, &dots);
            let (factors, loads) = (factors.len(), [factors, others].concat());
            if !loads.is_empty() {
                found.push(DotLoop { owner, around: around.clone(), dots, loads, factors, indices });
            }
        }
        kernel[owner].op.regions().into_iter().for_each(|inner| collect(kernel, inner, around, found));
        around.pop();
    }
}

/// The dots of `region` that are in no loop of their own.
fn own_dots(kernel: &Kernel, region: RegionId) -> Vec<Value> {
    let dots = |&value: &Value| match kernel[value].op {
        Op::Dot(_) => vec![value],
        Op::If(_, branches) => branches.into_iter().flat_map(|branch| own_dots(kernel, branch)).collect(),
        _ => vec![],
    };
    kernel[region].body.iter().flat_map(dots).collect()
}

impl DotLoop {
    /// Whether any one thread can tell, by itself, what to copy and when. Loader roles and TMA need that.
    pub fn can_be_followed_alone(&self, kernel: &Kernel, all: &[Self]) -> bool {
        let mut needed = self.loads.clone();
        let mut indices = Vec::new();
        for &construct in &self.around {
            match kernel[construct].op {
                Op::For { bounds, body, .. } => {
                    needed.extend(bounds);
                    indices.push(kernel[body].parameters[0]);
                }
                Op::While { .. } => return false,
                ref branch => needed.extend(branch.operands()),
            }
        }
        let alone = |op: &Op| op.is_pure() && !matches!(op, Op::Lookup(..) | Op::Codes(..) | Op::Decode(..));
        let nested = all.iter().any(|other| other.owner != self.owner && self.around.contains(&other.owner));
        !nested && kernel.reach(needed, alone).iter().all(|node| alone(&kernel[*node].op) || indices.contains(node))
    }
}
