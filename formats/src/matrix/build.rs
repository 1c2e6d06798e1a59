//! Makes a matrix from codes, scales and zero points that the caller holds, or from a seed.

use bytes::Bytes;

use super::compound::Levels;
use super::storage::{Along, Packing, StoredCodes, StoredScales};
use super::{Compound, GlobalScale, Part, QuantizedMatrix, Source};
use crate::error::ensure;
use crate::{Code, Error, HostTensor, Result, WeightScheme};

/// Collects the tensors of a [`QuantizedMatrix`]. [`MatrixBuilder::build`] checks them all.
///
/// Scales, offsets, zero points and multipliers are row-major, in the shape of
/// [`Granularity::scale_shape`](crate::Granularity::scale_shape). With multipliers, there is one scale and offset per span.
///
/// ```
/// use bittile_formats::{QuantizedMatrix, Scheme};
///
/// let scheme: Scheme = "w=int4:channel,a=f16".parse()?;
/// let matrix = QuantizedMatrix::builder(scheme.weights, 1, 2).codes(vec![9, 4]).scales(vec![0.5]).build()?;
/// assert_eq!(matrix.dequantize()?, [0.5, -2.0]);
/// # Ok::<(), bittile_formats::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct MatrixBuilder {
    pub(crate) scheme: WeightScheme,
    pub(crate) shape: [usize; 2],
    codes: Option<(Packing, Bytes)>,
    pub(super) scales: Levels,
    pub(super) offsets: Levels,
    zeros: Vec<u8>,
    g_idx: Option<Vec<i32>>,
    globals: Vec<GlobalScale>,
}

impl MatrixBuilder {
    /// Unsigned codes, one per byte, row-major.
    pub fn codes(self, codes: Vec<u8>) -> Self {
        Self { codes: Some((Packing::Unsigned, codes.into())), ..self }
    }

    /// Unsigned codes with each row a dense little-endian bit stream, padded to a whole byte or a whole 32-bit word.
    /// The tensor's bytes are shared, whatever its element type.
    pub fn packed_codes(self, codes: &HostTensor) -> Self {
        Self { codes: Some((Packing::Dense, codes.shared_bytes())), ..self }
    }

    /// Scales, which the scheme's scale type must hold exactly.
    pub fn scales(self, scales: Vec<f32>) -> Self {
        Self { scales: Levels { floats: scales, ..self.scales }, ..self }
    }

    /// Offsets, for a scheme that has them. Its scale type must hold them exactly.
    pub fn offsets(self, offsets: Vec<f32>) -> Self {
        Self { offsets: Levels { floats: offsets, ..self.offsets }, ..self }
    }

    /// Each group's multiplier of its scale and of its offset, for a scheme that has them. Without offsets, the second
    /// are empty.
    pub fn multipliers(mut self, of_scales: Vec<i16>, of_offsets: Vec<i16>) -> Self {
        (self.scales.multipliers, self.offsets.multipliers) = (of_scales, of_offsets);
        self
    }

    /// Unsigned zero points, for a scheme that has them.
    pub fn zeros(self, zeros: Vec<u8>) -> Self {
        Self { zeros, ..self }
    }

    /// The group of each column, for act-order.
    pub fn group_index(self, g_idx: Vec<i32>) -> Self {
        Self { g_idx: Some(g_idx), ..self }
    }

    /// One global scale, or one per row, for a scheme that has them.
    pub fn global_scales(self, globals: Vec<GlobalScale>) -> Self {
        Self { globals, ..self }
    }

    /// The matrix, if all tensors fit the scheme and the shape.
    pub fn build(self) -> Result<QuantizedMatrix> {
        let Self { scheme, shape: [rows, cols], codes, scales, offsets, zeros, g_idx, globals } = self;
        scheme.validate()?;
        QuantizedMatrix::check_shape(rows, cols)?;
        let bits = scheme.code.bits();
        let (packing, codes) = codes.ok_or_else(|| Error::Invalid("the matrix has no codes".into()))?;
        let codes = stored_codes("codes", codes, bits, packing, [rows, cols])?;

        let [scale_rows, groups] = scheme.granularity.scale_shape(rows, cols);
        let (scales, of_scales) = scales.stored("scale", scheme, [scale_rows, groups])?;
        ensure!(scheme.offset || offsets == Levels::default(), "{scheme} has no offsets");
        let offsets = scheme.offset.then(|| offsets.stored("offset", scheme, [scale_rows, groups])).transpose()?;
        let (offsets, of_offsets) = offsets.unzip();
        let compound = Compound::new(scheme, offsets, [of_scales, of_offsets.flatten()]);

        ensure!(scheme.zero_point || zeros.is_empty(), "{scheme} has no zero points");
        let stored_zeros = || stored_codes("zero points", zeros.into(), bits, Packing::Unsigned, [scale_rows, groups]);
        let zeros = scheme.zero_point.then(stored_zeros).transpose()?;

        let count = globals.len();
        ensure!(scheme.global_scale || count == 0, "{scheme} has no global scale");
        ensure!(
            !scheme.global_scale || count == 1 || count == rows,
            "{scheme} needs 1 or {rows} global scales, not {count}"
        );
        let source = Source { codes, scales, zeros, globals };
        QuantizedMatrix::compound(scheme, [rows, cols], source, compound, g_idx.as_deref())
    }
}

fn stored_codes(
    what: &str,
    bytes: Bytes,
    bits: u32,
    packing: Packing,
    [rows, cols]: [usize; 2],
) -> Result<StoredCodes> {
    let len = bytes.len();
    if packing == Packing::Unsigned {
        ensure!(len == rows * cols, "there are {len} {what} for a shape of {rows} x {cols}");
        let largest = bytes.iter().copied().max().unwrap_or(0);
        ensure!(u32::from(largest) >> bits == 0, "the {what} include {largest}, which does not fit in {bits} bits");
    } else {
        let tight = (cols * bits as usize).div_ceil(8);
        ensure!(
            len == rows * tight || len == rows * tight.next_multiple_of(4),
            "{rows} rows of {cols} {bits}-bit {what} take {} bytes, not {len}",
            rows * tight.next_multiple_of(4)
        );
    }
    Ok(StoredCodes::in_rows(bytes, bits, packing, Along::K, len / rows))
}

impl QuantizedMatrix {
    /// Starts a `rows` × `cols` matrix from its codes, scales and zero points.
    pub fn builder(scheme: WeightScheme, rows: usize, cols: usize) -> MatrixBuilder {
        let (scales, offsets, zeros, globals) = Default::default();
        MatrixBuilder { scheme, shape: [rows, cols], codes: None, scales, offsets, zeros, g_idx: None, globals }
    }

    /// A matrix of all-zero bits that takes the memory of one row, for planning and compiling without weights.
    #[doc(hidden)]
    pub fn placeholder(scheme: WeightScheme, rows: usize, cols: usize) -> Result<Self> {
        scheme.validate()?;
        Self::check_shape(rows, cols)?;
        let bytes = Bytes::from(vec![0; cols.max(4)]);
        let codes = StoredCodes::in_rows(bytes.clone(), scheme.code.bits(), Packing::Unsigned, Along::K, cols);
        let codes = StoredCodes { line_stride: 0, ..codes };
        let scales = StoredScales { bytes, dtype: scheme.scale_type, row_stride: 0, group_stride: 0 };
        let multipliers = [true, scheme.offset].map(|has| (has && scheme.multipliers.is_some()).then(|| codes.clone()));
        let compound = Compound::new(scheme, scheme.offset.then(|| scales.clone()), multipliers);
        let source = Source {
            scales,
            zeros: scheme.zero_point.then(|| codes.clone()),
            globals: scheme.global_scale.then_some(GlobalScale::Multiply(1.0)).into_iter().collect(),
            codes,
        };
        Self::compound(scheme, [rows, cols], source, compound, None)
    }

    /// Seeded random weights for tests, tuning and scrambling: every finite code is as likely as any other, scales
    /// vary by a factor of four, and the largest weights are near 0.25.
    pub fn random(scheme: WeightScheme, rows: usize, cols: usize, seed: u64) -> Result<Self> {
        scheme.validate()?;
        Self::check_shape(rows, cols)?;
        let (mut rng, code) = (fastrand::Rng::with_seed(seed), scheme.code);
        let mut codes = vec![0; rows * (cols * code.bits() as usize).div_ceil(8)];
        rng.fill(&mut codes);
        if code == Code::E4M3 || code == Code::E5M2 {
            let finite: [bool; 256] = std::array::from_fn(|byte| code.value(byte as u8).is_finite());
            codes.iter_mut().filter(|byte| !finite[usize::from(**byte)]).for_each(|byte| *byte = rng.u8(..0x7C));
        }

        let count: usize = scheme.granularity.scale_shape(rows, cols).iter().product();
        let target = 0.25 / code.max_magnitude().max(f32::MIN_POSITIVE);
        let top = if scheme.global_scale { 64.0 } else { target };
        // Where the scale type cannot reach the target, its smallest values will do.
        let top = top.max(4.0 * scheme.scale_type.decode(1));
        let scales: Vec<f32> = (0..count).map(|_| scheme.scale_type.round(top * (0.25 + 0.75 * rng.f32()))).collect();
        let zeros = (0..if scheme.zero_point { count } else { 0 }).map(|_| rng.u8(..) >> (8 - code.bits())).collect();
        let global = scheme.global_scale.then(|| GlobalScale::Multiply(target / top * (0.5 + 0.5 * rng.f32())));
        let builder = Self::builder(scheme, rows, cols).zeros(zeros).global_scales(Vec::from_iter(global));
        let builder = if scheme.is_compound() { builder.around(scales, &mut rng) } else { builder.scales(scales) };
        MatrixBuilder { codes: Some((Packing::Dense, codes.into())), ..builder }.build()
    }

    /// A matrix like this one in scheme, shape and groups, with [`QuantizedMatrix::random`] codes and scales. It packs
    /// to the same layout.
    #[doc(hidden)]
    pub fn scrambled(&self, seed: u64) -> Result<Self> {
        let group = self.scheme.granularity.cols().unwrap_or(1) as usize;
        let block = self.scheme.granularity.rows().unwrap_or(1) as usize;
        // Enough columns for a scale in every group, however short this matrix's groups are.
        let cols = self.cols.max((self.group_count - 1) * group + 1);
        let has_powers = self.scheme.code == Code::E4M3 && self.scheme.scale_type == crate::DType::F32 && group > 1;
        let has_powers = has_powers && self.with_e8m0_scales().is_some();
        let random = if has_powers { Self::random_with_powers_of_two } else { Self::random };
        let scramble = |(seed, part): (u64, &Part)| {
            let first = part.first % block;
            let noise = random(self.scheme, first + part.rows.len(), cols, seed)?.parts.remove(0);
            Ok(Part { rows: part.rows.clone(), first, ..noise })
        };
        let mut rng = fastrand::Rng::with_seed(seed);
        let seeds = std::iter::repeat_with(|| rng.u64(..));
        Ok(self.with_parts(seeds.zip(&self.parts).map(scramble).collect::<Result<_>>()?))
    }
}
