//! Round-to-nearest quantization of an unquantized matrix. Scales come from each group's range; nothing is calibrated.

use rayon::prelude::*;

use super::compound::Levels;
use super::{GlobalScale, MatrixBuilder, QuantizedMatrix};
use crate::error::ensure;
use crate::{Code, DType, Result, WeightScheme, in_pool};

impl QuantizedMatrix {
    /// Quantizes row-major `values` to `scheme`, each to the nearest weight that its group's scale allows.
    ///
    /// A scale spans its group's range and is rounded up to the scale type, so nothing saturates by more than half a
    /// step. Values that are not finite, or too large for the scale type, are refused.
    pub fn quantize(scheme: WeightScheme, rows: usize, cols: usize, values: &[f32]) -> Result<Self> {
        scheme.validate()?;
        Self::check_shape(rows, cols)?;
        ensure!(values.len() == rows * cols, "there are {} values for a shape of {rows} x {cols}", values.len());
        if let Some(at) = values.iter().position(|value| !value.is_finite()) {
            let (row, col) = (at / cols, at % cols);
            return Err(crate::Error::Invalid(format!("the weight at row {row}, column {col} is {}", values[at])));
        }
        let height = scheme.granularity.rows().map_or(rows, |height| rows.min(height as usize));
        let width = scheme.granularity.cols().map_or(cols, |width| cols.min(width as usize));
        let ranges: Vec<(f32, f32)> =
            in_pool(|| values.par_chunks(height * cols).flat_map_iter(|band| ranges(band, cols, width)).collect());

        if scheme.is_compound() {
            return Self::builder(scheme, rows, cols).spanning(&ranges)?.nearest_codes(values).build();
        }

        let ideal: Vec<f32> = ranges.iter().map(|&range| ideal_scale(scheme, range)).collect();
        let largest = ideal.iter().copied().fold(0.0, f32::max);
        let top = scheme.scale_type.max_value().min(448.0);
        let global = if scheme.global_scale { (largest / top).max(f32::MIN_POSITIVE) } else { 1.0 };
        ensure!(
            largest.is_finite() && (scheme.global_scale || largest <= scheme.scale_type.max_value()),
            "the weights need a scale of {largest}, which {} cannot hold",
            scheme.scale_type
        );
        let scales: Vec<f32> = ideal.iter().map(|ideal| round_up(scheme.scale_type, ideal / global)).collect();
        let levels = ((1u32 << scheme.code.bits()) - 1) as f32;
        let zero =
            |(&(min, _), scale): (&(f32, f32), &f32)| (-min / (scale * global)).round_ties_even().min(levels) as u8;
        let zeros: Vec<u8> =
            if scheme.zero_point { ranges.iter().zip(&scales).map(zero).collect() } else { Vec::new() };

        let mut codes = vec![0; rows * cols];
        in_pool(|| {
            codes.par_chunks_mut(cols).zip(values.par_chunks(cols)).enumerate().for_each(|(row, (codes, values))| {
                let groups = row / height * cols.div_ceil(width)..;
                for (group, (codes, values)) in groups.zip(codes.chunks_mut(width).zip(values.chunks(width))) {
                    let scale = scales[group] * global;
                    let shift = zeros.get(group).map_or(-0.0, |&zero| scheme.code.value(zero));
                    for (code, &value) in codes.iter_mut().zip(values) {
                        *code = scheme.code.nearest(value / scale + shift);
                    }
                }
            })
        });
        let globals = Vec::from_iter(scheme.global_scale.then_some(GlobalScale::Multiply(global)));
        Self::builder(scheme, rows, cols).codes(codes).scales(scales).zeros(zeros).global_scales(globals).build()
    }
}

impl MatrixBuilder {
    /// The offsets and scales of a compound scheme that cover each group's range.
    fn spanning(mut self, ranges: &[(f32, f32)]) -> Result<Self> {
        let (scheme, groups) = (self.scheme, self.groups());
        let mut ideal: Vec<f32> = ranges.iter().map(|&range| ideal_scale(scheme, range)).collect();
        if scheme.offset {
            self.offsets = Levels::covering(scheme, groups, &ranges.iter().map(|range| -range.0).collect::<Vec<_>>());
            self.offsets.floats.iter_mut().for_each(|offset| *offset = -*offset);
            let (offsets, levels) = (self.offsets.values(scheme, groups), ((1u32 << scheme.code.bits()) - 1) as f32);
            ideal = ranges.iter().zip(offsets).map(|(&(_, max), offset)| max / levels - offset / levels).collect();
        }
        self.scales = Levels::covering(scheme, groups, &ideal);
        let saturates = |float: &f32| float.abs() >= scheme.scale_type.max_value();
        ensure!(
            !self.scales.floats.iter().chain(&self.offsets.floats).any(saturates),
            "the weights need a scale or an offset that {} cannot hold",
            scheme.scale_type
        );
        Ok(self)
    }

    /// The codes nearest to `values`, under the scales and offsets of a compound scheme.
    fn nearest_codes(self, values: &[f32]) -> Self {
        let (scheme, cols, groups) = (self.scheme, self.shape[1], self.groups());
        let width = scheme.granularity.cols().map_or(cols, |width| width as usize);
        let (scales, offsets) = (self.scales.values(scheme, groups), self.offsets.values(scheme, groups));
        let shift = if scheme.offset { scheme.code.value(0) } else { 0.0 };
        let code = |(at, value): (usize, &f32)| {
            let group = at / cols * groups + at % cols / width;
            scheme.code.nearest((value - offsets.get(group).unwrap_or(&0.0)) / scales[group] + shift)
        };
        self.codes(in_pool(|| values.par_iter().enumerate().map(code).collect()))
    }
}

/// The least and the greatest value of each group of a band of rows, widened to include 0.
fn ranges(band: &[f32], cols: usize, width: usize) -> Vec<(f32, f32)> {
    let mut ranges = vec![(0.0f32, 0.0f32); cols.div_ceil(width)];
    for row in band.chunks(cols) {
        for (range, group) in ranges.iter_mut().zip(row.chunks(width)) {
            *range = group.iter().fold(*range, |(min, max), &value| (min.min(value), max.max(value)));
        }
    }
    ranges
}

fn ideal_scale(scheme: WeightScheme, (min, max): (f32, f32)) -> f32 {
    let levels = ((1u32 << scheme.code.bits()) - 1) as f32;
    match scheme.code {
        Code::Int { .. } if scheme.zero_point => max / levels - min / levels,
        Code::Int { .. } => max.max(-min) / (levels / 2.0),
        code => max.max(-min) / code.max_magnitude().max(f32::MIN_POSITIVE),
    }
}

/// The least positive value of `dtype` that is not below `scale`, or its largest.
pub(super) fn round_up(dtype: DType, scale: f32) -> f32 {
    let scale = scale.clamp(f32::MIN_POSITIVE, dtype.max_value());
    let nearest = dtype.encode(scale);
    dtype.decode(nearest + u32::from(dtype.decode(nearest) < scale))
}
