//! Finding the best elements, and putting them in order with bitonic networks.
//!
//! Elements are compared as i32 keys, the largest first. NaN has the smallest key, so it loses as it does in `max`.

use bittile_formats::DType;

use super::tracer::{Tracer, with};
use super::{Number, Tile};
use crate::ir::{Binary, Compare, Op, Value};

/// Keys, and where each came from if that is wanted. Of equal keys, the one from the lower index is the better.
#[derive(Clone, Copy)]
struct Entries {
    keys: Value,
    indices: Option<Value>,
}

impl Entries {
    fn map(self, mut apply: impl FnMut(Value) -> Value) -> Self {
        Self { keys: apply(self.keys), indices: self.indices.map(apply) }
    }
}

impl Tracer {
    /// The better of each pair of entries, or where `reversed` holds the worse.
    fn better(&mut self, own: Entries, other: Entries, reversed: Value) -> Entries {
        let (Some(own_indices), Some(other_indices)) = (own.indices, other.indices) else {
            let [least, most] = [Binary::Min, Binary::Max].map(|op| self.binary(op, own.keys, other.keys));
            return Entries { keys: self.select(reversed, least, most), indices: None };
        };
        let [larger, equal] = [Compare::Lt, Compare::Eq].map(|op| self.compare(op, own.keys, other.keys));
        let earlier = self.compare(Compare::Lt, other_indices, own_indices);
        let wins_tie = self.binary(Binary::And, equal, earlier);
        let wins = self.binary(Binary::Or, larger, wins_tie);
        let changes = self.compare(Compare::Ne, wins, reversed);
        let indices = Some(self.select(changes, other_indices, own_indices));
        Entries { keys: self.select(changes, other.keys, own.keys), indices }
    }

    /// Sorts bitonic runs of `run` entries: the best first, but the worst first where a position has the bit `turned`.
    fn merge(&mut self, mut entries: Entries, axis: usize, run: u32, turned: u32) -> Entries {
        let (positions, zero) = (self.counting(0, axis, self.kernel.shape(entries.keys)[axis]), self.int(0));
        for distance in (0..run.ilog2()).rev().map(|bit| 1u32 << bit) {
            let [is_upper, is_turned] = [distance, turned].map(|bit| {
                let masked = self.binary_with(Binary::And, positions, bit as i32);
                self.compare(Compare::Ne, masked, zero)
            });
            let (reversed, like) = (self.compare(Compare::Ne, is_upper, is_turned), entries.keys);
            let partners = entries.map(|of| self.pinned(Op::Partner { of, like, axis, distance }, self.kernel[of].ty));
            entries = self.better(entries, partners, reversed);
        }
        entries
    }

    /// The best `count` of `keys` along `axis`, in order.
    ///
    /// Runs of that length are sorted, those of the tile's two halves in opposite ways. The better of two such runs,
    /// element by element, holds the best of both and is bitonic. So each round halves the tile.
    fn best(&mut self, mut keys: Value, axis: usize, count: u32, with_indices: bool) -> Entries {
        let mut shape = self.kernel.shape(keys);
        let (side, run) = (shape[axis], count.next_power_of_two());
        shape[axis] = side.next_power_of_two();
        let positions = self.counting(0, axis, shape[axis]);
        if side != shape[axis] {
            let (padded, end, worst) = (self.place(keys, axis, 0, shape), self.int(side as i32), self.int(i32::MIN));
            let is_inside = self.compare(Compare::Lt, positions, end);
            keys = self.select(is_inside, padded, worst);
        }
        let mut entries = Entries { keys, indices: with_indices.then(|| self.repeat(positions, shape)) };
        let upper_half = |side: u32| if side > run { side / 2 } else { 0 };
        for length in (1..=run.ilog2()).map(|bit| 1u32 << bit) {
            entries = self.merge(entries, axis, length, if length < run { length } else { upper_half(shape[axis]) });
        }
        while shape[axis] > run {
            shape[axis] /= 2;
            let [lower, upper] = [0, shape[axis]].map(|start| {
                let mut at = [0, 0];
                at[axis] = start;
                entries.map(|x| self.slice(x, at, shape))
            });
            let never = self.int(0);
            entries = self.better(lower, upper, never);
            entries = self.merge(entries, axis, run, upper_half(shape[axis]));
        }
        shape[axis] = count;
        entries.map(|x| self.slice(x, [0, 0], shape))
    }

    /// Between the 32 bits of elements of `T` and integers in the same order. It is its own inverse.
    fn ordered<T: Number>(&mut self, bits: Value) -> Value {
        if !T::KNOWN.is_float() {
            return if T::IS_UNSIGNED { self.flip_sign(bits) } else { bits };
        }
        let signs = self.binary_with(Binary::Shr, bits, 31);
        let flips = self.binary_with(Binary::And, signs, i32::MAX);
        self.binary(Binary::Xor, bits, flips)
    }
}

impl<T: Number> Tile<T> {
    /// The index of the largest element along `axis`, which keeps a length of 1. Of equal ones it is the first. NaN is
    /// passed over, and nothing but NaN gives 0.
    #[track_caller]
    pub fn argmax(self, axis: usize) -> Tile<i32> {
        self.first_equal(self.max_along(axis), axis)
    }

    /// As [`argmax`](Self::argmax), for the smallest.
    #[track_caller]
    pub fn argmin(self, axis: usize) -> Tile<i32> {
        self.first_equal(self.min_along(axis), axis)
    }

    /// In ascending order along `axis`. NaN comes last, and -0 before +0.
    #[track_caller]
    pub fn sort(self, axis: usize) -> Self {
        self.in_order(axis, None, false).0
    }

    /// In descending order along `axis`. NaN comes last here too.
    #[track_caller]
    pub fn sort_descending(self, axis: usize) -> Self {
        self.in_order(axis, None, true).0
    }

    /// The `k` largest elements along `axis` in descending order, and their indices. Equal ones keep their order, and
    /// NaN comes last. With the whole side for `k`, this sorts with indices.
    #[track_caller]
    pub fn top_k(self, axis: usize, k: i32) -> (Self, Tile<i32>) {
        self.in_order(axis, Some(k), true)
    }

    #[track_caller]
    fn first_equal(self, wanted: Self, axis: usize) -> Tile<i32> {
        let side = self.shape()[axis.min(1)];
        let positions = Tile::<i32>::build(|t| t.counting(0, axis.min(1), side as u32));
        let first = self.eq(wanted).select(positions, side).min_along(axis);
        first.lt(side).select(first, 0)
    }

    /// Only with `k` do the indices mean anything.
    #[track_caller]
    fn in_order(self, axis: usize, k: Option<i32>, descending: bool) -> (Self, Tile<i32>) {
        let (values, indices) = with(|t| {
            let (axis, shape) = (if t.has_axis(axis) { axis } else { 0 }, t.kernel.shape(self.value));
            let side = shape[axis] as i32;
            if let Some(k) = k.filter(|k| !(1..=side).contains(k)) {
                t.fail(format!("cannot take the top {k} of {side} elements"), "");
            }
            let wide_type = if T::KNOWN.is_float() { DType::F32 } else { DType::I32 };
            let turn = |t: &mut Tracer, keys| if descending { keys } else { t.binary_with(Binary::Xor, keys, -1) };

            let wide = t.cast(self.value, wide_type);
            let bits = t.bitcast(wide, DType::I32);
            let keys = t.ordered::<T>(bits);
            let mut keys = turn(t, keys);
            if T::KNOWN.is_float() {
                let (is_nan, worst) = (t.compare(Compare::Ne, wide, wide), t.int(i32::MIN));
                keys = t.select(is_nan, worst, keys);
            }
            let best = t.best(keys, axis, k.unwrap_or(side).clamp(1, side) as u32, k.is_some());
            let keys = turn(t, best.keys);
            let bits = t.ordered::<T>(keys);
            let wide = t.bitcast(bits, wide_type);
            (t.cast(wide, T::KNOWN), best.indices.unwrap_or(keys))
        });
        (Self::new(values), Tile::new(indices))
    }
}
