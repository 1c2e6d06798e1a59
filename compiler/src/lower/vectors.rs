//! Loads of an epilogue's rows and columns: scales, biases and indices.
//!
//! In the layout of the sums, a thread needs a quarter of a column, and eight lanes need the same. Here those lanes
//! each load a part, which leaves so few registers that they can be filled before the main loop. A shuffle then
//! fetches each element from the lane that has it.

use rustc_hash::{FxHashMap, FxHashSet};

use super::{Field, Lowerer};
use crate::error::Result;
use crate::ir::{Access, Binary, Position, Type};
use crate::layout::{Coord, LANE_BITS, LANES, Layout};
use crate::schedule::RoleId;
use crate::thread::Op;

/// About how many rows and columns share the spare registers. One that takes less than its share is loaded as it is.
const SHARERS: u32 = 6;

impl Lowerer<'_> {
    /// Loads from a view that the kernel does not write.
    pub(super) fn load_read_only(&mut self, access: &Access, ty: Type, layout: &Layout) -> Result<Vec<Field>> {
        let alike = Vec::from_iter((0..LANE_BITS).filter(|bit| layout.copies() >> bit & 1 == 1));
        if alike.is_empty() || !self.is_worth_sharing(access, layout) {
            return self.load(access, ty, layout, false);
        }
        let mut found = FxHashMap::default();
        for part in share_out(layout.clone(), &alike) {
            let bits = Vec::from_iter(alike.iter().copied().filter(|&bit| part.threads[bit] != [0, 0]));
            let fields = self.load(access, ty, &part, false)?;
            let others = bits.iter().fold(LANES - 1, |mask, bit| mask & !(1 << bit));
            let first_lane = self.b.with(Binary::And, self.thread, others);
            for holder in (0..LANES).filter(|holder| holder & others == 0) {
                let steps = || bits.iter().filter(|&&bit| holder >> bit & 1 == 1).map(|&bit| part.threads[bit]);
                let lane = self.b.with(Binary::Or, first_lane, holder);
                for (coord, field) in part.registers.iter().zip(&fields) {
                    let word = if bits.is_empty() { field.word } else { self.b.pure(Op::Shuffle, &[field.word, lane]) };
                    found.insert(steps().fold(*coord, sum), Field { word, ..*field });
                }
            }
        }
        Ok(layout.registers.iter().map(|coord| found[coord]).collect())
    }

    fn is_worth_sharing(&self, access: &Access, layout: &Layout) -> bool {
        let is_outside_loops = !self.schedule.rings.is_empty() && self.b.hoist_to.is_none();
        // Indices that lie in a layout of their own would pass through shared memory for each part.
        let is_free = |at: &Position| !matches!(at, Position::Each(indices) if self.plan.homes.contains_key(indices));
        let is_long = layout.registers.len() as u32 * SHARERS > self.schedule.spare_registers.max(SHARERS);
        self.own_role() == RoleId::COMPUTE && is_outside_loops && is_long && access.at.iter().all(is_free)
    }
}

fn sum(a: Coord, b: Coord) -> Coord {
    [a[0] + b[0], a[1] + b[1]]
}

/// Layouts that hold the elements of `layout` between them, and no others. Along each of the bits of the lane in
/// `alike`, where it has copies, they have the second of each pair of registers.
fn share_out(layout: Layout, alike: &[usize]) -> Vec<Layout> {
    let held: FxHashSet<Coord> = layout.registers.iter().copied().collect();
    let firsts = |step: Coord| {
        let is_first = |&&coord: &&Coord| coord[0] & step[0] == 0 && coord[1] & step[1] == 0;
        Vec::from_iter(layout.registers.iter().filter(is_first).copied().filter(|&at| held.contains(&sum(at, step))))
    };
    let reach = layout.registers.iter().flatten().fold(0, |bits, along| bits | along);
    let powers = (0..u32::BITS).rev().map(|power| 1 << power).filter(|power| reach & power != 0);
    // Of steps that pair as many, the shortest keeps neighbouring lanes on neighbouring elements.
    let steps = powers.flat_map(|power| [[power, 0], [0, power]]);
    let best = steps.map(|step| (step, firsts(step))).max_by_key(|(_, firsts)| firsts.len());
    let (Some((step, firsts)), [bit, later @ ..]) = (best.filter(|(_, firsts)| !firsts.is_empty()), alike) else {
        return vec![layout];
    };
    let is_paired = |at: &Coord| firsts.iter().any(|&first| [first, sum(first, step)].contains(at));
    let single = Vec::from_iter(layout.registers.iter().copied().filter(|at| !is_paired(at)));
    let mut paired = layout.with_registers(firsts);
    paired.threads[*bit] = step;
    let rest = (!single.is_empty()).then(|| share_out(layout.with_registers(single), alike));
    share_out(paired, later).into_iter().chain(rest.into_iter().flatten()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_warp_holds_each_row_of_a_column_once_in_a_few_registers() {
        for (rows, registers) in [(8, 1), (32, 1), (72, 3), (176, 6), (184, 7), (256, 8)] {
            let own = (0..rows).step_by(8).flat_map(|row| [[row, 0], [row + 1, 0]]).collect();
            let layout = Layout { registers: own, threads: vec![[2, 0], [4, 0], [0, 0], [0, 0], [0, 0]], partial: 0 };
            let parts = share_out(layout, &[2, 3, 4]);
            assert_eq!(parts.iter().map(|part| part.registers.len()).sum::<usize>(), registers, "{rows}");

            let mut held = Vec::new();
            for part in &parts {
                for lane in (0..LANES).filter(|lane| lane & part.copies() == 0) {
                    let start: u32 = (0..LANE_BITS).map(|bit| (lane >> bit & 1) * part.threads[bit][0]).sum();
                    held.extend(part.registers.iter().map(|coord| start + coord[0]));
                }
            }
            held.sort_unstable();
            assert_eq!(held, Vec::from_iter(0..rows));
        }
    }
}
