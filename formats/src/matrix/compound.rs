//! What a scheme with offsets or multipliers stores besides its codes and scales, and how a builder makes that.

use super::quantize::round_up;
use super::storage::{Along, Packing, StoredCodes, StoredScales};
use super::{MatrixBuilder, Part, QuantizedMatrix};
use crate::error::ensure;
use crate::{Error, HostTensor, Result, WeightScheme};

/// One of the two floats of a group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Term {
    Scale,
    Offset,
}

/// The stored offsets and multipliers of one whole weight.
#[derive(Clone, Debug, Default)]
pub(crate) struct Compound {
    /// Indexed like the scales.
    pub offsets: Option<StoredScales>,
    /// Whether the offsets are stored with the other sign.
    pub negated_offsets: bool,
    /// Of each [`Term`], unsigned, by row and group. Scales and offsets are then indexed by row and span.
    pub multipliers: [Option<StoredCodes>; 2],
    /// The base-2 logarithm of the groups in a span.
    span_shift: u32,
}

impl Compound {
    /// `scheme` is valid.
    pub fn new(scheme: WeightScheme, offsets: Option<StoredScales>, multipliers: [Option<StoredCodes>; 2]) -> Self {
        Compound { offsets, negated_offsets: false, multipliers, span_shift: scheme.groups_per_span().ilog2() }
    }

    pub(super) fn fits(&self, scheme: WeightScheme) -> bool {
        let (levels, own) = (scheme.multipliers.is_some(), self.multipliers.each_ref().map(Option::is_some));
        self.offsets.is_some() == scheme.offset && own == [levels, levels && scheme.offset]
    }
}

impl Part {
    /// Which column of the stored scales and offsets a group of the matrix uses.
    pub(super) fn stored_float(&self, group: usize) -> Option<usize> {
        self.groups.get(group).map(|group| group >> self.compound.span_shift)
    }
}

impl QuantizedMatrix {
    /// The columns of the longest aligned runs of groups that share their stored scale. That is the scheme's span,
    /// unless the matrix starts inside one or its groups have moved. 0 without multipliers.
    pub(crate) fn shared_span(&self) -> u32 {
        let Some((levels, size)) = self.scheme.multipliers.zip(self.scheme.granularity.cols()) else { return 0 };
        let changes = |part: &Part| {
            let groups =
                (1..self.group_count).filter(|&group| part.stored_float(group) != part.stored_float(group - 1));
            groups.fold(0, |all, group| all | group)
        };
        let all = self.parts.iter().fold((levels.span / size) as usize, |all, part| all | changes(part));
        size << all.trailing_zeros()
    }
}

/// The scales or the offsets that a builder has been given.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Levels {
    /// One per span, which without multipliers is a group.
    pub floats: Vec<f32>,
    pub multipliers: Vec<i16>,
}

impl Levels {
    /// The least values that are not below `ideal`, which has `groups` in a row and none that is negative.
    pub fn covering(scheme: WeightScheme, groups: usize, ideal: &[f32]) -> Self {
        let highest = f32::from(scheme.multipliers.map_or(1, |levels| levels.highest()));
        let mut levels = Levels::default();
        for span in ideal.chunks(groups).flat_map(|row| row.chunks(scheme.groups_per_span())) {
            let float = round_up(scheme.scale_type, span.iter().copied().fold(0.0, f32::max) / highest);
            levels.floats.push(float);
            if scheme.multipliers.is_some() {
                levels.multipliers.extend(span.iter().map(|ideal| (ideal / float).ceil().min(highest) as i16));
            }
        }
        levels
    }

    /// The value for each group, of which a row has `groups`.
    pub fn values(&self, scheme: WeightScheme, groups: usize) -> Vec<f32> {
        if scheme.multipliers.is_none() {
            return self.floats.clone();
        }
        let spans = self.multipliers.chunks(groups).flat_map(|row| row.chunks(scheme.groups_per_span()));
        spans.zip(&self.floats).flat_map(|(span, float)| span.iter().map(move |&own| f32::from(own) * float)).collect()
    }

    /// Checks them against the scheme. `what` is their name.
    pub fn stored(
        self,
        what: &str,
        scheme: WeightScheme,
        [rows, groups]: [usize; 2],
    ) -> Result<(StoredScales, Option<StoredCodes>)> {
        let (Levels { floats, multipliers }, dtype) = (self, scheme.scale_type);
        let spans = groups.div_ceil(scheme.groups_per_span());
        ensure!(floats.len() == rows * spans, "{scheme} needs {rows} x {spans} {what}s, not {}", floats.len());
        if let Some(float) = floats.iter().find(|&&float| dtype.round(float) != float && !float.is_nan()) {
            return Err(Error::Invalid(format!("the {what} {float} is not an {dtype} value")));
        }
        let floats = HostTensor::from_f32(dtype, &[rows, spans], &floats)?;
        let floats = StoredScales::row_major(floats.shared_bytes(), dtype, spans);
        let count = multipliers.len();
        let Some(levels) = scheme.multipliers else {
            ensure!(count == 0, "{scheme} has no multipliers");
            return Ok((floats, None));
        };
        ensure!(count == rows * groups, "{scheme} needs {rows} x {groups} multipliers of {what}s, not {count}");
        let allowed = -i16::from(levels.zero())..=i16::from(levels.highest());
        if let Some(own) = multipliers.iter().find(|own| !allowed.contains(own)) {
            return Err(Error::Invalid(format!("the multiplier {own} is not within {allowed:?}")));
        }
        let unsigned: Vec<u8> = multipliers.iter().map(|own| (own - allowed.start()) as u8).collect();
        Ok((floats, Some(StoredCodes::in_rows(unsigned.into(), 8, Packing::Unsigned, Along::K, groups))))
    }
}

impl MatrixBuilder {
    /// How many groups a row has.
    pub(super) fn groups(&self) -> usize {
        self.scheme.granularity.scale_shape(self.shape[0], self.shape[1])[1]
    }

    /// For a compound scheme: scales near `scales`, and offsets that put each group's zero in the middle half of its
    /// codes. Signed multipliers get random signs.
    pub(super) fn around(mut self, scales: Vec<f32>, rng: &mut fastrand::Rng) -> Self {
        let (scheme, groups) = (self.scheme, self.groups());
        self.scales = Levels::covering(scheme, groups, &scales);
        if scheme.offset {
            let middle = scheme.code.max_magnitude();
            let depths: Vec<f32> = scales.iter().map(|scale| scale * middle * (0.5 + rng.f32())).collect();
            self.offsets = Levels::covering(scheme, groups, &depths);
            self.offsets.floats.iter_mut().for_each(|offset| *offset = -*offset);
        }
        if scheme.multipliers.is_some_and(|levels| levels.signed) {
            for group in (0..scales.len()).filter(|_| rng.bool()) {
                let terms = [&mut self.scales, &mut self.offsets];
                terms.into_iter().filter_map(|term| term.multipliers.get_mut(group)).for_each(|own| *own = -*own);
            }
        }
        self
    }
}
