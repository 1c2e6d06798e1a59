//! Cutting tiles up and joining them. Pieces that lie on powers of two only rename elements; any other passes through
//! shared memory.

use super::tracer::{Tracer, size};
use super::{Element, Tile};
use crate::ir::{Binary, Compare, Op, Reindex, SCALAR, Shape, Type, Value};

impl Tracer {
    /// Whether a tile has `axis`. It is a mistake if not.
    pub fn has_axis(&mut self, axis: usize) -> bool {
        if axis > 1 {
            self.fail(format!("a tile has axes 0 and 1, not {axis}"), "");
        }
        axis <= 1
    }

    /// `shape` with another side along `axis`, if a tile can be that large.
    fn resized(&mut self, mut shape: Shape, axis: usize, side: u32) -> Shape {
        shape[axis] = side;
        self.shape(shape.map(|side| side as i32))
    }

    /// Counts from `start` along `axis`.
    pub fn counting(&mut self, start: i32, axis: usize, length: u32) -> Value {
        let start = self.int(start);
        self.indices(start, axis, length)
    }

    /// The elements of `x` at these rows and columns, which lie inside it.
    fn take(&mut self, x: Value, [rows, cols]: [Value; 2]) -> Value {
        let starts = self.binary_with(Binary::Mul, rows, self.kernel.shape(x)[1] as i32);
        let places = self.binary(Binary::Add, starts, cols);
        self.pinned(Op::Take(x, places), Type { dtype: self.kernel.dtype(x), shape: self.kernel.shape(places) })
    }

    /// As `take` along one axis. Indices outside give the last element.
    pub fn take_along(&mut self, x: Value, indices: Value, axis: usize) -> Value {
        let shape = self.kernel.shape(x);
        let last = self.int(shape[axis] as i32 - 1);
        let is_inside = self.compare(Compare::Below, indices, last);
        let mut at = [self.counting(0, 1 - axis, shape[1 - axis]); 2];
        at[axis] = self.select(is_inside, indices, last);
        self.take(x, at)
    }

    /// The piece of `shape` at `at`, which lies inside `x`.
    pub fn slice(&mut self, x: Value, at: [u32; 2], shape: Shape) -> Value {
        if shape == self.kernel.shape(x) {
            return x;
        }
        if (0..2).all(|axis| at[axis].is_multiple_of(shape[axis].next_power_of_two())) {
            return self.pure(Op::Reindex(Reindex::Slice(at), x), self.kernel.dtype(x), shape);
        }
        let at = [0, 1].map(|axis| self.counting(at[axis] as i32, axis, shape[axis]));
        self.take(x, at)
    }

    /// A tile of `shape` that has `x` from `start` on along `axis`, and anything elsewhere.
    pub fn place(&mut self, x: Value, axis: usize, start: u32, shape: Shape) -> Value {
        let side = self.kernel.shape(x)[axis];
        if side.is_power_of_two() && start.is_multiple_of(side) {
            return self.pure(Op::Reindex(Reindex::Cycle, x), self.kernel.dtype(x), shape);
        }
        let indices = self.counting(-(start as i32), axis, shape[axis]);
        self.take_along(x, indices, axis)
    }

    /// The shape of `a` and `b` side by side along `axis`, if they fit.
    fn joined(&mut self, [a, b]: [Value; 2], axis: usize, verb: &str) -> Option<Shape> {
        let [first, second] = [a, b].map(|x| self.kernel[x].ty);
        if !self.has_axis(axis) {
            return None;
        }
        if first.dtype != second.dtype || first.shape[1 - axis] != second.shape[1 - axis] {
            let help = "their types and their other sides must be equal";
            self.fail(format!("cannot {verb} {first} and {second} along axis {axis}"), help);
            return None;
        }
        Some(self.resized(first.shape, axis, first.shape[axis] + second.shape[axis])).filter(|&shape| shape != SCALAR)
    }
}

impl<T: Element> Tile<T> {
    /// The same elements in row-major order, as a tile of `shape`.
    ///
    /// The threads then hold it in runs along its rows, as global memory likes, even if the shape is the same.
    #[track_caller]
    pub fn reshape(self, shape: [i32; 2]) -> Self {
        Self::build(|t| {
            let (Type { dtype, shape: from }, to) = (t.kernel[self.value].ty, t.shape(shape));
            if from[0] * from[1] != to[0] * to[1] {
                let message = format!("a {} tile cannot be reshaped to {}", size(from), size(to));
                t.fail(message, "keep the number of elements");
            }
            let splits = |[rows, cols]: Shape| rows == 1 || cols.is_power_of_two();
            if to == SCALAR {
                return self.value;
            }
            if from == to || splits(from) && splits(to) {
                return t.pure(Op::Reindex(Reindex::Reshape, self.value), dtype, to);
            }
            let [rows, cols] = [0, 1].map(|axis| t.counting(0, axis, to[axis]));
            let starts = t.binary_with(Binary::Mul, rows, to[1] as i32);
            let places = t.binary(Binary::Add, starts, cols);
            t.pinned(Op::Take(self.value, places), Type { dtype, shape: to })
        })
    }

    /// The piece of `shape` whose first element is at `at`. It must lie inside the tile.
    #[track_caller]
    pub fn slice(self, at: [i32; 2], shape: [i32; 2]) -> Self {
        Self::build(|t| {
            let (whole, shape) = (t.kernel.shape(self.value), t.shape(shape));
            if (0..2).any(|axis| at[axis] < 0 || at[axis] as u32 + shape[axis] > whole[axis]) {
                t.fail(format!("a {} tile has no piece of {} at {at:?}", size(whole), size(shape)), "");
                return t.pure(Op::Constant(0), t.kernel.dtype(self.value), shape);
            }
            t.slice(self.value, at.map(|start| start as u32), shape)
        })
    }

    /// This tile and then `other`, along `axis`.
    #[track_caller]
    pub fn concat(self, other: Self, axis: usize) -> Self {
        Self::build(|t| {
            let Some(shape) = t.joined([self.value, other.value], axis, "concatenate") else { return self.value };
            let border = t.kernel.shape(self.value)[axis];
            let (first, second) = (t.place(self.value, axis, 0, shape), t.place(other.value, axis, border, shape));
            let (positions, border) = (t.counting(0, axis, shape[axis]), t.int(border as i32));
            let is_first = t.compare(Compare::Lt, positions, border);
            t.select(is_first, first, second)
        })
    }

    /// Elements of this tile and of `other` in turn, along `axis`: `[a, b]` and `[c, d]` give `[a, c, b, d]`.
    #[track_caller]
    pub fn interleave(self, other: Self, axis: usize) -> Self {
        Self::build(|t| {
            let Some(shape) = t.joined([self.value, other.value], axis, "interleave") else { return self.value };
            let [own, others] = [self, other].map(|tile| t.kernel.shape(tile.value));
            if own != others {
                t.fail(format!("cannot interleave {} and {}", size(own), size(others)), "their shapes must be equal");
            }
            let [even, odd] = [self, other].map(|tile| t.repeat(tile.value, shape));
            let positions = t.counting(0, axis, shape[axis]);
            let is_odd = t.binary_with(Binary::And, positions, 1);
            t.select(is_odd, odd, even)
        })
    }

    /// The elements at even and at odd places along `axis`, which undoes [`interleave`](Self::interleave).
    #[track_caller]
    pub fn deinterleave(self, axis: usize) -> (Self, Self) {
        let mut halves = [self; 2];
        for (parity, half) in (0..).zip(&mut halves) {
            *half = Self::build(|t| {
                let Type { dtype, mut shape } = t.kernel[self.value].ty;
                if !t.has_axis(axis) || !shape[axis].is_multiple_of(2) {
                    t.fail(format!("a {} tile has no pairs along axis {axis}", size(shape)), "");
                    return self.value;
                }
                shape[axis] /= 2;
                t.pure(Op::Reindex(Reindex::Alternate { axis, parity }, self.value), dtype, shape)
            });
        }
        halves.into()
    }

    /// Picks along `axis`: for axis 1, element `[i, j]` is `self[i, indices[i, j]]`. An index outside gives zero.
    #[track_caller]
    pub fn gather(self, indices: Tile<i32>, axis: usize) -> Self {
        Self::build(|t| {
            if !t.has_axis(axis) {
                return self.value;
            }
            let Type { dtype, shape } = t.kernel[self.value].ty;
            let (picked, side) = (t.take_along(self.value, indices.value, axis), t.int(shape[axis] as i32));
            let is_inside = t.compare(Compare::Below, indices.value, side);
            let zero = t.pure(Op::Constant(0), dtype, SCALAR);
            t.select(is_inside, picked, zero)
        })
    }
}
