//! Turns scalars that the host must know, such as the grid's size, into formulas over the words of a call.

use crate::error::Result;
use crate::ir::{Binary, Kernel, Op, Value};
use crate::launch::{Arithmetic, Formula};

pub(super) fn formula(kernel: &Kernel, value: Value) -> Result<Formula> {
    let refusal = || {
        let help = "use + - * / % min and max on sizes, integer arguments and the tiling";
        kernel.error(value, "the host cannot compute this for the grid").help(help)
    };
    let (op, a, b) = match kernel[value].op {
        Op::Constant(bits) => return Ok(Formula::Constant((bits as i32).into())),
        Op::Word(word) => return Ok(Formula::Word(word)),
        Op::Binary(op, a, b) => (op, a, b),
        _ => return Err(refusal()),
    };
    let (op, right) = match (op, kernel.integer(b)) {
        // What a remainder by a power of two was folded to.
        (Binary::And, Some(mask @ 0..)) if (mask as u32 + 1).is_power_of_two() && kernel[a].facts.low >= 0 => {
            (Binary::Rem, Formula::Constant(i64::from(mask) + 1))
        }
        _ => (op, formula(kernel, b)?),
    };
    let op = match op {
        Binary::Add => Arithmetic::Add,
        Binary::Sub => Arithmetic::Sub,
        Binary::Mul => Arithmetic::Mul,
        Binary::Div => Arithmetic::Div,
        Binary::Rem => Arithmetic::Rem,
        Binary::Min => Arithmetic::Min,
        Binary::Max => Arithmetic::Max,
        Binary::Shr => Arithmetic::Shr,
        _ => return Err(refusal()),
    };
    Ok(Formula::Apply(op, Box::new([formula(kernel, a)?, right])))
}
