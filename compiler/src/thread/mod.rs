//! Per-thread code: what one thread does, close to PTX, with structured control flow.
//!
//! Values are untyped 32-bit words, except global addresses, which have 64 bits. A 16-bit float travels in pairs, and
//! truth is zero or one. Whatever crosses the end of a loop or a branch does so in a variable.

mod build;
mod hoist;
mod op;
mod pressure;
mod print;
mod stores;
pub(crate) mod sync;
mod tensor;

use std::ops::Range;

pub(crate) use self::build::Builder;
pub(crate) use self::hoist::load_before_loop;
pub(crate) use self::op::*;
pub(crate) use self::pressure::most_alive;
pub(crate) use self::stores::await_stores;
pub(crate) use self::tensor::Tensor;
use crate::ir::ViewId;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Reg(pub u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Variable(pub u32);

#[derive(Clone, Debug)]
pub(crate) struct Instruction {
    pub op: Op,
    pub args: Vec<Reg>,
    /// The results are this register and the ones after it.
    pub first_result: Reg,
    /// The tile operation that it comes from.
    pub origin: u32,
    /// Whether its results depend on its arguments alone.
    pub floats: bool,
}

impl Instruction {
    pub fn results(&self) -> impl Iterator<Item = Reg> + use<> {
        (self.first_result.0..self.first_result.0 + self.op.results()).map(Reg)
    }
}

/// Memory through which threads of a block may meet.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Memory {
    Shared(Range<u32>),
    Global(ViewId),
}

/// Says that all threads are about to read or write some memory, so that barriers can be placed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Touch {
    pub memory: Memory,
    pub writes: bool,
}

#[derive(Clone, Debug)]
pub(crate) enum Statement {
    Do(Instruction),
    If(Reg, [Block; 2]),
    /// `index` runs over start, end and step.
    For {
        index: Reg,
        bounds: [Reg; 3],
        /// Where adding the step could wrap: another trip follows while the index is below this. A `while` loop
        /// has a step of zero, and its body computes this.
        limit: Option<Reg>,
        body: Block,
    },
    Touch(Touch, u32),
}

pub(crate) type Block = Vec<Statement>;

impl Statement {
    pub fn effect(op: Op, origin: u32) -> Self {
        Self::Do(Instruction { op, args: Vec::new(), first_result: Reg(0), origin, floats: false })
    }

    /// Calls `visit` on every instruction inside, in order.
    pub fn walk<'a>(&'a self, visit: &mut impl FnMut(&'a Instruction)) {
        match self {
            Self::Do(instruction) => visit(instruction),
            Self::If(_, branches) => branches.iter().flatten().for_each(|statement| statement.walk(visit)),
            Self::For { body, .. } => body.iter().for_each(|statement| statement.walk(visit)),
            Self::Touch(..) => {}
        }
    }

    /// Whether it does nothing but integer arithmetic and `cp.async`.
    pub fn only_copies(&self) -> bool {
        use Op::*;
        match self {
            Self::Do(Instruction { op, .. }) => {
                matches!(op, Integer(_) | Compare(..) | Select | Advance | Pin | CopyAsync(..))
            }
            Self::If(_, [yes, no]) => no.is_empty() && yes.iter().all(Self::only_copies),
            _ => false,
        }
    }

    pub fn count(&self, counts: impl Fn(&Op) -> bool) -> u32 {
        let mut count = 0;
        self.walk(&mut |instruction| count += u32::from(counts(&instruction.op)));
        count
    }
}

#[derive(Debug)]
pub(crate) struct Program {
    pub body: Block,
    pub registers: u32,
    pub variables: u32,
    /// What instructions name by its number.
    pub texts: Vec<String>,
}
