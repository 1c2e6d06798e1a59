//! Repacks a regularized matrix into the device layout, on all cores, through one bounded staging buffer.

use std::ops::Range;

use rayon::prelude::*;

use super::shuffle::{PANEL, Shuffle, UNIT};
use super::{GroupScales, PackedArray, PackedLayout, paired};
use crate::error::ensure;
use crate::matrix::Term;
use crate::{Code, ColumnGroups, DType, Error, Multipliers, QuantizedMatrix, Result, in_pool};

/// Rows and units of codes in one task. Either way they fit in the second-level cache, and the checkpoint is read in
/// long runs: along K where it is row-major, and otherwise along N.
const WIDE_TILE: [usize; 2] = [32, 64];
const TALL_TILE: [usize; 2] = [1024, 4];
/// Rows and groups of scales or zero points in one task.
const SCALE_TILE: [usize; 2] = [128, 64];

/// Some bytes of one packed array.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct PackedChunk<'a> {
    /// Which array, as an index into [`PackedLayout::arrays`].
    pub array: usize,
    /// Where the bytes start in it.
    pub offset: usize,
    /// The bytes.
    pub bytes: &'a [u8],
}

/// The part of a packed array that one task fills.
pub(super) struct Tile<'a> {
    /// Rows of the matrix. The last tile's may end inside a panel.
    pub rows: Range<usize>,
    /// Rows of the array: units, groups or spans.
    pub steps: Range<usize>,
    /// The bytes of each step that belong to these rows.
    pub out: Vec<&'a mut [u8]>,
}

impl PackedLayout {
    /// The most host memory that packing stages at once, unless one row of an array is larger. Reordered columns
    /// may take eight times as much.
    #[doc(hidden)]
    pub const STAGING_BYTES: usize = 16 << 20;

    /// The layout of a regularized matrix whose codes decode to `operand`.
    #[doc(hidden)]
    pub fn for_matrix(matrix: &QuantizedMatrix, operand: DType) -> Result<Self> {
        let scheme = matrix.scheme();
        let groups = match *matrix.column_groups() {
            ColumnGroups::Single => None,
            ColumnGroups::Uniform { size, origin: 0 } if size >= 16 && size.is_power_of_two() => Some(GroupScales {
                size: size as u32,
                dtype: scheme.scale_type,
                per_panel: matrix.rows_share_scales(PANEL),
            }),
            _ => return Err(Error::Invalid(format!("the groups of this {scheme} matrix must be regularized first"))),
        };
        let row_scales = groups.is_none() || scheme.global_scale;
        let (code, zero_points, offsets) = (scheme.code, scheme.zero_point, scheme.offset);
        let multipliers = scheme.multipliers.map(|own| Multipliers { span: matrix.shared_span(), ..own });
        let (folded, nibbles) = (false, false);
        let layout =
            PackedLayout { code, operand, groups, zero_points, row_scales, offsets, multipliers, folded, nibbles };
        layout.check()?;
        Ok(layout)
    }

    /// Refuses a layout for which there is no placement table.
    #[doc(hidden)]
    pub fn check(&self) -> Result<()> {
        let PackedLayout { code, operand, .. } = *self;
        let granularity = crate::Granularity::Group(self.groups.map_or(16, |groups| groups.size));
        let scheme = crate::WeightScheme::new(code, granularity, self.groups.map_or(DType::F32, |groups| groups.dtype));
        let (zero_point, offset, multipliers) = (self.zero_points, self.offsets, self.multipliers);
        crate::WeightScheme { zero_point, offset, multipliers, ..scheme }.validate()?;
        if self.is_compound() && (operand.bits() != 16 || self.groups.is_none() || self.row_scales) {
            return Err(Error::Unsupported(format!("packing offsets or multipliers for {operand} operands")));
        }
        ensure!(!self.folded || self.unfolded().folding() == Some(*self), "{self:?} has no scales to fold");
        ensure!(!self.nibbles || code == Code::E2M1 && operand.bits() == 16, "only e2m1 for 16 bits lies in nibbles");
        let float_fields = match operand {
            DType::F16 => Some((5, 10)),
            DType::Bf16 => Some((8, 7)),
            DType::E4m3 => Some((4, 3)),
            DType::E5m2 => Some((5, 2)),
            DType::E2m1 => Some((2, 1)),
            _ => None,
        };
        let fits = match code {
            Code::Float { exponent, mantissa } => float_fields.is_some_and(|(e, m)| exponent <= e && mantissa <= m),
            Code::Int { .. } | Code::Codebook(_) => {
                (float_fields.is_some() || matches!(operand, DType::I8 | DType::I4)) && code.bits() <= operand.bits()
            }
        };
        if fits { Ok(()) } else { Err(Error::Unsupported(format!("packing {code} weights for {operand} operands"))) }
    }

    /// Packs `matrix` and hands every byte of every array to `sink` once, in order.
    ///
    /// The layout must be the matrix's own, except that scales may be stored more often than they change.
    /// NaN or infinite codes and scales are refused. `sink` may have been called before such an error: to keep old
    /// weights intact, run [`PackedLayout::check_values`] first.
    #[doc(hidden)]
    pub fn pack<E: From<Error>>(
        &self,
        matrix: &QuantizedMatrix,
        mut sink: impl FnMut(PackedChunk<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        self.check_matrix(matrix)?;
        let folds = if self.folded { super::folded::bases(matrix)? } else { Vec::new() };
        let packer = Packer { layout: self, matrix, folds, shuffle: Shuffle::new(&self.placement()) };
        let arrays = self.arrays(matrix.rows(), matrix.cols());
        // A chunk of gathered columns reads every row whole, so there should be few.
        let most = Self::STAGING_BYTES * if matrix.gathers_columns() { 8 } else { 1 };
        let chunk_bytes = |array: &PackedArray| array.bytes().min(most.max(array.bytes() / array.rows));
        let mut staging = vec![0; arrays.iter().flatten().map(chunk_bytes).max().unwrap_or(0)];
        for (index, array) in arrays.into_iter().enumerate() {
            let Some(array) = array else { continue };
            let row_bytes = array.bytes() / array.rows;
            let chunk_rows = chunk_bytes(&array) / row_bytes;
            for first in (0..array.rows).step_by(chunk_rows) {
                let bytes = &mut staging[..chunk_rows.min(array.rows - first) * row_bytes];
                // Codes overwrite every byte. The other arrays have padding.
                if index > 0 {
                    bytes.fill(0);
                }
                packer.fill(index, array, first, bytes)?;
                sink(PackedChunk { array: index, offset: first * row_bytes, bytes })?;
            }
        }
        Ok(())
    }

    /// The whole arrays of [`PackedLayout::pack`]. Those that the layout lacks are empty.
    #[doc(hidden)]
    pub fn pack_to_vecs(&self, matrix: &QuantizedMatrix) -> Result<[Vec<u8>; 4]> {
        let sizes = self.arrays(matrix.rows(), matrix.cols()).map(|array| array.map_or(0, |array| array.bytes()));
        let mut arrays = sizes.map(Vec::with_capacity);
        self.pack(matrix, |chunk| {
            arrays[chunk.array].extend_from_slice(chunk.bytes);
            Ok::<_, Error>(())
        })?;
        Ok(arrays)
    }

    /// Fails exactly when [`PackedLayout::pack`] would, and keeps nothing.
    #[doc(hidden)]
    pub fn check_values(&self, matrix: &QuantizedMatrix) -> Result<()> {
        self.pack(matrix, |_| Ok(()))
    }

    fn check_matrix(&self, matrix: &QuantizedMatrix) -> Result<()> {
        let own = Self { nibbles: self.nibbles, ..Self::for_matrix(matrix, self.operand)? };
        own.check()?;
        let own = own.folding().filter(|_| self.folded).unwrap_or(own);
        ensure!(self.shared_with(own) == Some(*self), "weights with the layout {own:?} cannot be packed as {self:?}");
        Ok(())
    }

    /// The layout that serves the matrices of both, if they differ only in how often their scales are stored.
    #[doc(hidden)]
    pub fn shared_with(mut self, mut other: Self) -> Option<Self> {
        if let (Some(a), Some(b)) = (&mut self.groups, &mut other.groups) {
            [a.per_panel, b.per_panel] = [a.per_panel && b.per_panel; 2];
        }
        if let (Some(a), Some(b)) = (&mut self.multipliers, &mut other.multipliers) {
            [a.span, b.span] = [a.span.min(b.span); 2];
        }
        (self == other).then_some(self)
    }
}

pub(super) struct Packer<'a> {
    pub layout: &'a PackedLayout,
    pub matrix: &'a QuantizedMatrix,
    /// What [`PackedLayout::fold_row`] gives for each row, if the layout is folded.
    pub folds: Vec<(i32, f32)>,
    shuffle: Shuffle,
}

impl Packer<'_> {
    fn per_panel(&self) -> bool {
        self.layout.groups.is_some_and(|groups| groups.per_panel)
    }

    /// Fills `staging` with the rows of array `index` from `first` on.
    fn fill(&self, index: usize, array: PackedArray, first: usize, staging: &mut [u8]) -> Result<()> {
        let element = array.dtype.bytes_for(1);
        let code_tile = match (self.matrix.gathers_columns(), self.matrix.is_row_major()) {
            (true, _) => [WIDE_TILE[0], array.rows],
            (false, true) => WIDE_TILE,
            (false, false) => TALL_TILE,
        };
        let (panel_bytes, [tile_rows, tile_steps], fill): (_, _, fn(&Self, Tile) -> Result<()>) = match index {
            0 => (self.shuffle.unit_bytes(), code_tile, Self::codes),
            1 if self.layout.is_compound() => (PANEL * element, SCALE_TILE, Self::compound_scales),
            2 if self.layout.multipliers.is_some() => (PANEL * element, SCALE_TILE, Self::multipliers),
            2 if self.layout.offsets => (PANEL * element, SCALE_TILE, Self::offsets),
            1 => (if self.per_panel() { element } else { PANEL * element }, SCALE_TILE, Self::group_scales),
            2 => (PANEL, SCALE_TILE, Self::zeros),
            _ => (PANEL * element, SCALE_TILE, Self::row_scales),
        };
        let (rows, row_bytes) = (self.matrix.rows(), array.bytes() / array.rows);
        let mut tiles = Vec::new();
        for (band, bytes) in staging.chunks_mut(tile_steps * row_bytes).enumerate() {
            let start = first + band * tile_steps;
            let (steps, at) = (start..start + bytes.len() / row_bytes, tiles.len());
            let tile = |row| Tile { rows: row..rows.min(row + tile_rows), steps: steps.clone(), out: Vec::new() };
            tiles.extend((0..rows).step_by(tile_rows).map(tile));
            for step in bytes.chunks_mut(row_bytes) {
                let pieces = step.chunks_mut(tile_rows / PANEL * panel_bytes);
                tiles[at..].iter_mut().zip(pieces).for_each(|(tile, piece)| tile.out.push(piece));
            }
        }
        // Neighbouring tasks then read on where the last one stopped.
        if self.matrix.is_row_major() {
            tiles.sort_by_key(|tile| tile.rows.start);
        }
        in_pool(|| tiles.into_par_iter().map(|tile| fill(self, tile)).find_first(Result::is_err)).unwrap_or(Ok(()))
    }

    fn codes(&self, tile: Tile) -> Result<()> {
        let matrix = self.matrix;
        let cols = tile.steps.start * UNIT..matrix.cols().min(tile.steps.end * UNIT);
        // The spare cache line keeps rows out of each other's cache sets.
        let stride = (tile.steps.len() | 1) * UNIT;
        let padding = if self.layout.zero_points { 0 } else { QuantizedMatrix::padding_code(self.layout.code) };
        let mut codes = vec![padding; tile.rows.len().next_multiple_of(PANEL) * stride];
        matrix.read_codes(tile.rows.clone(), cols.clone(), &mut codes, stride)?;
        self.check_codes(&codes, stride, [tile.rows.start, cols.start])?;
        if !cols.len().is_multiple_of(UNIT) {
            let last = matrix.group_count() - 1;
            for (row, zero) in codes.chunks_mut(stride).zip(matrix.read_zeros(tile.rows.clone(), last..last + 1)?) {
                row[cols.len()..].fill(zero);
            }
        }
        for (unit, out) in tile.out.into_iter().enumerate() {
            for (panel, out) in out.chunks_mut(self.shuffle.unit_bytes()).enumerate() {
                self.shuffle.pack(&codes[panel * PANEL * stride + unit * UNIT..], stride, out);
            }
        }
        Ok(())
    }

    fn check_codes(&self, codes: &[u8], stride: usize, [row, col]: [usize; 2]) -> Result<()> {
        let code = self.layout.code;
        if code != Code::E4M3 && code != Code::E5M2 {
            return Ok(());
        }
        let largest = code.nearest(f32::MAX);
        if codes.iter().fold(0, |seen, byte| (byte & 0x7F).max(seen)) <= largest {
            return Ok(());
        }
        let at = codes.iter().position(|byte| byte & 0x7F > largest).unwrap_or(0);
        let (row, col, value) = (row + at / stride, col + at % stride, code.value(codes[at]));
        Err(Error::Invalid(format!("the {code} weight at row {row}, column {col} is {value}")))
    }

    fn group_scales(&self, tile: Tile) -> Result<()> {
        let mut scales = self.matrix.read_floats(Term::Scale, tile.rows.clone(), tile.steps.clone());
        self.check_scales(&scales, &tile)?;
        if self.layout.folded {
            self.fold_scales(&mut scales, &tile);
        }
        self.place(&scales, self.matrix.scheme().scale_type.bits(), tile);
        Ok(())
    }

    /// Writes elements of `bits`, which come step by step.
    pub fn place(&self, elements: &[u32], bits: u32, tile: Tile) {
        for (out, scales) in tile.out.into_iter().zip(elements.chunks(tile.rows.len())) {
            match bits {
                8 => self.place_scales(scales, out, |bits| [bits as u8]),
                16 => self.place_scales(scales, out, |bits| (bits as u16).to_le_bytes()),
                _ => self.place_scales(scales, out, u32::to_le_bytes),
            }
        }
    }

    /// Writes one group's scale of each row, or of each panel.
    fn place_scales<const SIZE: usize>(&self, scales: &[u32], out: &mut [u8], bytes: impl Fn(u32) -> [u8; SIZE]) {
        let out = out.as_chunks_mut::<SIZE>().0;
        if self.per_panel() {
            return out.iter_mut().zip(scales.iter().step_by(PANEL)).for_each(|(out, &bits)| *out = bytes(bits));
        }
        let (panels, rest) = scales.as_chunks::<PANEL>();
        for (out, panel) in out.as_chunks_mut::<PANEL>().0.iter_mut().zip(panels) {
            (0..PANEL).for_each(|row| out[paired(row)] = bytes(panel[row]));
        }
        (panels.len() * PANEL..).zip(rest).for_each(|(row, &bits)| out[paired(row)] = bytes(bits));
    }

    fn check_scales(&self, scales: &[u32], tile: &Tile) -> Result<()> {
        let dtype = self.matrix.scheme().scale_type;
        // Block-scaled MMAs ignore the sign bit of an e4m3 scale.
        let unsigned = dtype == DType::E8m0 || (dtype == DType::E4m3 && self.layout.operand == DType::E2m1);
        let magnitude = u32::MAX >> (32 - dtype.bits() + u32::from(!unsigned));
        let largest = dtype.encode(dtype.max_value());
        let negative_zero = if dtype == DType::E4m3 { 0x80 } else { 0 };
        let is_refused = |&bits: &u32| (bits & magnitude > largest) & (bits != negative_zero);
        // Without an early exit, the usual case is vectorised.
        if !scales.iter().fold(false, |any, bits| any | is_refused(bits)) {
            return Ok(());
        }
        let at = scales.iter().position(is_refused).unwrap_or(0);
        let (row, group) = (tile.rows.start + at % tile.rows.len(), tile.steps.start + at / tile.rows.len());
        let value = dtype.decode(scales[at]);
        let why = if value.is_finite() { ", and block-scaled fp4 instructions take no negative scale" } else { "" };
        Err(Error::Invalid(format!("the scale of row {row}, group {group} is {value}{why}")))
    }

    fn zeros(&self, mut tile: Tile) -> Result<()> {
        let zeros = self.matrix.read_zeros(tile.rows, tile.steps.clone())?;
        for (row, zeros) in zeros.chunks(tile.steps.len()).enumerate() {
            tile.out.iter_mut().zip(zeros).for_each(|(out, &zero)| out[paired(row)] = zero);
        }
        Ok(())
    }

    fn row_scales(&self, mut tile: Tile) -> Result<()> {
        let mut scales = match self.layout.groups {
            Some(_) if self.layout.folded => self.folds[tile.rows.clone()].iter().map(|&(_, scale)| scale).collect(),
            Some(_) => vec![1.0; tile.rows.len()],
            None => self.matrix.scales(tile.rows.clone())?,
        };
        for (scale, global) in scales.iter_mut().zip(self.matrix.read_globals(tile.rows.clone())) {
            *scale = global.apply(*scale);
        }
        for ((row, scale), out) in tile.rows.zip(scales).zip(tile.out[0].as_chunks_mut().0) {
            ensure!(scale.is_finite(), "the scale of row {row} is {scale}");
            *out = scale.to_le_bytes();
        }
        Ok(())
    }
}
