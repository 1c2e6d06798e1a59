//! Pads sides such as 2880, which threads cannot share out: a layout splits a side only by its powers of two.
//!
//! Sides that have to stay in proportion form a *set*, and have one odd factor, which grows. So a run of a power of
//! two is never part padding. The padding holds anything. Accesses pass over it, and whatever mixes it with real
//! elements masks it first. What is known of integers stays that of the real elements.

use bittile_formats::DType;
use rustc_hash::FxHashMap;

use crate::ir::{Access, Binary, Compare, Kernel, Op, Reindex, Shape, Type, Value};
use crate::layout::{LANE_BITS, Layout};

/// With no more elements than this in a thread, there is nothing to gain.
const FEW_ELEMENTS: usize = 8;

/// A value's rows or columns.
type Side = (Value, usize);

fn odd_part(side: u32) -> u32 {
    side >> side.trailing_zeros()
}

pub(super) fn run(kernel: &mut Kernel) {
    let pinned = kernel.pinned(Kernel::ROOT);
    let parameters =
        pinned.iter().flat_map(|&value| kernel[value].op.regions()).flat_map(|r| kernel[r].parameters.clone());
    let live = kernel.reach(kernel.live().into_iter().chain(parameters), |_| false);
    let before = Vec::from_iter(kernel.nodes.iter().map(|node| node.ty.shape));
    let mut is_padded = false;
    for set in Sets::of(kernel, &live) {
        let Some(grown) = best_factor(kernel, &set) else { continue };
        for (value, axis) in set {
            let side = &mut kernel[value].ty.shape[axis];
            *side = grown << side.trailing_zeros();
        }
        is_padded = true;
    }
    if is_padded {
        kernel.stop_sharing();
        live.into_iter().for_each(|user| Padded { kernel, before: &before, user }.mend());
    }
}

/// A union-find over the sides that are no powers of two.
struct Sets<'a> {
    kernel: &'a Kernel,
    parents: FxHashMap<Side, Side>,
    fixed: Vec<Side>,
}

impl<'a> Sets<'a> {
    /// Those that can grow, with sets of columns first.
    fn of(kernel: &'a Kernel, live: &[Value]) -> Vec<Vec<Side>> {
        let mut sets = Self { kernel, parents: FxHashMap::default(), fixed: Vec::new() };
        live.iter().for_each(|&value| sets.visit(value));
        let fixed = Vec::from_iter(sets.fixed.iter().map(|&side| sets.root(side)));
        let mut found: Vec<(Side, Vec<Side>)> = Vec::new();
        let sides = [1, 0].into_iter().flat_map(|axis| live.iter().map(move |&value| (value, axis)));
        for side in sides.filter(|&side| sets.factor(side) > 1) {
            let root = sets.root(side);
            match found.iter_mut().find(|(own, _)| *own == root) {
                Some((_, set)) => set.push(side),
                None => found.push((root, vec![side])),
            }
        }
        found.into_iter().filter(|(root, _)| !fixed.contains(root)).map(|(_, set)| set).collect()
    }

    fn factor(&self, (value, axis): Side) -> u32 {
        odd_part(self.kernel.shape(value)[axis])
    }

    fn root(&self, side: Side) -> Side {
        std::iter::successors(Some(side), |side| self.parents.get(side).copied()).last().unwrap_or(side)
    }

    /// Does nothing where one side is 1 and stands for all of the other.
    fn join(&mut self, a: Side, b: Side) {
        if self.factor(a) > 1 && self.factor(a) == self.factor(b) {
            let (a, b) = (self.root(a), self.root(b));
            self.parents.extend((a != b).then(|| (a.max(b), a.min(b))));
        }
    }

    fn join_all(&mut self, value: Value, others: impl IntoIterator<Item = Value>) {
        others.into_iter().for_each(|other| (0..2).for_each(|axis| self.join((value, axis), (other, axis))));
    }

    fn visit(&mut self, value: Value) {
        let kernel = self.kernel;
        let (op, shape) = (&kernel[value].op, kernel.shape(value));
        match *op {
            Op::Constant(_) | Op::Iota(_) | Op::Parameter | Op::Assert(..) | Op::Print(..) | Op::If(..) => {}
            // Its place inside a wider load is settled.
            Op::Load(_) if kernel.inside.contains_key(&value) => {
                self.fixed.extend([(value, 0), (value, 1)]);
                self.join_all(value, op.operands());
            }
            Op::Load(_) | Op::LoadPinned(_) | Op::Reduce(..) | Op::Scan(..) | Op::Partner { .. } => {
                self.join_all(value, op.operands());
            }
            _ if op.is_elementwise() => self.join_all(value, op.operands()),
            Op::Store(access, tile) | Op::Atomic(_, access, tile) | Op::Prefetch(access, tile) => {
                self.join_all(tile, access.operands());
            }
            Op::Reindex(Reindex::Repeat | Reindex::Cycle | Reindex::Alternate { .. }, x) => self.join_all(value, [x]),
            Op::Reindex(Reindex::Transpose, x) => (0..2).for_each(|axis| self.join((value, axis), (x, 1 - axis))),
            Op::Reindex(Reindex::Reshape, x) if kernel.shape(x) == shape => self.join_all(value, [x]),
            // Only the outermost side of each has an odd factor.
            Op::Reindex(Reindex::Reshape, x) => (0..4).for_each(|axes| self.join((value, axes / 2), (x, axes % 2))),
            Op::Reindex(Reindex::Slice(at), x) => {
                for (axis, whole) in kernel.shape(x).into_iter().enumerate() {
                    if shape[axis] == whole {
                        self.join((value, axis), (x, axis));
                    } else if at[axis] + shape[axis].next_power_of_two() > whole {
                        self.fixed.push((value, axis));
                    }
                }
            }
            Op::Take(_, places) => self.join_all(value, [places]),
            Op::For { ref initial, body, .. } | Op::While { ref initial, body } => {
                for (index, &start) in initial.iter().enumerate() {
                    self.join_all(start, [kernel[body].parameters[index + 1], kernel[body].yields[index]]);
                }
            }
            Op::Result(of, index) if !kernel[of].op.regions().is_empty() => {
                self.join_all(value, kernel[of].op.regions().into_iter().map(|region| kernel[region].yields[index]));
            }
            _ => self.fixed.extend(op.operands().into_iter().chain([value]).flat_map(|x| [(x, 0), (x, 1)])),
        }
        // A branch's results that nobody reads are still carried.
        if let Op::If(_, [yes, no]) = *op {
            kernel[yes].yields.iter().zip(&kernel[no].yields).for_each(|(&a, &b)| self.join_all(a, [b]));
        }
    }
}

/// What the set's odd factor should grow to, for each thread to hold the fewest elements of its largest tile.
fn best_factor(kernel: &Kernel, set: &[Side]) -> Option<u32> {
    let (largest, axis) = *set.iter().max_by_key(|(value, _)| kernel.shape(*value).iter().product::<u32>())?;
    let loads = set.iter().filter(|(value, _)| matches!(kernel[*value].op, Op::Load(_) | Op::LoadPinned(_)));
    let run = 128 / loads.map(|(value, _)| kernel.dtype(*value).bits()).min().unwrap_or(32);
    let elements = |factor: u32| {
        let mut shape = kernel.shape(largest);
        shape[axis] = factor << shape[axis].trailing_zeros();
        Layout::blocked(shape, run, LANE_BITS + kernel.tiling.warps.ilog2() as usize).registers.len()
    };
    let own = odd_part(kernel.shape(largest)[axis]);
    let rounded = (1..=own.next_power_of_two().ilog2()).map(|bit| own.next_multiple_of(1 << bit));
    let best = rounded.min_by_key(|&factor| elements(factor))?;
    // The masks cost something too.
    (elements(own) > FEW_ELEMENTS && 4 * elements(best) <= 3 * elements(own)).then_some(best)
}

/// A node whose tiles may have grown.
struct Padded<'a> {
    kernel: &'a mut Kernel,
    before: &'a [Shape],
    user: Value,
}

impl Padded<'_> {
    fn mend(&mut self) {
        let (user, mut op) = (self.user, self.kernel[self.user].op.clone());
        match &mut op {
            Op::Load(access) | Op::LoadPinned(access) => self.limit(access, user),
            Op::Store(access, tile) | Op::Atomic(_, access, tile) | Op::Prefetch(access, tile) => {
                self.limit(access, *tile)
            }
            Op::Reduce(how, x) => {
                let neutral = match (*how, self.kernel.dtype(*x).is_float()) {
                    (Binary::Add, true) => (-0.0f32).to_bits(),
                    (_, true) => f32::NAN.to_bits(),
                    (Binary::Max, false) => i32::MIN as u32,
                    (Binary::Min, false) => i32::MAX as u32,
                    _ => 0,
                };
                *x = self.masked(*x, self.kernel.shape(user).map(|side| side == 1), neutral);
            }
            Op::Assert(holds, _) => *holds = self.masked(*holds, [true; 2], 1),
            Op::Print(_, _, x, _) if self.unpadded(*x) != self.kernel.shape(*x) => {
                *x = self.pure(Op::Reindex(Reindex::Slice([0, 0]), *x), self.kernel.dtype(*x), self.unpadded(*x));
            }
            Op::Take(x, places) => {
                let ([rows, width], stride) = (self.unpadded(*x), self.kernel.shape(*x)[1]);
                *places = self.masked(*places, [true; 2], 0);
                if rows > 1 && stride > width {
                    let row = self.with(Binary::DivUnsigned, *places, width);
                    let skipped = self.with(Binary::Mul, row, stride - width);
                    *places = self.pure(Op::Binary(Binary::Add, *places, skipped), DType::I32, self.kernel.shape(row));
                }
            }
            _ => {}
        }
        self.kernel[user].op = op;
    }

    fn unpadded(&self, x: Value) -> Shape {
        self.before[usize::from(x)]
    }

    fn limit(&self, access: &mut Access, tile: Value) {
        access.unpadded = Some(self.unpadded(tile)).filter(|&shape| shape != self.kernel.shape(tile));
    }

    /// `x` with `bits` in its padding along the chosen axes.
    fn masked(&mut self, mut x: Value, axes: [bool; 2], bits: u32) -> Value {
        let (Type { dtype, shape }, real) = (self.kernel[x].ty, self.unpadded(x));
        for axis in (0..2).filter(|&axis| axes[axis] && real[axis] < shape[axis]) {
            // One comparison serves each run.
            let mut runs = [1, 1];
            runs[axis] = shape[axis] >> real[axis].trailing_zeros();
            let index = self.pure(Op::Iota(axis), DType::I32, runs);
            let end = self.pure(Op::Constant(odd_part(real[axis])), DType::I32, runs);
            let is_real = self.pure(Op::Compare(Compare::Below, index, end), DType::I32, runs);
            let is_real = self.pure(Op::Reindex(Reindex::Repeat, is_real), DType::I32, shape);
            let fill = self.pure(Op::Constant(bits), dtype, shape);
            x = self.pure(Op::Select(is_real, x, fill), dtype, shape);
        }
        x
    }

    fn with(&mut self, op: Binary, x: Value, operand: u32) -> Value {
        let shape = self.kernel.shape(x);
        let operand = self.pure(Op::Constant(operand), DType::I32, shape);
        self.pure(Op::Binary(op, x, operand), DType::I32, shape)
    }

    fn pure(&mut self, op: Op, dtype: DType, shape: Shape) -> Value {
        self.kernel.pure(op, Type { dtype, shape }, self.kernel[self.user].site)
    }
}
