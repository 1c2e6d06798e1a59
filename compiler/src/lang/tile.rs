//! Tiles: making them, changing their type or shape, and reducing them.

use std::marker::PhantomData;

use bittile_formats::DType;

use super::tracer::{self, is_run, size, with};
use super::{Any, Element, Float, Known, Number, Param};
use crate::ir::{Binary, Op, Reindex, SCALAR, Type, Value};

/// A matrix of values that the threads of a block hold together. The handle is `Copy`, and never changes a value.
#[derive(Debug)]
pub struct Tile<T> {
    pub(crate) value: Value,
    // A handle means nothing to another thread's tracer.
    element: PhantomData<*const T>,
}

/// A tile of 1 x 1, which every thread of a block has.
pub type Scalar<T> = Tile<T>;

impl<T> Clone for Tile<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Tile<T> {}

/// A tile, or a Rust number that stands for a scalar.
pub trait IntoTile<T>: Copy {
    /// The tile.
    fn into_tile(self) -> Tile<T>;
}

impl<T> IntoTile<T> for Tile<T> {
    fn into_tile(self) -> Self {
        self
    }
}

impl IntoTile<i32> for i32 {
    #[track_caller]
    fn into_tile(self) -> Tile<i32> {
        Tile::build(|t| t.int(self))
    }
}

impl<T: Float> IntoTile<T> for f32 {
    #[track_caller]
    fn into_tile(self) -> Tile<T> {
        Tile::build(|t| t.float(self, T::KNOWN))
    }
}

/// A scalar argument is one word, with its bits in the low half.
impl<T: Number> Param for Scalar<T> {
    type Spec = ();

    #[track_caller]
    fn declare(_name: &str, (): &()) -> Self {
        Self::build(|t| {
            let word = t.next_word();
            t.pure(Op::Word(word), T::KNOWN, SCALAR)
        })
    }
}

impl<T> Tile<T> {
    pub(crate) fn new(value: Value) -> Self {
        Self { value, element: PhantomData }
    }

    #[track_caller]
    pub(crate) fn build(build: impl FnOnce(&mut tracer::Tracer) -> Value) -> Self {
        Self::new(with(build))
    }
}

impl<T: Element> Tile<T> {
    /// Rows and columns.
    pub fn shape(self) -> [i32; 2] {
        with(|t| t.kernel.shape(self.value).map(|side| side as i32))
    }

    /// The element type.
    pub fn dtype(self) -> DType {
        with(|t| t.kernel.dtype(self.value))
    }

    /// The transpose.
    #[track_caller]
    pub fn t(self) -> Self {
        Self::build(|t| t.transpose(self.value))
    }

    /// Grows to `shape` by repeating each element in place: `[a, b]` becomes `[a, a, b, b]`.
    /// Each side is 1, or grows by a power of two.
    #[track_caller]
    pub fn repeat_to(self, shape: [i32; 2]) -> Self {
        Self::build(|t| {
            let shape = t.shape(shape);
            t.repeat(self.value, shape)
        })
    }

    /// The same elements in row-major order, as a tile of `shape`. Both widths are powers of two, but for that of a
    /// single row.
    ///
    /// The threads then hold it in runs along its rows, as global memory likes, even if the shape is the same.
    #[track_caller]
    pub fn reshape(self, shape: [i32; 2]) -> Self {
        Self::build(|t| {
            let (Type { dtype, shape: from }, to) = (t.kernel[self.value].ty, t.shape(shape));
            let splits = |[rows, cols]: [u32; 2]| rows == 1 || cols.is_power_of_two();
            if from[0] * from[1] != to[0] * to[1] || from != to && !(splits(from) && splits(to)) {
                let help = "keep the number of elements, and use widths that are powers of two";
                t.fail(format!("a {} tile cannot be reshaped to {}", size(from), size(to)), help);
            }
            if to == SCALAR { self.value } else { t.pure(Op::Reindex(Reindex::Reshape, self.value), dtype, to) }
        })
    }

    /// The nearest value of type `U`, ties to even. Integers and floats of under 16 bits saturate.
    #[track_caller]
    pub fn cast<U: Known>(self) -> Tile<U> {
        Tile::new(self.cast_to(U::KNOWN).value)
    }

    /// As [`cast`](Self::cast), to a type chosen while tracing. A cast to e8m0 keeps the exponent alone.
    #[track_caller]
    pub fn cast_to(self, dtype: DType) -> Tile<Any> {
        Tile::build(|t| t.cast(self.value, dtype))
    }
}

impl<T: Number> Tile<T> {
    /// A tile of zeros.
    #[track_caller]
    pub fn zeros(shape: [i32; 2]) -> Self {
        Self::build(|t| {
            let shape = t.shape(shape);
            t.pure(Op::Constant(0), T::KNOWN, shape)
        })
    }

    /// A tile with `value` everywhere.
    #[track_caller]
    pub fn full(shape: [i32; 2], value: impl IntoTile<T>) -> Self {
        value.into_tile().repeat_to(shape)
    }

    /// Sums along `axis`, which keeps a length of 1. The order of additions is fixed; 16-bit floats add up in f32.
    #[track_caller]
    pub fn sum(self, axis: usize) -> Self {
        self.reduce(Binary::Add, axis, None)
    }

    /// The largest element along `axis`, which keeps a length of 1. NaN is passed over.
    #[track_caller]
    pub fn max_along(self, axis: usize) -> Self {
        self.reduce(Binary::Max, axis, None)
    }

    /// The smallest element along `axis`, which keeps a length of 1. NaN is passed over.
    #[track_caller]
    pub fn min_along(self, axis: usize) -> Self {
        self.reduce(Binary::Min, axis, None)
    }

    /// The sum of each run of `run` elements along `axis`. `run` is a power of two.
    #[track_caller]
    pub fn sum_runs(self, axis: usize, run: i32) -> Self {
        self.reduce(Binary::Add, axis, Some(run))
    }

    /// The largest of each run of `run` elements along `axis`. `run` is a power of two.
    #[track_caller]
    pub fn max_runs(self, axis: usize, run: i32) -> Self {
        self.reduce(Binary::Max, axis, Some(run))
    }

    /// The smallest of each run of `run` elements along `axis`. `run` is a power of two.
    #[track_caller]
    pub fn min_runs(self, axis: usize, run: i32) -> Self {
        self.reduce(Binary::Min, axis, Some(run))
    }

    /// Running sums along `axis`, each including its own element. That side is a power of two.
    #[track_caller]
    pub fn cumsum(self, axis: usize) -> Self {
        self.in_32_bits(axis, |t, x| {
            let ty = t.kernel[x].ty;
            if !ty.shape[axis].is_power_of_two() {
                t.fail(format!("running sums need a power of two along the axis, not {}", ty.shape[axis]), "");
            }
            t.pinned(Op::Scan(axis, x), ty)
        })
    }

    #[track_caller]
    fn reduce(self, op: Binary, axis: usize, run: Option<i32>) -> Self {
        self.in_32_bits(axis, |t, x| {
            let Type { dtype, shape: from } = t.kernel[x].ty;
            let (mut shape, run) = (from, run.map_or(from[axis], |run| run.max(0) as u32));
            if !from[axis].is_multiple_of(run) || !is_run(from[axis] / run, from[axis]) {
                t.fail(format!("a {} tile has no runs of {run} along axis {axis}", size(from)), "use a power of two");
                return x;
            }
            shape[axis] /= run;
            if run == 1 { x } else { t.pinned(Op::Reduce(op, x), Type { dtype, shape }) }
        })
    }

    #[track_caller]
    fn in_32_bits(self, axis: usize, build: impl FnOnce(&mut tracer::Tracer, Value) -> Value) -> Self {
        Self::build(|t| {
            if axis > 1 {
                t.fail(format!("a tile has axes 0 and 1, not {axis}"), "");
                return self.value;
            }
            let wide = t.cast(self.value, if T::KNOWN.is_float() { DType::F32 } else { DType::I32 });
            let result = build(t, wide);
            t.cast(result, T::KNOWN)
        })
    }
}

impl Tile<i32> {
    /// A column that holds 0 to `rows - 1`.
    #[track_caller]
    pub fn row_indices(rows: i32) -> Self {
        Self::col_indices(rows).t()
    }

    /// A row that holds 0 to `cols - 1`.
    #[track_caller]
    pub fn col_indices(cols: i32) -> Self {
        Self::build(|t| {
            let shape = t.shape([1, cols]);
            t.pure(Op::Iota(1), DType::I32, shape)
        })
    }

    /// The value, if it is the same in every launch. The width of a matrix and the shape of weights are.
    pub fn constant(self) -> Option<i32> {
        with(|t| t.kernel.integer(self.value))
    }

    /// Replaces each element by that entry of `table`, which has up to 32. Indices count modulo 32, and
    /// entries past the end are zero.
    #[track_caller]
    pub fn lookup(self, table: &[f32]) -> Tile<f32> {
        Tile::build(|t| {
            if table.len() > 32 {
                t.fail(format!("a table has at most 32 entries, not {}", table.len()), "gather from a matrix");
            }
            let table = table.iter().map(|entry| entry.to_bits()).collect();
            t.pure(Op::Lookup(table, self.value), DType::F32, t.kernel.shape(self.value))
        })
    }
}
