//! Replaces each `call` by the body of its function, so that a kernel is one piece of code with no stack.

use super::*;
use crate::{Error, Result};

/// The most statements that a kernel may grow to.
const MAX_STATEMENTS: usize = 1 << 21;
const MAX_CALL_DEPTH: usize = 64;
/// The label at the end of an inlined body. No PTX can spell it.
const RETURN: &str = "the end of the function";

type Body<'a> = Vec<(u32, Statement<'a>)>;

/// The statements of `body`, with no [`Statement::Call`] left.
pub fn inline_calls<'a>(body: &Body<'a>, functions: &[Function<'a>]) -> Result<Body<'a>> {
    let mut inliner = Inliner { functions, callers: Vec::new(), inlined: Vec::with_capacity(body.len()) };
    inliner.append(body)?;
    Ok(inliner.inlined)
}

struct Inliner<'a, 'f> {
    functions: &'f [Function<'a>],
    callers: Vec<&'a str>,
    inlined: Body<'a>,
}

fn instruction<'a>(guard: Option<Operand<'a>>, opcode: &'a str, operands: Vec<Operand<'a>>) -> Statement<'a> {
    Statement::Instruction(Instruction { guard, words: vec![opcode], operands })
}

fn leave(guard: Option<Operand>) -> Statement {
    instruction(guard, "bra", vec![Operand::Name(RETURN, 0)])
}

impl<'a> Inliner<'a, '_> {
    fn append(&mut self, body: &Body<'a>) -> Result<()> {
        for &(line, ref statement) in body {
            match statement {
                Statement::Call(call) => self.call(line, call)?,
                Statement::Instruction(text) if text.words[0] == "ret" && !self.callers.is_empty() => {
                    self.inlined.push((line, leave(text.guard.clone())));
                }
                other => self.inlined.push((line, other.clone())),
            }
        }
        Ok(())
    }

    fn call(&mut self, line: u32, Call { guard, name, arguments }: &Call<'a>) -> Result<()> {
        let refuse = |why: String| Err(Error::Parse { line, message: format!("cannot call `{name}`: {why}") });
        let function = match self.functions.iter().find(|function| function.name == *name) {
            Some(function) => function,
            None if let Some(opcode) = [PRINT, FAIL].into_iter().find(|opcode| opcode["call ".len()..] == **name) => {
                let place = |name| Operand::Address(Box::new(Operand::Name(name, 0)), Vec::new());
                let places = arguments.iter().copied().map(place).collect();
                self.inlined.push((line, instruction(guard.clone(), opcode, places)));
                return Ok(());
            }
            None => return refuse("the module does not define it".into()),
        };
        if arguments.len() != function.params.len() {
            return refuse(format!("it has {} results and parameters, not {}", function.params.len(), arguments.len()));
        } else if self.callers.contains(name) {
            return refuse("recursion is not simulated".into());
        } else if self.callers.len() == MAX_CALL_DEPTH || self.inlined.len() > MAX_STATEMENTS {
            return refuse(format!("calls may nest {MAX_CALL_DEPTH} deep, and add up to {MAX_STATEMENTS} statements"));
        }
        self.inlined.push((line, Statement::Open));
        self.inlined.extend(guard.iter().map(|guard| match *guard {
            Operand::Name(name, _) => (line, leave(Some(Operand::Not(name)))),
            Operand::Not(name) => (line, leave(Some(Operand::Name(name, 0)))),
            _ => unreachable!("a guard is a name"),
        }));
        let aliases = function.params.iter().map(|param| param.name).zip(arguments.iter().copied());
        self.inlined.push((line, Statement::Aliases(aliases.collect())));
        self.callers.push(name);
        self.append(&function.body)?;
        self.callers.pop();
        self.inlined.extend([(line, Statement::Label(RETURN)), (line, Statement::Close)]);
        Ok(())
    }
}
