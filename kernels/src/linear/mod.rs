//! One quantized linear layer on a device. Loading packs, preparing compiles, and running only launches.

mod calls;
mod plan;
mod reload;
mod sharded;
mod tuning;

use std::ops::RangeInclusive;
use std::sync::{Mutex, PoisonError, RwLock, RwLockReadGuard};

use bittile::tune::Helpers;
use bittile::{Buffer, Device, DeviceWeights, Error, QuantizedTensor, Result, Stream, Tensor, Tiling};
use bittile_formats::{DType, HostTensor, Layer, WeightScheme, in_pool};
use calls::Call;
pub use plan::{LinearOptions, LinearPlan};
use rayon::prelude::*;
pub use sharded::TensorParallel;
use tuning::CallSearch;
pub use tuning::LinearTuning;

use crate::gemm::{Schedule, gemm};
use crate::input::{gather_columns, gather_tiling, stored_values};
use crate::repack::Origin;
use crate::{Quantizer, RowRange, invalid};

/// Each part of a workspace starts on a multiple of this, so that whole sectors are written.
const PART_ALIGN: usize = 256;

/// `y = quantize(x) · Wᵀ + bias` on one device.
///
/// ```
/// # use bittile_formats::{DType, Layer, QuantizedMatrix, Scheme};
/// # use bittile_kernels::Linear;
/// # use bittile_runtime::{Buffer, Device, Stream, Tensor};
/// let device = Device::open("sim:a100")?;
/// let scheme: Scheme = "W4A16".parse()?;
/// let layer = Layer::new(scheme, QuantizedMatrix::quantize(scheme.weights, 64, 256, &[0.5; 64 * 256])?)?;
///
/// let linear = Linear::new(&device, &layer)?;
/// linear.prepare(1..=8)?;
/// let workspace = Buffer::new(&device, linear.workspace_bytes(8))?;
///
/// let stream = Stream::new(&device)?;
/// let x = Tensor::zeros(&device, DType::F16, [3, 256])?;
/// let mut y = Tensor::new(&device, DType::F16, [3, 64])?;
/// linear.forward(&stream, &x, &mut y, &workspace)?;
/// assert_eq!(y.to_f32(&stream)?, [0.0; 3 * 64]);
/// # Ok::<(), bittile_runtime::Error>(())
/// ```
#[derive(Debug)]
pub struct Linear {
    name: String,
    plan: LinearPlan,
    weights: DeviceWeights,
    bias: Option<Tensor>,
    /// The original column behind each packed one, if they were reordered.
    columns: Option<Tensor>,
    /// The static scales of the input. They lie on the device so that a reload reaches a captured graph.
    stored: Option<Tensor>,
    /// The scheme of the weights as they are packed, with their regular groups.
    packed: WeightScheme,
    origin: Mutex<Origin>,
    prepared: RwLock<Vec<Prepared>>,
}

/// The kernels of one kind of call.
#[derive(Debug)]
struct Prepared {
    call: Call,
    gather: Option<gather_columns::Kernel>,
    quantizer: Option<Quantizer>,
    gemm: gemm::Kernel,
}

impl Linear {
    /// Plans `layer` for `device`, and packs its weights there. It compiles nothing.
    pub fn new(device: &Device, layer: &Layer) -> Result<Self> {
        Self::with_options(device, layer, LinearOptions::default())
    }

    /// As [`Linear::new`], with options.
    pub fn with_options(device: &Device, layer: &Layer, options: LinearOptions) -> Result<Self> {
        let (plan, arranged) = LinearPlan::with_weights(device.info(), layer, options)?;
        let row = |values: &[f32]| Tensor::from_f32(device, DType::F32, [1, values.len()], values);
        let map = |columns: &[i32]| {
            let shape = [1, columns.len()];
            Tensor::from_bytes(device, DType::I32, shape, HostTensor::from_i32(&shape, columns)?.bytes())
        };
        Ok(Self {
            name: layer.name.clone(),
            weights: DeviceWeights::new(device, &arranged.matrix, plan.arithmetic().operand)?,
            bias: layer.bias.as_deref().map(row).transpose()?,
            columns: arranged.columns.as_deref().map(map).transpose()?,
            stored: layer.scheme.input.map(|_| row(&stored_values(&layer.input))).transpose()?,
            packed: arranged.matrix.scheme(),
            origin: Mutex::new(Origin::new(&layer.weights, &arranged)),
            prepared: RwLock::default(),
            plan,
        })
    }

    /// The layer's name in its checkpoint.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The device that holds it.
    pub fn device(&self) -> &Device {
        self.weights.device()
    }

    /// How it runs.
    pub fn plan(&self) -> &LinearPlan {
        &self.plan
    }

    /// Its packed weights, for a kernel of your own. See [`LinearPlan::gathers_columns`].
    pub fn weights(&self) -> &DeviceWeights {
        &self.weights
    }

    /// Compiles, on all cores, what contiguous tensors of these numbers of rows need, with output in the scheme's type.
    pub fn prepare(&self, rows: RangeInclusive<usize>) -> Result<()> {
        let wanted = |range: &RowRange| range.rows().start() <= rows.end() && range.rows().end() >= rows.start();
        let ranges: Vec<RowRange> = RowRange::all().filter(wanted).collect();
        in_pool(|| ranges.into_par_iter().try_for_each(|range| self.compile(self.plan.dense_call(range))))
    }

    /// Compiles what views like these need: their range of M, their alignment, and the type of `out`.
    pub fn prepare_for(&self, x: &Tensor, out: &Tensor) -> Result<()> {
        self.plan.call(&x.into(), false, out)?.map_or(Ok(()), |call| self.compile(call))
    }

    /// As [`prepare_for`](Self::prepare_for), for [`forward_quantized`](Self::forward_quantized).
    pub fn prepare_quantized(&self, x: &QuantizedTensor, out: &Tensor) -> Result<()> {
        self.plan.call(x, true, out)?.map_or(Ok(()), |call| self.compile(call))
    }

    /// The workspace that every call prepared so far needs, with up to `rows` rows. It may be 0.
    pub fn workspace_bytes(&self, rows: usize) -> usize {
        let need = |prepared: &Prepared| {
            let range = prepared.call.rows.rows();
            if rows < *range.start() { 0 } else { self.workspace_parts(prepared, rows.min(*range.end()))[2] }
        };
        self.prepared().iter().map(need).max().unwrap_or(0)
    }

    /// The tiling of a GEMM that is prepared for `rows` rows.
    pub fn tiling(&self, rows: usize) -> Option<Tiling> {
        let all = self.prepared();
        all.iter().find(|prepared| prepared.call.rows == RowRange::of(rows)).map(|prepared| prepared.gemm.tiling())
    }

    /// Queues the layer on `stream`. It does not allocate, compile or wait, so a graph can capture it.
    ///
    /// `x` is M x K in the model's type, and `out` is M x N; every element of it is written. What `workspace` held
    /// before does not matter, but calls that may run at the same time each need their own.
    pub fn forward(&self, stream: &Stream, x: &Tensor, out: &mut Tensor, workspace: &Buffer) -> Result<()> {
        self.launch(stream, &x.into(), false, out, workspace)
    }

    /// As [`forward`](Self::forward), for an input that is already quantized as the scheme says. Its group scales may
    /// be in any layout.
    pub fn forward_quantized(
        &self,
        stream: &Stream,
        x: &QuantizedTensor,
        out: &mut Tensor,
        workspace: &Buffer,
    ) -> Result<()> {
        self.launch(stream, x, true, out, workspace)
    }

    /// Prepares, allocates, runs and waits, for when those costs do not matter.
    pub fn run(&self, stream: &Stream, x: &Tensor) -> Result<Tensor> {
        let mut out = Tensor::new(self.device(), self.plan.arithmetic().scheme.out, [x.rows(), self.plan.shape()[0]])?;
        self.prepare_for(x, &out)?;
        let workspace = Buffer::new(self.device(), self.workspace_bytes(x.rows()))?;
        self.forward(stream, x, &mut out, &workspace)?;
        stream.synchronize()?;
        Ok(out)
    }

    fn prepared(&self) -> RwLockReadGuard<'_, Vec<Prepared>> {
        self.prepared.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn compile(&self, call: Call) -> Result<()> {
        if self.prepared().iter().any(|prepared| prepared.call == call) {
            return Ok(());
        }
        let (device, plan) = (self.device(), &self.plan);
        let gemm = plan.choose(device, &call, |tiling| {
            let (x, bias, partials) = plan.gemm_specs(&call, tiling);
            gemm::build(device, tiling, x, plan.weights(), bias, call.out, partials, partials.is_some())
        })?;
        let helpers = Helpers::new(device, [&CallSearch { plan: *plan, call }])?;
        let gather = plan.gather_specs(&call).map(|(x, map, out)| {
            let tiling = helpers.tiling(&gather_columns::family(x, map, out), gather_tiling())?;
            gather_columns::build(device, tiling, x, map, out)
        });
        let recipe = plan.recipe(&call).zip(self.stored.as_ref());
        let quantizer = recipe.map(|(recipe, stored)| recipe.build(&helpers, stored, self.columns.as_ref()));
        let prepared = Prepared { call, gather: gather.transpose()?, quantizer: quantizer.transpose()?, gemm };
        self.prepared.write().unwrap_or_else(PoisonError::into_inner).push(prepared);
        Ok(())
    }

    /// Where the staged input and the partial sums start in the workspace, and where it ends.
    fn workspace_parts(&self, prepared: &Prepared, rows: usize) -> [usize; 3] {
        let staged = self.plan.staged_input().filter(|_| !prepared.call.quantized);
        let input = if prepared.quantizer.is_some() { Quantizer::WORKSPACE_BYTES } else { 0 };
        let partials =
            input + staged.map_or(0, |spec| QuantizedTensor::bytes_needed(spec, rows).next_multiple_of(PART_ALIGN));
        let scratch = Schedule::scratch(rows, self.plan.shape()[0], prepared.gemm.tiling());
        [input, partials, partials + scratch.map_or(0, |scratch| 4 * scratch.partials[0] * scratch.partials[1])]
    }

    fn launch(
        &self,
        stream: &Stream,
        x: &QuantizedTensor,
        quantized: bool,
        out: &mut Tensor,
        workspace: &Buffer,
    ) -> Result<()> {
        let Some(call) = self.plan.call(x, quantized, out)? else { return Ok(()) };
        let all = self.prepared();
        let fitting = all.iter().filter(|prepared| prepared.call.covers(&call));
        let best = fitting.max_by_key(|prepared| (prepared.call.x.values.align, prepared.call.out.align));
        let prepared = best.ok_or_else(|| Error::NotPrepared { call: call.to_string() })?;

        let rows = out.rows();
        let [input_at, partials_at, needed] = self.workspace_parts(prepared, rows);
        check_workspace(workspace, needed, [x.values(), out])?;
        let mut partials = None;
        if let Some(scratch) = Schedule::scratch(rows, out.cols(), prepared.gemm.tiling()) {
            if scratch.counters > Stream::COUNTERS {
                let (tiles, most) = (scratch.counters, Stream::COUNTERS);
                return Err(invalid(format!("{tiles} tiles are too many to split K; a stream counts at most {most}")));
            }
            let shape = scratch.partials;
            partials = Some(Tensor::from_buffer(workspace.clone(), partials_at, DType::F32, shape, shape[1])?);
        }

        let staged = self.plan.staged_input().filter(|_| !quantized);
        let mut staged = staged.map(|spec| QuantizedTensor::in_buffer(workspace, input_at, spec, rows)).transpose()?;
        if let Some((quantizer, staged)) = prepared.quantizer.as_ref().zip(staged.as_mut()) {
            quantizer.forward(stream, x.values(), staged, workspace)?;
        }
        if let (Some(gather), Some(columns), Some(staged)) = (&prepared.gather, &self.columns, &staged) {
            gather.launch(stream, x.values(), columns, &mut staged.values().clone())?;
        }
        prepared.gemm.launch(
            stream,
            staged.as_ref().unwrap_or(x),
            &self.weights,
            self.bias.as_ref(),
            out,
            partials.as_mut(),
        )
    }
}

/// No single launch sees both the workspace and all of the caller's tensors, so their overlap is checked here.
pub(crate) fn check_workspace<const N: usize>(workspace: &Buffer, needed: usize, tensors: [&Tensor; N]) -> Result<()> {
    if needed == 0 {
        return Ok(());
    }
    if workspace.len() < needed {
        return Err(invalid(format!("the workspace has {} bytes, and this call needs {needed}", workspace.len())));
    }
    if !workspace.address().is_multiple_of(16) {
        return Err(invalid("the workspace must start on a multiple of 16 bytes"));
    }
    let overlaps = |tensor: &Tensor| {
        let end = tensor.address() + ((tensor.rows() - 1) * tensor.row_stride_bytes() + tensor.row_bytes()) as u64;
        tensor.address() < workspace.address() + needed as u64 && workspace.address() < end
    };
    if tensors.into_iter().any(overlaps) {
        Err(invalid("the workspace overlaps the input or the output"))
    } else {
        Ok(())
    }
}
