//! Accesses that differ from element to element: gathers, scatters, masks, fill values and atomics.

use bittile_formats::DType;

use super::tracer::{Tracer, size, with};
use super::{At, Element, Matrix, MatrixMut, Number, Operand, Tile};
use crate::ir::{Atomic, Binary, Compare, Mutability, Op, SCALAR, Shape, Value};

impl Tracer {
    /// The index along `axis` of each element of an access of `shape` at `position`.
    pub fn each_index(&mut self, position: Value, axis: usize, shape: Shape) -> Value {
        if self.kernel.shape(position) == SCALAR { self.indices(position, axis, shape[axis]) } else { position }
    }

    /// Warns where a scalar counts up along the one axis along which the other position varies.
    pub fn warn_of_diagonal(&mut self, at: [Value; 2], instead: &str) {
        let shapes = at.map(|position| self.kernel.shape(position));
        for (axis, side) in ["row", "column"].into_iter().enumerate() {
            let varies = |along| self.kernel.may_vary_along(at[1 - axis], along);
            if shapes[axis] == SCALAR && varies(axis) && !varies(1 - axis) {
                let indices = size(shapes[1 - axis]);
                let message =
                    format!("this access runs along a diagonal: each of its {indices} indices gets the next {side}");
                let counting = ["row_indices", "col_indices"][axis];
                self.warn(
                    message,
                    format!("use `{instead}` to stay in one {side}, or add `Tile::{counting}` if it is meant"),
                );
            }
        }
    }

    /// Moves the elements of an access for which `mask` does not hold out of the matrix.
    fn only_where(&mut self, [row, col]: [Value; 2], shape: Shape, mask: Value) -> [Value; 2] {
        self.check_fit(mask, shape, "a mask");
        let (rows, outside) = (self.each_index(row, 0, shape), self.int(-1));
        [self.select(mask, rows, outside), col]
    }

    fn check_fit(&mut self, x: Value, shape: Shape, role: &str) {
        let own = self.kernel.shape(x);
        if (0..2).any(|axis| own[axis] != 1 && own[axis] != shape[axis]) {
            self.fail(format!("{role} of {} does not fit a {} tile", size(own), size(shape)), "");
        }
    }

    /// `at` as the position of each element of `shape`. A scalar stays one only where it has nowhere to count to.
    fn each_at(&mut self, at: [Value; 2], shape: Shape) -> [Value; 2] {
        [0, 1].map(|axis| match self.kernel.shape(at[axis]) {
            SCALAR if shape[axis] > 1 => self.repeat(at[axis], shape),
            _ => at[axis],
        })
    }
}

impl<T: Element> Matrix<T> {
    /// The element at each row and column of `at`, which stretch to one shape. Here a scalar is that one row or column,
    /// so `table.gather((sequence, pages))` looks `pages` up in a row of a block table.
    #[track_caller]
    pub fn gather(&self, at: impl At) -> Tile<T> {
        let at = at.into_tiles().map(|index| index.value);
        Tile::build(|t| {
            let stretched = t.broadcast(at)[0];
            let shape = t.kernel.shape(stretched);
            let at = t.each_at(at, shape);
            self.read(t, at, shape)
        })
    }

    /// As [`load`](Self::load), with `fill` instead of zero outside the matrix.
    #[track_caller]
    pub fn load_or(&self, at: impl At, shape: [i32; 2], fill: impl Operand<T>) -> Tile<T> {
        self.load_masked(at, shape, Tile::build(|t| t.int(1)), fill)
    }

    /// As [`load`](Self::load), with `fill` where `mask` does not hold, and outside the matrix.
    #[track_caller]
    pub fn load_masked(&self, at: impl At, shape: [i32; 2], mask: Tile<bool>, fill: impl Operand<T>) -> Tile<T> {
        let (at, fill) = (at.into_tiles().map(|index| index.value), fill.into_operand().value);
        let limits = [self.rows().value, self.cols().value];
        Tile::build(|t| {
            let shape = t.shape(shape);
            t.warn_of_diagonal(at, "gather");
            t.check_fit(mask.value, shape, "a mask");
            t.check_fit(fill, shape, "a fill value");
            // What another block may be writing must not be read. Elsewhere whole vectors are faster.
            let is_writable = t.kernel[self.window.view].mutability == Mutability::Writable;
            let skips = is_writable && t.kernel.integer(mask.value).is_none();
            let read_at = if skips { t.only_where(at, shape, mask.value) } else { at };
            let (loaded, mut wanted) = (self.read(t, read_at, shape), mask.value);
            for (axis, (position, end)) in at.into_iter().zip(limits).enumerate() {
                let indices = t.each_index(position, axis, shape);
                let (own, limit) = (t.kernel[indices].facts, t.kernel[end].facts);
                if own.low < 0 || own.high >= limit.low {
                    let is_inside = t.compare(Compare::Below, indices, end);
                    wanted = t.binary(Binary::And, wanted, is_inside);
                }
            }
            t.select(wanted, loaded, fill)
        })
    }
}

impl<T: Element> MatrixMut<T> {
    /// Writes each element of `tile` at its row and column of `at`, which are as in [`Matrix::gather`].
    #[track_caller]
    pub fn scatter(&self, at: impl At, tile: Tile<T>) {
        let at = at.into_tiles().map(|index| index.value);
        with(|t| {
            let stretched = t.broadcast([tile.value, at[0], at[1]])[0];
            let at = t.each_at(at, t.kernel.shape(stretched));
            self.write(t, Op::Store, at, stretched);
        });
    }

    /// As [`store`](Self::store), but only where `mask` holds.
    #[track_caller]
    pub fn store_masked(&self, at: impl At, tile: Tile<T>, mask: Tile<bool>) {
        let at = at.into_tiles().map(|index| index.value);
        with(|t| {
            t.warn_of_diagonal(at, "scatter");
            let at = t.only_where(at, t.kernel.shape(tile.value), mask.value);
            self.write(t, Op::Store, at, tile.value);
        });
    }
}

impl<T: Number> MatrixMut<T> {
    /// Adds `tile` at `at`, safely beside other blocks that do the same. It takes i32, u32 or f32; the order of float
    /// additions, and so their rounding, then differs from run to run.
    #[track_caller]
    pub fn atomic_add(&self, at: impl At, tile: Tile<T>) {
        self.atomic(at, tile, "additions", [Atomic::Add; 3]);
    }

    /// Raises the elements at `at` to those of `tile`, safely beside other blocks that do the same. It takes i32, u32 or
    /// f32. A NaN in `tile` is passed over. The matrix must hold none: start it at minus infinity.
    #[track_caller]
    pub fn atomic_max(&self, at: impl At, tile: Tile<T>) {
        self.atomic(at, tile, "maxima", [Atomic::Max, Atomic::MaxUnsigned, Atomic::MinUnsigned]);
    }

    /// As [`atomic_max`](Self::atomic_max), but it lowers them.
    #[track_caller]
    pub fn atomic_min(&self, at: impl At, tile: Tile<T>) {
        self.atomic(at, tile, "minima", [Atomic::Min, Atomic::MinUnsigned, Atomic::MaxUnsigned]);
    }

    /// Floats are compared by their bits: as signed integers, but negative ones as unsigned and the other way round.
    #[track_caller]
    fn atomic(&self, at: impl At, tile: Tile<T>, name: &str, [signed, unsigned, negative]: [Atomic; 3]) {
        let (at, x) = (at.into_tiles().map(|index| index.value), tile.value);
        with(|t| {
            if T::KNOWN.bits() != 32 {
                return t.fail(format!("atomic {name} take i32 or f32, not {}", T::KNOWN), "");
            }
            t.warn_of_diagonal(at, "repeat_to");
            if !T::KNOWN.is_float() || signed == Atomic::Add {
                let op = if T::IS_UNSIGNED { unsigned } else { signed };
                return self.write(t, |access, x| Op::Atomic(op, access, x), at, x);
            }
            let bits = t.bitcast(x, DType::I32);
            for (op, zero) in [(signed, 0), (negative, i32::MIN)] {
                let (magnitude, nan) =
                    (t.binary_with(Binary::Xor, bits, zero), t.int(f32::INFINITY.to_bits() as i32 + 1));
                let has_sign = t.compare(Compare::Below, magnitude, nan);
                let at = t.only_where(at, t.kernel.shape(x), has_sign);
                self.write(t, |access, x| Op::Atomic(op, access, x), at, x);
            }
        });
    }
}
