//! Finds the loops whose dots are fed by loads, and those loads. They are copied ahead, through shared memory.

use crate::error::Result;
use crate::ir::{Kernel, Op, RegionId, Value};

/// A loop with loads to stage.
pub(super) struct DotLoop {
    pub owner: Value,
    /// The loops and branches around the body, its own loop included.
    around: Vec<Value>,
    pub dots: Vec<Value>,
    pub loads: Vec<Value>,
}

pub(super) fn find(kernel: &Kernel) -> Result<Vec<DotLoop>> {
    let mut found = Vec::new();
    collect(kernel, Kernel::ROOT, &mut Vec::new(), &mut found)?;
    Ok(found)
}

fn collect(kernel: &Kernel, region: RegionId, around: &mut Vec<Value>, found: &mut Vec<DotLoop>) -> Result<()> {
    for &owner in &kernel[region].body {
        around.push(owner);
        if let Op::For { body, .. } = kernel[owner].op {
            let dots = own_dots(kernel, body);
            let loads = loads_to_stage(kernel, body, &dots)?;
            if !loads.is_empty() {
                found.push(DotLoop { owner, around: around.clone(), dots, loads });
            }
        }
        kernel[owner].op.regions().into_iter().try_for_each(|inner| collect(kernel, inner, around, found))?;
        around.pop();
    }
    Ok(())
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

fn loads_to_stage(kernel: &Kernel, body: RegionId, dots: &[Value]) -> Result<Vec<Value>> {
    let factors = dots.iter().flat_map(|&dot| match kernel[dot].op {
        Op::Dot(dot) => dot.factors(),
        _ => vec![],
    });
    let inside = |value: &Value| kernel.encloses(body, kernel[*value].region);
    let (mut loads, mut indices) = (Vec::new(), Vec::new());
    for value in kernel.reach(factors, |op| op.is_pure() && !matches!(op, Op::Load(_))).into_iter().filter(inside) {
        match kernel[value].op {
            Op::Load(access) => {
                let cone = kernel.reach(access.operands(), Op::is_pure);
                let index = kernel[body].parameters[0];
                if cone.iter().any(|node| inside(node) && !kernel[*node].op.is_pure() && *node != index) {
                    let message = "this load cannot be pipelined: its position depends on what the loop computes";
                    return Err(kernel.error(value, message).help("derive it from the loop's index"));
                }
                loads.push(value);
                indices.extend(cone);
            }
            Op::LoadPinned(access) => {
                let message =
                    format!("this load cannot be pipelined: the kernel may write `{}`", kernel[access.view].name);
                return Err(kernel.error(value, message).help("take it as a read-only parameter"));
            }
            _ => {}
        }
    }
    // What positions a copy is needed before that copy's slot is full.
    loads.retain(|load| !indices.contains(load));
    Ok(loads)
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
                ref branch => needed.extend(branch.operands()),
            }
        }
        let alone = |op: &Op| op.is_pure() && !matches!(op, Op::Lookup(..) | Op::Codes(..) | Op::Decode(..));
        let nested = all.iter().any(|other| other.owner != self.owner && self.around.contains(&other.owner));
        !nested && kernel.reach(needed, alone).iter().all(|node| alone(&kernel[*node].op) || indices.contains(node))
    }
}
