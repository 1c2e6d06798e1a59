//! One instruction of the user's own. It counts as pure, so only those that compute a word from words are let in.

use super::{Known, Tile};
use crate::ir::Op;

const OPCODES: &str = "abs add and bfe bfi bfind bmsk brev clz cnot copysign cos cvt div dp2a dp4a ex2 fma fns lg2 lop3 \
    mad mad24 max min mov mul mul24 neg not or popc prmt rcp rem rsqrt sad set shf shl shr sin slct sqrt sub szext tanh xor";

/// Applies one PTX instruction to each element, as in `inline_ptx::<u32>("mul.hi.u32 $0, $1, $2;", &[a, b])`.
///
/// `$0` is the result, and `$1` onwards are the `operands`, which stretch to one shape. All have 32 bits: see
/// [`Tile::bitcast`]. Any other operand is a number. The instruction is one of arithmetic, logic or conversion.
#[track_caller]
pub fn inline_ptx<U: Known>(instruction: &'static str, operands: &[Tile<impl Known>]) -> Tile<U> {
    Tile::build(|t| {
        let text = instruction.trim().trim_end_matches(';');
        if let Err(cause) = check(text, operands.len()) {
            t.fail(format!("the inline PTX {instruction:?} {cause}"), "");
        }
        let dtypes = operands.iter().map(|operand| t.kernel.dtype(operand.value));
        let narrow = dtypes.chain([U::KNOWN]).find(|dtype| dtype.bits() != 32);
        if let Some(dtype) = narrow {
            t.fail(format!("inline PTX takes and gives 32 bits, not {dtype}"), "use `cast` or `bitcast`");
        }
        let scalar = t.int(0);
        let largest = operands.iter().fold(scalar, |largest, operand| t.broadcast([largest, operand.value])[0]);
        let operands = operands.iter().map(|operand| t.broadcast([largest, operand.value])[1]).collect();
        t.pure(Op::Inline(text, operands), U::KNOWN, t.kernel.shape(largest))
    })
}

fn check(text: &str, operands: usize) -> Result<(), String> {
    let is_word = |word: &str| word.chars().all(|c| c.is_ascii_alphanumeric() || c == '.');
    let (name, rest) = text.split_once([' ', '\t']).unwrap_or((text, ""));
    if text.contains([';', '\n']) || operands == 0 {
        return Err("is not one instruction with operands".into());
    }
    if !is_word(name) || !OPCODES.split_whitespace().any(|opcode| name.split('.').next() == Some(opcode)) {
        return Err("is no instruction of arithmetic, logic or conversion".into());
    }
    let mut written = rest.split(',').map(str::trim);
    if written.next() != Some("$0") {
        return Err("does not give its result to `$0`".into());
    }
    let is_number = |word: &str| word.starts_with(|c: char| c.is_ascii_digit()) && is_word(word);
    let is_known = |word: &str| {
        (1..=operands).any(|at| word == format!("${at}")) || is_number(word.strip_prefix('-').unwrap_or(word))
    };
    match written.find(|word| !is_known(word)) {
        Some(word) => Err(format!("has {word:?}, which is neither a number nor one of `$1` to `${operands}`")),
        None => Ok(()),
    }
}
