//! Matrices in global memory. Every access is masked: outside a matrix, loads give zero and stores do nothing.

use std::marker::PhantomData;
use std::ops::Deref;

use bittile_formats::DType;
use serde::{Deserialize, Serialize};

use super::tracer::{Tracer, size, with};
use super::{Element, IntoTile, Param, Scalar, Tile};
use crate::ir::{Access, Binary, Compare, Mutability, Op, Position, SCALAR, Shape, Type, Value, View, ViewId};

/// A line of L2.
const LINE_BITS: i32 = 1024;

/// What a kernel is specialised on, of a row-major matrix. Its rows and stride may change with every launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct MatrixSpec {
    /// The element type.
    pub dtype: DType,
    /// The width.
    pub cols: u32,
    /// A power of two up to 16 that divides the address and the row stride in bytes. Less than 16 is slower.
    pub align: u32,
}

impl MatrixSpec {
    /// The most rows or columns of a matrix, and its largest row stride in bytes. Index arithmetic relies on it.
    pub const LARGEST_EXTENT: u32 = 1 << 30;

    /// A matrix whose address and row stride are multiples of `align` bytes.
    pub fn new(dtype: DType, cols: u32, align: u32) -> Self {
        Self { dtype, cols, align: 1 << align.trailing_zeros().min(4) }
    }
}

/// A row and a column: `[row, col]`, or `(row, col)` where one is a Rust integer.
///
/// A scalar is where the tile starts along that axis. A larger tile gathers or scatters: it gives each element's own
/// index, and stretches to the shape of the access. So `[rows, k]`, with a column of `rows`, picks whole rows.
/// To stay in one row while the column varies, use [`Matrix::gather`].
pub trait At: Copy {
    /// The row and the column.
    fn into_tiles(self) -> [Tile<i32>; 2];
}

impl<I: IntoTile<i32>> At for [I; 2] {
    #[track_caller]
    fn into_tiles(self) -> [Tile<i32>; 2] {
        (self[0], self[1]).into_tiles()
    }
}

impl<R: IntoTile<i32>, C: IntoTile<i32>> At for (R, C) {
    #[track_caller]
    fn into_tiles(self) -> [Tile<i32>; 2] {
        [self.0.into_tile(), self.1.into_tile()]
    }
}

/// Some consecutive rows of a view.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Window {
    pub view: ViewId,
    pub first_row: Value,
    pub rows: Value,
}

impl Tracer {
    pub fn window(&mut self, view: View) -> Window {
        if view.align * 8 < view.dtype.bits() {
            self.fail(format!("`{}` is not aligned to its {} elements", view.name, view.dtype), "");
        }
        let window = Window { view: ViewId(self.kernel.views.len() as u32), first_row: self.int(0), rows: view.rows };
        self.kernel.views.push(view);
        window
    }

    /// Takes the words for address, rows and stride in bytes.
    pub fn matrix(&mut self, name: &str, spec: &MatrixSpec, mutability: Mutability) -> Window {
        if spec.cols > MatrixSpec::LARGEST_EXTENT {
            self.fail(format!("`{name}` has {} columns; the limit is {}", spec.cols, MatrixSpec::LARGEST_EXTENT), "");
        }
        let (address, rows, stride_bytes) = (self.next_word(), self.count_word(1), self.count_word(spec.align));
        let (MatrixSpec { dtype, align, .. }, cols) = (*spec, self.int(spec.cols as i32));
        self.window(View { name: name.into(), dtype, mutability, address, rows, cols, stride_bytes, align })
    }

    fn access(&mut self, window: Window, at: [Value; 2], shape: Shape) -> Access {
        let at = at.map(|index| match self.kernel.shape(index) {
            SCALAR => Position::From(index),
            own => {
                if (0..2).any(|axis| own[axis] != 1 && own[axis] != shape[axis]) {
                    self.fail(format!("{} indices do not fit a {} tile", size(own), size(shape)), "");
                }
                Position::Each(self.repeat(index, shape))
            }
        });
        Access { view: window.view, first_row: window.first_row, rows: window.rows, at, unpadded: None }
    }

    pub fn load(&mut self, window: Window, at: [Value; 2], shape: Shape) -> Value {
        let access = self.access(window, at, shape);
        let View { dtype, mutability, .. } = self.kernel[window.view];
        match mutability {
            Mutability::Writable => self.pinned(Op::LoadPinned(access), Type { dtype, shape }),
            _ => self.pure(Op::Load(access), dtype, shape),
        }
    }

    pub fn write(&mut self, op: impl Fn(Access, Value) -> Op, window: Window, at: [Value; 2], tile: Value) {
        let (Type { dtype, shape }, view) = (self.kernel[tile].ty, &self.kernel[window.view]);
        if dtype != view.dtype {
            self.fail(format!("`{}` holds {}, but this tile is {dtype}", view.name, view.dtype), "cast it");
        }
        let access = self.access(window, at, shape);
        self.pinned(op(access, tile), Type::INDEX);
    }

    /// The part of `window` that lies within `rows` rows from `start`. Nothing, if `start` is outside.
    pub fn narrow(&mut self, window: Window, start: Value, rows: Value) -> Window {
        let [start, rows] = [start, rows].map(|bound| self.scalar(bound, "a bound of a range of rows"));
        let (inside, zero) = (self.compare(Compare::Below, start, window.rows), self.int(0));
        let left = self.binary(Binary::Sub, window.rows, start);
        let rows = self.binary(Binary::Min, rows, left);
        let rows = self.binary(Binary::Max, rows, zero);
        let rows = self.select(inside, rows, zero);
        Window { view: window.view, first_row: self.binary(Binary::Add, window.first_row, start), rows }
    }
}

/// A matrix that the kernel only reads. Its words are the address, the rows, and the row stride in bytes.
#[derive(Debug)]
pub struct Matrix<T> {
    pub(super) window: Window,
    element: PhantomData<Tile<T>>,
}

/// A matrix that the kernel may write, and read like a [`Matrix`], whose words it has.
///
/// A block sees its own earlier stores. It sees another block's only after [`Counters::arrive`].
#[derive(Debug)]
pub struct MatrixMut<T>(Matrix<T>);

macro_rules! handles {
    ($($handle:ident)*) => {$(
        impl<T> Clone for $handle<T> {
            fn clone(&self) -> Self {
                *self
            }
        }

        impl<T> Copy for $handle<T> {}
    )*};
}

handles!(Matrix MatrixMut);

impl<T: Element> Matrix<T> {
    #[track_caller]
    fn checked(name: &str, spec: &MatrixSpec, mutability: Mutability) -> Self {
        with(|t| {
            if let Some(wanted) = T::DTYPE.filter(|&wanted| wanted != spec.dtype) {
                t.fail(format!("`{name}` must hold {wanted}, but it holds {}", spec.dtype), "");
            }
            if T::IS_PAIR && !spec.cols.is_multiple_of(2) {
                t.fail(format!("`{name}` has {} columns of i32, and each i64 takes two", spec.cols), "");
            }
            Self { window: t.matrix(name, spec, mutability), element: PhantomData }
        })
    }

    /// The number of rows, which is known only at launch.
    pub fn rows(&self) -> Scalar<i32> {
        Tile::new(self.window.rows)
    }

    /// The number of columns, which is a constant.
    pub fn cols(&self) -> Scalar<i32> {
        let cols = Tile::<i32>::build(|t| t.kernel[self.window.view].cols);
        if T::IS_PAIR { cols / 2 } else { cols }
    }

    /// The number of columns, as a Rust value.
    pub fn width(&self) -> i32 {
        self.cols().constant().unwrap_or_default()
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        with(|t| t.kernel[self.window.view].dtype)
    }

    /// The tile of `shape` at `at`.
    #[track_caller]
    pub fn load(&self, at: impl At, shape: [i32; 2]) -> Tile<T> {
        let at = at.into_tiles().map(|index| index.value);
        Tile::build(|t| {
            let shape = t.shape(shape);
            t.warn_of_diagonal(at, "gather");
            self.read(t, at, shape)
        })
    }

    pub(super) fn read(&self, t: &mut Tracer, at: [Value; 2], shape: Shape) -> Value {
        if T::IS_PAIR { t.load_i64(self.window, at, shape) } else { t.load(self.window, at, shape) }
    }

    /// The element at `at`.
    #[track_caller]
    pub fn get(&self, at: impl At) -> Scalar<T> {
        self.load(at, [1, 1])
    }

    /// Asks L2 for the tile of `shape` that starts at `at`, so that a later load, or a later kernel, finds it there.
    /// Nothing waits for it.
    #[track_caller]
    pub fn prefetch(&self, at: impl At, [rows, cols]: [i32; 2]) {
        let ([row, col], per_line) = (at.into_tiles(), LINE_BITS / self.dtype().bits() as i32);
        let (col, cols) = if T::IS_PAIR { (col * 2, cols.saturating_mul(2)) } else { (col, cols) };
        let shape = [rows, cols.saturating_add(per_line - 1) / per_line];
        let lines = (col + Tile::col_indices(shape[1]) * per_line).repeat_to(shape).value;
        with(|t| {
            t.scalar(col.value, "the first column of a prefetch");
            let access = t.access(self.window, [row.value, lines], t.kernel.shape(lines));
            t.pinned(Op::Prefetch(access, lines), Type::INDEX);
        });
    }

    /// At most `rows` rows from `start` on, as a matrix of their own. It is empty if `start` lies outside.
    #[track_caller]
    pub fn narrow(&self, start: impl IntoTile<i32>, rows: impl IntoTile<i32>) -> Self {
        let (start, rows) = (start.into_tile().value, rows.into_tile().value);
        Self { window: with(|t| t.narrow(self.window, start, rows)), ..*self }
    }
}

impl<T: Element> MatrixMut<T> {
    /// Writes `tile` at `at`. Where a scatter names one element twice, either value may stay.
    #[track_caller]
    pub fn store(&self, at: impl At, tile: Tile<T>) {
        let at = at.into_tiles().map(|index| index.value);
        with(|t| {
            t.warn_of_diagonal(at, "scatter");
            self.write(t, Op::Store, at, tile.value);
        });
    }

    pub(super) fn write(&self, t: &mut Tracer, op: impl Fn(Access, Value) -> Op, at: [Value; 2], tile: Value) {
        Tile::<T>::check_indices(t, false);
        t.write(op, self.window, at, tile);
    }

    /// As [`Matrix::narrow`].
    #[track_caller]
    pub fn narrow(&self, start: impl IntoTile<i32>, rows: impl IntoTile<i32>) -> Self {
        Self(self.0.narrow(start, rows))
    }
}

impl<T> Deref for MatrixMut<T> {
    type Target = Matrix<T>;

    fn deref(&self) -> &Matrix<T> {
        &self.0
    }
}

impl<T: Element> Param for Matrix<T> {
    type Spec = MatrixSpec;

    #[track_caller]
    fn declare(name: &str, spec: &MatrixSpec) -> Self {
        Self::checked(name, spec, Mutability::ReadOnly)
    }
}

impl<T: Element> Param for MatrixMut<T> {
    type Spec = MatrixSpec;

    #[track_caller]
    fn declare(name: &str, spec: &MatrixSpec) -> Self {
        Self(Matrix::checked(name, spec, Mutability::Writable))
    }
}

/// Counters at which blocks meet. They belong to the stream, start at zero and reset themselves.
/// The words are their address and their number.
#[derive(Clone, Copy, Debug)]
pub struct Counters(Window);

impl Counters {
    /// Counts this block at counter `index`, where exactly `blocks` blocks come in all, and says whether it is the
    /// last. That one can read what all the others stored before they came. No block ever waits.
    #[track_caller]
    pub fn arrive(&self, index: impl IntoTile<i32>, blocks: impl IntoTile<i32>) -> Scalar<bool> {
        let (index, blocks) = (index.into_tile().value, blocks.into_tile().value);
        Tile::build(|t| {
            let at = [t.scalar(index, "a counter's index"), t.int(0)];
            let (access, blocks) = (t.access(self.0, at, SCALAR), t.scalar(blocks, "a number of blocks"));
            t.pinned(Op::Arrive(access, blocks), Type::INDEX)
        })
    }
}

impl Param for Counters {
    type Spec = ();

    #[track_caller]
    fn declare(name: &str, (): &()) -> Self {
        with(|t| {
            let (address, rows, cols, stride_bytes) = (t.next_word(), t.count_word(1), t.int(1), t.int(4));
            let (name, dtype, mutability) = (name.into(), DType::I32, Mutability::Writable);
            Self(t.window(View { name, dtype, mutability, address, rows, cols, stride_bytes, align: 4 }))
        })
    }
}
