//! Finds the loops whose dots are fed by loads, and those loads. They are copied ahead, through shared memory.

use crate::error::Diagnostic;
use crate::ir::{Kernel, Op, RegionId, Value};

/// A loop with loads to stage.
pub(super) struct DotLoop {
    pub owner: Value,
    /// The loops and branches around the body, its own loop included.
    around: Vec<Value>,
    pub dots: Vec<Value>,
    pub loads: Vec<Value>,
}

pub(super) fn find(kernel: &Kernel) -> Vec<DotLoop> {
    let mut found = Vec::new();
    collect(kernel, Kernel::ROOT, &mut Vec::new(), &mut found);
    found
}

/// What keeps loads that feed a loop's dots from being staged. They are then read where they are used.
pub(crate) fn unpipelined(kernel: &Kernel) -> Vec<Diagnostic> {
    let of_loop = |owner: Value| match kernel[owner].op {
        Op::For { body, .. } => loads_to_stage(kernel, body, &own_dots(kernel, body)).1,
        Op::While { body, .. } if !own_dots(kernel, body).is_empty() => {
            let help = "use `for .. in range(..)` where the number of trips is known beforehand";
            vec![kernel.error(owner, "a `while` loop does not pipeline the loads of its products").help(help)]
        }
        _ => vec![],
    };
    kernel.pinned(Kernel::ROOT).into_iter().flat_map(of_loop).collect()
}

fn collect(kernel: &Kernel, region: RegionId, around: &mut Vec<Value>, found: &mut Vec<DotLoop>) {
    for &owner in &kernel[region].body {
        around.push(owner);
        if let Op::For { body, .. } = kernel[owner].op {
            let dots = own_dots(kernel, body);
            let (loads, _) = loads_to_stage(kernel, body, &dots);
            if !loads.is_empty() {
                found.push(DotLoop { owner, around: around.clone(), dots, loads });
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

/// The loads that can be staged, and why others cannot.
fn loads_to_stage(kernel: &Kernel, body: RegionId, dots: &[Value]) -> (Vec<Value>, Vec<Diagnostic>) {
    let factors = dots.iter().flat_map(|&dot| match kernel[dot].op {
        Op::Dot(dot) => dot.factors(),
        _ => vec![],
    });
    let inside = |value: &Value| kernel.encloses(body, kernel[*value].region);
    let (mut loads, mut indices, mut causes) = (Vec::new(), Vec::new(), Vec::new());
    let is_own_load = |value: &Value| inside(value) && matches!(kernel[*value].op, Op::Load(_));
    for value in kernel.reach(factors, |op| op.is_pure() && !matches!(op, Op::Load(_))).into_iter().filter(inside) {
        match kernel[value].op {
            Op::Load(access) => {
                let cone = kernel.reach(access.operands(), Op::is_pure);
                let index = kernel[body].parameters[0];
                if cone.iter().any(|node| inside(node) && !kernel[*node].op.is_pure() && *node != index) {
                    let message = "this load cannot be pipelined: its position depends on what the loop computes";
                    causes.push(kernel.error(value, message).help("derive it from the loop's index"));
                    continue;
                }
                loads.push(value);
                indices.extend(cone);
            }
            Op::LoadPinned(access) => {
                let message =
                    format!("this load cannot be pipelined: the kernel may write `{}`", kernel[access.view].name);
                causes.push(kernel.error(value, message).help("take it as a read-only parameter"));
            }
            Op::Take(tile, _) if kernel.reach([tile], Op::is_pure).iter().any(is_own_load) => {
                let message = "what this rearranges passes through shared memory, so its load cannot be pipelined";
                causes.push(kernel.error(value, message).help("load the pieces that the product needs"));
            }
            _ => {}
        }
    }
    // What positions a copy is needed before that copy's slot is full.
    loads.retain(|load| !indices.contains(load));
    (loads, causes)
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
