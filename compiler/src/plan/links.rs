//! Finds where one dot's sums meet another dot, or are reduced. Each such link is free in some layouts, and costs a
//! trip through shared memory in the others.

use rustc_hash::FxHashMap;

use crate::ir::{Kernel, Op, RegionId, Reindex, Value};

/// How a tile descends from the sums of a dot, element by element.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Descent {
    pub dot: Value,
    pub is_transposed: bool,
    /// The tile's axes along which it has been reduced.
    pub reduced: [bool; 2],
}

impl Descent {
    fn of(dot: Value) -> Self {
        Self { dot, is_transposed: false, reduced: [false; 2] }
    }

    pub fn is_whole(&self) -> bool {
        self.reduced == [false; 2]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Use {
    /// As that dot's left side, 0, or its right one.
    Operand(Value, usize),
    /// In one operation with such a tile, or as that dot's accumulator.
    Beside(Descent),
    /// In a reduction along these axes.
    Reduced([bool; 2]),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Link {
    pub from: Descent,
    pub to: Use,
    pub region: RegionId,
}

impl Link {
    /// The dot at its other end, which for a reduction is the same.
    pub fn user(&self) -> Value {
        match self.to {
            Use::Operand(dot, _) | Use::Beside(Descent { dot, .. }) => dot,
            Use::Reduced(_) => self.from.dot,
        }
    }
}

pub(super) fn find(kernel: &Kernel) -> Vec<Link> {
    let (mut tracker, mut links) = (Tracker { kernel, known: FxHashMap::default() }, Vec::new());
    for value in kernel.live() {
        let mut uses = Vec::new();
        match kernel[value].op {
            Op::Dot(dot) => uses.extend([
                (dot.a, Use::Operand(value, 0)),
                (dot.b, Use::Operand(value, 1)),
                (dot.acc, Use::Beside(Descent::of(value))),
            ]),
            Op::Reduce(_, x) => uses.push((x, Use::Reduced(shrunk(kernel, x, value)))),
            ref op if op.is_elementwise() => {
                let own = tracker.descent(value).map(Use::Beside);
                uses.extend(op.operands().into_iter().filter_map(|operand| Some((operand, own?))));
            }
            _ => {}
        }
        for (tile, to) in uses {
            let Some(from) = tracker.descent(tile) else { continue };
            let link = Link { from, to, region: kernel[value].region };
            let is_same = |other: Descent| (other.dot, other.is_transposed) == (from.dot, from.is_transposed);
            let says_nothing = match to {
                Use::Beside(other) => is_same(other),
                Use::Operand(..) | Use::Reduced(_) => false,
            };
            if !says_nothing && !links.contains(&link) {
                links.push(link);
            }
        }
    }
    links
}

fn shrunk(kernel: &Kernel, large: Value, small: Value) -> [bool; 2] {
    [0, 1].map(|axis| kernel.shape(small)[axis] < kernel.shape(large)[axis])
}

struct Tracker<'k> {
    kernel: &'k Kernel,
    known: FxHashMap<Value, Option<Descent>>,
}

impl Tracker<'_> {
    fn descent(&mut self, value: Value) -> Option<Descent> {
        if let Some(&known) = self.known.get(&value) {
            return known;
        }
        // What a loop carries leads back to itself.
        self.known.insert(value, None);
        let kernel = self.kernel;
        let descent = match kernel[value].op {
            Op::Dot(_) => Some(Descent::of(value)),
            Op::Reindex(Reindex::Transpose, x) => self.descent(x).map(|own| Descent {
                is_transposed: !own.is_transposed,
                reduced: [own.reduced[1], own.reduced[0]],
                ..own
            }),
            Op::Reindex(Reindex::Repeat, x) => self.descent(x).filter(|own| !own.is_whole()),
            Op::Reduce(_, x) => self.descent(x).map(|own| {
                let now = shrunk(kernel, x, value);
                Descent { reduced: [0, 1].map(|axis| own.reduced[axis] || now[axis]), ..own }
            }),
            Op::Parameter => {
                let region = &kernel[kernel[value].region];
                let carried = region.parameters[1..].iter().position(|&own| own == value);
                carried.and_then(|index| self.descent(region.yields[index]))
            }
            Op::Result(of, index) => {
                self.best_of(kernel[of].op.regions().into_iter().map(|region| kernel[region].yields[index]))
            }
            ref op if op.is_elementwise() => self.best_of(op.operands()),
            _ => None,
        };
        self.known.insert(value, descent);
        descent
    }

    fn best_of(&mut self, values: impl IntoIterator<Item = Value>) -> Option<Descent> {
        values.into_iter().filter_map(|value| self.descent(value)).min_by_key(|own| !own.is_whole())
    }
}
