//! The names of one kernel: nested scopes of registers, labels and variables, and the slots and addresses they get.

use rustc_hash::FxHashMap;

use super::types::{Kind, Refusal, Type, literal};
use crate::program::{Preset, Program, Reg, SHARED_START, SINK, Slot, ZERO, window};
use crate::ptx::{Space, Variable};

/// Limits on what a kernel declares, in bytes.
const MAX_STATIC_SHARED: u64 = 48 << 10;
const MAX_LOCAL: u64 = 512 << 10;
const MAX_PARAMS: u64 = 32764;
const MAX_CONSTANTS: u64 = 16 << 20;

#[derive(Default)]
struct Scope<'a> {
    registers: FxHashMap<&'a str, Type>,
    /// Numbered registers, with their count. A range may share its name with a single register.
    ranges: FxHashMap<&'a str, (Type, u64)>,
    used: FxHashMap<&'a str, (Reg, Type)>,
    variables: FxHashMap<&'a str, (Space, u64)>,
    labels: Labels<'a>,
}

#[derive(Default)]
pub struct Labels<'a> {
    pub places: FxHashMap<&'a str, u32>,
    pub tables: FxHashMap<&'a str, &'a [&'a str]>,
}

pub struct Symbols<'a> {
    pub program: Program,
    pub param_bytes: u32,
    /// The registers that the current instruction names, and whether it writes each.
    pub mentions: Vec<(Slot, bool)>,
    /// The carry flag of `add.cc`.
    pub carry: Slot,
    scopes: Vec<Scope<'a>>,
    presets: FxHashMap<Preset, Slot>,
}

impl<'a> Symbols<'a> {
    pub fn new() -> Self {
        let carry = SINK + 1;
        let zero = Preset::Constant(0);
        Symbols {
            program: Program { slots: carry + 1, presets: vec![(ZERO, zero)], ..Program::default() },
            param_bytes: 0,
            mentions: Vec::new(),
            carry,
            scopes: vec![Scope::default()],
            presets: FxHashMap::from_iter([(zero, ZERO)]),
        }
    }

    pub fn open(&mut self, labels: Labels<'a>) {
        self.scopes.push(Scope { labels, ..Scope::default() });
    }

    pub fn close(&mut self) {
        self.scopes.pop();
    }

    fn innermost(&mut self) -> &mut Scope<'a> {
        self.scopes.last_mut().expect("the module's scope is never closed")
    }

    pub fn new_slot(&mut self) -> Slot {
        self.program.slots += 1;
        self.program.slots - 1
    }

    pub fn preset(&mut self, preset: Preset) -> Slot {
        if let Some(&slot) = self.presets.get(&preset) {
            return slot;
        }
        let slot = self.new_slot();
        self.presets.insert(preset, slot);
        self.program.presets.push((slot, preset));
        slot
    }

    pub fn constant(&mut self, value: u64) -> Reg {
        [value as u32, (value >> 32) as u32].map(|word| self.preset(Preset::Constant(word)))
    }

    /// What the addresses of a block's variables in `home` start from.
    pub fn base_of(&mut self, home: Space) -> Reg {
        [if home == Space::Shared { self.preset(Preset::SharedAddress(0)) } else { ZERO }, ZERO]
    }

    pub fn declare_registers(&mut self, type_name: &str, name: &'a str, count: Option<u64>) -> Result<(), Refusal> {
        let ty = Type::named(type_name).ok_or_else(|| format!("registers of type `.{type_name}` are not simulated"))?;
        let is_new = match count {
            Some(count) => self.innermost().ranges.insert(name, (ty, count)).is_none(),
            None => self.innermost().registers.insert(name, ty).is_none(),
        };
        if is_new { Ok(()) } else { Err(format!("`{name}` is declared twice")) }
    }

    /// A declared register. It gets its slots when first named, since compilers declare far more than they use.
    pub fn register(&mut self, name: &'a str) -> Option<(Reg, Type)> {
        for depth in (0..self.scopes.len()).rev() {
            if let Some(&found) = self.scopes[depth].used.get(name) {
                return Some(found);
            } else if let Some(ty) = self.scopes[depth].declared_type(name) {
                let reg = [self.new_slot(), if ty.bits >= 64 { self.new_slot() } else { ZERO }];
                // The upper half of 128 bits has the next two slots.
                self.program.slots += if ty.bits == 128 { 2 } else { 0 };
                self.scopes[depth].used.insert(name, (reg, ty));
                return Some((reg, ty));
            }
        }
        None
    }

    pub fn special_register(&mut self, name: &str) -> Option<Reg> {
        let (base, axis) = name.split_once('.').unwrap_or((name, ""));
        let axis = ["x", "y", "z"].iter().position(|&name| name == axis);
        let preset = match (base, axis) {
            ("%tid", Some(axis)) => Preset::ThreadId(axis),
            ("%ntid", Some(axis)) => Preset::BlockSize(axis),
            ("%ctaid", Some(axis)) => Preset::BlockId(axis),
            ("%nctaid", Some(axis)) => Preset::GridSize(axis),
            ("%clusterid", Some(axis)) => Preset::ClusterId(axis),
            ("%nclusterid", Some(axis)) => Preset::ClusterCount(axis),
            ("%cluster_ctaid", Some(axis)) => Preset::BlockInCluster(axis),
            ("%cluster_nctaid", Some(axis)) => Preset::ClusterSize(axis),
            _ => match name {
                "%gridid" | "%clock_hi" | "%globaltimer_hi" => Preset::Constant(0),
                "%cluster_ctarank" => Preset::Rank,
                "%cluster_nctarank" => Preset::RankCount,
                "%is_explicit_cluster" => Preset::IsExplicitCluster,
                "%nwarpid" => Preset::Constant(64),
                "%laneid" => Preset::Lane,
                "%warpid" => Preset::Warp,
                "%lanemask_lt" => Preset::LaneMask([true, false, false]),
                "%lanemask_le" => Preset::LaneMask([true, true, false]),
                "%lanemask_eq" => Preset::LaneMask([false, true, false]),
                "%lanemask_ge" => Preset::LaneMask([false, true, true]),
                "%lanemask_gt" => Preset::LaneMask([false, false, true]),
                "%smid" => Preset::Sm,
                "%nsmid" => Preset::SmCount,
                "%dynamic_smem_size" => Preset::DynamicSharedBytes,
                "%total_smem_size" => Preset::TotalSharedBytes,
                _ => return None,
            },
        };
        Some([self.preset(preset), ZERO])
    }

    pub fn label(&self, name: &str) -> Result<u32, Refusal> {
        let place = self.scopes.iter().rev().find_map(|scope| scope.labels.places.get(name));
        place.copied().ok_or_else(|| format!("there is no label `{name}`"))
    }

    pub fn branch_targets(&self, name: &str) -> Result<Vec<u32>, Refusal> {
        let table = self.scopes.iter().rev().find_map(|scope| scope.labels.tables.get(name));
        table
            .ok_or_else(|| format!("there is no `.branchtargets` list `{name}`"))?
            .iter()
            .map(|l| self.label(l))
            .collect()
    }

    /// A variable's state space, and its address there.
    pub fn variable(&self, name: &str) -> Option<(Space, u64)> {
        self.scopes.iter().rev().find_map(|scope| scope.variables.get(name)).copied()
    }

    pub fn bind(&mut self, variable: &Variable<'a>, address: u64) -> Result<(), Refusal> {
        match self.innermost().variables.insert(variable.name, (variable.space, address)) {
            Some(_) => Err(format!("`{}` is declared twice", variable.name)),
            None => Ok(()),
        }
    }

    /// Gives each variable a second name. All are looked up first, since a new name may hide an old one.
    pub fn alias(&mut self, aliases: &[(&'a str, &str)]) -> Result<(), Refusal> {
        let look_up = |&(new, old): &(&'a str, &str)| match self.variable(old) {
            Some(place @ (Space::Local, _)) => Ok((new, place)),
            _ => Err(format!("`{old}` is not a .param variable of this call")),
        };
        let places = aliases.iter().map(look_up).collect::<Result<Vec<_>, _>>()?;
        self.innermost().variables.extend(places);
        Ok(())
    }

    /// Gives a variable of known size its place, and returns its address and its size.
    pub fn place(&mut self, variable: &Variable) -> Result<(u64, u64), Refusal> {
        let (ty, align) = element_type(variable)?;
        let given = variable.initializer.len() as u64;
        let elements = variable.elements.or((given > 0).then_some(given)).ok_or("this array needs a size")?;
        let size = elements.saturating_mul((ty.bits / 8).into());
        let program = &mut self.program;
        let mut constants = program.constants.len() as u32;
        let (used, limit, what, base) = match variable.space {
            Space::Shared => {
                (&mut program.static_shared_bytes, MAX_STATIC_SHARED, "static shared", SHARED_START.into())
            }
            Space::Local => (&mut program.local_bytes, MAX_LOCAL, "local", 0),
            Space::Param => (&mut self.param_bytes, MAX_PARAMS, "parameter", 0),
            Space::Global => (&mut constants, MAX_CONSTANTS, "module", window(Space::Const)),
            _ => (&mut constants, MAX_CONSTANTS, "module", 0),
        };
        let start = (base + u64::from(*used)).next_multiple_of(align) - base;
        if start.saturating_add(size) > limit {
            return Err(format!("`{}` takes {what} memory past its limit of {limit} bytes", variable.name));
        }
        *used = (start + size) as u32;
        program.constants.resize(constants as usize, 0);
        if given > 0 && (given > elements || !matches!(variable.space, Space::Global | Space::Const)) {
            return Err(format!("`{}` cannot hold this initializer", variable.name));
        }
        let width = ty.bits as usize / 8;
        for (i, value) in variable.initializer.iter().enumerate() {
            let bits = literal(value, ty).ok_or("only numbers are simulated as initializers")?;
            program.constants[start as usize + i * width..][..width].copy_from_slice(&bits.to_le_bytes()[..width]);
        }
        Ok((base + start, size))
    }
}

/// A variable's element type and its alignment.
pub fn element_type(variable: &Variable) -> Result<(Type, u64), Refusal> {
    let ty = Type::named(variable.type_name).filter(|ty| ty.kind != Kind::Predicate);
    let ty = ty.ok_or_else(|| format!("variables of type `.{}` are not simulated", variable.type_name))?;
    match variable.align.unwrap_or((ty.bits / 8).into()) {
        align if align.is_power_of_two() && align <= 1 << 16 => Ok((ty, align)),
        align => Err(format!("the alignment {align} is not a power of two up to 65536")),
    }
}

impl Scope<'_> {
    fn declared_type(&self, name: &str) -> Option<Type> {
        if let Some(&ty) = self.registers.get(name) {
            return Some(ty);
        }
        let digits = name.bytes().rev().take_while(u8::is_ascii_digit).count().min(10);
        (name.len() - digits..name.len()).find_map(|split| {
            let &(ty, count) = self.ranges.get(&name[..split])?;
            (name[split..].parse::<u64>().ok()? < count).then_some(ty)
        })
    }
}
