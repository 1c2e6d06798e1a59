//! Folds the MXFP4 scales of tensors that are on the device. Only each row's extremes come back to the host.

use bittile::{Result, Stream, Tensor, Tiling};
use bittile_formats::{DType, HostTensor, PackedLayout};

use super::{CheckpointLayout, CheckpointTensors, Destination, Origin, as_bytes, raw};
use crate::device::fold::scale_extremes;
use crate::invalid;

/// What [`PackedLayout::fold_row`] gives, as one row each.
pub(super) struct Folds {
    pub bases: Tensor,
    pub row_scales: Tensor,
}

impl Destination<'_> {
    /// Refuses weights that folding would change. It writes nothing of the layer.
    pub(super) fn fold(
        &self,
        stream: &Stream,
        origin: &Origin,
        source: &CheckpointTensors,
        groups: &Tensor,
    ) -> Result<Folds> {
        if source.layout == CheckpointLayout::Gguf {
            return Err(invalid(
                "with these inputs GGUF's MXFP4 blocks are repacked by the host; reload them from there",
            ));
        }
        let (device, [n, k], place) = (stream.device(), origin.shape, source.per_group(origin));
        let size = self.weights.spec().layout.groups.map_or(k as u32, |groups| groups.size);
        let (codes, scales) = (as_bytes(&source.codes)?, raw(&source.scales)?);
        let (mut extremes, t) = (Tensor::new(device, DType::I32, [n, 2])?, Tiling::new(8, 128, 1));
        let kernel =
            scale_extremes::prepare_with(device, t, &codes, &scales, groups, &extremes, place, size as i32, k as i32)?;
        kernel.launch(stream, &codes, &scales, groups, &mut extremes)?;

        let extremes = extremes.to_host(stream)?.to_i32()?;
        let folds = extremes.as_chunks().0.iter().enumerate().map(|(row, &own)| PackedLayout::fold_row(row, own));
        let (bases, row_scales): (Vec<i32>, Vec<f32>) = folds.collect::<Result<_, _>>()?;
        Ok(Folds {
            bases: Tensor::from_host(device, &HostTensor::from_i32(&[1, n], &bases)?)?,
            row_scales: Tensor::from_f32(device, DType::F32, [1, n], &row_scales)?,
        })
    }
}
