//! Tiles: making them, changing their type or shape, and reducing them.

use std::marker::PhantomData;

use bittile_formats::DType;

use super::tracer::{self, is_run, size, with};
use super::{Any, Element, Float, Known, Number, Param};
use crate::ir::{Binary, Op, SCALAR, Type, Value};

/// A matrix of values that the threads of a block hold together. The handle is `Copy`, and never changes a value.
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

/// The other side of an operation on a `Tile<T>`: any [`IntoTile`], or a Rust `u32`.
///
/// That is no `IntoTile` itself, so that a bare literal still makes a tile of `i32`.
pub trait Operand<T>: Copy {
    /// The tile.
    #[doc(hidden)]
    fn into_operand(self) -> Tile<T>;
}

impl<T, X: IntoTile<T>> Operand<T> for X {
    #[track_caller]
    fn into_operand(self) -> Tile<T> {
        self.into_tile()
    }
}

impl Operand<u32> for u32 {
    #[track_caller]
    fn into_operand(self) -> Tile<u32> {
        Tile::build(|t| t.int(self as i32))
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

    /// The nearest value of type `U`, ties to even. Integers and floats of under 16 bits saturate, but
    /// between integers and `u32` the bits stay, as with Rust's `as`.
    #[track_caller]
    pub fn cast<U: Known>(self) -> Tile<U> {
        if U::IS_UNSIGNED && !T::IS_PAIR {
            return Tile::build(|t| t.cast_to_unsigned(self.value));
        }
        with(|t| Self::check_indices(t, !U::IS_UNSIGNED));
        Tile::new(self.cast_to(U::KNOWN).value)
    }

    /// As [`cast`](Self::cast), to a type chosen while tracing. A cast to e8m0 keeps the exponent alone.
    #[track_caller]
    pub fn cast_to(self, dtype: DType) -> Tile<Any> {
        Tile::build(|t| {
            Self::check_indices(t, dtype == DType::I32);
            if T::IS_UNSIGNED { t.cast_unsigned(self.value, dtype) } else { t.cast(self.value, dtype) }
        })
    }

    /// The same bits as elements of type `U`. A narrower type keeps the low bits, and a wider one gets zeros on top.
    #[track_caller]
    pub fn bitcast<U: Known>(self) -> Tile<U> {
        Tile::build(|t| {
            Self::check_indices(t, false);
            t.bitcast(self.value, U::KNOWN)
        })
    }

    /// A tile of `i64` holds only the nearest `i32`, so nothing else can be made of it.
    pub(super) fn check_indices(t: &mut tracer::Tracer, becomes_i32: bool) {
        if T::IS_PAIR && !becomes_i32 {
            t.fail("i64 indices can only be loaded, and cast to i32", "");
        }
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
            let ordered =
                |t: &mut tracer::Tracer, x| if T::IS_UNSIGNED && op != Binary::Add { t.flip_sign(x) } else { x };
            if run == 1 {
                return x;
            }
            let x = ordered(t, x);
            let reduced = t.pinned(Op::Reduce(op, x), Type { dtype, shape });
            ordered(t, reduced)
        })
    }

    #[track_caller]
    fn in_32_bits(self, axis: usize, build: impl FnOnce(&mut tracer::Tracer, Value) -> Value) -> Self {
        Self::build(|t| {
            if !t.has_axis(axis) {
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

    /// Promises that every element is a multiple of `factor`, so that an access at such a column can use vectors,
    /// `cp.async` and TMA. A broken promise stops the kernel with an error.
    #[track_caller]
    pub fn multiple_of(self, factor: i32) -> Self {
        super::require(factor > 0, format_args!("nothing is promised by being a multiple of {factor}"));
        let (holds, zeros) = ((self % factor.max(1)).eq(0), factor.max(1).trailing_zeros() as i32);
        with(|t| t.pinned(Op::Assert(holds.value, None), Type::INDEX));
        self >> zeros << zeros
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
