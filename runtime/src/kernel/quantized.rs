//! Activations with their scales. Each part is checked as it is attached, and scales never travel without their
//! layout, so a kernel cannot misread them.

use bittile_compiler::lang::{ActivationsSpec, InputGroups};
use bittile_formats::{DType, ScaleLayout};

use crate::{Buffer, Device, Error, Result, Tensor};

/// What a kernel takes as `Activations`: M x K values, each meaning `(value - zero) * group scale * row scale`.
///
/// A plain [`Tensor`] converts into one without allocating. With S groups in a row, and M' for M rounded up to a
/// multiple of 4, the other parts are:
///
/// | Part | Type | Shape |
/// |---|---|---|
/// | Group scales, row-major | f32 | M x S |
/// | Group scales, column-major | f32 | S x M' or wider |
/// | Group scales, packed | i32 | ceil(S / 4) x M' or wider |
/// | Row scales | f32 | M x 1 |
/// | Zero points | i32 | M x S with group scales, else M x 1 |
#[derive(Clone, Debug)]
pub struct QuantizedTensor {
    values: Tensor,
    group_scales: Option<(Tensor, InputGroups)>,
    row_scales: Option<Tensor>,
    zero_points: Option<Tensor>,
}

impl From<Tensor> for QuantizedTensor {
    fn from(values: Tensor) -> Self {
        Self { values, group_scales: None, row_scales: None, zero_points: None }
    }
}

impl From<&Tensor> for QuantizedTensor {
    fn from(values: &Tensor) -> Self {
        values.clone().into()
    }
}

/// The type and shape of one array.
#[derive(Clone, Copy)]
struct Part(DType, [usize; 2]);

impl Part {
    fn group_scales(groups: InputGroups, [m, k]: [usize; 2]) -> Self {
        let (count, padded) = (group_count(Some(groups), k), m.saturating_add(3) / 4 * 4);
        match groups.layout {
            ScaleLayout::RowMajor => Self(DType::F32, [m, count]),
            _ if groups.bytes().is_some() => Self(DType::I32, [count.div_ceil(4), padded]),
            _ => Self(DType::F32, [count, padded]),
        }
    }

    /// The arrays of `rows` rows of `spec`, each with its row stride in bytes.
    fn all(spec: ActivationsSpec, rows: usize) -> [Option<(Self, usize)>; 4] {
        let (dtype, cols) = (spec.values.dtype, spec.values.cols as usize);
        let dense = |part: Self| (part, part.1[1].saturating_mul(4));
        [
            Some((Self(dtype, [rows, cols]), dtype.bytes_for(cols).next_multiple_of(16))),
            spec.groups.map(|groups| dense(Self::group_scales(groups, [rows, cols]))),
            spec.row_scales.then(|| dense(Self(DType::F32, [rows, 1]))),
            spec.zero_points.then(|| dense(Self(DType::I32, [rows, group_count(spec.groups, cols)]))),
        ]
    }

    fn bytes(self, stride: usize) -> usize {
        self.1[0].saturating_mul(stride).checked_next_multiple_of(16).unwrap_or(usize::MAX)
    }

    fn expect(self, tensor: &Tensor, values: &Tensor, what: &'static str) -> Result<()> {
        values.device().expect_same(tensor.device(), what)?;
        let Self(dtype, [rows, cols]) = self;
        if (tensor.dtype(), tensor.shape()) == (dtype, [rows, cols]) {
            return Ok(());
        }
        let ([m, k], [given_rows, given_cols]) = (values.shape(), tensor.shape());
        Err(Error::invalid(format!(
            "the {what} of {m} x {k} values must be {rows} x {cols} of {dtype}, not {given_rows} x {given_cols} of {}",
            tensor.dtype()
        )))
    }
}

fn group_count(groups: Option<InputGroups>, cols: usize) -> usize {
    groups.map_or(1, |groups| cols.div_ceil(groups.size.max(1) as usize))
}

impl QuantizedTensor {
    /// Allocates `rows` rows with the parts of `spec`, and undefined contents.
    pub fn new(device: &Device, spec: ActivationsSpec, rows: usize) -> Result<Self> {
        Self::in_buffer(&Buffer::new(device, Self::bytes_needed(spec, rows))?, 0, spec, rows)
    }

    /// The bytes that [`in_buffer`](Self::in_buffer) takes: a multiple of 16.
    pub fn bytes_needed(spec: ActivationsSpec, rows: usize) -> usize {
        Part::all(spec, rows)
            .into_iter()
            .flatten()
            .fold(0, |sum, (part, stride)| part.bytes(stride).saturating_add(sum))
    }

    /// Lays the parts out in `buffer` from `offset` on, which is aligned to 16 bytes. It does not allocate.
    pub fn in_buffer(buffer: &Buffer, mut offset: usize, spec: ActivationsSpec, rows: usize) -> Result<Self> {
        let [values, scales, row_scales, zero_points] = Part::all(spec, rows).map(|array| {
            let (part @ Part(dtype, shape), stride) = array?;
            let (start, elements) = (offset, stride.saturating_mul(8) / dtype.bits() as usize);
            offset = offset.saturating_add(part.bytes(stride));
            Some(Tensor::from_buffer(buffer.clone(), start, dtype, shape, elements))
        });
        let mut tensor = Self::from(values.expect("activations have values")?);
        if let Some((scales, groups)) = scales.transpose()?.zip(spec.groups) {
            tensor = tensor.with_group_scales(scales, groups)?;
        }
        Ok(Self { row_scales: row_scales.transpose()?, zero_points: zero_points.transpose()?, ..tensor })
    }

    /// Adds scales per group of K, stored as `groups` says. The lines of the two layouts that are not row-major are
    /// aligned to 16 bytes.
    pub fn with_group_scales(self, mut scales: Tensor, groups: InputGroups) -> Result<Self> {
        if groups.size < 16 || !groups.size.is_power_of_two() {
            return Err(Error::invalid(format!("groups of {} are not a power of two from 16 on", groups.size)));
        }
        if !matches!(groups.dtype, DType::F32 | DType::E4m3 | DType::E8m0) {
            return Err(Error::invalid(format!("group scales are exact in f32, e4m3 or e8m0, not {}", groups.dtype)));
        }
        if groups.packs_e4m3 && (groups.layout, groups.dtype) != (ScaleLayout::ColumnMajor, DType::E4m3) {
            let InputGroups { layout, dtype, .. } = groups;
            return Err(Error::invalid(format!("`packs_e4m3` is for column-major e4m3 scales, not {layout} {dtype}")));
        }
        let part @ Part(_, [_, width]) = Part::group_scales(groups, self.values.shape());
        let what = match groups.layout {
            ScaleLayout::RowMajor => "row-major scales",
            _ if groups.bytes().is_some() => "packed scales",
            _ => "column-major scales",
        };
        if groups.layout != ScaleLayout::RowMajor {
            if scales.cols() > width {
                scales = scales.slice_cols(..width)?;
            }
            part.expect(&scales, &self.values, what)?;
            let stride = if scales.rows() > 1 { scales.row_stride_bytes() as u64 } else { 0 };
            if !scales.is_empty() && !(scales.address() | stride).is_multiple_of(16) {
                return Err(Error::invalid(format!("each line of {what} must start on a multiple of 16 bytes")));
            }
        }
        part.expect(&scales, &self.values, what)?;
        let (zeros, tensor) = (self.zero_points.clone(), Self { group_scales: Some((scales, groups)), ..self });
        zeros.into_iter().try_fold(tensor, Self::with_zero_points)
    }

    /// Adds a scale per row.
    pub fn with_row_scales(self, scales: Tensor) -> Result<Self> {
        Part(DType::F32, [self.values.rows(), 1]).expect(&scales, &self.values, "row scales")?;
        Ok(Self { row_scales: Some(scales), ..self })
    }

    /// Adds zero points. Add the group scales first, if there are any.
    pub fn with_zero_points(self, zeros: Tensor) -> Result<Self> {
        let count = group_count(self.group_scales().map(|(_, groups)| groups), self.values.cols());
        Part(DType::I32, [self.values.rows(), count]).expect(&zeros, &self.values, "zero points")?;
        Ok(Self { zero_points: Some(zeros), ..self })
    }

    /// The M x K values.
    pub fn values(&self) -> &Tensor {
        &self.values
    }

    /// The scales per group, and how they are stored.
    pub fn group_scales(&self) -> Option<(&Tensor, InputGroups)> {
        self.group_scales.as_ref().map(|(scales, groups)| (scales, *groups))
    }

    /// The scales per row.
    pub fn row_scales(&self) -> Option<&Tensor> {
        self.row_scales.as_ref()
    }

    /// The zero points.
    pub fn zero_points(&self) -> Option<&Tensor> {
        self.zero_points.as_ref()
    }

    /// Every array, the values first.
    pub(crate) fn parts(&self) -> Vec<Tensor> {
        let scales = self.group_scales().map(|(scales, _)| scales);
        [Some(&self.values), scales, self.row_scales(), self.zero_points()].into_iter().flatten().cloned().collect()
    }

    /// Replaces each array by one of the same type and shape.
    pub(crate) fn map_parts(&self, twin: impl Fn(&Tensor) -> Result<Tensor>) -> Result<Self> {
        Ok(Self {
            values: twin(&self.values)?,
            group_scales: self
                .group_scales()
                .map(|(scales, groups)| twin(scales).map(|own| (own, groups)))
                .transpose()?,
            row_scales: self.row_scales().map(&twin).transpose()?,
            zero_points: self.zero_points().map(&twin).transpose()?,
        })
    }

    /// What a kernel that takes these activations is specialised on.
    pub fn spec(&self) -> Result<ActivationsSpec> {
        let groups = self.group_scales().map(|(_, groups)| groups);
        Ok(ActivationsSpec::new(self.values.spec()?, groups, self.row_scales.is_some(), self.zero_points.is_some()))
    }
}
