//! What the warps of a warpgroup have done so far, and the registers that their products use.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use crate::lanes::At;
use crate::program::Slot;
use crate::shape::Shape;

/// The steps that some warps of a warpgroup have taken and others have yet to.
#[derive(Clone, Default)]
pub struct Lockstep {
    pub steps: VecDeque<(At, [u64; 3])>,
    /// How many of them each warp has taken.
    pub taken: [usize; 4],
}

impl Lockstep {
    /// Returns the other warp's instruction if that one's step was different.
    pub fn step(&mut self, at: At, operands: [u64; 3]) -> Option<At> {
        let position = self.taken[at.warp % 4];
        if position == self.steps.len() {
            self.steps.push_back((at, operands));
        }
        let (leader, expected) = self.steps[position];
        self.taken[at.warp % 4] += 1;
        if !self.taken.contains(&0) {
            self.steps.pop_front();
            self.taken = self.taken.map(|taken| taken - 1);
        }
        (expected != operands).then_some(leader)
    }
}

pub struct Warpgroups {
    pub products: Vec<Lockstep>,
    pub register_changes: Vec<Lockstep>,
    /// Each warp's registers per thread. Empty if the kernel does not fix the count at launch.
    pub registers: Vec<u32>,
    /// Each block's spare registers, in the same unit.
    pub pools: Vec<u32>,
}

impl Warpgroups {
    pub fn new(shape: Shape, registers: Option<u32>) -> Warpgroups {
        let warps = shape.warps();
        let steps = vec![Lockstep::default(); warps.div_ceil(4)];
        let registers = registers.map_or(Vec::new(), |count| vec![count; warps]);
        Warpgroups { products: steps.clone(), register_changes: steps, registers, pools: vec![0; shape.blocks] }
    }
}

#[derive(Clone, Copy)]
pub enum Role {
    Input,
    Accumulator { columns: usize },
}

/// The last use of a register that some `wgmma` uses.
#[derive(Clone, Copy)]
pub struct Use {
    pub pc: u32,
    /// How many fences came before it.
    pub fences: u32,
    /// For a `wgmma`, the register's role and the time.
    pub product: Option<(Role, u32)>,
}

#[derive(Default)]
pub struct RegisterWatch {
    pub fences: u32,
    pub uses: FxHashMap<Slot, Use>,
}

impl RegisterWatch {
    pub fn fence(&mut self) {
        self.fences += 1;
    }
}
