//! Gives weights that were read back the scheme that they were loaded in, so that they pack anew as they first would.

use std::ops::Range;

use bittile_formats::{ColumnGroups, Layer, QuantizedMatrix, Result, WeightScheme};

/// Leaves a layer as it is if `scheme` cannot say the same weights, as for a shard that starts inside a group.
pub(super) fn conform(layer: &mut Layer, scheme: WeightScheme) {
    if layer.is_quantized()
        && layer.scheme.weights != scheme
        && let Ok(Some(weights)) = in_scheme(&layer.weights, scheme)
    {
        (layer.scheme.weights, layer.weights) = (scheme, weights);
    }
}

fn in_scheme(matrix: &QuantizedMatrix, scheme: WeightScheme) -> Result<Option<QuantizedMatrix>> {
    let (n, groups) = (matrix.rows(), matrix.group_count());
    let (scales, zeros) = (matrix.scales(0..n)?, matrix.zeros(0..n)?.unwrap_or_default());
    let of_row = |row: usize| (&scales[row * groups..][..groups], zeros.get(row * groups..(row + 1) * groups));
    // Where rows share scales, each run of equal ones is a part, as in a fused layer.
    let is_per_row = scheme.granularity.rows() == Some(1);
    let rows = Vec::from_iter(0..n);
    let runs = rows.chunk_by(|&above, &below| is_per_row || of_row(above) == of_row(below));
    let parts = runs.map(|run| part(matrix, scheme, run[0]..run[0] + run.len())).collect::<Result<Vec<_>>>()?;
    let conformed = QuantizedMatrix::fuse(&parts)?;
    for first in (0..n).step_by(256) {
        let rows = first..n.min(first + 256);
        if conformed.dequantize_rows(rows.clone())? != matrix.dequantize_rows(rows)? {
            return Ok(None);
        }
    }
    Ok(Some(conformed))
}

fn part(matrix: &QuantizedMatrix, scheme: WeightScheme, rows: Range<usize>) -> Result<QuantizedMatrix> {
    let (n, k, groups) = (rows.len(), matrix.cols(), matrix.group_count());
    let mut builder = QuantizedMatrix::builder(scheme, n, k).codes(matrix.codes(rows.clone())?);
    let kept: Vec<usize> = match matrix.column_groups() {
        ColumnGroups::Listed(list) => {
            builder = builder.group_index(list.iter().map(|&group| group as i32).collect());
            (0..groups).collect()
        }
        own => {
            (0..k).step_by(scheme.granularity.cols().map_or(k, |size| size as usize)).map(|col| own.of(col)).collect()
        }
    };
    let firsts = (0..n).step_by(scheme.granularity.rows().map_or(n, |height| height as usize));
    let picks = firsts.flat_map(|row| kept.iter().map(move |group| row * groups + group));
    let scales = matrix.scales(rows.clone())?;
    builder = builder.scales(picks.clone().map(|at| scales[at]).collect());
    if let Some(zeros) = matrix.zeros(rows.clone())? {
        builder = builder.zeros(picks.map(|at| zeros[at]).collect());
    }
    builder.global_scales(matrix.slice_rows(rows)?.global_scales().unwrap_or_default()).build()
}
