//! Per-thread code as text, for reading. `rN` is a register, and `vN` a variable.

use std::fmt::{self, Display, Formatter};

use super::{Block, Instruction, Op, Program, Reg, Statement, Touch};

impl Display for Reg {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "r{}", self.0)
    }
}

/// Runs of consecutive registers are written as ranges.
fn list(registers: &[Reg]) -> String {
    let run = |run: &[Reg]| match run {
        [first, _, .., last] => format!("{first}..={last}"),
        _ => run.iter().map(Reg::to_string).collect::<Vec<_>>().join(", "),
    };
    registers.chunk_by(|a, b| a.0 + 1 == b.0).map(run).collect::<Vec<_>>().join(", ")
}

impl Display for Instruction {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let results: Vec<Reg> = self.results().collect();
        if !results.is_empty() {
            write!(f, "{} = ", list(&results))?;
        }
        match self.op {
            Op::Constant(bits) => write!(f, "{bits:#x}"),
            Op::Get(variable) => write!(f, "v{}", variable.0),
            Op::Set(variable) => write!(f, "v{} =", variable.0),
            Op::Logic(table) => write!(f, "Logic({table:#x})"),
            op => write!(f, "{op:?}"),
        }?;
        if self.args.is_empty() { Ok(()) } else { write!(f, " {}", list(&self.args)) }
    }
}

impl Display for Program {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write_block(f, &self.body, "")
    }
}

fn write_block(f: &mut Formatter<'_>, block: &Block, indent: &str) -> fmt::Result {
    let inside = format!("{indent}  ");
    for statement in block {
        let blocks = match statement {
            Statement::Do(instruction) => {
                writeln!(f, "{indent}{instruction}")?;
                continue;
            }
            Statement::Touch(Touch { memory, writes }, _) => {
                writeln!(f, "{indent}# all threads {} {memory:?}", if *writes { "write" } else { "read" })?;
                continue;
            }
            Statement::If(condition, [yes, no]) => vec![(format!("if {condition}"), yes), ("else".into(), no)],
            Statement::For { index, bounds: [start, end, step], body, .. } => {
                vec![(format!("for {index} in range({start}, {end}, {step})"), body)]
            }
        };
        for (head, block) in blocks.into_iter().filter(|(head, block)| head != "else" || !block.is_empty()) {
            writeln!(f, "{indent}{head} {{")?;
            write_block(f, block, &inside)?;
            writeln!(f, "{indent}}}")?;
        }
    }
    Ok(())
}
