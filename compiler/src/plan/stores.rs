//! Chooses the stores that TMA makes. Threads then only lay the tile out in shared memory, and go on while it leaves.

use rustc_hash::FxHashSet;

use super::Plan;
use crate::error::{Diagnostic, Result};
use crate::ir::{Access, Kernel, Op, Position, RegionId, Value};
use crate::layout::SharedLayout;
use crate::pins::{Engine, StoreEngine};

/// The longest side of a TMA box, and the bits that its rows are aligned to.
const TMA_SIDE: u32 = 256;
const TMA_ALIGNMENT: u32 = 128;

pub(super) fn by_tma(kernel: &Kernel, plan: &Plan) -> Result<FxHashSet<Value>> {
    let (pin, has_tma) = (kernel.tiling.pins.store, kernel.target.architecture().best_copy == Engine::Tma);
    let pinned = kernel.pinned(Kernel::ROOT);
    let mut chosen = FxHashSet::default();
    for view in 0..kernel.views.len() as u32 {
        let is_access = |value: &Value| match kernel[*value].op {
            Op::Store(access, _) | Op::LoadPinned(access) | Op::Atomic(_, access, _) | Op::Arrive(access, _) => {
                access.view.0 == view
            }
            _ => false,
        };
        let accesses: Vec<Value> = pinned.iter().copied().filter(is_access).collect();
        let pays = || accesses.iter().any(|&store| pays(kernel, plan, store));
        let wanted = has_tma && pin.map_or_else(pays, |engine| engine == StoreEngine::Tma);
        // Nothing orders TMA's writes with the threads' own accesses, so it takes all of a view's or none.
        if wanted && accesses.iter().all(|&store| is_possible(kernel, store)) {
            chosen.extend(accesses);
        }
    }
    if pin == Some(StoreEngine::Tma) && chosen.is_empty() {
        let cause = if has_tma { "can make none of the stores".into() } else { format!("{} lacks", kernel.target) };
        return Err(Diagnostic::new(format!("the tiling asks for store=tma, which {cause}")));
    }
    Ok(chosen)
}

/// It does where the tile has to pass through shared memory anyway, and a loader is fetching the next one meanwhile.
fn pays(kernel: &Kernel, plan: &Plan, store: Value) -> bool {
    let Op::Store(_, tile) = kernel[store].op else { return false };
    let changes_layout = plan.homes.get(&tile).is_some_and(|home| home.threads != plan.operands[&store].threads);
    let has_loader = |body: RegionId| {
        let inside = plan.loops.iter().filter(|staged| kernel.encloses(body, kernel[staged.owner].region));
        inside.flat_map(|staged| &staged.tiles).any(|tile| tile.role > 0)
    };
    let is_loop_over_tiles = |value: Value| match kernel[value].op {
        Op::For { body, .. } => kernel.encloses(body, kernel[store].region) && has_loader(body),
        _ => false,
    };
    changes_layout && kernel.pinned(Kernel::ROOT).into_iter().any(is_loop_over_tiles)
}

fn is_possible(kernel: &Kernel, store: Value) -> bool {
    let Op::Store(access @ Access { at: [Position::From(row), Position::From(col)], .. }, tile) = kernel[store].op
    else {
        return false;
    };
    let (shape, bits) = (kernel.shape(tile), kernel.dtype(tile).bits());
    // TMA clips to the whole view and not to a window of its rows, and a store must not start before it.
    let is_whole = access.rows == kernel[access.view].rows && kernel.integer(access.first_row) == Some(0);
    let starts_inside = [row, col].into_iter().all(|start| kernel[start].facts.low >= 0);
    let has_box = bits >= 8 && shape[0] <= TMA_SIDE && SharedLayout::swizzled(shape, bits).swizzle > 0;
    let is_plain = is_whole && access.unpadded.is_none();
    is_plain && starts_inside && has_box && kernel.run(&access, shape) * bits == TMA_ALIGNMENT
}
