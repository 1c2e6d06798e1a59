//! Drops pinned nodes whose results nobody uses. Unused floating nodes are never reached in the first place.

use crate::ir::{Kernel, Value};

pub(super) fn run(kernel: &mut Kernel) {
    loop {
        let uses = kernel.use_counts();
        let has_effect = |value: Value| {
            let inside = kernel[value].op.regions().into_iter().flat_map(|region| kernel.pinned(region));
            inside.chain([value]).any(|node| kernel[node].op.writes_memory())
        };
        let is_dead = |&value: &Value| uses[usize::from(value)] == 0 && !has_effect(value);
        let dead: Vec<Value> = kernel.pinned(Kernel::ROOT).into_iter().filter(is_dead).collect();
        if dead.is_empty() {
            return;
        }
        for value in dead {
            let region = kernel[value].region;
            kernel[region].body.retain(|&kept| kept != value);
        }
    }
}
