//! Moves the epilogue's loads, of biases, scales and indices, and its divisions to before the main loop. Afterwards
//! the tensor cores would stand still for them.

use rustc_hash::{FxHashMap, FxHashSet};

use super::{Block, Builder, Instruction, Op, Reg, Statement};
use crate::ir::Binary;

/// Moves them from after the last loop of products in the open block, with all that they are computed from, while
/// their results fit in `spare` registers.
pub(crate) fn load_before_loop(b: &mut Builder, spare: u32) {
    let is_product = |op: &Op| matches!(op, Op::Mma(_) | Op::Wgmma { .. });
    let is_main = |statement: &Statement| matches!(statement, Statement::For { .. }) && statement.count(is_product) > 0;
    let Some(at) = b.current_block().iter().rposition(is_main) else { return };
    let mut after = b.current_block().split_off(at);

    let mut free = Free::default();
    free.find(&after, false);
    let tiles = free.tiles(b);
    let if_they_fit = |count: usize| {
        let wanted: FxHashSet<Reg> = tiles[..count].iter().flatten().copied().collect();
        let (words, moved) = (wanted.len(), free.with_operands(wanted));
        (words <= spare as usize || free.held(b, &moved, &after) <= spare as usize).then_some(moved)
    };
    let moved = (1..=tiles.len()).rev().find_map(if_they_fit).unwrap_or_default();
    free.leave_out(&mut after, &moved.iter().map(|one| one.first_result).collect());

    let keep = |one: &Instruction| Instruction { op: Op::Keep, args: vec![one.first_result], floats: false, ..*one };
    let kept: Vec<Instruction> = moved.iter().filter(|one| is_division(b, one)).map(keep).collect();
    b.current_block().extend(moved.into_iter().chain(kept).map(Statement::Do).chain(after));
}

/// One by a constant is only a product.
fn is_division(b: &Builder, one: &Instruction) -> bool {
    matches!(one.op, Op::Integer(Binary::Div | Binary::Rem)) && b.value_of(one.args[1]).is_none()
}

/// The instructions after a loop that could as well come before it.
#[derive(Default)]
struct Free {
    /// In order and without repeats, each with whether it lies in a branch.
    instructions: Vec<(Instruction, bool)>,
    first_of: FxHashMap<(Op, Vec<Reg>), Reg>,
    /// For the results of a repeat, as in the other side of a branch, those of the first.
    same_as: FxHashMap<Reg, Reg>,
    late: FxHashSet<Reg>,
}

impl Free {
    fn find(&mut self, block: &Block, in_branch: bool) {
        for statement in block {
            match statement {
                Statement::Do(one) if one.floats && !one.args.iter().any(|arg| self.late.contains(arg)) => {
                    let args: Vec<Reg> = one.args.iter().map(|&arg| self.original(arg)).collect();
                    let first = *self.first_of.entry((one.op, args.clone())).or_insert(one.first_result);
                    if first == one.first_result {
                        self.instructions.push((Instruction { args, ..*one }, in_branch));
                    } else {
                        self.same_as.extend(one.results().zip((first.0..).map(Reg)));
                    }
                }
                Statement::If(_, sides) => sides.iter().for_each(|side| self.find(side, true)),
                _ => statement.walk(&mut |one| self.late.extend(one.results())),
            }
        }
    }

    fn original(&self, register: Reg) -> Reg {
        self.same_as.get(&register).copied().unwrap_or(register)
    }

    /// The results of the loads and divisions, in the order in which they move: a tile as a whole, the smallest first.
    fn tiles(&self, b: &Builder) -> Vec<Vec<Reg>> {
        let mut tiles: FxHashMap<u32, Vec<Reg>> = FxHashMap::default();
        for (one, in_branch) in &self.instructions {
            // A load that turns out needless costs no time, but a division does.
            if matches!(one.op, Op::LoadGlobal(_)) || is_division(b, one) && !in_branch {
                tiles.entry(one.origin).or_default().extend(one.results());
            }
        }
        let mut tiles: Vec<Vec<Reg>> = tiles.into_values().collect();
        tiles.sort_by_key(|words| (words.len(), words[0]));
        tiles
    }

    /// How many registers hold what `moved` has loaded or divided until the rest of `block` reads it. Indices that only
    /// lead to another load take none.
    fn held(&self, b: &Builder, moved: &[Instruction], block: &Block) -> usize {
        let mut fetched = FxHashSet::default();
        for one in moved {
            let is_source = matches!(one.op, Op::LoadGlobal(_)) || is_division(b, one);
            if is_source || one.args.iter().any(|arg| fetched.contains(arg)) {
                fetched.extend(one.results());
            }
        }
        let (firsts, mut read) = (FxHashSet::from_iter(moved.iter().map(|one| one.first_result)), FxHashSet::default());
        for statement in block {
            statement.walk(&mut |one| {
                if !(one.floats && firsts.contains(&self.original(one.first_result))) {
                    read.extend(one.args.iter().map(|&arg| self.original(arg)));
                }
            });
        }
        fetched.intersection(&read).count()
    }

    /// The instructions that `wanted` needs, in order.
    fn with_operands(&self, mut wanted: FxHashSet<Reg>) -> Vec<Instruction> {
        let mut needed = Vec::new();
        for (one, _) in self.instructions.iter().rev() {
            if one.results().any(|result| wanted.contains(&result)) {
                wanted.extend(&one.args);
                needed.push(one.clone());
            }
        }
        needed.reverse();
        needed
    }

    /// Removes the instructions whose first results are `moved`, and has their repeats take those results.
    fn leave_out(&self, block: &mut Block, moved: &FxHashSet<Reg>) {
        for mut statement in std::mem::take(block) {
            match &mut statement {
                Statement::Do(one) if one.floats && moved.contains(&self.original(one.first_result)) => {
                    let copy =
                        |own| Instruction { op: Op::Pin, args: vec![self.original(own)], first_result: own, ..*one };
                    block.extend(
                        one.results().filter(|own| self.same_as.contains_key(own)).map(copy).map(Statement::Do),
                    );
                    continue;
                }
                Statement::If(_, sides) => sides.iter_mut().for_each(|side| self.leave_out(side, moved)),
                _ => {}
            }
            block.push(statement);
        }
    }
}
