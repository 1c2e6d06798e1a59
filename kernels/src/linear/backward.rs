//! A linear layer's gradient for its input. In order: the output's rotation backwards, the product with the weights,
//! and the input's rotation backwards. The last of them applies the input's factors.

use bittile::lang::MatrixSpec;
use bittile::tune::first_that_fits;
use bittile::{Argument, Buffer, DeviceInfo, Result, Stream, Tensor, Tiling, Variant};
use bittile_formats::{DType, Scheme};

use super::plan::DenseCall;
use super::{Linear, LinearOptions, LinearPlan};
use crate::call::arena::{Arena, Region, aligned, contiguous, loose, unscaled};
use crate::call::{check_counters, check_output, check_workspace};
use crate::device::gradient::input_gradient;
use crate::gemm::Schedule;
use crate::input::pass::rotation_backwards;
use crate::weights::TransformPlan;
use crate::{RowRange, invalid};

/// The fewest columns of a tile of packed weights.
const NARROWEST: i32 = 64;

#[derive(Clone, Debug)]
pub(super) struct BuiltBackward {
    gemm: Variant,
    /// Of the input and of the output, each with the matrix that lies between it and the GEMM.
    rotations: [Option<(Variant, MatrixSpec)>; 2],
}

/// Where a call's scratch lies in the workspace.
struct Scratch {
    between: [Option<Region>; 2],
    partials: Option<Region>,
    counters: usize,
    bytes: usize,
}

impl BuiltBackward {
    fn scratch(&self, plan: &LinearPlan, rows: usize) -> Scratch {
        let (t, mut arena) = (self.gemm.tiling(), Arena::default());
        let between = self.rotations.each_ref().map(|own| own.as_ref().map(|&(_, spec)| arena.matrix(spec, rows)));
        let shared = Schedule::scratch(rows, plan.weights().k as usize, t);
        let partials = shared.map(|shared| arena.matrix(aligned(DType::F32, t.n as usize), shared.partials[0]));
        Scratch { between, partials, counters: shared.map_or(0, |shared| shared.counters), bytes: arena.end }
    }
}

impl LinearPlan {
    /// The call that these arguments make, or `None` if they have no rows.
    fn backward_call(&self, dy: &Tensor, dx: &Tensor) -> Result<Option<DenseCall>> {
        let ([n, k], dtype, rows) = (self.shape(), self.arithmetic().scheme.dtype, dy.rows());
        if dy.cols() != n {
            return Err(invalid(format!("the gradient has {} columns, but the layer has {n} outputs", dy.cols())));
        }
        if dy.dtype() != dtype {
            return Err(invalid(format!("the gradient is {}, but the model's type is {dtype}", dy.dtype())));
        }
        check_output(dx, [rows, k])?;
        if rows == 0 {
            return Ok(None);
        }
        Ok(Some(DenseCall { rows: RowRange::of(rows), x: unscaled(dy.spec()?), quantized: false, out: dx.spec()? }))
    }

    /// Those of a forward GEMM with N and K exchanged, whose weights are as large and are decoded to 16 bits too.
    fn backward_tilings(&self, gpu: &DeviceInfo, rows: RowRange) -> Result<Vec<Tiling>> {
        let (w, batch_invariant) = (self.weights(), self.options().batch_invariant);
        let (bits, dtype) = (w.layout.code.bits().max(2), self.arithmetic().scheme.dtype);
        let like: Scheme = format!("w=int{bits}:channel,a={dtype}").parse()?;
        let options = LinearOptions::default().batch_invariant(batch_invariant);
        let mut tilings = Self::for_shape(gpu, like, [w.k as usize, w.n as usize], options)?.candidates(rows);
        tilings.retain(|t| t.n >= NARROWEST && t.n.count_ones() == 1);
        tilings.push(Tiling::new(16, NARROWEST, 64).batch_invariant(batch_invariant));
        Ok(tilings)
    }
}

impl Linear {
    /// Compiles what [`backward`](Self::backward) needs for views like these: their range of M, their alignment, and
    /// the type of `dx`.
    pub fn prepare_backward(&self, dy: &Tensor, dx: &Tensor) -> Result<()> {
        self.backwards.prepare(self.plan.backward_call(dy, dx)?, |call| self.build_backward(call))
    }

    /// The workspace that every backward call prepared so far needs, with up to `rows` rows. It may be 0.
    pub fn backward_workspace_bytes(&self, rows: usize) -> usize {
        self.backwards.most(|call, built| {
            let range = call.rows.coarse().rows();
            if rows < *range.start() { 0 } else { built.scratch(&self.plan, rows.min(*range.end())).bytes }
        })
    }

    /// Queues `dx = dy · W` on `stream`: the gradient of the input, for the gradient `dy` of the output. Like
    /// [`forward`](Self::forward) it does not allocate, compile or wait, and it reads the same packed weights.
    ///
    /// `dy` is M x N in the model's type, and `dx` is M x K in f16, bf16 or f32. Each weight is rounded to the model's
    /// type. The gradient passes through the layer's rotations and factors, and straight through its quantizer.
    pub fn backward(&self, stream: &Stream, dy: &Tensor, dx: &mut Tensor, workspace: &Buffer) -> Result<()> {
        let Some(call) = self.plan.backward_call(dy, dx)? else { return Ok(()) };
        let fits = |built: &BuiltBackward| built.scratch(&self.plan, dy.rows()).bytes <= workspace.len();
        let call = call.nearest(&self.backwards.all(), fits);
        self.backwards.launch(call, |built| self.launch_backward(stream, built, [dy, dx], workspace))
    }

    /// As [`run`](Self::run), for [`backward`](Self::backward). The result has the model's type.
    pub fn run_backward(&self, stream: &Stream, dy: &Tensor) -> Result<Tensor> {
        let mut dx =
            Tensor::new(self.device(), self.plan.arithmetic().scheme.dtype, [dy.rows(), self.plan.shape()[1]])?;
        self.prepare_backward(dy, &dx)?;
        let workspace = Buffer::new(self.device(), self.backward_workspace_bytes(dy.rows()))?;
        self.backward(stream, dy, &mut dx, &workspace)?;
        stream.synchronize()?;
        Ok(dx)
    }

    fn build_backward(&self, DenseCall { rows, x, out: dx, .. }: DenseCall) -> Result<BuiltBackward> {
        let (device, stack, [n, k], dy) = (self.device(), self.plan.stack, self.plan.shape(), x.values);
        let TransformPlan { factors, rotations: [of_input, of_output] } = stack.transforms;
        let (sums, rotated) = (aligned(DType::F32, k), aligned(dy.dtype, n));
        let rotation = |plan, ends, factors, between| -> Result<_> {
            let (family, tiling) = rotation_backwards(plan, ends, factors, rows);
            Ok((family.build(device, tiling)?, between))
        };
        let factors = factors.then(|| contiguous(DType::F32, k));
        let rotations = [
            of_input.map(|plan| rotation(plan, [sums, dx], factors, sums)).transpose()?,
            of_output.map(|plan| rotation(plan, [dy, rotated], None, rotated)).transpose()?,
        ];

        let (w, from) = (stack.weights, of_output.map_or(dy, |_| rotated));
        let (to, factors) = if of_input.is_some() { (sums, None) } else { (dx, factors) };
        let columns = stack.reorders.then(|| loose(DType::I32, w.k as usize));
        let gemm = first_that_fits(self.plan.backward_tilings(device.info(), rows)?, |t| {
            let partials = Schedule::shares_tiles(t).then(|| aligned(DType::F32, t.n as usize));
            input_gradient::family(from, w, columns, factors, to, partials, partials.is_some()).build(device, t)
        })?;
        Ok(BuiltBackward { gemm, rotations })
    }

    fn launch_backward(
        &self,
        stream: &Stream,
        built: &BuiltBackward,
        [dy, dx]: [&Tensor; 2],
        workspace: &Buffer,
    ) -> Result<()> {
        let (scratch, tables) = (built.scratch(&self.plan, dy.rows()), &self.stack.transforms);
        check_workspace(workspace, scratch.bytes, [dy, dx])?;
        check_counters(scratch.counters)?;
        let view = |region: Option<Region>| region.map(|region| region.view(workspace)).transpose();
        let [sums, rotated, partials] = [view(scratch.between[0])?, view(scratch.between[1])?, view(scratch.partials)?];
        let rotate = |side: usize, from: &Tensor, factors: Option<&Tensor>, to: &Tensor| {
            let Some((kernel, _)) = &built.rotations[side] else { return Ok(()) };
            let [scale, outer, inner, before, after, places] =
                tables.rotations[side].each_ref().map(|table| Argument::from(table.as_ref()));
            kernel.launch(stream, &[from.into(), scale, outer, inner, before, after, places, factors.into(), to.into()])
        };

        let (from, to, factors) =
            (rotated.as_ref().unwrap_or(dy), sums.as_ref().unwrap_or(dx), tables.factors.as_ref());
        rotate(1, dy, None, from)?;
        let [columns, own_factors, partials] =
            [self.stack.columns.as_ref(), factors.filter(|_| sums.is_none()), partials.as_ref()].map(Argument::from);
        built.gemm.launch(stream, &[from.into(), self.weights().into(), columns, own_factors, to.into(), partials])?;
        rotate(0, to, factors, dx)
    }
}
