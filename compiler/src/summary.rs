//! What a variant does, read off its per-thread code.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::plan::Plan;
use crate::thread::{Mma, Op, Program, Statement, Tensor, most_alive};

/// What the assembler takes beyond the values that are alive, to load ahead and to keep counters.
const UNSEEN_REGISTERS: u32 = 16;

/// What a variant does, for reports and cost models.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Summary {
    /// The tensor-core instructions and the ways of copying that it uses, such as `mma.m16n8k16.f16` and `cp.async`.
    pub instructions: Vec<String>,
    /// An estimate of the registers that the assembler gives a computing thread.
    pub registers: u32,
    /// Those without which the compiler would have refused it.
    #[doc(hidden)]
    pub least_registers: u32,
    /// What compiles but is slow or likely a mistake, each with its line and its reason.
    #[serde(skip)]
    pub warnings: Vec<String>,
    /// Whether a block had no room to pipeline more than what its products multiply.
    #[doc(hidden)]
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub lacks_room: bool,
    /// An estimate of the instructions that one warp issues per trip of the main loop, MMAs included.
    pub loop_instructions: u32,
}

impl Summary {
    pub(crate) fn of(program: &Program, plan: &Plan) -> Self {
        let mut products = BTreeSet::new();
        for statement in &program.body {
            statement.walk(&mut |instruction| match instruction.op {
                Op::Mma(mma) => drop(products.insert(describe("mma", mma))),
                Op::Wgmma { mma, .. } => drop(products.insert(describe("wgmma", mma))),
                Op::Tensor { op: Tensor::Mma { mma, .. }, .. } => drop(products.insert(describe("tcgen05", mma))),
                _ => {}
            });
        }
        let mut engines: BTreeSet<String> = plan.staged_tiles().map(|tile| tile.engine.to_string()).collect();
        engines.extend(plan.staged_tiles().find_map(|tile| tile.multicast).map(|_| "tma.multicast".into()));
        Self {
            instructions: products.into_iter().chain(engines).collect(),
            registers: (most_alive(program) + UNSEEN_REGISTERS)
                .max(plan.registers.estimate)
                .min(plan.registers.available()),
            least_registers: plan.registers.estimate,
            warnings: Vec::new(),
            lacks_room: false,
            loop_instructions: program.body.iter().map(main_loop_length).max().unwrap_or(0),
        }
    }
}

fn describe(family: &str, Mma { shape: [m, n, k], operands: [a, b], scales, .. }: Mma) -> String {
    let types = if a == b { a.to_string() } else { format!("{a}.{b}") };
    let types = types.replace("f32", "tf32");
    let scales = scales.map(|(scale, _)| format!(".block_scale.{scale}"));
    format!("{family}.m{m}n{n}k{k}.{types}{}", scales.unwrap_or_default())
}

/// Of the longest innermost loop with a product in it.
fn main_loop_length(statement: &Statement) -> u32 {
    let longest = |inner: &mut dyn Iterator<Item = &Statement>| inner.map(main_loop_length).max().unwrap_or(0);
    // Moves vanish in register allocation, and choosing halves is part of a 16-bit instruction.
    let is_issued = |op: &Op| !matches!(op, Op::Get(_) | Op::Set(_) | Op::Pin | Op::Halves(_));
    match statement {
        Statement::If(_, branches) => longest(&mut branches.iter().flatten()),
        Statement::For { body, .. } => match longest(&mut body.iter()) {
            0 if statement.count(|op| {
                matches!(
                    op,
                    Op::Mma(_) | Op::Wgmma { .. } | Op::Tensor { op: Tensor::Mma { .. } | Tensor::Store { .. }, .. }
                )
            }) > 0 =>
            {
                statement.count(is_issued)
            }
            inner => inner,
        },
        _ => 0,
    }
}
