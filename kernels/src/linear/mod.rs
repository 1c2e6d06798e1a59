//! One quantized linear layer on a device. Loading packs, preparing compiles, and running only launches.

mod backward;
mod fused;
mod plan;
mod reload;
mod tuning;

use std::ops::RangeInclusive;

use backward::BuiltBackward;
use bittile::tune::Helpers;
use bittile::{Buffer, Device, DeviceWeights, QuantizedTensor, Result, Stream, Tensor, Tiling};
use bittile_formats::{Layer, in_pool};
pub use fused::{FusedLinear, FusedPlan, FusedTuning};
use plan::DenseCall;
pub use plan::{LinearOptions, LinearPlan};
use rayon::prelude::*;
pub use tuning::LinearTuning;

use crate::call::arena::Arena;
use crate::call::{PreparedCalls, check_workspace};
use crate::product::{BuiltProduct, Extent, Operands, ProductSearch};
use crate::weights::{Adjust, Allocator, Mover, Stack};
use crate::{RowRange, Storage};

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
    plan: LinearPlan,
    pub(crate) stack: Stack,
    prepared: PreparedCalls<DenseCall, BuiltProduct>,
    backwards: PreparedCalls<DenseCall, BuiltBackward>,
}

impl Linear {
    /// Plans `layer` for `device`, and packs its weights there. It compiles nothing.
    pub fn new(device: &Device, layer: &Layer) -> Result<Self> {
        Self::with_options(device, layer, LinearOptions::default())
    }

    /// As [`Linear::new`], with options.
    pub fn with_options(device: &Device, layer: &Layer, options: LinearOptions) -> Result<Self> {
        Self::in_storage(device, layer, options, Storage::Owned)
    }

    /// As [`Linear::with_options`], in memory that may be the caller's.
    #[doc(hidden)]
    pub fn in_storage(device: &Device, layer: &Layer, options: LinearOptions, storage: Storage) -> Result<Self> {
        Self::adjusted(device, layer, options, storage, &mut |_, _| Ok(()))
    }

    pub(crate) fn adjusted(
        device: &Device,
        layer: &Layer,
        options: LinearOptions,
        storage: Storage,
        adjust: Adjust,
    ) -> Result<Self> {
        let (mut plan, arranged) = LinearPlan::of_layer(device.info(), layer, options)?;
        adjust(vec![&mut plan.stack], Vec::new())?;
        Ok(Self {
            plan,
            stack: Stack::new(&mut Allocator::new(device, storage), plan.stack, &[layer], &[arranged])?,
            prepared: PreparedCalls::new(),
            backwards: PreparedCalls::new(),
        })
    }

    pub(crate) fn moved(&self, mover: &mut Mover) -> Result<Self> {
        Ok(Self {
            plan: self.plan,
            stack: self.stack.moved(mover, "")?,
            prepared: self.prepared.shared(),
            backwards: self.backwards.shared(),
        })
    }

    /// The layer's name in its checkpoint.
    pub fn name(&self) -> &str {
        &self.stack.names[0]
    }

    /// The device that holds it.
    pub fn device(&self) -> &Device {
        self.stack.device()
    }

    /// How it runs.
    pub fn plan(&self) -> &LinearPlan {
        &self.plan
    }

    /// Its packed weights, for a kernel of your own. See [`LinearPlan::gathers_columns`]; the layer's rotations are
    /// not in them.
    pub fn weights(&self) -> &DeviceWeights {
        &self.stack.weights
    }

    /// Compiles, on all cores, what contiguous tensors of these numbers of rows need, with output in the scheme's type.
    pub fn prepare(&self, rows: RangeInclusive<usize>) -> Result<()> {
        let wanted = |range: &RowRange| range.rows().start() <= rows.end() && range.rows().end() >= rows.start();
        let ranges: Vec<RowRange> = RowRange::all().filter(wanted).collect();
        in_pool(|| ranges.into_par_iter().try_for_each(|range| self.compile(Some(self.plan.dense_call(range)))))
    }

    /// Compiles what views like these need: their range of M, their alignment, and the type of `out`.
    pub fn prepare_for(&self, x: &Tensor, out: &Tensor) -> Result<()> {
        self.compile(self.plan.call(&x.into(), false, out)?)
    }

    /// As [`prepare_for`](Self::prepare_for), for [`forward_quantized`](Self::forward_quantized).
    pub fn prepare_quantized(&self, x: &QuantizedTensor, out: &Tensor) -> Result<()> {
        self.compile(self.plan.call(x, true, out)?)
    }

    /// The workspace that every call prepared so far needs, with up to `rows` rows. It may be 0.
    pub fn workspace_bytes(&self, rows: usize) -> usize {
        self.prepared.most(|call, product| {
            let range = call.rows.coarse().rows();
            if rows < *range.start() { 0 } else { workspace_bytes(product, rows.min(*range.end())) }
        })
    }

    /// The tiling of a GEMM that is prepared for `rows` rows.
    pub fn tiling(&self, rows: usize) -> Option<Tiling> {
        let (all, rows) = (self.prepared.all(), RowRange::of(rows));
        let near = all.iter().filter_map(|(call, product)| Some((call.distance_from(rows)?, product.tiling())));
        near.min_by_key(|&(distance, _)| distance).map(|(_, tiling)| tiling)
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

    fn compile(&self, call: Option<DenseCall>) -> Result<()> {
        self.prepared.prepare(call, |call| self.build(&self.plan.search(call)))
    }

    fn build(&self, search: &ProductSearch) -> Result<BuiltProduct> {
        search.build(self.device(), &Helpers::new(self.device(), [search])?)
    }

    fn launch(
        &self,
        stream: &Stream,
        x: &QuantizedTensor,
        quantized: bool,
        out: &Tensor,
        workspace: &Buffer,
    ) -> Result<()> {
        let Some(call) = self.plan.call(x, quantized, out)? else { return Ok(()) };
        let call =
            call.nearest(&self.prepared.all(), |product| workspace_bytes(product, out.rows()) <= workspace.len());
        self.prepared.launch(call, |product| self.launch_product(stream, product, x, out, workspace))
    }

    fn launch_product(
        &self,
        stream: &Stream,
        product: &BuiltProduct,
        x: &QuantizedTensor,
        out: &Tensor,
        workspace: &Buffer,
    ) -> Result<()> {
        check_workspace(workspace, workspace_bytes(product, out.rows()), [x.values(), out])?;
        product.launch(stream, &Operands::new(std::slice::from_ref(&self.stack), x, out), workspace, Arena::default())
    }
}

fn workspace_bytes(product: &BuiltProduct, rows: usize) -> usize {
    let mut arena = Arena::default();
    product.reserve(&mut arena, Extent { inputs: rows, slots: rows, tiles: None });
    arena.end
}
