//! New weights that are already on the device, laid out as in a checkpoint, and the shapes that they must have.

use bittile::{Result, Tensor};
use bittile_formats::{Code, DType, StaticInput};

use super::Origin;
use super::blocks::Blocks;
use crate::device::repack::{Packing, PerGroup, Stored};
use crate::invalid;

/// How a checkpoint lays out the tensors of an N x K layer with G groups and codes of b bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CheckpointLayout {
    /// compressed-tensors, block FP8 and gpt-oss. Each row of codes is a dense bit stream of i32 or bytes, or holds
    /// one i8 per code. Scales are N x G. Zero points are i8 like the scales, or i32 with a dense stream down each
    /// column. A global scale divides. With offsets, this is also MLX's layout.
    CompressedTensors,
    /// As [`CompressedTensors`](Self::CompressedTensors), but a global scale multiplies.
    ModelOpt,
    /// A dense stream of codes runs down each of N columns. Scales are G x N. Zero points, less one, are a dense
    /// stream along each of G rows.
    Gptq,
    /// As [`Gptq`](Self::Gptq), with zero points stored as they are.
    GptqV2,
    /// Codes are K x N/8 and zero points G x N/8, both interleaved. Scales are G x N.
    Awq,
    /// As [`CompressedTensors`](Self::CompressedTensors) before its release 0.18: each i32 holds as many codes as fit
    /// whole, which differs for 3, 5, 6 and 7 bits.
    CompressedTensorsPadded,
    /// As [`GptqV2`](Self::GptqV2), with each 32 codes in bit planes (`gptq_p`).
    GptqPlanar,
    /// One tensor of bytes, each row whole blocks that hold their own scales. See [`CheckpointTensors::gguf`].
    Gguf,
}

/// One layer's tensors on a device, as a checkpoint of that layer would hold them. A vector is one row, and a scalar
/// is 1 x 1.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CheckpointTensors {
    /// How they are laid out.
    pub layout: CheckpointLayout,
    /// The codes.
    pub codes: Tensor,
    /// The scales, in the scheme's scale type. e8m0 may come as u8.
    pub scales: Tensor,
    /// The zero points, if the scheme has them.
    pub zeros: Option<Tensor>,
    /// The offsets, if the scheme has them. They are laid out like the scales.
    pub offsets: Option<Tensor>,
    /// The f32 global scale, if the scheme has one: 1 x 1, or N x 1 for a fused layer.
    pub global_scale: Option<Tensor>,
    /// The bias, if the layer has one.
    pub bias: Option<Tensor>,
    /// New stored scales for the input. `None` keeps the old ones.
    pub input: Option<StaticInput>,
}

impl CheckpointTensors {
    /// Codes and scales. Set the other fields where the layer has them.
    pub fn new(layout: CheckpointLayout, codes: Tensor, scales: Tensor) -> Self {
        Self { layout, codes, scales, zeros: None, offsets: None, global_scale: None, bias: None, input: None }
    }

    /// A GGUF tensor's bytes, as u8 with N rows. They are both the codes and the scales.
    pub fn gguf(blocks: Tensor) -> Self {
        Self::new(CheckpointLayout::Gguf, blocks.clone(), blocks)
    }

    /// The checked blocks, if that is the layout.
    pub(super) fn blocks(&self, origin: &Origin, is_reordered: bool) -> Result<Option<Blocks>> {
        if self.layout != CheckpointLayout::Gguf {
            return Ok(None);
        }
        let others = [("zero points", &self.zeros), ("offsets", &self.offsets), ("a global scale", &self.global_scale)];
        others.into_iter().try_for_each(|(what, tensor)| present(what, tensor, false).map(drop))?;
        Blocks::new(&self.codes, origin, is_reordered).map(Some)
    }

    fn is_transposed(&self) -> bool {
        use CheckpointLayout::{Awq, Gptq, GptqPlanar, GptqV2};
        matches!(self.layout, Gptq | GptqV2 | GptqPlanar | Awq)
    }

    /// Whether the global scale divides.
    pub(super) fn divides(&self) -> bool {
        matches!(self.layout, CheckpointLayout::CompressedTensors | CheckpointLayout::CompressedTensorsPadded)
    }

    pub(super) fn code_storage(&self, origin: &Origin) -> Stored {
        let (bits, awq) = (origin.scheme.code.bits() as i32, self.layout == CheckpointLayout::Awq);
        let packing = match self.layout {
            CheckpointLayout::Awq => Packing::Interleaved,
            CheckpointLayout::CompressedTensorsPadded => Packing::Padded,
            CheckpointLayout::GptqPlanar => Packing::Planar,
            _ => Packing::Dense,
        };
        Stored { bits, along_n: awq, down: self.is_transposed() && !awq, packing }
    }

    pub(super) fn zero_storage(&self, origin: &Origin) -> Stored {
        let packed = self.zeros.as_ref().is_some_and(|zeros| zeros.dtype() != DType::I8);
        let codes = self.code_storage(origin);
        let packing = if self.layout == CheckpointLayout::Gptq { Packing::LessOne } else { codes.packing };
        Stored { along_n: packed, down: packed && !self.is_transposed(), packing, ..codes }
    }

    pub(super) fn per_group(&self, origin: &Origin) -> PerGroup {
        let rows = origin.shape[0] as i32;
        let block = origin.scheme.granularity.rows().map_or(rows, |block| block.min(rows as u32) as i32);
        PerGroup { rows, block, transposed: self.is_transposed() }
    }

    /// Refuses tensors whose types or shapes are not those of the matrix that `origin` describes.
    pub(super) fn check(&self, origin: &Origin) -> Result<()> {
        let (scheme, [n, k]) = (origin.scheme, origin.shape);
        let holds = match (self.layout, scheme.code) {
            (CheckpointLayout::CompressedTensors | CheckpointLayout::ModelOpt, _) => true,
            (CheckpointLayout::Awq, code) => code == Code::Int { bits: 4 },
            (_, code) => matches!(code, Code::Int { .. }),
        };
        if scheme.multipliers.is_some() {
            return Err(invalid(format!("the {:?} layout does not hold {scheme} weights; GGUF's does", self.layout)));
        }
        if !holds {
            return Err(invalid(format!("the {:?} layout does not hold {} weights", self.layout, scheme.code)));
        }
        if self.layout == CheckpointLayout::GptqPlanar && !(n | k).is_multiple_of(32) {
            return Err(invalid(format!("bit planes need N and K to be multiples of 32, but the layer is {n} x {k}")));
        }
        let code_types: &[DType] = match scheme.code {
            _ if self.is_transposed() => &[DType::I32],
            Code::Int { .. } => &[DType::I32, DType::I8],
            Code::E4M3 => &[DType::E4m3, DType::U8],
            Code::E5M2 => &[DType::E5m2, DType::U8],
            Code::E2M1 => &[DType::U8, DType::E2m1],
            _ => &[DType::U8, DType::I32],
        };
        expect("codes", &self.codes, code_types, stored_shape(self.code_storage(origin), self.codes.dtype(), [n, k]))?;

        let per_group = [n.div_ceil(self.per_group(origin).block as usize), origin.group_count];
        let scale_types =
            [scheme.scale_type, if scheme.scale_type == DType::E8m0 { DType::U8 } else { scheme.scale_type }];
        let scale_shape = if self.is_transposed() { [per_group[1], per_group[0]] } else { per_group };
        expect("scales", &self.scales, &scale_types, scale_shape)?;
        if let Some(offsets) = present("offsets", &self.offsets, scheme.offset)? {
            expect("offsets", offsets, &scale_types, scale_shape)?;
        }

        if let Some(zeros) = present("zero points", &self.zeros, scheme.zero_point)? {
            let types: &[DType] = if self.is_transposed() { &[DType::I32] } else { &[DType::I32, DType::I8] };
            expect("zero points", zeros, types, stored_shape(self.zero_storage(origin), zeros.dtype(), per_group))?;
        }
        if let Some(global) = present("a global scale", &self.global_scale, scheme.global_scale)? {
            expect("global scale", global, &[DType::F32], [if global.rows() == 1 { 1 } else { n }, 1])?;
        }
        Ok(())
    }
}

/// The shape of a tensor of `dtype` that holds `[n, k]` values.
fn stored_shape(storage: Stored, dtype: DType, [n, k]: [usize; 2]) -> [usize; 2] {
    let (lines, values) = if storage.along_n { (k, n) } else { (n, k) };
    let (bits, width) = (storage.bits as usize, dtype.bits() as usize);
    let length = match storage.packing {
        _ if dtype == DType::I8 => values,
        Packing::Padded => values.div_ceil(width / bits),
        _ => (values * bits).div_ceil(width),
    };
    if storage.down { [length, lines] } else { [lines, length] }
}

/// The tensor, after checking that it is there exactly if the layer has such a part.
pub(crate) fn present<'a>(what: &str, tensor: &'a Option<Tensor>, wanted: bool) -> Result<Option<&'a Tensor>> {
    match (tensor, wanted) {
        (None, true) => Err(invalid(format!("the layer has {what}, which the new tensors lack"))),
        (Some(_), false) => Err(invalid(format!("the new tensors have {what}, which the layer lacks"))),
        _ => Ok(tensor.as_ref()),
    }
}

pub(crate) fn expect(what: &str, tensor: &Tensor, types: &[DType], [rows, cols]: [usize; 2]) -> Result<()> {
    if !types.contains(&tensor.dtype()) {
        return Err(invalid(format!("the new {what} are {}, but must be {}", tensor.dtype(), types[0])));
    }
    if tensor.shape() != [rows, cols] {
        let ([given_rows, given_cols], dtype) = (tensor.shape(), tensor.dtype());
        return Err(invalid(format!(
            "the new {what} are {given_rows} x {given_cols} of {dtype}, but must be {rows} x {cols}"
        )));
    }
    Ok(())
}
