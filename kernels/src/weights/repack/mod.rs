//! Packs weights that are already on the device, with no trip through the host.
//!
//! Every check, and every compilation, comes before the first write, so refused weights leave the old ones intact.

mod blocks;
mod fold;
mod origin;
mod source;

use crate::device::repack::{
    Allowed, Packing, PerGroup, Stored, count_faults, repack_codes, repack_groups, repack_rows,
};
use bittile::{Buffer, DeviceWeights, Result, Stream, Tensor, Tiling};
use bittile_formats::{Code, DType, GlobalScale, Granularity, HostTensor};
use blocks::Blocks;
use fold::Folds;
pub(crate) use origin::Origin;
pub use source::{CheckpointLayout, CheckpointTensors};

use crate::{Plan, invalid};

/// One matrix of a stack, and what belongs to it.
pub(crate) struct Destination<'a> {
    pub plan: &'a Plan,
    pub weights: &'a DeviceWeights,
    pub expert: usize,
    /// Its column map, as one row.
    pub columns: Option<&'a Tensor>,
    /// Its f32 bias, as one row.
    pub bias: Option<&'a Tensor>,
}

/// A launch that is compiled and has its arguments.
type Step<'a> = Box<dyn FnOnce() -> Result<()> + 'a>;

fn tiling() -> Tiling {
    Tiling::new(8, 256, 1)
}

impl Destination<'_> {
    /// Overwrites the matrix, after the stream's earlier work, and waits for it. Its columns keep their groups.
    pub fn repack(&self, stream: &Stream, origin: &mut Origin, source: &CheckpointTensors) -> Result<()> {
        // Each part of a fused layer has a scale of its own.
        if origin.scheme.granularity == Granularity::Tensor && source.scales.shape() == [origin.shape[0], 1] {
            origin.scheme.granularity = Granularity::Channel;
        }
        let blocks = source.blocks(origin, self.columns.is_some())?;
        blocks.as_ref().map_or_else(|| source.check(origin), |_| Ok(()))?;
        if let Some(bias) = source::present("a bias", &source.bias, self.bias.is_some())? {
            source::expect("biases", bias, &[DType::F32, DType::F16, DType::Bf16], [1, origin.shape[0]])?;
        }
        match &blocks {
            Some(blocks) => self.check_blocks(stream, blocks)?,
            None => self.check_values(stream, origin, source)?,
        }
        let divides = source.divides();
        let globals = source.global_scale.as_ref().map(|scales| scales.to_f32(stream)).transpose()?;

        let shape = [1, origin.groups.len()];
        let groups = Tensor::from_bytes(
            stream.device(),
            DType::I32,
            shape,
            HostTensor::from_i32(&shape, &origin.groups)?.bytes(),
        )?;
        let folds =
            self.weights.spec().layout.folded.then(|| self.fold(stream, origin, source, &groups)).transpose()?;
        self.weights.write_with(stream, |buffers| {
            let steps = self.steps(
                stream,
                origin,
                (source, blocks.as_ref()),
                (&groups, folds.as_ref()),
                self.arrays(buffers)?,
            )?;
            steps.into_iter().try_for_each(|step| step())
        })?;

        let kind = if divides { GlobalScale::Divide } else { GlobalScale::Multiply };
        origin.globals = globals.iter().flatten().copied().cycle().take(origin.shape[0]).map(kind).collect();
        Ok(())
    }

    /// Zero points come before the codes, whose padding repeats them.
    fn steps<'a>(
        &'a self,
        stream: &'a Stream,
        origin: &Origin,
        (source, blocks): (&'a CheckpointTensors, Option<&'a Blocks>),
        (groups, folds): (&'a Tensor, Option<&'a Folds>),
        [codes, mut scales, mut third, row_scales]: [Option<Tensor>; 4],
    ) -> Result<Vec<Step<'a>>> {
        let (device, spec, place) = (stream.device(), self.weights.spec(), source.per_group(origin));
        let (stored_scales, exponents) = (raw(&source.scales)?, origin.scheme.scale_type == DType::E8m0);
        let per_panel = spec.layout.groups.is_some_and(|groups| groups.per_panel);
        let of_blocks = blocks.map(|blocks| self.block_steps(stream, blocks, [scales.take(), third.take()]));
        let mut steps: Vec<Step> = of_blocks.transpose()?.unwrap_or_default();
        let zeros = third.clone().filter(|_| spec.layout.zero_points);

        let group_scales = scales.map(|out| (stored_scales.clone(), out, None, per_panel));
        let zero_points = source.zeros.clone().zip(zeros.clone());
        let zero_points = zero_points.map(|(from, out)| (from, out, Some(source.zero_storage(origin)), false));
        let offsets = source.offsets.clone().zip(third).map(|(from, out)| (from, out, None, false));
        for (from, out, storage, per_panel) in group_scales.into_iter().chain(zero_points).chain(offsets) {
            let mut out = raw(&out)?;
            let bases = folds.map(|folds| &folds.bases);
            let kernel =
                repack_groups::prepare_with(device, tiling(), &from, groups, &out, place, storage, per_panel, bases)?;
            steps.push(Box::new(move || kernel.launch(stream, &from, groups, &mut out, bases)));
        }

        let ungrouped = spec.layout.groups.is_none().then_some(stored_scales);
        let of_bias = PerGroup { block: 1, transposed: true, ..place };
        let row_scales = row_scales.map(|out| match folds {
            Some(folds) => (Some(folds.row_scales.clone()), None, out, of_bias, false),
            None => (ungrouped, source.global_scale.as_ref(), out, place, exponents),
        });
        let bias = self.bias.map(|out| (source.bias.clone(), None, out.clone(), of_bias, false));
        for (from, globals, mut out, place, exponents) in row_scales.into_iter().chain(bias) {
            let divides = source.divides();
            let kernel =
                repack_rows::prepare_with(device, tiling(), from.as_ref(), globals, &out, place, exponents, divides)?;
            steps.push(Box::new(move || kernel.launch(stream, from.as_ref(), globals, &mut out)));
        }

        if let Some(mut out) = codes {
            let (from, storage, t) =
                (as_bytes(&source.codes)?, source.code_storage(origin), Tiling::new(1, 128, 1).warps(8));
            let packing = blocks.map_or(storage.packing, |blocks| Packing::Blocks(blocks.format.codes));
            let storage = Stored { packing, ..storage };
            let kernel =
                repack_codes::prepare_with(device, t, &from, self.columns, zeros.as_ref(), &out, storage, spec)?;
            steps.push(Box::new(move || kernel.launch(stream, &from, self.columns, zeros.as_ref(), &mut out)));
        }
        Ok(steps)
    }

    fn arrays(&self, buffers: &[Option<Buffer>; 4]) -> Result<[Option<Tensor>; 4]> {
        let spec = self.weights.spec();
        let shapes = spec.layout.arrays(spec.n as usize, spec.k as usize);
        let mut arrays = [const { None }; 4];
        for ((tensor, buffer), array) in arrays.iter_mut().zip(buffers).zip(shapes) {
            let Some((buffer, array)) = buffer.clone().zip(array) else { continue };
            let (offset, shape) = (self.expert * array.bytes(), [array.rows, array.cols]);
            *tensor = Some(Tensor::from_buffer(buffer, offset, array.dtype, shape, array.cols)?);
        }
        Ok(arrays)
    }

    /// Refuses what the host packer refuses. Only the number of faults comes back from the device.
    fn check_values(&self, stream: &Stream, origin: &Origin, source: &CheckpointTensors) -> Result<()> {
        let (code, scale_type) = (origin.scheme.code, origin.scheme.scale_type);
        let between = |low, high| Allowed { low, high, without_sign: false, powers_of_two: false };
        let half = (1 << (code.bits() - 1)) as f32;
        let mut checks = Vec::new();
        for (what, tensor) in [("codes", Some(&source.codes)), ("zero points", source.zeros.as_ref())] {
            let signed = tensor.filter(|tensor| tensor.dtype() == DType::I8 && code.bits() < 8);
            checks.extend(signed.map(|tensor| (what, tensor.clone(), between(-half, half - 1.0))));
        }
        if code == Code::E4M3 || code == Code::E5M2 {
            let finite = Allowed { without_sign: true, ..between(0.0, code.nearest(f32::MAX).into()) };
            checks.push(("codes", as_bytes(&source.codes)?, finite));
        }
        let in_f16 = self.weights.spec().layout.groups.is_some_and(|groups| groups.dtype == DType::F16);
        let mut largest = self.plan.largest_scale().filter(|_| in_f16).unwrap_or(f32::MAX);
        if let Some(offsets) = &source.offsets {
            // They are checked apart, so each gets half of the room.
            let layout = self.weights.spec().layout;
            let room = layout.largest_weight() / 2.0;
            largest = room / layout.reach()[0];
            checks.push(("offsets", offsets.clone(), between(-room, room)));
        }
        let scales = match scale_type {
            DType::E8m0 => between(0.0, 254.0),
            // Block-scaled fp4 instructions ignore a scale's sign.
            _ if self.plan.operand == DType::E2m1 => between(0.0, largest),
            _ => between(-largest, largest),
        };
        checks.push(("scales", raw(&source.scales)?, scales));
        checks.extend(
            source.global_scale.clone().map(|all| ("global scales", all, between(f32::MIN_POSITIVE, f32::MAX))),
        );
        if scale_type == DType::F32 && self.weights.spec().layout.groups.is_some_and(|own| own.dtype == DType::E8m0) {
            let powers = Allowed { powers_of_two: true, ..between(DType::E8m0.decode(0), f32::MAX) };
            checks.push(("scales", source.scales.clone(), powers));
        }

        for (what, tensor, allowed) in checks {
            let mut count = Tensor::zeros(stream.device(), DType::I32, [1, 1])?;
            let kernel = count_faults::prepare_with(stream.device(), tiling(), &tensor, &count, allowed)?;
            kernel.launch(stream, &tensor, &mut count)?;
            let faults = count.to_f32(stream)?[0];
            if faults > 0.0 && allowed.powers_of_two {
                return Err(super::by_values::no_powers_of_two());
            } else if faults > 0.0 {
                return Err(invalid(format!("{faults} of the new {what} are not finite, or out of range")));
            }
        }
        Ok(())
    }
}

/// e8m0 as the bytes that checkpoints often store it as.
fn raw(scales: &Tensor) -> Result<Tensor> {
    if scales.dtype() == DType::E8m0 { as_bytes(scales) } else { Ok(scales.clone()) }
}

/// Small floats as the bytes that hold them. Integers stay what they are.
fn as_bytes(tensor: &Tensor) -> Result<Tensor> {
    if !tensor.dtype().is_float() {
        return Ok(tensor.clone());
    }
    let shape = [tensor.rows(), tensor.row_bytes()];
    Tensor::from_buffer(tensor.buffer().clone(), tensor.byte_offset(), DType::U8, shape, tensor.row_stride_bytes())
}
