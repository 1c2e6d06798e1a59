//! Decides which of a loop's loads are copied ahead of the trip that uses them, and says why the others are not.

use super::spans::{self, Span};
use crate::error::Diagnostic;
use crate::ir::{Access, Kernel, Op, Pipelining, Position, RegionId, Value};
use crate::pins::Engine;

/// What `cp.async` copies at least, in bits.
pub(super) const SHORTEST_COPY: u32 = 32;
/// A loop that loads fewer bytes in a trip gains less from a ring than its barrier costs.
const FEWEST_BYTES: u32 = 512;
/// What the slots may take of loads that no dot multiplies. More would leave too few blocks on a multiprocessor.
const MOST_OTHER_BYTES: u32 = 48 * 1024;

#[derive(Default)]
pub(super) struct Staging {
    /// What dots multiply, and what the trip reads besides. A span stands for its members, once it has been made.
    pub factors: Vec<Value>,
    pub others: Vec<Value>,
    /// The loads that position those, with a lead of 1; the loads that position these, with 2; and so on.
    pub indices: Vec<(Value, u32)>,
    pub spans: Vec<Span>,
    pub causes: Vec<Diagnostic>,
}

/// Of the loop `owner`, which has these `dots` of its own.
pub(super) fn of_loop(kernel: &Kernel, owner: Value, dots: &[Value]) -> Staging {
    let body = kernel[owner].op.regions()[0];
    let (own, mut staging) = (Loop { kernel, body }, Staging::default());
    let is_plain = kernel[body].pipelining == Pipelining::OfProducts;
    let factors = own.loads(dots.iter().flat_map(|&dot| match kernel[dot].op {
        Op::Dot(dot) => dot.factors(),
        _ => vec![],
    }));
    let mut others = if is_plain || kernel.is_as_written { Vec::new() } else { own.all_loads(owner) };
    others.retain(|load| !factors.contains(load));
    // Teams take turns with rings that a loader fills, and have no others.
    let is_small = others.iter().map(|&load| own.bytes(load)).sum::<u32>() < FEWEST_BYTES;
    if factors.is_empty() && (is_small || kernel.tiling.ping_pong) {
        others.clear();
    }

    let mut can_run_ahead = |load: &Value| match own.obstacle(owner, *load) {
        Some(cause) => {
            staging.causes.extend((factors.contains(load) || own.bytes(*load) >= FEWEST_BYTES).then_some(cause));
            false
        }
        None => true,
    };
    let [factors, others] =
        [&factors, &others].map(|loads| Vec::from_iter(loads.iter().copied().filter(&mut can_run_ahead)));
    if !is_plain && !kernel.is_as_written && kernel.inside.is_empty() {
        staging.spans = spans::find(kernel, &[&factors[..], &others].concat());
    }
    let in_span = |load: Value| staging.spans.iter().flat_map(|span| &span.members).any(|member| member.load == load);
    let has_copies = kernel.target.architecture().best_copy > Engine::Plain;
    let is_copied = |load: Value| has_copies && (in_span(load) || own.longest_copy(load) >= SHORTEST_COPY);
    let as_copied = |load: Value| kernel.copied_for(load);

    let (mut causes, mut room) = (Vec::new(), MOST_OTHER_BYTES / kernel.tiling.stages as u32);
    let unaligned = |load: Value, outcome: &str| {
        let message = format!("this load {outcome}: its elements are not known to lie in aligned runs of 4 bytes");
        kernel.error(load, message).help("load neighbouring columns, from a column that is a multiple of that")
    };
    for load in factors.into_iter().map(as_copied) {
        // A caller's matrix may lie anywhere, and the kernel's author can do nothing about that.
        if has_copies && !is_copied(load) && own.bytes(load) >= FEWEST_BYTES && own.could_be_copied(load) {
            causes.push(unaligned(load, "reaches its ring through registers"));
        }
        staging.factors.extend((!staging.factors.contains(&load)).then_some(load));
    }
    for load in others.into_iter().map(as_copied).filter(|_| has_copies) {
        if staging.factors.contains(&load) || staging.others.contains(&load) {
            continue;
        }
        if !is_copied(load) {
            causes.extend((own.bytes(load) >= FEWEST_BYTES).then(|| unaligned(load, "cannot be pipelined")));
        } else if let Some(left) = room.checked_sub(own.bytes(load)) {
            room = left;
            staging.others.push(load);
        } else {
            let message = format!("this load is not pipelined: its slots would pass {MOST_OTHER_BYTES} bytes");
            causes.push(kernel.error(load, message).help("use a smaller tile, or fewer stages"));
        }
    }

    let mut positioned = [&staging.factors[..], &staging.others].concat();
    for lead in (1..).take_while(|_| has_copies && !is_plain && !kernel.is_as_written) {
        let indices = own.loads(positioned.iter().flat_map(|&load| kernel[load].op.operands()));
        let (copied, late): (Vec<Value>, _) =
            indices.into_iter().partition(|&load| own.longest_copy(load) >= SHORTEST_COPY);
        causes.extend(late.into_iter().map(|load| unaligned(load, "of indices is waited for in each trip")));
        if copied.is_empty() {
            break;
        }
        staging.indices.extend(copied.iter().map(|&load| (load, lead)));
        positioned = copied;
    }
    staging.causes.extend(causes);
    staging.causes.retain(|_| !is_plain);
    staging
}

/// The elements that one copy of `load` moves if its first column turns out to be aligned, where that column comes
/// from memory or from the caller, and is not known to be.
pub(super) fn tested_run(kernel: &Kernel, load: Value) -> Option<u32> {
    let Op::Load(access @ Access { at: [_, Position::From(col)], .. }) = kernel[load].op else { return None };
    let (shape, bits) = (kernel.shape(load), kernel.dtype(load).bits());
    let (known, hoped) = (kernel.run(&access, shape), kernel.run_if_aligned(&access, shape));
    let is_given = |value: Value| matches!(kernel[value].op, Op::Load(_) | Op::Word(_)) || !kernel[value].op.is_pure();
    let is_index = |value: Value| kernel[kernel[value].region].parameters.first() == Some(&value);
    let depends =
        |value: Value| kernel.reach([value], Op::is_pure).into_iter().any(|own| is_given(own) && !is_index(own));
    // A loop's index is as aligned as its start and its step.
    let bounds = kernel.nodes.iter().filter_map(|node| match node.op {
        Op::For { bounds: [start, _, step], body, .. } if kernel.encloses(body, kernel[col].region) => {
            Some([start, step])
        }
        _ => None,
    });
    let is_open = known * bits < SHORTEST_COPY && hoped * bits >= SHORTEST_COPY && bits >= 8;
    (is_open && bounds.flatten().chain([col]).any(depends)).then_some(hoped)
}

struct Loop<'k> {
    kernel: &'k Kernel,
    body: RegionId,
}

impl Loop<'_> {
    fn has(&self, value: Value) -> bool {
        self.kernel.encloses(self.body, self.kernel[value].region)
    }

    /// Those in the loop that `values` are computed from, without those that only position them.
    fn loads(&self, values: impl IntoIterator<Item = Value>) -> Vec<Value> {
        let mut cone = self.kernel.reach(values, |op| op.is_pure() && !matches!(op, Op::Load(_)));
        cone.retain(|&value| self.has(value) && matches!(self.kernel[value].op, Op::Load(_) | Op::LoadPinned(_)));
        cone
    }

    /// All that a trip reads, if there may be a second and no loop inside hides the wait.
    fn all_loads(&self, owner: Value) -> Vec<Value> {
        let (kernel, pinned) = (self.kernel, self.kernel.pinned(self.body));
        let is_single = match kernel[owner].op {
            Op::For { bounds, .. } => {
                let [start, end, step] = bounds.map(|bound| kernel[bound].facts);
                start.low + step.low >= end.high
            }
            _ => false,
        };
        if is_single || pinned.iter().any(|&value| matches!(kernel[value].op, Op::For { .. } | Op::While { .. })) {
            return Vec::new();
        }
        // What only a branch needs may never be read.
        let always = kernel[self.body].body.iter().flat_map(|&value| kernel[value].op.operands());
        self.loads(always.chain(kernel[self.body].yields.iter().copied()))
    }

    fn bytes(&self, load: Value) -> u32 {
        let [rows, cols] = self.kernel.shape(load);
        rows * cols * self.kernel.dtype(load).bits() / 8
    }

    /// In bits.
    fn longest_copy(&self, load: Value) -> u32 {
        let Op::Load(access) = self.kernel[load].op else { return 0 };
        let run = tested_run(self.kernel, load).unwrap_or_else(|| self.kernel.run(&access, self.kernel.shape(load)));
        run * self.kernel.dtype(load).bits()
    }

    fn could_be_copied(&self, load: Value) -> bool {
        let Op::Load(access) = self.kernel[load].op else { return false };
        self.kernel.longest_run(access.view) * self.kernel.dtype(load).bits() >= SHORTEST_COPY
    }

    /// Why `load` cannot be made before its trip.
    fn obstacle(&self, owner: Value, load: Value) -> Option<Diagnostic> {
        let kernel = self.kernel;
        let is_computed =
            |node: &Value| self.has(*node) && !kernel[*node].op.is_pure() && *node != kernel[self.body].parameters[0];
        let (cause, help) = match kernel[load].op {
            _ if matches!(kernel[owner].op, Op::While { .. }) => {
                ("it is in a `while` loop".into(), "use `for .. in range(..)` where the number of trips is known")
            }
            Op::LoadPinned(access) => {
                (format!("the kernel may write `{}`", kernel[access.view].name), "take it as a read-only parameter")
            }
            ref op if kernel.reach(op.operands(), Op::is_pure).iter().any(is_computed) => {
                ("its position depends on what the loop computes".into(), "derive it from the loop's index")
            }
            _ => return None,
        };
        Some(kernel.error(load, format!("this load cannot be pipelined: {cause}")).help(help))
    }
}
