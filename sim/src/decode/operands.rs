//! Reads one instruction's modifiers, in any order, and its operands, in order. Whatever is left unread is an error,
//! so that no modifier is ignored in silence.

use super::symbols::Symbols;
use super::types::*;
use crate::program::*;
use crate::ptx::{Operand, Space};

pub struct Decoder<'a, 's> {
    pub symbols: &'s mut Symbols<'a>,
    pub opcode: &'a str,
    pub modifiers: Vec<&'a str>,
    pub operands: &'a [Operand<'a>],
    /// Whether the instruction names `.shared::cluster`.
    pub reaches_peers: bool,
    pub meeting: Meeting,
    pub copy: Option<(Slot, Slot)>,
}

/// Whether a register may be wider than the instruction's type, as in `ld`, `st` and `cvt`.
#[derive(Clone, Copy, PartialEq)]
pub enum Fit {
    Exact,
    OrWider,
}

fn check_fit(name: &str, declared: Type, wanted: Type, fit: Fit) -> Result<(), Refusal> {
    if declared.bits == wanted.bits || (fit == Fit::OrWider && (wanted.bits..=64).contains(&declared.bits)) {
        return Ok(());
    }
    Err(format!("`{name}` is a .{} register, where .{} is needed", declared.name, wanted.name))
}

impl<'a> Decoder<'a, '_> {
    /// Takes the first modifier that `read` accepts.
    pub fn find<T>(&mut self, read: impl Fn(&'a str) -> Option<T>) -> Option<T> {
        let (index, value) = self.modifiers.iter().enumerate().find_map(|(i, word)| Some((i, read(word)?)))?;
        self.modifiers.remove(index);
        Some(value)
    }

    /// Takes the first modifier that is among the space-separated `choices`.
    pub fn any(&mut self, choices: &str) -> Option<&'a str> {
        self.find(|word| choices.split(' ').any(|choice| choice == word).then_some(word))
    }

    pub fn has(&mut self, choices: &str) -> bool {
        self.any(choices).is_some()
    }

    pub fn need(&mut self, choices: &str) -> Result<&'a str, Refusal> {
        self.any(choices).ok_or_else(|| match choices.contains(' ') {
            true => format!("expected one of .{}", choices.replace(' ', ", .")),
            false => format!("expected .{choices}"),
        })
    }

    /// Takes the first of the types in `choices`.
    pub fn ty(&mut self, choices: &str) -> Result<Type, Refusal> {
        Ok(Type::named(self.need(choices)?).expect("the choices are type names"))
    }

    pub fn is_float(&self) -> bool {
        self.modifiers.last().and_then(|name| Type::named(name)?.format()).is_some()
    }

    pub fn space(&mut self) -> Space {
        let space = self.find(|word| match word {
            "global" => Some(Space::Global),
            "shared" | "shared::cta" | "shared::cluster" => Some(Space::Shared),
            "local" => Some(Space::Local),
            "param" | "param::entry" | "param::func" => Some(Space::Param),
            "const" => Some(Space::Const),
            _ => None,
        });
        space.unwrap_or(Space::Generic)
    }

    /// The host takes no part in a launch.
    pub fn scope(&mut self) -> Option<Scope> {
        self.any("cta cluster gpu sys").map(|word| match word {
            "cta" => Scope::Block,
            "cluster" => Scope::Cluster,
            _ => Scope::Gpu,
        })
    }

    pub fn more(&self) -> bool {
        !self.operands.is_empty()
    }

    pub fn operand(&mut self) -> Result<&'a Operand<'a>, Refusal> {
        self.operands.split_off_first().ok_or_else(|| "an operand is missing".into())
    }

    pub fn finish(&self) -> Result<(), Refusal> {
        match self.modifiers.first() {
            Some(word) => Err(format!("the modifier `.{word}` is unknown or not simulated here")),
            None if self.more() => Err("there are too many operands".into()),
            None => Ok(()),
        }
    }

    fn mention(&mut self, reg: Reg, written: bool) {
        self.symbols.mentions.extend(reg.into_iter().filter(|&slot| slot > SINK).map(|slot| (slot, written)));
    }

    pub fn source_of(&mut self, operand: &Operand<'a>, ty: Type, fit: Fit) -> Result<Reg, Refusal> {
        let &Operand::Name(name, offset) = operand else {
            let bits = literal(operand, ty).ok_or_else(|| format!("expected a register or a .{} number", ty.name))?;
            return Ok(self.symbols.constant(bits));
        };
        if let Some((reg, declared)) = self.symbols.register(name).filter(|_| offset == 0) {
            check_fit(name, declared, ty, fit)?;
            self.mention(reg, false);
            return Ok(reg);
        } else if let Some((home, address)) = self.symbols.variable(name) {
            let address = address.wrapping_add(offset) & low_bits(ty.bits);
            let [low, high] = self.symbols.constant(address);
            let has_rank = home == Space::Shared && ty.bits >= 32;
            return Ok([if has_rank { self.symbols.preset(Preset::SharedAddress(address as u32)) } else { low }, high]);
        }
        self.symbols.special_register(name).filter(|_| offset == 0).ok_or_else(|| format!("`{name}` is not declared"))
    }

    pub fn result_named(&mut self, name: &'a str, ty: Type, fit: Fit) -> Result<Reg, Refusal> {
        if name == "_" {
            return Ok([SINK; 2]);
        }
        let (reg, declared) =
            self.symbols.register(name).ok_or_else(|| format!("`{name}` is not a declared register"))?;
        check_fit(name, declared, ty, fit)?;
        self.mention(reg, true);
        Ok(reg.map(|slot| slot.max(SINK)))
    }

    pub fn result_of(&mut self, operand: &Operand<'a>, ty: Type, fit: Fit) -> Result<Reg, Refusal> {
        match *operand {
            Operand::Name(name, 0) => self.result_named(name, ty, fit),
            _ => Err("expected a register for the result".into()),
        }
    }

    pub fn source(&mut self, ty: Type) -> Result<Reg, Refusal> {
        let operand = self.operand()?;
        self.source_of(operand, ty, Fit::Exact)
    }

    /// A 32-bit source.
    pub fn word(&mut self) -> Result<Slot, Refusal> {
        Ok(self.source(B32)?[0])
    }

    pub fn result(&mut self, ty: Type) -> Result<Reg, Refusal> {
        let operand = self.operand()?;
        self.result_of(operand, ty, Fit::Exact)
    }

    /// The lower and the upper half of a register of 128 bits.
    pub fn quad(&mut self, written: bool) -> Result<[Reg; 2], Refusal> {
        let register = match *self.operand()? {
            Operand::Name(name, 0) => self.symbols.register(name).filter(|found| found.1.bits == 128),
            _ => None,
        };
        let (low, _) = register.ok_or("expected a .b128 register")?;
        let halves = [low, low.map(|slot| slot + 2)];
        halves.into_iter().for_each(|half| self.mention(half, written));
        Ok(halves)
    }

    /// A result of 32 bits or less and the optional predicate after its `|`.
    pub fn result_pair(&mut self, ty: Type) -> Result<[Slot; 2], Refusal> {
        match *self.operand()? {
            Operand::Pair(a, b) => {
                Ok([self.result_named(a, ty, Fit::Exact)?[0], self.result_named(b, PRED, Fit::Exact)?[0]])
            }
            ref operand => self.result_of(operand, ty, Fit::Exact),
        }
    }

    /// The items of a `{ }` list of `count`. One item needs no braces.
    pub fn vector(&mut self, count: usize) -> Result<&'a [Operand<'a>], Refusal> {
        let items = match self.operand()? {
            Operand::Vector(items) => items.as_slice(),
            single => std::slice::from_ref(single),
        };
        if items.len() == count { Ok(items) } else { Err(format!("expected {count} values, found {}", items.len())) }
    }

    pub fn sources(&mut self, count: usize, ty: Type, fit: Fit) -> Result<Vec<Reg>, Refusal> {
        self.vector(count)?.iter().map(|item| self.source_of(item, ty, fit)).collect()
    }

    pub fn results(&mut self, count: usize, ty: Type, fit: Fit) -> Result<Vec<Reg>, Refusal> {
        self.vector(count)?.iter().map(|item| self.result_of(item, ty, fit)).collect()
    }

    pub fn predicate_of(&mut self, operand: &Operand<'a>) -> Result<Predicate, Refusal> {
        let (operand, negated) = match *operand {
            Operand::Not(name) => (&Operand::Name(name, 0), true),
            _ => (operand, false),
        };
        Ok(Predicate { slot: self.source_of(operand, PRED, Fit::Exact)?[0], negated })
    }

    pub fn predicate(&mut self) -> Result<Predicate, Refusal> {
        let operand = self.operand()?;
        self.predicate_of(operand)
    }

    /// The width of the next operand, if it is a register.
    pub fn next_register_bits(&mut self) -> Option<u32> {
        match self.operands.first()? {
            Operand::Name(name, _) | Operand::Not(name) => Some(self.symbols.register(name)?.1.bits),
            _ => None,
        }
    }

    pub fn immediate(&mut self) -> Result<i64, Refusal> {
        match *self.operand()? {
            Operand::Integer(value) => Ok(value as i64),
            _ => Err("expected an integer constant".into()),
        }
    }

    pub fn name(&mut self) -> Result<&'a str, Refusal> {
        match *self.operand()? {
            Operand::Name(name, 0) => Ok(name),
            _ => Err("expected a label".into()),
        }
    }

    pub fn address(&mut self, space: Space) -> Result<Address, Refusal> {
        self.address_with_coordinates(space, 0).map(|(address, _)| address)
    }

    pub fn address_with_coordinates(&mut self, space: Space, rank: usize) -> Result<(Address, Vec<Slot>), Refusal> {
        let Operand::Address(base, coordinates) = self.operand()? else {
            return Err("expected an address in [ ]".into());
        };
        if coordinates.len() != rank {
            return Err(format!("expected {rank} coordinates, found {}", coordinates.len()));
        }
        let (base, offset) = match **base {
            Operand::Integer(address) => ([ZERO; 2], address),
            Operand::Name(name, offset) => match self.symbols.variable(name) {
                Some((home, address)) if home == space => (self.symbols.base_of(home), address.wrapping_add(offset)),
                // The parameters of a call lie in local memory.
                Some((Space::Local, address)) if space == Space::Param => {
                    let offset = address.wrapping_add(offset);
                    return Ok((
                        Address { space: Space::Local, base: [ZERO; 2], offset, reaches_peers: false },
                        Vec::new(),
                    ));
                }
                Some((home, address)) if space == Space::Generic && home != Space::Param => {
                    (self.symbols.base_of(home), (window(home) + address).wrapping_add(offset))
                }
                Some(_) => return Err(format!("`{name}` is in another state space")),
                None => {
                    let ty = if matches!(space, Space::Global | Space::Generic) { B64 } else { B32 };
                    (self.source_of(&Operand::Name(name, 0), ty, Fit::OrWider)?, offset)
                }
            },
            _ => return Err("expected a register, a variable or an integer as the address".into()),
        };
        let reaches_peers = self.reaches_peers || space == Space::Generic;
        let coordinates = coordinates.iter().map(|item| Ok(self.source_of(item, B32, Fit::Exact)?[0]));
        Ok((Address { space, base, offset, reaches_peers }, coordinates.collect::<Result<_, Refusal>>()?))
    }

    /// Reads a result and sources of the given types, and makes them one operation.
    pub fn alu(&mut self, result: Type, sources: &[Type], spread: Spread, compute: Compute) -> Result<Op, Refusal> {
        let result = self.result(result)?;
        let sources = sources.iter().map(|&ty| self.source(ty)).collect::<Result<Vec<_>, _>>()?;
        Ok(Op::Alu(alu(result, &sources, spread, compute)))
    }
}

pub fn alu(result: Reg, operands: &[Reg], spread: Spread, compute: Compute) -> Alu {
    let sources = std::array::from_fn(|i| operands.get(i % 4).map_or(ZERO, |reg| reg[i / 4]));
    Alu { result, sources, compute, spread }
}
