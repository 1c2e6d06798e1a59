//! The tile IR: structured SSA over two-dimensional tiles. A scalar is a tile of 1 x 1.
//!
//! Regions list only *pinned* nodes: effects, control flow, and work that threads do together. Every other node is
//! pure and floats; it belongs to the innermost region that one of its operands belongs to. Sharing equal nodes and
//! hoisting loop invariants therefore need no pass.

mod build;
mod columns;
mod factor;
mod facts;
mod op;
mod print;
mod verify;

use std::ops::{Index, IndexMut};

use bittile_formats::DType;
use rustc_hash::FxHashMap;

pub(crate) use self::columns::Inside;
pub(crate) use self::factor::Factor;
pub(crate) use self::facts::Facts;
pub(crate) use self::op::*;
use crate::error::{Diagnostic, Site};
use crate::{Target, Tiling};

/// Rows and columns.
pub(crate) type Shape = [u32; 2];

pub(crate) const SCALAR: Shape = [1, 1];
/// The most elements that one tile may have.
pub(crate) const LARGEST_TILE: u32 = 1 << 18;

/// The result of a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Value(pub(crate) u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct RegionId(u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ViewId(pub u32);

/// Truth values are `I32` zero or one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Type {
    pub dtype: DType,
    pub shape: Shape,
}

impl Type {
    pub const INDEX: Self = Self { dtype: DType::I32, shape: SCALAR };
}

#[derive(Clone, Debug)]
pub(crate) struct Node {
    pub op: Op,
    pub ty: Type,
    pub region: RegionId,
    pub facts: Facts,
    pub site: Site,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Region {
    pub parent: Option<RegionId>,
    pub depth: u32,
    /// Of a loop's body: the index, then the carried values.
    pub parameters: Vec<Value>,
    pub body: Vec<Value>,
    pub yields: Vec<Value>,
    pub pipelining: Pipelining,
}

/// What a loop has asked for its loads.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Pipelining {
    /// All that can be are pipelined, and the others draw a warning.
    #[default]
    Usual,
    /// The others are an error.
    Required,
    /// Only what dots multiply is, and nothing draws a warning.
    OfProducts,
}

/// Who may write the memory behind a view while the kernel runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mutability {
    /// Packed weights: not even the previous kernel writes them.
    Constant,
    ReadOnly,
    Writable,
}

/// A row-major matrix in global memory.
#[derive(Clone, Debug)]
pub(crate) struct View {
    pub name: String,
    pub dtype: DType,
    pub mutability: Mutability,
    /// The word that holds the address.
    pub address: u32,
    pub rows: Value,
    pub cols: Value,
    pub stride_bytes: Value,
    /// A power of two up to 16 that divides the address and the stride.
    pub align: u32,
}

/// Only packed weights have these properties so far, but each is relied on by itself.
impl View {
    /// Whether the previous kernel in the stream may still write it.
    pub fn depends_on_previous_kernel(&self) -> bool {
        self.mutability != Mutability::Constant
    }

    /// Whether its elements lie in the order in which lanes read them, and so need no swizzle.
    pub fn is_packed(&self) -> bool {
        self.mutability == Mutability::Constant
    }

    /// Whether a copy may read past a window into the rest of the view, since the language masks what lies there.
    pub fn masks_itself(&self) -> bool {
        self.mutability == Mutability::Constant
    }

    /// Whether it is known to hold no NaN.
    pub fn is_finite(&self) -> bool {
        self.mutability == Mutability::Constant
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Kernel {
    pub name: String,
    pub target: Target,
    pub tiling: Tiling,
    /// Whether it does without all that may take more registers or memory: dots stay the way round that they were
    /// written, transposed left sides pass through registers, and only what dots multiply is staged.
    pub is_as_written: bool,
    pub words: u32,
    pub grid: Vec<Value>,
    pub views: Vec<View>,
    pub nodes: Vec<Node>,
    pub warnings: Vec<Diagnostic>,
    /// The loads that are read from the copy of a wider one.
    pub inside: FxHashMap<Value, Inside>,
    regions: Vec<Region>,
    shared: FxHashMap<(Op, Type), Value>,
}

impl Kernel {
    pub const ROOT: RegionId = RegionId(0);

    pub fn new(name: &str, target: Target, tiling: Tiling) -> Self {
        // The name becomes a PTX identifier.
        let name = name.chars().map(|c| if c.is_ascii_alphanumeric() { c } else { '_' });
        Self {
            name: "bittile_".chars().chain(name).collect(),
            target,
            tiling,
            is_as_written: false,
            words: 0,
            grid: Vec::new(),
            views: Vec::new(),
            nodes: Vec::new(),
            warnings: Vec::new(),
            inside: FxHashMap::default(),
            regions: vec![Region::default()],
            shared: FxHashMap::default(),
        }
    }

    pub fn shape(&self, value: Value) -> Shape {
        self[value].ty.shape
    }

    pub fn dtype(&self, value: Value) -> DType {
        self[value].ty.dtype
    }

    pub fn integer(&self, value: Value) -> Option<i32> {
        match self[value].op {
            Op::Constant(bits) if self.dtype(value) == DType::I32 => Some(bits as i32),
            _ => None,
        }
    }

    pub fn error(&self, value: Value, message: impl Into<String>) -> Diagnostic {
        Diagnostic::at(self[value].site, message)
    }

    /// How many elements, up to 16 bytes, one instruction can move: they are aligned, and inside or outside as one.
    pub fn run(&self, access: &Access, shape: Shape) -> u32 {
        self.run_if_aligned(access, shape).min(1 << self[access.at[1].value()].facts.zeros)
    }

    /// The same wherever its first column is a multiple of that.
    pub fn run_if_aligned(&self, access: &Access, shape: Shape) -> u32 {
        match access.at {
            [_, Position::Each(_)] => 1,
            [Position::Each(rows), _] if self.may_vary_along(rows, 1) => 1,
            _ => self.longest_run(access.view).min(1 << access.unpadded.unwrap_or(shape)[1].trailing_zeros()),
        }
    }

    /// The same for any tile of `view`.
    pub fn longest_run(&self, view: ViewId) -> u32 {
        let view = &self[view];
        1 << (view.align * 8 / view.dtype.bits()).trailing_zeros().min(self[view.cols].facts.zeros)
    }

    /// Whether neighbours along `axis` may differ.
    pub fn may_vary_along(&self, value: Value, axis: usize) -> bool {
        let varies = |source: Value| match self[source].op {
            Op::Constant(_) => false,
            Op::Reindex(Reindex::Repeat, x) => self.may_vary_along(x, axis),
            Op::Reindex(Reindex::Transpose, x) => self.may_vary_along(x, 1 - axis),
            ref op => !op.is_elementwise(),
        };
        self.shape(value)[axis] > 1 && self.reach([value], Op::is_elementwise).into_iter().any(varies)
    }

    /// Whether `inner` is `outer` or lies inside it.
    pub fn encloses(&self, outer: RegionId, inner: RegionId) -> bool {
        std::iter::successors(Some(inner), |&region| self[region].parent).any(|region| region == outer)
    }

    /// The pinned nodes of `region` and of all regions inside it, each before its contents.
    pub fn pinned(&self, region: RegionId) -> Vec<Value> {
        let nested = |value: Value| self[value].op.regions().into_iter().flat_map(|region| self.pinned(region));
        self[region].body.iter().flat_map(|&value| std::iter::once(value).chain(nested(value))).collect()
    }

    /// Every node reached from `roots`, going on to the operands of those that `enter` accepts.
    pub fn reach(&self, roots: impl IntoIterator<Item = Value>, enter: impl Fn(&Op) -> bool) -> Vec<Value> {
        let (mut seen, mut found) = (vec![false; self.nodes.len()], Vec::new());
        let mut work: Vec<Value> = roots.into_iter().collect();
        while let Some(value) = work.pop() {
            if !std::mem::replace(&mut seen[value.0 as usize], true) {
                found.push(value);
                if enter(&self[value].op) {
                    work.extend(self[value].op.operands());
                }
            }
        }
        found.sort();
        found
    }

    /// A pinned node's operands, with what its regions yield.
    pub fn inputs(&self, value: Value) -> Vec<Value> {
        let op = &self[value].op;
        op.operands().into_iter().chain(op.regions().into_iter().flat_map(|r| self[r].yields.clone())).collect()
    }

    /// The nodes of the code that runs, in order.
    pub fn live(&self) -> Vec<Value> {
        let pinned = self.pinned(Self::ROOT);
        self.reach(pinned.iter().flat_map(|&value| self.inputs(value)).chain(pinned.iter().copied()), |_| true)
    }

    /// How often each node is used by that code.
    pub fn use_counts(&self) -> Vec<u32> {
        let mut counts = vec![0; self.nodes.len()];
        for used in self.live().into_iter().flat_map(|value| self.inputs(value)) {
            counts[used.0 as usize] += 1;
        }
        counts
    }
}

impl Index<Value> for Kernel {
    type Output = Node;

    fn index(&self, value: Value) -> &Node {
        &self.nodes[value.0 as usize]
    }
}

impl IndexMut<Value> for Kernel {
    fn index_mut(&mut self, value: Value) -> &mut Node {
        &mut self.nodes[value.0 as usize]
    }
}

impl Index<RegionId> for Kernel {
    type Output = Region;

    fn index(&self, region: RegionId) -> &Region {
        &self.regions[region.0 as usize]
    }
}

impl IndexMut<RegionId> for Kernel {
    fn index_mut(&mut self, region: RegionId) -> &mut Region {
        &mut self.regions[region.0 as usize]
    }
}

impl Index<ViewId> for Kernel {
    type Output = View;

    fn index(&self, view: ViewId) -> &View {
        &self.views[view.0 as usize]
    }
}
