//! What planning needs of a matrix, for describing a whole model without reading it.

use std::hash::Hash;
use std::sync::Arc;

use bytes::Bytes;

use super::storage::StoredScales;
use super::{ColumnGroups, Part, QuantizedMatrix, Source};
use crate::PackedLayout;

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
        let blank = |part: &Part| {
            let Source { codes, scales, zeros, globals } = &*part.source;
            let bytes = Bytes::from_static(&[0; 4]);
            let scales = StoredScales { bytes, dtype: scales.dtype, row_stride: 0, group_stride: 0 };
            let source = Source { codes: codes.clone(), scales, zeros: zeros.clone(), globals: globals.clone() };
            Part { source: Arc::new(source), ..part.clone() }
        };
        self.with_parts(self.parts.iter().map(blank).collect())
    }
}
