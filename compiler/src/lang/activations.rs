//! Activations that may be quantized: values with their scales, in whichever layout the scales are stored.

use std::ops::Deref;

use bittile_formats::{DType, ScaleLayout};
use serde::{Deserialize, Serialize};

use super::dot::Scaled;
use super::matrix::Window;
use super::tracer::{Tracer, with};
use super::weights::divide;
use super::{Any, At, IntoTile, MatrixSpec, Param, Scalar, Tile};
use crate::ir::{Binary, Mutability, Op, Shape, Value, View};

/// Scales of activations that change along K.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct InputGroups {
    /// Columns per scale: a power of two, at least 16.
    pub size: u32,
    /// How the scales are stored.
    pub layout: ScaleLayout,
    /// A type that holds every scale exactly: f32, e4m3 or e8m0. The last two can go into a block-scaled MMA.
    pub dtype: DType,
    /// Whether column-major e4m3 scales are stored as bytes, four groups to an i32, as [`ScaleLayout::PackedUe8m0`] has
    /// its exponents. Each word is then what a block-scaled fp4 MMA takes for one row.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub packs_e4m3: bool,
}

impl InputGroups {
    /// Groups of `size` columns.
    pub fn new(size: u32, layout: ScaleLayout, dtype: DType) -> Self {
        Self { size, layout, dtype, packs_e4m3: false }
    }

    /// The type of the scales, if they are stored as bytes.
    #[doc(hidden)]
    pub fn bytes(&self) -> Option<DType> {
        match self.layout {
            ScaleLayout::PackedUe8m0 => Some(DType::E8m0),
            ScaleLayout::ColumnMajor if self.packs_e4m3 => Some(DType::E4m3),
            ScaleLayout::ColumnMajor | ScaleLayout::RowMajor => None,
        }
    }
}

/// What a kernel is specialised on, of activations. An element is `(value - zero) * group scale * row scale`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ActivationsSpec {
    /// The M x K values.
    pub values: MatrixSpec,
    /// Scales per group.
    pub groups: Option<InputGroups>,
    /// Whether there is an f32 scale per row: a token's, or a tensor's repeated.
    pub row_scales: bool,
    /// Whether there are i32 zero points, per group if there are groups and else per row.
    pub zero_points: bool,
}

impl ActivationsSpec {
    /// Activations with the given parts.
    pub fn new(values: MatrixSpec, groups: Option<InputGroups>, row_scales: bool, zero_points: bool) -> Self {
        Self { values, groups, row_scales, zero_points }
    }
}

/// M x K activations, plain or quantized, that the kernel only reads.
///
/// The words are those of a [`Matrix`](super::Matrix) for the values. Then come, where present, the address and the
/// stride in bytes of the group scales, of the row scales and of the zero points. Row-major arrays are aligned to 4
/// bytes. The other two scale layouts have a line per group (or four groups), which is aligned to 16 bytes and has
/// room for M rounded up to a multiple of 4.
#[derive(Clone, Copy, Debug)]
pub struct Activations {
    spec: ActivationsSpec,
    values: Window,
    scales: Option<Window>,
    row_scales: Option<Window>,
    zeros: Option<Window>,
}

/// Activations that the kernel writes, with the words of [`Activations`].
#[derive(Clone, Copy, Debug)]
pub struct ActivationsMut(Activations);

impl Activations {
    #[track_caller]
    fn with_mutability(name: &str, spec: &ActivationsSpec, mutability: Mutability) -> Self {
        with(|t| {
            let mut spec = *spec;
            if let Some(groups) = spec.groups.take_if(|groups| groups.size < 16 || !groups.size.is_power_of_two()) {
                t.fail(format!("`{name}` has groups of {}, not a power of two from 16 on", groups.size), "");
            }
            let values = t.matrix(name, &spec.values, mutability);
            let groups = spec.groups.map_or(1, |groups| spec.values.cols.div_ceil(groups.size));
            let mut array = |part: &str, dtype, per_row: u32, row_major: bool| {
                let align = if row_major { 4 } else { 16 };
                let (address, stride_bytes, per_row) = (t.next_word(), t.count_word(align), t.int(per_row as i32));
                let (rows, cols) =
                    if row_major { (values.rows, per_row) } else { (per_row, round_up_to_4(t, values.rows)) };
                t.window(View {
                    name: format!("{name}.{part}"),
                    dtype,
                    mutability,
                    address,
                    rows,
                    cols,
                    stride_bytes,
                    align,
                })
            };
            let scales = spec.groups.map(|spec| match spec.layout {
                ScaleLayout::RowMajor => array("scales", DType::F32, groups, true),
                _ if spec.bytes().is_some() => array("scales", DType::I32, groups.div_ceil(4), false),
                _ => array("scales", DType::F32, groups, false),
            });
            let row_scales = spec.row_scales.then(|| array("row_scales", DType::F32, 1, true));
            let zeros = spec.zero_points.then(|| array("zeros", DType::I32, groups, true));
            Self { spec, values, scales, row_scales, zeros }
        })
    }

    /// M, which is known only at launch.
    pub fn rows(&self) -> Scalar<i32> {
        Tile::new(self.values.rows)
    }

    /// K, which is a constant.
    #[track_caller]
    pub fn cols(&self) -> Scalar<i32> {
        (self.spec.values.cols as i32).into_tile()
    }

    /// The type, the width and the parts, as Rust values.
    pub fn spec(&self) -> ActivationsSpec {
        self.spec
    }

    /// The tile of `shape` at `at`, with its scales. Rows may be gathered. With groups, the width is a power of two
    /// and the tile starts on a multiple of it. Scales of rows past M have no meaning.
    #[track_caller]
    pub fn load(&self, at: impl At, shape: [i32; 2]) -> Scaled {
        let [row, col] = at.into_tiles().map(|index| index.value);
        with(|t| {
            let shape = t.shape(shape);
            let (group, groups) = self.groups_of(t, col, shape);
            let first = t.int(0);
            Scaled {
                scales: self.scales.zip(self.spec.groups).map(|(array, spec)| {
                    let scales = load_scales(t, array, spec, [row, group], [shape[0], groups]);
                    // A block-scaled MMA takes the narrow type; anywhere else a cast would only cost time.
                    let narrow = t.kernel.target.scales_in_mma(self.spec.values.dtype, spec.dtype, spec.size);
                    if narrow { t.cast(scales, spec.dtype) } else { scales }
                }),
                outer: self.row_scales.map(|array| t.load(array, [row, first], [shape[0], 1])),
                zeros: self.zeros.map(|array| t.load(array, [row, group], [shape[0], groups])),
                k_axis: Some(1),
                ..Scaled::plain(t.load(self.values, [row, col], shape))
            }
        })
    }

    /// The first group of a tile that starts at `col`, and the number of its groups.
    fn groups_of(&self, t: &mut Tracer, col: Value, shape: Shape) -> (Value, u32) {
        let Some(InputGroups { size, .. }) = self.spec.groups else { return (t.int(0), 1) };
        let col = t.scalar(col, "a column of activations with groups");
        if !shape[1].is_power_of_two() || !t.kernel[col].facts.is_multiple_of(shape[1]) {
            t.fail(
                format!("this tile may straddle groups of {size}"),
                "start it on a multiple of its width, a power of two",
            );
        }
        (divide(t, col, size), shape[1].div_ceil(size))
    }
}

fn round_up_to_4(t: &mut Tracer, count: Value) -> Value {
    let past = t.binary_with(Binary::Add, count, 3);
    let fours = divide(t, past, 4);
    t.binary_with(Binary::Mul, fours, 4)
}

fn load_scales(
    t: &mut Tracer,
    array: Window,
    spec: InputGroups,
    [row, group]: [Value; 2],
    [m, groups]: Shape,
) -> Value {
    if spec.layout == ScaleLayout::RowMajor {
        return t.load(array, [row, group], [m, groups]);
    }
    let per_word = if spec.bytes().is_some() { 4 } else { 1 };
    let at = [divide(t, group, per_word), t.transpose(row)];
    let lines = t.load(array, at, [groups.div_ceil(per_word), m]);
    let stored = t.transpose(lines);
    let Some(dtype) = spec.bytes() else { return stored };
    let bytes = if groups.is_multiple_of(per_word) {
        Op::Bytes(stored)
    } else {
        let (words, shifts) = (t.repeat(stored, [m, groups]), byte_shifts(t, group, groups));
        let shifted = t.binary(Binary::ShrUnsigned, words, shifts);
        Op::Bitcast(t.binary_with(Binary::And, shifted, 0xff))
    };
    let bytes = t.pure(bytes, dtype, [m, groups]);
    t.cast(bytes, DType::F32)
}

/// Where in its word each of `groups` packed scales from `first` on lies.
fn byte_shifts(t: &mut Tracer, first: Value, groups: u32) -> Value {
    let first = if t.kernel[first].facts.is_multiple_of(4) { t.int(0) } else { first };
    let indices = t.indices(first, 1, groups);
    let bytes = t.binary_with(Binary::And, indices, 3);
    t.binary_with(Binary::Mul, bytes, 8)
}

/// The e8m0 or e4m3 codes of `scales`, which that type holds.
#[track_caller]
fn bytes_of(scales: Tile<f32>, dtype: DType) -> Tile<i32> {
    if dtype == DType::E8m0 {
        return (scales.to_bits() >> 23) & 0xff;
    }
    // With e4m3's bias, an f32 has that code on top of its mantissa. NaN has more than fits.
    let bits = (scales * 2f32.powi(-120)).to_bits();
    ((bits >> 20) & 0x7ff).min(0x7f) | ((bits >> 24) & 0x80)
}

impl ActivationsMut {
    /// Writes values, which have the type of [`spec`](Activations::spec).
    #[track_caller]
    pub fn store_values(&self, at: impl At, values: Tile<Any>) {
        self.store_part(Some(self.values), "values", at, values.value);
    }

    /// Writes a column of row scales, from `row` on.
    #[track_caller]
    pub fn store_row_scales(&self, row: impl IntoTile<i32>, scales: Tile<f32>) {
        self.store_part(self.row_scales, "row scales", (row, 0), scales.value);
    }

    /// Writes rows x groups of zero points; `at` is a row and a group.
    #[track_caller]
    pub fn store_zeros(&self, at: impl At, zeros: Tile<i32>) {
        self.store_part(self.zeros, "zero points", at, zeros.value);
    }

    /// Writes rows x groups of scales; `at` is a row and a group. Packed scales are exact in their type, and are
    /// written in whole words: the first group and the number of groups are multiples of 4.
    #[track_caller]
    pub fn store_scales(&self, at: impl At, scales: Tile<f32>) {
        let [row, group] = at.into_tiles();
        match self.spec.groups.map(|groups| (groups.layout, groups.bytes(), groups.size)) {
            None | Some((ScaleLayout::RowMajor, ..)) => self.store_part(self.scales, "group scales", at, scales.value),
            Some((_, None, _)) => self.store_part(self.scales, "", [group, row.t()], scales.t().value),
            Some((_, Some(dtype), size)) => {
                let aligned = with(|t| t.kernel[group.value].facts.is_multiple_of(4));
                super::require(aligned, "packed scales must be written from a group that is a multiple of 4");
                let index = Tile::col_indices(scales.shape()[1]);
                let used = (group + index).lt(self.spec.values.cols.div_ceil(size) as i32);
                // Unused bytes hold the scale 1.
                let bytes = used.select(bytes_of(scales, dtype), dtype.encode(1.0) as i32);
                let words = (bytes << ((index & 3) * 8)).sum_runs(1, 4);
                self.store_part(self.scales, "", [group / 4, row.t()], words.t().value);
            }
        }
    }

    #[track_caller]
    fn store_part(&self, array: Option<Window>, part: &str, at: impl At, tile: Value) {
        let at = at.into_tiles().map(|index| index.value);
        with(|t| match array {
            Some(array) => t.write(Op::Store, array, at, tile),
            None => t.fail(format!("these activations have no {part}"), ""),
        });
    }
}

impl Deref for ActivationsMut {
    type Target = Activations;

    fn deref(&self) -> &Activations {
        &self.0
    }
}

impl Param for Activations {
    type Spec = ActivationsSpec;

    #[track_caller]
    fn declare(name: &str, spec: &ActivationsSpec) -> Self {
        Self::with_mutability(name, spec, Mutability::ReadOnly)
    }
}

impl Param for ActivationsMut {
    type Spec = ActivationsSpec;

    #[track_caller]
    fn declare(name: &str, spec: &ActivationsSpec) -> Self {
        Self(Activations::with_mutability(name, spec, Mutability::Writable))
    }
}
