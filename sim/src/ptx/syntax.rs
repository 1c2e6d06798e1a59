//! The syntax tree of a module. It borrows the source text, and no name in it is resolved yet.

use super::Target;

/// On every target.
pub const REGISTERS_PER_SM: u32 = 65536;

/// The opcodes that calls of the driver's two functions become. No PTX can spell them.
pub const PRINT: &str = "call vprintf";
pub const FAIL: &str = "call __assertfail";

pub struct Source<'a> {
    pub version: (u32, u32),
    pub target: Target,
    pub variables: Vec<Variable<'a>>,
    pub kernels: Vec<Kernel<'a>>,
}

pub struct Kernel<'a> {
    pub line: u32,
    pub name: &'a str,
    pub params: Vec<Variable<'a>>,
    pub bounds: Bounds,
    /// The statements with their lines, from the opening brace to the closing one.
    pub body: Vec<(u32, Statement<'a>)>,
}

/// A `.func` with a body.
pub struct Function<'a> {
    pub name: &'a str,
    /// The results, then the parameters.
    pub params: Vec<Variable<'a>>,
    pub body: Vec<(u32, Statement<'a>)>,
}

/// The directives that limit how a kernel is launched.
#[derive(Clone, Copy, Debug, Default)]
pub struct Bounds {
    pub required_block: Option<[u32; 3]>,
    pub max_threads: Option<u32>,
    pub min_blocks_per_sm: Option<u32>,
    pub max_registers: Option<u32>,
    pub required_cluster: Option<[u32; 3]>,
    pub max_cluster_blocks: Option<u32>,
    pub explicit_cluster: bool,
}

impl Bounds {
    /// The most threads that a block may have.
    pub fn threads(&self) -> Option<u32> {
        self.required_block.and_then(|block| block.into_iter().reduce(u32::saturating_mul)).or(self.max_threads)
    }

    /// The most registers that a thread may start with, where the directives say.
    pub fn registers(&self) -> Option<u32> {
        let share = self.threads().zip(self.min_blocks_per_sm).map(|(threads, blocks)| {
            REGISTERS_PER_SM / threads.div_ceil(32).saturating_mul(32).saturating_mul(blocks) / 8 * 8
        });
        let stated = self.max_registers.map(|count| count.min(256).next_multiple_of(8));
        Some(stated.into_iter().chain(share).min()?.min(256))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Space {
    Generic,
    Global,
    Shared,
    Local,
    Param,
    Const,
}

impl std::fmt::Display for Space {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

#[derive(Clone)]
pub struct Variable<'a> {
    pub line: u32,
    pub name: &'a str,
    pub space: Space,
    pub type_name: &'a str,
    pub align: Option<u64>,
    /// `None` for an array of unstated size.
    pub elements: Option<u64>,
    pub initializer: Vec<Operand<'a>>,
}

#[derive(Clone)]
pub enum Statement<'a> {
    Open,
    Close,
    /// One register, or `count` numbered ones.
    Registers {
        type_name: &'a str,
        name: &'a str,
        count: Option<u64>,
    },
    Variable(Variable<'a>),
    Label(&'a str),
    BranchTargets(&'a str, Vec<&'a str>),
    Instruction(Instruction<'a>),
    /// Only until calls are inlined.
    Call(Call<'a>),
    /// Each parameter of an inlined function, with the caller's variable that it stands for.
    Aliases(Vec<(&'a str, &'a str)>),
}

#[derive(Clone)]
pub struct Call<'a> {
    pub guard: Option<Operand<'a>>,
    pub name: &'a str,
    /// The results, then the arguments.
    pub arguments: Vec<&'a str>,
}

#[derive(Clone)]
pub struct Instruction<'a> {
    pub guard: Option<Operand<'a>>,
    /// The opcode, then its modifiers, without their dots.
    pub words: Vec<&'a str>,
    pub operands: Vec<Operand<'a>>,
}

#[derive(Clone, Debug)]
pub enum Operand<'a> {
    /// A register, label or variable, with an offset in bytes.
    Name(&'a str, u64),
    Not(&'a str),
    Integer(u64),
    /// The bits of a `0f` literal.
    Single(u32),
    Double(f64),
    Vector(Vec<Operand<'a>>),
    /// `a|b`.
    Pair(&'a str, &'a str),
    /// `[base+offset]`, or `[map, {coordinates}]`.
    Address(Box<Operand<'a>>, Vec<Operand<'a>>),
}
