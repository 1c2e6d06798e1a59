//! What planning needs of a matrix, for describing a whole model without reading it.

use std::hash::Hash;
use std::sync::Arc;

use bytes::Bytes;

use super::storage::StoredScales;
use super::{ColumnGroups, Part, QuantizedMatrix, Source};
use crate::error::ensure;
use crate::{PackedLayout, Result};

impl QuantizedMatrix {
    /// Equal for matrices that pack to the same layout and shape, given [blank scales](Self::with_blank_scales).
    #[doc(hidden)]
    pub fn outline(&self) -> impl Eq + Hash + use<> {
        let mut group_sizes = Vec::new();
        if let ColumnGroups::Listed(list) = &self.groups {
            group_sizes.resize(self.group_count, 0u32);
            list.iter().for_each(|&group| group_sizes[group as usize] += 1);
            group_sizes.sort_unstable();
        }
        let origin = if let ColumnGroups::Uniform { origin, .. } = self.groups { origin } else { 0 };
        let groups = (origin, self.boundaries().trailing_zeros(), group_sizes, self.shared_span());
        (self.scheme, [self.rows(), self.cols], groups, self.rows_share_scales(PackedLayout::PANEL as usize))
    }

    /// The matrix with every scale's bits 0, which are not read from a file.
    #[doc(hidden)]
    #[must_use]
    pub fn with_blank_scales(&self) -> Self {
        self.with_scale_bits(0)
    }

    /// A [placeholder](Self::placeholder) that is planned like weights with this `scale` throughout. `listed` has each
    /// column's group and the number of groups, which for a shard with act-order is that of the whole layer.
    #[doc(hidden)]
    pub fn planned_like(&self, scale: f32, listed: Option<(&[i32], usize)>) -> Result<Self> {
        let mut matrix = self.with_scale_bits(self.scheme.scale_type.encode(scale));
        let Some((list, count)) = listed else { return Ok(matrix) };
        let cols = self.cols;
        ensure!(list.len() == cols, "the group index has {} entries for {cols} columns", list.len());
        ensure!(count <= cols, "{cols} columns cannot have {count} groups");
        let is_in_range = |&group: &i32| usize::try_from(group).is_ok_and(|group| group < count);
        ensure!(list.iter().all(is_in_range), "the group index has an entry that is not among the {count} groups");
        if count != self.group_count || (0..cols).any(|col| self.groups.of(col) != list[col] as usize) {
            ensure!(self.groups != ColumnGroups::Single, "{} has no groups for a group index", self.scheme);
            matrix.groups = ColumnGroups::Listed(list.iter().map(|&group| group as u32).collect());
            matrix.group_count = count;
        }
        Ok(matrix)
    }

    fn with_scale_bits(&self, bits: u32) -> Self {
        let blank = |part: &Part| {
            let Source { codes, scales, zeros, globals } = &*part.source;
            let bytes = Bytes::copy_from_slice(&bits.to_le_bytes());
            let scales = StoredScales { bytes, dtype: scales.dtype, row_stride: 0, group_stride: 0 };
            let source = Source { codes: codes.clone(), scales, zeros: zeros.clone(), globals: globals.clone() };
            Part { source: Arc::new(source), ..part.clone() }
        };
        self.with_parts(self.parts.iter().map(blank).collect())
    }
}
