//! Counts the registers that per-thread code keeps alive at once, where each result is computed as late as it can be.

use super::{Block, Instruction, Op, Program, Reg, Statement};

/// The most that are alive at any instruction.
pub(crate) fn most_alive(program: &Program) -> u32 {
    let mut walk = Walk { lives: vec![None; program.registers as usize], now: 0, loops: Vec::new() };
    walk.block(&program.body);
    let mut changes = vec![0_i32; walk.now as usize + 2];
    for Life { from, to, words } in walk.lives.into_iter().flatten() {
        changes[from as usize] += words;
        changes[to as usize] -= words;
    }
    changes.into_iter().fold((0, 0), |(alive, most), change| (alive + change, most.max(alive + change))).1 as u32
}

#[derive(Clone, Copy)]
struct Life {
    from: u32,
    to: u32,
    /// None for a constant, a truth value, and what follows from parameters alone.
    words: i32,
}

struct Walk {
    lives: Vec<Option<Life>>,
    now: u32,
    /// The start of each loop around here, and what it reads from before that.
    loops: Vec<(u32, Vec<Reg>)>,
}

impl Walk {
    fn block(&mut self, block: &Block) {
        let floating = block.iter().filter_map(|statement| match statement {
            Statement::Do(instruction) if instruction.floats => Some(instruction),
            _ => None,
        });
        let makers: rustc_hash::FxHashMap<Reg, &Instruction> =
            floating.flat_map(|one| one.results().map(move |result| (result, one))).collect();
        for statement in block.iter().filter(|own| !matches!(own, Statement::Do(one) if one.floats)) {
            let mut needed = Vec::new();
            reads(statement, &mut needed);
            needed.reverse();
            while let Some(register) = needed.pop() {
                let Some(maker) = makers.get(&register).filter(|_| self.lives[register.0 as usize].is_none()) else {
                    continue;
                };
                let is_missing = |arg: &&Reg| makers.contains_key(arg) && self.lives[arg.0 as usize].is_none();
                match maker.args.iter().find(is_missing) {
                    Some(&arg) => needed.extend([register, arg]),
                    None => self.run(maker),
                }
            }
            match statement {
                Statement::Do(instruction) => self.run(instruction),
                Statement::If(_, branches) => branches.iter().for_each(|branch| self.block(branch)),
                Statement::For { body, .. } => {
                    self.loops.push((self.now, Vec::new()));
                    self.block(body);
                    self.loops.pop().into_iter().flat_map(|(_, kept)| kept).for_each(|register| self.read(register));
                }
                Statement::Touch(..) => {}
            }
        }
    }

    fn read(&mut self, register: Reg) {
        let Some(life) = &mut self.lives[register.0 as usize] else { return };
        life.to = self.now;
        if let Some((_, kept)) = self.loops.last_mut().filter(|(start, _)| life.from <= *start) {
            kept.push(register);
        }
    }

    fn run(&mut self, instruction: &Instruction) {
        self.now += 1;
        instruction.args.iter().for_each(|&arg| self.read(arg));
        let varies = |arg: &Reg| self.lives[arg.0 as usize].is_some_and(|life| life.words > 0);
        let words = match instruction.op {
            Op::Compare(..) | Op::Constant(_) | Op::Parameter(_) | Op::BlockId(_) | Op::SharedBase => 0,
            Op::Integer(_) | Op::Advance | Op::Pin if !instruction.args.iter().any(varies) => 0,
            Op::Advance | Op::Follow => 2,
            _ => 1,
        };
        instruction
            .results()
            .for_each(|own| self.lives[own.0 as usize] = Some(Life { from: self.now, to: self.now, words }));
    }
}

fn reads(statement: &Statement, all: &mut Vec<Reg>) {
    match statement {
        Statement::Do(instruction) => all.extend(&instruction.args),
        Statement::If(condition, branches) => {
            all.push(*condition);
            branches.iter().flatten().for_each(|inner| reads(inner, all));
        }
        Statement::For { body, .. } => body.iter().for_each(|inner| reads(inner, all)),
        Statement::Touch(..) => {}
    }
}
