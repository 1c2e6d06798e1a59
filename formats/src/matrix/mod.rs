//! The host form of one quantized N × K weight. It knows nothing of kernels.
//!
//! A matrix is a cheap view: a stack of parts, each a selection of rows and columns from stored tensors that are
//! usually borrowed from a memory map. Slicing, fusing and reordering only edit the selections.

pub(crate) mod blocks;
mod build;
mod compound;
mod outline;
mod plain;
mod powers;
mod quantize;
mod read;
mod regularize;
mod slice;
pub(crate) mod storage;
mod transpose;

use std::ops::Range;
use std::sync::Arc;

use rayon::prelude::*;

pub use build::MatrixBuilder;
pub(crate) use compound::{Compound, Term};
pub use regularize::Regularized;
use storage::{StoredCodes, StoredScales};

use crate::error::ensure;
use crate::{DType, HostTensor, Result, WeightScheme, in_pool};

/// The second-level scale of a row.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum GlobalScale {
    /// The effective scale is `scale × global`, as in ModelOpt.
    Multiply(f32),
    /// The effective scale is `scale / global`, as in compressed-tensors.
    Divide(f32),
}

impl GlobalScale {
    /// The effective scale, rounded as the checkpoint's library rounds it.
    pub fn apply(self, scale: f32) -> f32 {
        match self {
            GlobalScale::Multiply(global) => scale * global,
            GlobalScale::Divide(global) => scale / global,
        }
    }

    /// The factor by which a kernel multiplies.
    pub fn multiplier(self) -> f32 {
        self.apply(1.0)
    }
}

/// Which group of scales each column uses.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ColumnGroups {
    /// All columns share one group.
    Single,
    /// Column `k` is in group `(origin + k) / size`. The origin, below `size`, is 0 unless a shard starts inside a
    /// group.
    Uniform {
        /// Columns in a whole group.
        size: usize,
        /// Columns of the first group that lie before column 0.
        origin: usize,
    },
    /// Column `k` is in group `list[k]`, as with act-order. Groups may be uneven, or empty.
    Listed(Arc<[u32]>),
}

impl ColumnGroups {
    /// The group of column `col`.
    pub fn of(&self, col: usize) -> usize {
        match self {
            ColumnGroups::Single => 0,
            ColumnGroups::Uniform { size, origin } => (origin + col) / size,
            ColumnGroups::Listed(list) => list[col] as usize,
        }
    }
}

/// The stored tensors of one whole weight.
#[derive(Debug)]
pub(crate) struct Source {
    pub codes: StoredCodes,
    pub scales: StoredScales,
    /// Indexed like the scales.
    pub zeros: Option<StoredCodes>,
    /// None, one for all rows, or one per row.
    pub globals: Vec<GlobalScale>,
}

/// What turns the values of one group's codes into weights.
#[derive(Clone, Copy)]
pub(crate) struct Factors {
    /// Turns the default zero into the group's own.
    pub shift: f32,
    /// All levels multiplied.
    pub scale: f32,
    pub offset: f32,
}

/// Maps a matrix's columns or groups to those of a source.
#[derive(Clone, Debug)]
enum Select {
    From(usize),
    /// -1 is a padding column.
    List(Arc<[i32]>),
}

impl Select {
    fn get(&self, index: usize) -> Option<usize> {
        match self {
            Select::From(start) => Some(start + index),
            Select::List(list) => usize::try_from(list[index]).ok(),
        }
    }
}

/// Consecutive rows of a matrix that come from one source.
#[derive(Clone, Debug)]
struct Part {
    source: Arc<Source>,
    compound: Arc<Compound>,
    /// The matrix's rows that this part holds.
    rows: Range<usize>,
    /// The source row of the first of them, and the distance to the next.
    first: usize,
    step: usize,
    cols: Select,
    groups: Select,
}

impl Part {
    fn source_row(&self, row: usize) -> usize {
        self.first + (row - self.rows.start) * self.step
    }
}

/// One quantized weight of N rows (outputs) by K columns (inputs). Cloning is cheap.
///
/// `W[n, k] = (value(code[n, k]) - zero[n, g]) × global[n].apply(scale[n, g])`, where `g` is the group of column `k`.
/// With offsets, `W[n, k] = code[n, k] × scale[n, g] + offset[n, g]`.
#[derive(Clone, Debug)]
pub struct QuantizedMatrix {
    scheme: WeightScheme,
    cols: usize,
    groups: ColumnGroups,
    group_count: usize,
    parts: Vec<Part>,
}

impl QuantizedMatrix {
    /// The most rows or columns that a matrix may have.
    pub const MAX_EXTENT: usize = 1 << 24;

    /// Refuses an empty or oversized shape.
    pub(crate) fn check_shape(rows: usize, cols: usize) -> Result<()> {
        ensure!(rows > 0 && cols > 0, "a weight cannot be empty, but its shape is {rows} x {cols}");
        if rows.max(cols) > Self::MAX_EXTENT {
            let limit = Self::MAX_EXTENT;
            return Err(crate::Error::Limit(format!("a {rows} x {cols} weight is past the limit of {limit} a side")));
        }
        Ok(())
    }

    /// A whole stored weight, whose tensors the caller has checked against the shape.
    pub(crate) fn new(scheme: WeightScheme, shape: [usize; 2], source: Source, g_idx: Option<&[i32]>) -> Result<Self> {
        Self::compound(scheme, shape, source, Compound::default(), g_idx)
    }

    /// As [`QuantizedMatrix::new`], for a scheme with offsets or multipliers.
    pub(crate) fn compound(
        scheme: WeightScheme,
        [rows, cols]: [usize; 2],
        source: Source,
        compound: Compound,
        g_idx: Option<&[i32]>,
    ) -> Result<Self> {
        scheme.validate()?;
        ensure!(compound.fits(scheme), "the stored offsets and multipliers are not those of {scheme}");
        Self::check_shape(rows, cols)?;
        let [_, group_count] = scheme.granularity.scale_shape(rows, cols);
        let mut groups = match scheme.granularity.cols() {
            None => ColumnGroups::Single,
            Some(size) => ColumnGroups::Uniform { size: size as usize, origin: 0 },
        };
        if let Some(g_idx) = g_idx {
            ensure!(g_idx.len() == cols, "g_idx has {} entries for {cols} columns", g_idx.len());
            let size = scheme.granularity.cols().map_or(cols, |size| size as usize);
            let is_in_order = (0..).zip(g_idx.chunks(size)).all(|(own, run)| run.iter().all(|&group| group == own));
            if !is_in_order {
                for (col, &group) in g_idx.iter().enumerate() {
                    let in_range = usize::try_from(group).is_ok_and(|group| group < group_count);
                    ensure!(in_range, "g_idx[{col}] = {group} is out of range: there are {group_count} groups");
                }
                groups = ColumnGroups::Listed(g_idx.iter().map(|&group| group as u32).collect());
            }
        }
        let (source, compound, all) = (Arc::new(source), Arc::new(compound), Select::From(0));
        let parts = vec![Part { source, compound, rows: 0..rows, first: 0, step: 1, cols: all.clone(), groups: all }];
        Ok(QuantizedMatrix { scheme, cols, groups, group_count, parts })
    }

    /// How the weights are quantized.
    pub fn scheme(&self) -> WeightScheme {
        self.scheme
    }

    /// The same weights with their scales widened, exactly, to f32. Nothing is read. Scales with multipliers stay f16.
    #[must_use]
    #[doc(hidden)]
    pub fn with_f32_scales(&self) -> Self {
        let scale_type = if self.scheme.multipliers.is_some() { self.scheme.scale_type } else { DType::F32 };
        QuantizedMatrix { scheme: WeightScheme { scale_type, ..self.scheme }, ..self.clone() }
    }

    /// N, the number of outputs.
    pub fn rows(&self) -> usize {
        self.parts.last().map_or(0, |part| part.rows.end)
    }

    /// K, the number of inputs.
    pub fn cols(&self) -> usize {
        self.cols
    }

    /// Which group each column uses.
    #[doc(hidden)]
    pub fn column_groups(&self) -> &ColumnGroups {
        &self.groups
    }

    /// How many scales each row has.
    pub fn group_count(&self) -> usize {
        self.group_count
    }

    /// The unsigned codes of `rows`, one per byte, row-major.
    pub fn codes(&self, rows: Range<usize>) -> Result<Vec<u8>> {
        self.check_rows(&rows)?;
        let mut codes = vec![0; rows.len() * self.cols];
        self.read_codes(rows, 0..self.cols, &mut codes, self.cols)?;
        Ok(codes)
    }

    /// All codes as `I32 [N, ceil(K × bits / 32)]`, each row a dense little-endian bit stream.
    pub fn packed_codes(&self) -> Result<HostTensor> {
        let bits = self.scheme.code.bits();
        let words = (self.cols * bits as usize).div_ceil(32);
        let mut bytes = vec![0; self.rows() * words * 4];
        in_pool(|| {
            bytes.par_chunks_mut(self.band() * words * 4).enumerate().try_for_each(|(band, out)| {
                let codes = self.codes(self.band_rows(band))?;
                let rows = codes.chunks(self.cols).zip(out.chunks_mut(words * 4));
                rows.for_each(|(codes, out)| storage::write_dense(codes, bits, out));
                Ok::<_, crate::Error>(())
            })
        })?;
        HostTensor::new(DType::I32, &[self.rows(), words], bytes)
    }

    /// The scale of each group of each of `rows`, row-major, with its multiplier but without the global scale. Exact.
    pub fn scales(&self, rows: Range<usize>) -> Result<Vec<f32>> {
        self.per_group(Term::Scale, rows)
    }

    /// The offset of each group of each of `rows`, row-major, if the scheme has them. Exact.
    pub fn offsets(&self, rows: Range<usize>) -> Result<Option<Vec<f32>>> {
        self.scheme.offset.then(|| self.per_group(Term::Offset, rows)).transpose()
    }

    fn per_group(&self, term: Term, rows: Range<usize>) -> Result<Vec<f32>> {
        self.check_rows(&rows)?;
        let (count, bits) = (rows.len(), self.read_floats(term, rows.clone(), 0..self.group_count));
        let of_row = |row| bits[row..].iter().step_by(count).map(|&bits| self.scheme.scale_type.decode(bits));
        let mut values: Vec<f32> = (0..count).flat_map(of_row).collect();
        if let Some(levels) = self.scheme.multipliers {
            for (value, stored) in values.iter_mut().zip(self.read_multipliers(term, rows, 0..self.group_count)?) {
                *value *= f32::from(stored) - f32::from(levels.zero());
            }
        }
        Ok(values)
    }

    /// The unsigned zero point of each group of each of `rows`, if the scheme has them.
    pub fn zeros(&self, rows: Range<usize>) -> Result<Option<Vec<u8>>> {
        self.check_rows(&rows)?;
        self.scheme.zero_point.then(|| self.read_zeros(rows, 0..self.group_count)).transpose()
    }

    /// The global scale of each row, if the scheme has them. Fused parts keep their own.
    pub fn global_scales(&self) -> Option<Vec<GlobalScale>> {
        self.scheme.global_scale.then(|| self.read_globals(0..self.rows()))
    }

    /// The whole weight in f32, row-major, exactly as the checkpoint's library decodes it.
    pub fn dequantize(&self) -> Result<Vec<f32>> {
        self.dequantize_rows(0..self.rows())
    }

    /// Some rows of [`QuantizedMatrix::dequantize`].
    pub fn dequantize_rows(&self, rows: Range<usize>) -> Result<Vec<f32>> {
        let values: [f32; 256] = std::array::from_fn(|code| self.scheme.code.value(code as u8));
        self.map_weights(rows, |code, Factors { shift, scale, offset }| {
            (values[usize::from(code)] + shift) * scale + offset
        })
    }

    /// `weight(code, factors)` for each element.
    pub(crate) fn map_weights(
        &self,
        rows: Range<usize>,
        weight: impl Fn(u8, Factors) -> f32 + Sync,
    ) -> Result<Vec<f32>> {
        self.check_rows(&rows)?;
        let group_of: Vec<usize> = (0..self.cols).map(|col| self.groups.of(col)).collect();
        let mut out = vec![0.0; rows.len() * self.cols];
        in_pool(|| {
            out.par_chunks_mut(self.band() * self.cols).enumerate().try_for_each(|(band, out)| {
                let first = rows.start + band * self.band();
                let band = first..first + out.len() / self.cols;
                let (codes, factors) = (self.codes(band.clone())?, self.factors(band)?);
                let inputs = codes.chunks(self.cols).zip(factors.chunks(self.group_count));
                for (out, (codes, factors)) in out.chunks_mut(self.cols).zip(inputs) {
                    for ((out, &code), &group) in out.iter_mut().zip(codes).zip(&group_of) {
                        *out = weight(code, factors[group]);
                    }
                }
                Ok::<_, crate::Error>(())
            })
        })?;
        Ok(out)
    }

    /// Of each group of `rows`.
    fn factors(&self, rows: Range<usize>) -> Result<Vec<Factors>> {
        // Adding -0.0 changes nothing, not even the sign of a zero.
        let plain = |scale| Factors { shift: -0.0, scale, offset: -0.0 };
        let mut factors: Vec<Factors> = self.scales(rows.clone())?.into_iter().map(plain).collect();
        for (factor, offset) in factors.iter_mut().zip(self.offsets(rows.clone())?.unwrap_or_default()) {
            (factor.shift, factor.offset) = (-self.scheme.code.value(0), offset);
        }
        for (factor, zero) in factors.iter_mut().zip(self.zeros(rows.clone())?.unwrap_or_default()) {
            factor.shift = -self.scheme.code.value(zero);
        }
        for (row, global) in factors.chunks_mut(self.group_count).zip(self.read_globals(rows)) {
            row.iter_mut().for_each(|factor| factor.scale = global.apply(factor.scale));
        }
        Ok(factors)
    }

    /// How many rows make a task of useful size.
    pub(crate) fn band(&self) -> usize {
        ((1 << 18) / self.cols).clamp(1, 64)
    }

    pub(crate) fn band_rows(&self, band: usize) -> Range<usize> {
        band * self.band()..self.rows().min((band + 1) * self.band())
    }

    fn check_rows(&self, rows: &Range<usize>) -> Result<()> {
        ensure!(rows.start <= rows.end && rows.end <= self.rows(), "rows {rows:?} are not within 0..{}", self.rows());
        Ok(())
    }
}
