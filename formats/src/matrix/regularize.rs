//! Gives a matrix the groups that kernels take: uniform, starting at column 0, and a power of two in size.
//! No weight changes its value.

use super::{ColumnGroups, Part, QuantizedMatrix};
use crate::error::ensure;
use crate::{Granularity, Multipliers, Result, WeightScheme};

/// A matrix whose groups a kernel can take, and how its columns relate to the original's.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Regularized {
    /// The matrix. Its scheme has the new group size.
    pub matrix: QuantizedMatrix,
    /// If columns were moved: the original column behind each new one, or -1 for padding. The layer gathers its
    /// input through this map, with zeros for padding.
    pub columns: Option<Vec<i32>>,
}

impl QuantizedMatrix {
    /// Makes groups uniform powers of two of at least `minimum` columns, itself a power of two from 16 up.
    ///
    /// Where a large enough power of two divides every group boundary, scales are only repeated. Otherwise columns
    /// are sorted by group, and each group is padded with columns that decode to zero where a code does.
    #[doc(hidden)]
    pub fn regularize(&self, minimum: u32) -> Result<Regularized> {
        Ok(Self::regularize_alike(std::slice::from_ref(self), minimum)?.remove(0))
    }

    /// As [`QuantizedMatrix::regularize`], for the experts of a stack: all results have one group size and one K, and
    /// either all or none have a column map.
    #[doc(hidden)]
    pub fn regularize_alike(matrices: &[QuantizedMatrix], minimum: u32) -> Result<Vec<Regularized>> {
        ensure!(
            minimum >= 16 && minimum.is_power_of_two(),
            "a minimum group of {minimum} is no power of two from 16 up"
        );
        let Some(first) = matrices.first() else { return Ok(Vec::new()) };
        for (index, matrix) in matrices.iter().enumerate() {
            ensure!(
                (matrix.scheme, matrix.cols) == (first.scheme, first.cols),
                "matrix {index} is {} with K = {}, but matrix 0 is {} with K = {}",
                matrix.scheme,
                matrix.cols,
                first.scheme,
                first.cols
            );
        }
        let Some(nominal) = first.scheme.granularity.cols() else {
            return Ok(matrices.iter().map(|matrix| Regularized { matrix: matrix.clone(), columns: None }).collect());
        };
        let minimum = minimum as usize;
        let nominal = if nominal.is_power_of_two() { nominal as usize } else { first.cols.min(nominal as usize) };
        let largest = nominal.min(Self::MAX_EXTENT).next_power_of_two().max(minimum);
        let boundaries = matrices.iter().fold(largest, |all, matrix| all | matrix.boundaries());
        let size = 1 << boundaries.trailing_zeros();
        if size >= minimum {
            return Ok(matrices.iter().map(|matrix| matrix.with_repeated_scales(size)).collect());
        }

        let members: Vec<Vec<Vec<i32>>> = matrices.iter().map(Self::group_members).collect();
        let padded = |size: usize| {
            let width = |groups: &Vec<Vec<i32>>| groups.iter().map(|group| group.len().next_multiple_of(size)).sum();
            members.iter().map(width).max().unwrap_or(0)
        };
        // Larger groups make a cheaper kernel, and are worth up to a sixteenth more columns.
        let mut sizes = std::iter::successors(Some(largest), |&size| (size > minimum).then_some(size / 2));
        let affordable = padded(minimum) + padded(minimum) / 16;
        let size = sizes.find(|&size| padded(size) <= affordable).unwrap_or(minimum);
        let cols = padded(size);
        Self::check_shape(first.rows(), cols)?;
        Ok(matrices.iter().zip(&members).map(|(matrix, members)| matrix.sorted(members, size, cols)).collect())
    }

    /// Gives the matrix the group `size` and the `cols` of a stack that [`QuantizedMatrix::regularize_alike`] made, so
    /// that it can replace one of its members. `sorted` says whether those have a column map.
    #[doc(hidden)]
    pub fn regularize_as(&self, size: u32, cols: usize, sorted: bool) -> Result<Regularized> {
        ensure!(size >= 16 && size.is_power_of_two(), "a group of {size} is no power of two from 16 up");
        let size = size as usize;
        if !sorted {
            let fits = cols == self.cols && self.boundaries().is_multiple_of(size);
            ensure!(
                fits,
                "the new weights need their columns reordered (act-order, or groups cut differently), and the old ones did not"
            );
            return Ok(self.with_repeated_scales(size));
        }
        Self::check_shape(self.rows(), cols)?;
        let members = self.group_members();
        let needed: usize = members.iter().map(|group| group.len().next_multiple_of(size)).sum();
        let fits = needed <= cols && cols.is_multiple_of(size);
        ensure!(fits, "the new weights' groups take {needed} columns, and the old packing has {cols}");
        Ok(self.sorted(&members, size, cols))
    }

    /// The OR of all columns at which the group changes.
    pub(super) fn boundaries(&self) -> usize {
        match &self.groups {
            ColumnGroups::Single => 0,
            &ColumnGroups::Uniform { size, origin } => {
                (size - origin..self.cols).step_by(size).fold(0, |all, col| all | col)
            }
            ColumnGroups::Listed(list) => {
                (1..self.cols).filter(|&col| list[col] != list[col - 1]).fold(0, |all, col| all | col)
            }
        }
    }

    fn group_members(&self) -> Vec<Vec<i32>> {
        let mut members = vec![Vec::new(); self.group_count];
        (0..self.cols).for_each(|col| members[self.groups.of(col)].push(col as i32));
        members
    }

    fn with_repeated_scales(&self, size: usize) -> Regularized {
        let groups: Vec<i32> = (0..self.cols).step_by(size).map(|col| self.groups.of(col) as i32).collect();
        Regularized { matrix: self.regrouped(size, &groups, None), columns: None }
    }

    fn sorted(&self, members: &[Vec<i32>], size: usize, cols: usize) -> Regularized {
        let (mut columns, mut groups) = (Vec::with_capacity(cols), Vec::new());
        for (group, members) in (0..).zip(members) {
            columns.extend(members);
            columns.resize(columns.len().next_multiple_of(size), -1);
            groups.resize(columns.len() / size, group);
        }
        columns.resize(cols, -1);
        groups.resize(cols / size, groups[0]);
        Regularized { matrix: self.regrouped(size, &groups, Some(&columns)), columns: Some(columns) }
    }

    /// Uniform groups of `size`, where new group `i` has the scales of old group `groups[i]`.
    fn regrouped(&self, size: usize, groups: &[i32], columns: Option<&[i32]>) -> QuantizedMatrix {
        let granularity = match self.scheme.granularity {
            Granularity::Block { rows, .. } => Granularity::Block { rows, cols: size as u32 },
            _ => Granularity::Group(size as u32),
        };
        let multipliers = self.scheme.multipliers.map(|own| Multipliers { span: own.span.max(size as u32), ..own });
        let regroup = |part: &Part| Part {
            cols: columns.map_or_else(|| part.cols.clone(), |columns| part.cols.pick(columns)),
            groups: part.groups.pick(groups),
            ..part.clone()
        };
        QuantizedMatrix {
            scheme: WeightScheme { granularity, multipliers, ..self.scheme },
            cols: columns.map_or(self.cols, <[i32]>::len),
            groups: ColumnGroups::Uniform { size, origin: 0 },
            group_count: groups.len(),
            parts: self.parts.iter().map(regroup).collect(),
        }
    }
}
