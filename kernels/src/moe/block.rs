//! One MoE block on a device. Loading packs, preparing compiles, and running only launches.

use std::ops::RangeInclusive;

use bittile::{Buffer, Device, DeviceWeights, Result, Stream, Tensor};
use bittile_formats::{DType, GateUp, HostTensor, MoeBlock, Routing, in_pool};
use rayon::prelude::*;

use super::launch::{BlockKernels, Launcher};
use super::plain::{self, PlainTensor};
use super::plan::BlockCall;
use super::pools::member;
use super::projection::{Held, HeldPlan};
use super::router::DeviceRouter;
use super::{MAX_TOKENS, MoeOptions, MoePlan, check_ids, check_weights, tokens};
use crate::call::{PreparedCalls, check_output, check_workspace, serves};
use crate::weights::{Adjust, Allocator};
use crate::{Storage, invalid};

/// The experts and weights of each token, on a device.
#[derive(Clone, Debug)]
pub struct DeviceRouting {
    /// M x k of i32: the router's index of each expert. One that is out of range, such as -1, adds nothing.
    pub ids: Tensor,
    /// M x k of f32: the factor on each expert's output.
    pub weights: Tensor,
}

impl DeviceRouting {
    /// Room for a routing, with undefined contents.
    pub fn new(device: &Device, tokens: usize, top_k: usize) -> Result<Self> {
        let [ids, weights] = [DType::I32, DType::F32].map(|dtype| Tensor::new(device, dtype, [tokens, top_k]));
        Ok(Self { ids: ids?, weights: weights? })
    }

    /// A copy of `routing`.
    pub fn from_host(device: &Device, routing: &Routing) -> Result<Self> {
        let shape = [routing.ids.len().checked_div(routing.top_k).unwrap_or(0), routing.top_k];
        Ok(Self {
            ids: Tensor::from_host(device, &HostTensor::from_i32(&shape, &routing.ids)?)?,
            weights: Tensor::from_f32(device, DType::F32, shape, &routing.weights)?,
        })
    }

    /// Reads it, after the stream's earlier work.
    pub fn to_host(&self, stream: &Stream) -> Result<Routing> {
        let (ids, weights) = (self.ids.to_host(stream)?.to_i32()?, self.weights.to_f32(stream)?);
        Ok(Routing { top_k: self.ids.cols(), ids, weights })
    }
}

/// A router, its experts and the weighted sum of their outputs, on one device.
///
/// ```
/// # use bittile_kernels::Moe;
/// # use bittile_tools::verify::moe::random_block;
/// # use bittile_runtime::{Buffer, DType, Device, Stream, Tensor};
/// let device = Device::open("sim:a100")?;
/// let block = random_block("W4A16".parse()?, [8, 128, 128], 2, 0)?; // Or `Checkpoint::moe`.
///
/// let moe = Moe::new(&device, &block)?;
/// moe.prepare(3..=4)?;
/// let workspace = Buffer::new(&device, moe.workspace_bytes(4))?;
///
/// let stream = Stream::new(&device)?;
/// let x = Tensor::zeros(&device, DType::F16, [3, 128])?;
/// let mut y = Tensor::new(&device, DType::F16, [3, 128])?;
/// moe.forward(&stream, &x, &mut y, &workspace)?;
/// assert_eq!(y.to_f32(&stream)?, [0.0; 3 * 128]);
/// # Ok::<(), bittile_runtime::Error>(())
/// ```
#[derive(Debug)]
pub struct Moe {
    pub(super) name: String,
    pub(super) device: Device,
    pub(super) plan: MoePlan,
    pub(super) router: Option<DeviceRouter>,
    pub(super) map: Option<Tensor>,
    /// As the plan lists them.
    pub(super) stacks: Vec<Held>,
    /// The weight of the experts' norm, and the shared expert's gate.
    pub(super) vectors: [Option<PlainTensor>; 2],
    /// Gate, up and down of a shared expert that is not quantized, or nothing.
    pub(super) plain: Vec<PlainTensor>,
    /// How the checkpoint stores the expert at each position.
    pub(super) stored_as: Vec<GateUp>,
    pub(super) prepared: PreparedCalls<BlockCall, BlockKernels>,
}

impl Moe {
    /// Plans `block` for `device`, and packs its weights there. It compiles nothing.
    pub fn new(device: &Device, block: &MoeBlock) -> Result<Self> {
        Self::with_options(device, block, MoeOptions::default())
    }

    /// As [`Moe::new`], with options.
    pub fn with_options(device: &Device, block: &MoeBlock, options: MoeOptions) -> Result<Self> {
        Self::in_storage(device, block, options, Storage::Owned)
    }

    /// As [`Moe::with_options`], with the quantized experts in memory that may be the caller's.
    #[doc(hidden)]
    pub fn in_storage(device: &Device, block: &MoeBlock, options: MoeOptions, storage: Storage) -> Result<Self> {
        Self::adjusted(device, block, options, storage, &mut |_, _| Ok(()))
    }

    pub(crate) fn adjusted(
        device: &Device,
        block: &MoeBlock,
        options: MoeOptions,
        storage: Storage,
        adjust: Adjust,
    ) -> Result<Self> {
        let (mut plan, contents) = MoePlan::with_contents(device.info(), block, options)?;
        let packed = plan.held.stacks.iter_mut().filter_map(HeldPlan::packed_mut);
        adjust(packed.collect(), plan.held.pools.iter_mut().map(|pool| &mut pool.apart).collect())?;
        let mut allocator = Allocator::new(device, storage);
        let held = plan.held.stacks.iter().zip(&contents);
        let stacks = held.map(|(&plan, contents)| Held::new(&mut allocator, plan, contents)).collect::<Result<_>>()?;
        let map = || Tensor::from_host(device, &HostTensor::from_i32(&[1, plan.experts()], &plan.map)?);
        let plain = block.plain_shared.as_ref().map(|expert| plain::upload(device, expert, plan.dtype()));
        Ok(Self {
            plain: plain.transpose()?.unwrap_or_default(),
            name: block.name.clone(),
            device: device.clone(),
            vectors: tokens::upload(device, block)?,
            router: plan.router.map(|router| DeviceRouter::new(device, router, &block.router)).transpose()?,
            map: plan.is_mapped().then(map).transpose()?,
            stored_as: plan.held.members.iter().map(|&index| member(block, index).stored_as).collect(),
            prepared: PreparedCalls::new(),
            stacks,
            plan,
        })
    }

    /// The block's name in its checkpoint.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The device that holds it.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// How it runs.
    pub fn plan(&self) -> &MoePlan {
        &self.plan
    }

    /// The packed weights: gate, up and down of each run of experts that share a scheme and a shape.
    pub fn weights(&self) -> impl Iterator<Item = &DeviceWeights> {
        self.stacks.iter().filter_map(Held::packed).map(|stack| &stack.weights)
    }

    /// Compiles, on all cores, what contiguous tensors of these numbers of tokens need, with the router's top-k.
    pub fn prepare(&self, rows: RangeInclusive<usize>) -> Result<()> {
        let compile = |&tokens: &usize| self.compile(Some(self.plan.dense_call(tokens)));
        in_pool(|| self.plan.rules.steps_for(&rows).par_iter().try_for_each(compile))
    }

    /// Compiles what views like these need: their number of tokens, their alignment, the width of `routing` and the
    /// type of `out`.
    pub fn prepare_for(&self, x: &Tensor, routing: Option<&DeviceRouting>, out: &Tensor) -> Result<()> {
        self.compile(self.call(x, routing, out)?)
    }

    /// The workspace that every call prepared so far needs, with up to `rows` tokens.
    pub fn workspace_bytes(&self, rows: usize) -> usize {
        self.prepared.most(|call, kernels| {
            let (first, last) = self.plan.rules.served(call.tokens).into_inner();
            if rows < first { 0 } else { kernels.regions(self, rows.min(last).min(MAX_TOKENS)).bytes }
        })
    }

    /// Queues the block on `stream`. It does not allocate, compile, wait or read anything back, so one captured graph
    /// serves every routing.
    ///
    /// `x` is M x H in the model's type, and `out` is M x H; every element of it is written. What `workspace` held
    /// before does not matter, but calls that may run at the same time each need their own.
    pub fn forward(&self, stream: &Stream, x: &Tensor, out: &mut Tensor, workspace: &Buffer) -> Result<()> {
        self.launch(stream, x, None, out, workspace, |launcher| {
            let routing = launcher.own_routing()?;
            launcher.route(&routing, true)?;
            launcher.experts(&routing, true, out)
        })
    }

    /// As [`forward`](Self::forward), with `routing` in place of the router's. Its weights are used as they are.
    ///
    /// An id that is out of range, or that another rank holds, adds nothing, whatever its weight.
    pub fn forward_routed(
        &self,
        stream: &Stream,
        x: &Tensor,
        routing: &DeviceRouting,
        out: &mut Tensor,
        workspace: &Buffer,
    ) -> Result<()> {
        self.launch(stream, x, Some(routing), out, workspace, |launcher| launcher.experts(routing, false, out))
    }

    /// Queues the router alone, which writes to `routing` what [`forward`](Self::forward) would use, best expert first.
    pub fn route(&self, stream: &Stream, x: &Tensor, routing: &mut DeviceRouting, workspace: &Buffer) -> Result<()> {
        if routing.ids.cols() != self.plan.top_k() {
            let (top_k, room) = (self.plan.top_k(), routing.ids.cols());
            return Err(invalid(format!("the router chooses {top_k} experts, but the routing has room for {room}")));
        }
        let Some(call) = self.call(x, Some(routing), x)? else { return Ok(()) };
        let suits = |own: &BlockCall| (own.tokens, own.top_k) == (call.tokens, call.top_k) && serves(own.x, call.x);
        self.prepared.launch_any(call, suits, |kernels| {
            self.start(stream, kernels, [x, x, &routing.ids, &routing.weights], workspace)?.route(routing, false)
        })
    }

    /// Prepares, allocates, runs and waits, for when those costs do not matter. Gives the output and the routing,
    /// which is the router's unless there is a `routing`.
    pub fn run(&self, stream: &Stream, x: &Tensor, routing: Option<&DeviceRouting>) -> Result<(Tensor, DeviceRouting)> {
        let (device, tokens) = (self.device(), x.rows());
        let out = Tensor::new(device, self.plan.out(), [tokens, self.plan.hidden()])?;
        self.prepare_for(x, routing, &out)?;
        let used = routing.map_or_else(|| DeviceRouting::new(device, tokens, self.plan.top_k()), |r| Ok(r.clone()))?;
        let workspace = Buffer::new(device, self.workspace_bytes(tokens))?;
        self.launch(stream, x, Some(&used), &out, &workspace, |launcher| {
            if routing.is_none() {
                launcher.route(&used, true)?;
            }
            launcher.experts(&used, routing.is_none(), &out)
        })?;
        stream.synchronize()?;
        Ok((out, used))
    }

    fn compile(&self, call: Option<BlockCall>) -> Result<()> {
        self.prepared.prepare(call, |call| self.build(call, self.plan.searches(&call)))
    }

    /// The call that these arguments make, or `None` if they have no rows.
    fn call(&self, x: &Tensor, routing: Option<&DeviceRouting>, out: &Tensor) -> Result<Option<BlockCall>> {
        let tokens = x.rows();
        let (hidden, dtype) = (self.plan.hidden(), self.plan.dtype());
        if x.cols() != hidden {
            return Err(invalid(format!("the input has {} columns, but the block takes {hidden}", x.cols())));
        }
        if x.dtype() != dtype {
            return Err(invalid(format!("the input is {}, but the model's type is {dtype}", x.dtype())));
        }
        check_output(out, x.shape())?;
        if tokens > MAX_TOKENS {
            return Err(invalid(format!("a call takes at most {MAX_TOKENS} tokens, not {tokens}")));
        }
        if let Some(DeviceRouting { ids, weights }) = routing {
            check_ids(ids)?;
            check_weights(weights, ids)?;
            if ids.rows() != tokens {
                return Err(invalid(format!("the routing has {} rows, but the input has {tokens}", ids.rows())));
            }
        }
        let top_k = routing.map_or(self.plan.top_k(), |routing| routing.ids.cols());
        let call = BlockCall { tokens: self.plan.rules.typical(tokens), top_k, x: x.spec()?, out: out.spec()? };
        Ok((tokens > 0).then_some(call))
    }

    fn launch(
        &self,
        stream: &Stream,
        x: &Tensor,
        routing: Option<&DeviceRouting>,
        out: &Tensor,
        workspace: &Buffer,
        body: impl FnOnce(Launcher) -> Result<()>,
    ) -> Result<()> {
        let Some(call) = self.call(x, routing, out)? else { return Ok(()) };
        let [ids, weights] = routing.map_or([x, x], |routing| [&routing.ids, &routing.weights]);
        self.prepared.launch(call, |kernels| body(self.start(stream, kernels, [x, out, ids, weights], workspace)?))
    }

    /// Lays out the workspace of a call. `tensors` are the caller's, the input first.
    pub(super) fn start<'a>(
        &'a self,
        stream: &'a Stream,
        kernels: &'a BlockKernels,
        tensors: [&'a Tensor; 4],
        workspace: &'a Buffer,
    ) -> Result<Launcher<'a>> {
        let regions = kernels.regions(self, tensors[0].rows());
        check_workspace(workspace, regions.bytes, tensors)?;
        Ok(Launcher { moe: self, kernels, stream, x: tensors[0], workspace, regions })
    }
}
