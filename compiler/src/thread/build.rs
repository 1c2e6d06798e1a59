//! Builds per-thread code, folding constants, sharing equal results and keeping invariants out of main loops.

use bittile_formats::DType;
use rustc_hash::FxHashMap;

use super::{Block, Instruction, Op, Program, Reg, Statement, Touch, Variable};
use crate::ir::{Binary, Compare};

#[derive(Default)]
struct Scope {
    block: Block,
    known: FxHashMap<(Op, Vec<Reg>), Reg>,
}

pub(crate) struct Builder {
    scopes: Vec<Scope>,
    /// Of each register: the scope that defines it, and its value if that is a constant.
    registers: Vec<(usize, Option<u32>)>,
    variables: u32,
    texts: Vec<String>,
    /// The outermost scope that pure instructions may move to. Elsewhere hoisting would only hold registers.
    pub hoist_to: Option<usize>,
    pub origin: u32,
}

impl Builder {
    pub fn new() -> Self {
        let scopes = vec![Scope::default()];
        Self { scopes, registers: Vec::new(), variables: 0, texts: Vec::new(), hoist_to: None, origin: 0 }
    }

    pub fn finish(mut self) -> Program {
        Program {
            body: self.close(),
            registers: self.registers.len() as u32,
            variables: self.variables,
            texts: self.texts,
        }
    }

    pub fn depth(&self) -> usize {
        self.scopes.len() - 1
    }

    pub fn depth_of(&self, register: Reg) -> usize {
        self.registers[register.0 as usize].0
    }

    pub fn value_of(&self, register: Reg) -> Option<u32> {
        self.registers[register.0 as usize].1
    }

    pub fn open(&mut self) {
        self.scopes.push(Scope::default());
    }

    pub fn close(&mut self) -> Block {
        self.scopes.pop().expect("a scope is closed only after it was opened").block
    }

    /// The statements so far of the innermost scope.
    pub fn current_block(&mut self) -> &mut Block {
        &mut self.scopes.last_mut().expect("the outermost scope is open until the end").block
    }

    pub fn push(&mut self, statement: Statement) {
        self.current_block().push(statement);
    }

    pub fn touch(&mut self, touch: Touch) {
        self.push(Statement::Touch(touch, self.origin));
    }

    /// A register that the current scope defines by other means than an instruction.
    pub fn register(&mut self) -> Reg {
        self.registers.push((self.depth(), None));
        Reg(self.registers.len() as u32 - 1)
    }

    pub fn variable(&mut self) -> Variable {
        self.variables += 1;
        Variable(self.variables - 1)
    }

    pub fn text(&mut self, text: String) -> u32 {
        self.texts.push(text);
        self.texts.len() as u32 - 1
    }

    pub fn get(&mut self, variable: Variable) -> Reg {
        self.effect(Op::Get(variable), &[])[0]
    }

    pub fn set(&mut self, variable: Variable, value: Reg) {
        self.effect(Op::Set(variable), &[value]);
    }

    /// An instruction that stays where it is.
    pub fn effect(&mut self, op: Op, args: &[Reg]) -> Vec<Reg> {
        let first = self.append(self.depth(), op, args, false);
        results(first, &op)
    }

    /// An instruction whose results depend on its arguments alone.
    pub fn pure_many(&mut self, op: Op, args: &[Reg]) -> Vec<Reg> {
        let key = (op, args.to_vec());
        let first = self.scopes.iter().find_map(|scope| scope.known.get(&key).copied()).unwrap_or_else(|| {
            let floor = match op {
                Op::Constant(_) => 0,
                _ => self.hoist_to.unwrap_or(self.depth()),
            };
            let depth = args.iter().map(|&arg| self.depth_of(arg)).fold(floor, usize::max);
            let first = self.append(depth, op, args, true);
            self.scopes[depth].known.insert(key, first);
            first
        });
        results(first, &op)
    }

    pub fn pure(&mut self, op: Op, args: &[Reg]) -> Reg {
        self.fold(op, args).unwrap_or_else(|| self.pure_many(op, args)[0])
    }

    pub fn constant(&mut self, bits: u32) -> Reg {
        self.pure_many(Op::Constant(bits), &[])[0]
    }

    pub fn integer(&mut self, op: Binary, a: Reg, b: Reg) -> Reg {
        self.pure(Op::Integer(op), &[a, b])
    }

    /// `a op b` for a constant `b`.
    pub fn with(&mut self, op: Binary, a: Reg, b: u32) -> Reg {
        let b = self.constant(b);
        self.integer(op, a, b)
    }

    pub fn compare(&mut self, op: Compare, a: Reg, b: Reg) -> Reg {
        self.pure(Op::Compare(op, DType::I32), &[a, b])
    }

    /// `a op b` for a constant `b`.
    pub fn compare_with(&mut self, op: Compare, a: Reg, b: u32) -> Reg {
        let b = self.constant(b);
        self.compare(op, a, b)
    }

    pub fn select(&mut self, condition: Reg, yes: Reg, no: Reg) -> Reg {
        self.pure(Op::Select, &[condition, yes, no])
    }

    /// A logical shift: to the left, or for a negative distance to the right.
    pub fn shift(&mut self, word: Reg, left: i32) -> Reg {
        self.with(if left >= 0 { Binary::Shl } else { Binary::ShrUnsigned }, word, left.unsigned_abs())
    }

    fn append(&mut self, depth: usize, op: Op, args: &[Reg], floats: bool) -> Reg {
        let first_result = Reg(self.registers.len() as u32);
        let value = if let Op::Constant(bits) = op { Some(bits) } else { None };
        self.registers.extend((0..op.results()).map(|_| (depth, value)));
        let instruction = Instruction { op, args: args.to_vec(), first_result, origin: self.origin, floats };
        self.scopes[depth].block.push(Statement::Do(instruction));
        first_result
    }

    fn fold(&mut self, op: Op, args: &[Reg]) -> Option<Reg> {
        use Binary::*;
        let value = |index: usize| args.get(index).and_then(|&arg| self.value_of(arg));
        let bits = match (op, value(0), value(1)) {
            (Op::Integer(op), Some(a), Some(b)) => op.on_integers(a as i32, b as i32)? as u32,
            (Op::Integer(Mul | And), _, Some(0)) | (Op::Integer(Mul | And), Some(0), _) => 0,
            (Op::Integer(Add | Sub | Or | Xor | Shl | Shr | ShrUnsigned), _, Some(0)) => return Some(args[0]),
            (Op::Integer(Mul), _, Some(1)) | (Op::Integer(And), _, Some(u32::MAX)) => return Some(args[0]),
            (Op::Integer(Add | Or), Some(0), _) => return Some(args[1]),
            (Op::Advance, _, Some(0)) => return Some(args[0]),
            (Op::Select, Some(truth), _) => return Some(args[if truth != 0 { 1 } else { 2 }]),
            (Op::Select, ..) if args[1] == args[2] => return Some(args[1]),
            (Op::Halves([0, 1]), ..) if args[0] == args[1] => return Some(args[0]),
            (Op::Halves([low, high]), Some(a), Some(b)) => (a >> (16 * low) & 0xffff) | (b >> (16 * high)) << 16,
            _ => return None,
        };
        Some(self.constant(bits))
    }
}

fn results(first: Reg, op: &Op) -> Vec<Reg> {
    (first.0..first.0 + op.results()).map(Reg).collect()
}
