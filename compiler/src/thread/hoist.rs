//! Starts the epilogue's loads, of biases and scales, before the main loop. With few rows a kernel is so short that
//! their trip to memory would show.

use rustc_hash::FxHashSet;

use super::{Block, Instruction, Op, Reg, Statement};

/// Moves loads from after the last loop of `block` to before it, with what their addresses need, while their results
/// fit in `spare` registers.
pub(crate) fn load_before_loop(block: &mut Block, mut spare: u32) {
    let Some(at) = block.iter().rposition(|statement| matches!(statement, Statement::For { .. })) else { return };
    let after = block.split_off(at);

    let (mut late, mut movable) = (FxHashSet::default(), Vec::new());
    for statement in &after {
        let free =
            matches!(statement, Statement::Do(one) if one.floats && !one.args.iter().any(|arg| late.contains(arg)));
        movable.push(free);
        if !free {
            statement.walk(&mut |one| late.extend(one.results()));
        }
    }
    let mut wanted: FxHashSet<Reg> = FxHashSet::default();
    for (statement, moves) in after.iter().zip(&mut movable).rev().filter(|(_, movable)| **movable) {
        let Statement::Do(one @ Instruction { op, args, .. }) = statement else { continue };
        let fits = matches!(op, Op::LoadGlobal(_)) && op.results() <= spare;
        spare -= if fits { op.results() } else { 0 };
        *moves = fits || one.results().any(|result| wanted.contains(&result));
        if *moves {
            wanted.extend(args);
        }
    }
    let (moved, kept): (Vec<_>, Vec<_>) = after.into_iter().zip(movable).partition(|(_, moves)| *moves);
    block.extend(moved.into_iter().chain(kept).map(|(statement, _)| statement));
}
