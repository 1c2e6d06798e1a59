//! Packed weights, as a kernel sees them: tiles of codes, scales and zero points in the checkpoint's N x K form.

use bittile_formats::{Code, DType, PackedLayout};
use serde::{Deserialize, Serialize};

use super::compound::Compound;
use super::dot::{Edge, Scaled};
use super::matrix::Window;
use super::tracer::{Tracer, size, with};
use super::{At, IntoTile, MatrixSpec, Param, Scalar, Tile};
use crate::ir::{Binary, Compare, Mutability, Op, Reindex, Shape, Value, View, decode_exponent};

const PANEL: u32 = PackedLayout::PANEL;
const UNIT: u32 = PackedLayout::UNIT;

/// What a kernel is specialised on, of packed weights: everything but their addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct WeightsSpec {
    /// How they are packed.
    pub layout: PackedLayout,
    /// Rows of each matrix.
    pub n: u32,
    /// Columns of each matrix.
    pub k: u32,
    /// Matrices in the stack; 1 for a dense layer.
    pub experts: u32,
}

impl WeightsSpec {
    /// A stack of `experts` matrices of `n` x `k`.
    pub fn new(layout: PackedLayout, n: u32, k: u32, experts: u32) -> Self {
        Self { layout, n, k, experts }
    }
}

/// A quantized N x K matrix, or a stack of them. Its words are the addresses, aligned to 16 bytes, of the arrays
/// that [`PackedLayout::arrays`] lists.
#[derive(Clone, Copy, Debug)]
pub struct Weights {
    spec: WeightsSpec,
    arrays: [Option<Window>; 4],
}

impl Param for Weights {
    type Spec = WeightsSpec;

    #[track_caller]
    fn declare(name: &str, spec: &WeightsSpec) -> Self {
        with(|t| {
            let (layout, target) = (spec.layout, t.kernel.target);
            if !target.decodes(layout.code, layout.zero_points, layout.operand) {
                t.fail(format!("`{name}` is {} packed for {}, which {target} lacks", layout.code, layout.operand), "");
            }
            let mut parts = layout.array_names().into_iter();
            let arrays = layout.arrays(spec.n as usize, spec.k as usize).map(|array| {
                let (name, array) = (format!("{name}.{}", parts.next()?), array?);
                let sizes =
                    [array.rows * spec.experts as usize, array.cols, array.cols * array.dtype.bits() as usize / 8];
                if sizes.iter().any(|&size| size > MatrixSpec::LARGEST_EXTENT as usize) {
                    t.fail(format!("`{name}` is too large: a side has at most {}", MatrixSpec::LARGEST_EXTENT), "");
                }
                let [rows, cols, stride_bytes] = sizes.map(|size| t.int(size as i32));
                let (address, dtype, mutability) = (t.next_word(), array.dtype, Mutability::Constant);
                let all = t.window(View { name, dtype, mutability, address, rows, cols, stride_bytes, align: 16 });
                Some(Window { rows: t.int(array.rows as i32), ..all })
            });
            Self { spec: *spec, arrays }
        })
    }
}

impl Weights {
    /// N, the width of the output.
    #[track_caller]
    pub fn rows(&self) -> Scalar<i32> {
        (self.spec.n as i32).into_tile()
    }

    /// K, the width of the input.
    #[track_caller]
    pub fn cols(&self) -> Scalar<i32> {
        (self.spec.k as i32).into_tile()
    }

    /// The shape and the packing, as Rust values.
    pub fn spec(&self) -> WeightsSpec {
        self.spec
    }

    /// One matrix of a stack. An index outside the stack gives the nearest one.
    #[track_caller]
    pub fn expert(&self, index: impl IntoTile<i32>) -> Self {
        let index = index.into_tile().clamp(0, self.spec.experts as i32 - 1).value;
        with(|t| {
            let index = t.scalar(index, "an expert's index");
            let mut select = |window: Window| Window { first_row: t.binary(Binary::Mul, index, window.rows), ..window };
            Self { spec: self.spec, arrays: self.arrays.map(|array| array.map(&mut select)) }
        })
    }

    /// The tile of `shape` at `at`. Its rows are a multiple of 16 and its columns a power of two from 64 on; it
    /// starts on a multiple of 16 rows and of its own width. Outside the matrix its weights are zero.
    #[track_caller]
    pub fn load(&self, at: impl At, shape: [i32; 2]) -> WeightTile {
        let at = at.into_tiles();
        with(|t| {
            let at = at.map(|index| t.scalar(index.value, "a position in weights"));
            let shape = checked_shape(t, at, shape);
            let [Some(codes), scales, zeros, row_scales] = self.arrays else { unreachable!("weights have codes") };
            let layout = self.spec.layout;
            let group = layout.groups.map(|groups| groups.size);
            let per_panel = layout.groups.is_some_and(|groups| groups.per_panel);

            let words_per_panel = 32 * layout.code.bits();
            let (unit, panel) = (divide(t, at[1], UNIT), divide(t, at[0], PANEL));
            let first_word = t.binary_with(Binary::Mul, panel, words_per_panel as i32);
            let words = t.load(codes, [unit, first_word], [shape[1] / UNIT, shape[0] / PANEL * words_per_panel]);
            let start = t.kernel[at[1]].facts;
            let inside = start.low >= 0 && start.high + i64::from(shape[1]) <= self.spec.k.into();
            let span = layout.multipliers.map(|levels| levels.span).or(group);
            let scales = scales.map(|scales| load_per_group(t, scales, at, shape, span, per_panel));
            let zeros = zeros.map(|zeros| load_per_group(t, zeros, at, shape, group, false));
            let compound = scales.zip(zeros).filter(|_| layout.is_compound());
            WeightTile {
                layout,
                shape,
                words,
                scales: scales.filter(|_| compound.is_none()),
                zeros: zeros.filter(|_| compound.is_none()),
                compound: compound.map(|(second, third)| Compound::new(t, layout, [second, third])),
                row_scales: row_scales.map(|scales| {
                    let at = [t.int(0), at[0]];
                    let row = t.load(scales, at, [1, shape[0]]);
                    t.transpose(row)
                }),
                ends_in_zeros: self.spec.experts == 1 && !layout.operand.is_float() && !layout.zero_points,
                edge: Edge { start: at[1], k: self.spec.k, inside },
            }
        })
    }
}

fn checked_shape(t: &mut Tracer, at: [Value; 2], shape: [i32; 2]) -> Shape {
    let shape = t.shape(shape);
    if !shape[0].is_multiple_of(PANEL) || shape[1] < UNIT || !shape[1].is_power_of_two() {
        let help = "its rows are a multiple of 16, and its columns a power of two from 64 on";
        t.fail(format!("a tile of weights cannot be {}", size(shape)), help);
        return [PANEL, UNIT];
    }
    if !t.kernel[at[0]].facts.is_multiple_of(PANEL) || !t.kernel[at[1]].facts.is_multiple_of(shape[1]) {
        let message =
            format!("this tile of weights may not start on a multiple of {PANEL} rows and {} columns", shape[1]);
        t.fail(message, "compute its position as a product with the tile's size");
    }
    shape
}

/// Rounds down, so that a negative position stays outside.
pub(super) fn divide(t: &mut Tracer, index: Value, power_of_two: u32) -> Value {
    t.binary_with(Binary::Shr, index, power_of_two.trailing_zeros() as i32)
}

/// One value per row and group, as a tile of rows x groups.
fn load_per_group(
    t: &mut Tracer,
    array: Window,
    at: [Value; 2],
    shape: Shape,
    size: Option<u32>,
    per_panel: bool,
) -> Value {
    let (first, groups) = match size {
        Some(size) => (divide(t, at[1], size), shape[1].div_ceil(size)),
        None => (t.int(0), 1),
    };
    let stored = if per_panel {
        let panel = divide(t, at[0], PANEL);
        let panels = t.load(array, [first, panel], [groups, shape[0] / PANEL]);
        t.repeat(panels, [groups, shape[0]])
    } else {
        let paired = t.load(array, [first, at[0]], [groups, shape[0]]);
        t.pure(Op::Reindex(Reindex::Unpair, paired), t.kernel.dtype(paired), [groups, shape[0]])
    };
    t.transpose(stored)
}

/// The powers of two that the bytes of folded scales stand for.
fn unfold(t: &mut Tracer, bytes: Value) -> Value {
    let bytes = t.cast(bytes, DType::I32);
    let exponents = t.binary_with(Binary::Add, bytes, 127 - PackedLayout::FOLDED_SCALE_OF_ONE);
    let bits = t.binary_with(Binary::Shl, exponents, 23);
    t.pure(Op::Bitcast(bits), DType::F32, t.kernel.shape(bits))
}

/// A tile of packed weights. Give it to [`dot_scaled`](super::dot_scaled), or decode it yourself.
#[derive(Clone, Copy, Debug)]
pub struct WeightTile {
    layout: PackedLayout,
    shape: Shape,
    words: Value,
    scales: Option<Value>,
    zeros: Option<Value>,
    /// Stands in for those two where there are offsets or multipliers.
    compound: Option<Compound>,
    row_scales: Option<Value>,
    /// Whether it decodes to zeros past K: no other matrix follows, and bits of zero are the code for that.
    ends_in_zeros: bool,
    edge: Edge,
}

impl WeightTile {
    /// The codes as they are stored: unsigned, from 0 to `2^bits - 1`.
    #[track_caller]
    pub fn codes(&self) -> Tile<i32> {
        Tile::build(|t| t.pure(Op::Codes(self.layout, self.words), DType::I32, self.shape))
    }

    /// The code that means zero, for each weight. Without stored zero points that is `2^(bits - 1)` for integers.
    /// Weights with [offsets](Self::offsets) have no such code.
    #[track_caller]
    pub fn zeros(&self) -> Tile<i32> {
        Tile::build(|t| {
            if self.layout.offsets {
                t.fail("these weights have offsets, not zero points", "a weight is `codes() * scales() + offsets()`");
            }
            let zeros = match (self.zeros, self.layout.code) {
                (Some(zeros), _) => t.cast(zeros, DType::I32),
                (None, Code::Int { bits }) => t.int(1 << (bits - 1)),
                (None, _) => t.int(0),
            };
            t.repeat(zeros, self.shape)
        })
    }

    /// The scale of each weight, all levels multiplied. It is zero outside the matrix.
    #[track_caller]
    pub fn scales(&self) -> Tile<f32> {
        Tile::build(|t| {
            let scales = self.compound.map(|compound| compound.scales(t, DType::F32)).or(self.scales);
            let scales = scales.map(|scales| if self.layout.folded { unfold(t, scales) } else { scales });
            let levels = [scales, self.row_scales].map(|level| level.map(|scales| t.cast(scales, DType::F32)));
            let product = super::dot::product(t, levels).unwrap_or_else(|| t.float(1.0, DType::F32));
            let scales = t.repeat(product, self.shape);
            self.edge.mask(t, scales, 1)
        })
    }

    /// What is added to each scaled code, in a scheme with offsets. It is zero in any other, and outside the matrix.
    #[track_caller]
    pub fn offsets(&self) -> Tile<f32> {
        Tile::build(|t| {
            let offsets = self.compound.and_then(|compound| compound.offsets(t, DType::F32));
            let offsets = offsets.unwrap_or_else(|| t.float(0.0, DType::F32));
            let offsets = t.repeat(offsets, self.shape);
            self.edge.mask(t, offsets, 1)
        })
    }

    /// The transpose, K x N, which is what the right side of a product takes.
    #[track_caller]
    pub fn t(&self) -> Scaled {
        Scaled::from(*self).t()
    }
}

impl From<WeightTile> for Scaled {
    #[track_caller]
    fn from(tile: WeightTile) -> Self {
        let layout = tile.layout;
        let values = with(|t| {
            if layout.folded {
                let scales = tile.scales.map(|scales| t.repeat(scales, tile.shape));
                return t.pure(Op::Decode(layout, tile.words, scales), DType::E5m2, tile.shape);
            }
            let zeros = tile.compound.and_then(|compound| compound.zero(t)).or(tile.zeros);
            let zeros = zeros.map(|zeros| t.repeat(zeros, tile.shape));
            t.pure(Op::Decode(layout, tile.words, zeros), layout.operand, tile.shape)
        });
        let values = with(|t| tile.compound.map_or(values, |compound| compound.apply(t, values)));
        Self {
            scales: tile.scales.filter(|_| !layout.folded),
            outer: tile.row_scales,
            exponent: decode_exponent(&layout),
            is_raised: layout.nibbles && layout.operand == DType::Bf16,
            code: Some(layout.code),
            edge: Some(Edge { inside: tile.edge.inside || tile.ends_in_zeros, ..tile.edge }),
            k_axis: Some(1),
            ..Self::plain(values)
        }
    }
}

impl Edge {
    /// Zeroes the elements of `tile` that lie past K along `axis`.
    pub(super) fn mask(&self, t: &mut Tracer, tile: Value, axis: usize) -> Value {
        if self.inside {
            return tile;
        }
        let ty = t.kernel[tile].ty;
        // One comparison serves each run of columns that K cannot end in.
        let run = crate::layout::power_of_two_in(self.k).min(ty.shape[axis]);
        let first = divide(t, self.start, run);
        let (indices, runs) = (t.indices(first, axis, ty.shape[axis] / run), t.int((self.k / run) as i32));
        let (inside, zero) = (t.compare(Compare::Below, indices, runs), t.pure(Op::Constant(0), ty.dtype, ty.shape));
        let inside = t.repeat(inside, ty.shape);
        t.select(inside, tile, zero)
    }
}
