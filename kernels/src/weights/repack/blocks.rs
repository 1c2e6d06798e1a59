//! New weights that are GGUF's blocks, in one tensor of bytes.

use bittile::{Result, Stream, Tensor};
use bittile_formats::{BlockFormat, DType};

use super::source::expect;
use super::{Destination, Origin, Step, tiling};
use crate::device::repack_blocks::{Bound, count_block_faults, repack_block_floats, repack_block_multipliers};
use crate::invalid;

/// Blocks that have passed the checks of their type and shape.
pub(super) struct Blocks {
    pub format: &'static BlockFormat,
    bytes: Tensor,
    /// The same memory, as the type of its scales. e8m0 stays bytes.
    floats: Tensor,
}

impl Blocks {
    pub fn new(bytes: &Tensor, origin: &Origin, is_reordered: bool) -> Result<Self> {
        let (format, [n, k]) = (BlockFormat::of_gguf(origin.scheme)?, origin.shape);
        let [count, size] = [format.codes.count, format.codes.block_bytes].map(|count| count as usize);
        if is_reordered || !k.is_multiple_of(count) {
            return Err(invalid(format!(
                "the layer's columns are not whole GGUF blocks of {count}; reload it from the host"
            )));
        }
        expect("blocks", bytes, &[DType::U8], [n, k / count * size])?;
        let dtype = if origin.scheme.scale_type == DType::E8m0 { DType::U8 } else { origin.scheme.scale_type };
        Ok(Self { format, bytes: bytes.clone(), floats: viewed_as(bytes, dtype)? })
    }
}

fn viewed_as(tensor: &Tensor, dtype: DType) -> Result<Tensor> {
    let (size, stride) = (dtype.bytes_for(1), tensor.row_stride_bytes());
    if !stride.is_multiple_of(size) {
        return Err(invalid(format!(
            "the rows of the new blocks are {stride} bytes apart, which splits their {dtype}"
        )));
    }
    let shape = [tensor.rows(), tensor.row_bytes() / size];
    Tensor::from_buffer(tensor.buffer().clone(), tensor.byte_offset(), dtype, shape, stride / size)
}

impl Destination<'_> {
    /// Refuses what the host packer refuses.
    pub(super) fn check_blocks(&self, stream: &Stream, Blocks { format, floats, .. }: &Blocks) -> Result<()> {
        let layout = self.weights.spec().layout;
        let (reach, largest) = match layout.groups.map(|groups| groups.dtype) {
            _ if layout.is_compound() => (layout.reach(), layout.largest_weight()),
            Some(DType::E8m0) => ([1.0; 2], 254.0),
            Some(DType::F16) => ([1.0; 2], self.plan.largest_scale().unwrap_or(f32::MAX)),
            _ => ([1.0; 2], f32::MAX),
        };
        let bound = Bound { blocks: (self.weights.spec().k / format.codes.count) as i32, reach, largest };
        let mut count = Tensor::zeros(stream.device(), DType::I32, [1, 1])?;
        let kernel = count_block_faults::prepare_with(stream.device(), tiling(), floats, &count, **format, bound)?;
        kernel.launch(stream, floats, &mut count)?;
        match count.to_f32(stream)?[0] {
            0.0 => Ok(()),
            faults => {
                Err(invalid(format!("{faults} of the new blocks have a scale that is not finite, or out of range")))
            }
        }
    }

    /// The launches that fill the layout's second and third array.
    pub(super) fn block_steps<'a>(
        &self,
        stream: &'a Stream,
        Blocks { format, bytes, floats }: &'a Blocks,
        [second, third]: [Option<Tensor>; 2],
    ) -> Result<Vec<Step<'a>>> {
        let (device, layout, format) = (stream.device(), self.weights.spec().layout, **format);
        let Some(groups) = layout.groups else { unreachable!("blocks have groups") };
        let dtype = if groups.dtype == DType::E8m0 { DType::U8 } else { groups.dtype };
        let step = layout.multipliers.map_or(groups.size, |levels| levels.span) as i32;
        let (mut steps, has_levels) = (Vec::<Step>::new(), layout.multipliers.is_some());
        let scales = second.map(|out| (out, (format.scale, format.offset.filter(|_| has_levels))));
        let offsets =
            third.clone().zip(format.offset).filter(|_| !has_levels).map(|(out, offset)| (out, (offset, None)));
        for (out, which) in scales.into_iter().chain(offsets) {
            let mut out = viewed_as(&out, dtype)?;
            let kernel = repack_block_floats::prepare_with(device, tiling(), floats, &out, format, which, step)?;
            steps.push(Box::new(move || kernel.launch(stream, floats, &mut out)));
        }
        if let Some(out) = third.filter(|_| has_levels) {
            let mut out = viewed_as(&out, DType::U8)?;
            let kernel = repack_block_multipliers::prepare_with(device, tiling(), bytes, &out, format, layout)?;
            steps.push(Box::new(move || kernel.launch(stream, bytes, &mut out)));
        }
        Ok(steps)
    }
}
