//! A layer, an MLP or an MoE block of random weights at full size, with an input and the right answer, for stress and timing.

use std::fmt;

use bittile::tune::Expected;
use bittile::{Buffer, Device, DeviceInfo, Result, Stream, Tensor, Tiling};
use bittile_formats::{FusedLayer, Layer, MoeBlock, QuantizedMatrix, Residual, Scheme, reference};
use bittile_kernels::tuning::repeated_rows;
use bittile_kernels::{FusedLinear, Linear, LinearOptions, LinearPlan, Moe};
use serde::{Deserialize, Serialize};

use crate::choice::Choice;
use crate::verify::fused::{self, random_mlp};
use crate::verify::moe::{random_block, tolerance};
use crate::verify::{Accuracy, random_input};

/// The rows whose answer the f64 reference gives. A layer's input repeats them, so that every output is checked.
const REFERENCE_ROWS: usize = 7;
/// Of each element of a block's output. It allows for inner activations that round the other way.
const BLOCK_TOLERANCE: f32 = 0.12;

/// The most that a rehearsal takes of M, N and K, and of a block's tokens, experts and sides.
const REHEARSED_SHAPE: [usize; 3] = [72, 256, 1024];
const REHEARSED_BLOCK: [usize; 3] = [72, 4, 128];
/// Both products take more than one step of K, and so have a loop.
const REHEARSED_MLP: [usize; 3] = [16, 640, 640];

/// Whether launches run on the CPU, on the simulator or behind the test driver. Times then mean nothing, and full sizes
/// would take hours.
pub fn is_rehearsal(device: &Device) -> bool {
    device.is_simulated() || device.info().name.ends_with("(test driver)")
}

/// One call of a layer, an MLP or a block.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Subject {
    /// A preset's name, or a scheme spelled out.
    pub scheme: String,
    /// M, N and K. An MLP or a block has hidden size K, and inner size N.
    pub shape: [usize; 3],
    /// For a block, how many experts it has, and how many a token takes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub experts: Option<[usize; 2]>,
    /// Whether it is a fused MLP with a norm, whose input is also its residual.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub mlp: bool,
}

impl Subject {
    pub(crate) fn layer(scheme: &str, shape: [usize; 3]) -> Self {
        Self { scheme: scheme.into(), shape, experts: None, mlp: false }
    }

    pub(crate) fn mlp(scheme: &str, shape: [usize; 3]) -> Self {
        Self { mlp: true, ..Self::layer(scheme, shape) }
    }

    /// A block of Qwen3-30B-A3B's sizes.
    pub(crate) fn block(scheme: &str, tokens: usize) -> Self {
        Self { scheme: scheme.into(), shape: [tokens, 768, 2048], experts: Some([128, 8]), mlp: false }
    }

    /// Itself, or for a rehearsal a small one like it.
    pub(crate) fn sized_for(&self, device: &Device) -> Self {
        let mut sized = self.clone();
        if !is_rehearsal(device) {
            return sized;
        }
        let [tokens, experts, side] = REHEARSED_BLOCK;
        let most = match self.experts {
            Some(_) => [tokens, side, side],
            None if self.mlp => REHEARSED_MLP,
            None => REHEARSED_SHAPE,
        };
        sized.shape = std::array::from_fn(|axis| self.shape[axis].min(most[axis]));
        sized.experts = self.experts.map(|_| [experts, experts / 2]);
        sized
    }

    pub(crate) fn weights(&self) -> Result<Weights> {
        let scheme: Scheme = self.scheme.parse()?;
        let [_, n, k] = self.shape;
        Ok(match self.experts {
            Some([experts, top_k]) => Weights::Block(Box::new(random_block(scheme, [experts, k, n], top_k, 1)?)),
            None if self.mlp => Weights::Mlp(Box::new(random_mlp(scheme, [k, n], Residual::After)?)),
            None => Weights::Layer(Box::new(Layer::new(scheme, QuantizedMatrix::random(scheme.weights, n, k, 1)?)?)),
        })
    }

    /// How a layer runs on `gpu`. An MLP or a block has no such plan.
    pub(crate) fn plan(&self, gpu: &DeviceInfo) -> Result<Option<LinearPlan>> {
        let [_, n, k] = self.shape;
        let plan = || LinearPlan::for_shape(gpu, self.scheme.parse()?, [n, k], Default::default());
        (self.experts.is_none() && !self.mlp).then(plan).transpose()
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { scheme, shape: [m, n, k], experts, mlp } = self;
        match experts {
            Some([experts, _]) => write!(f, "{scheme} MoE {experts}x{n}x{k}, {m} tokens"),
            None if *mlp => write!(f, "{scheme} MLP {n}x{k}, {m} tokens"),
            None => write!(f, "{scheme} {m}x{n}x{k}"),
        }
    }
}

/// A subject's weights on the host.
pub(crate) enum Weights {
    Layer(Box<Layer>),
    Mlp(Box<FusedLayer>),
    Block(Box<MoeBlock>),
}

impl Weights {
    /// A random input of `rows` rows.
    pub fn input(&self, device: &Device, rows: usize, seed: u64) -> Result<Input> {
        let (layer, distinct_rows) = match self {
            Self::Layer(layer) => (&**layer, rows.min(REFERENCE_ROWS)),
            Self::Mlp(mlp) => (&mlp.layer, rows.min(REFERENCE_ROWS)),
            // Repeated tokens would all go to a few experts.
            Self::Block(block) => (&block.experts[0].gate, rows),
        };
        let Scheme { dtype, out, .. } = layer.scheme;
        let k = layer.weights.cols();
        let values = random_input(layer, distinct_rows, seed);
        let known = &values[..k * rows.min(REFERENCE_ROWS)];
        let (reference, out_cols) = match self {
            Self::Layer(layer) => (reference::linear(layer, known)?, layer.weights.rows()),
            Self::Mlp(mlp) => (reference::fused(mlp, known, &mut known.to_vec())?, k),
            Self::Block(block) => (reference::moe(block, known, &reference::route(&block.router, known)?)?, k),
        };
        let block_tolerance = match self {
            Self::Layer(_) => None,
            Self::Mlp(mlp) => Some(fused::tolerance(mlp)),
            Self::Block(block) => Some(tolerance(block)),
        };
        let x = repeated_rows(device, dtype, [rows, k], &values)?;
        Ok(Input {
            x,
            out: Tensor::new(device, out, [rows, out_cols])?,
            scheme: layer.scheme,
            reference,
            block_tolerance,
        })
    }

    /// Packs the weights on the device, and compiles what `input` needs. A block takes no options.
    pub fn load(&self, input: &Input, options: LinearOptions) -> Result<Loaded> {
        let device = input.x.device();
        Ok(match self {
            Self::Layer(layer) => {
                let linear = Linear::with_options(device, layer, options)?;
                linear.prepare_for(&input.x, &input.out)?;
                Loaded::Layer(Box::new(linear))
            }
            Self::Mlp(mlp) => {
                let linear = FusedLinear::with_options(device, mlp, options)?;
                linear.prepare_for(&input.x, Some(&input.x), &input.out)?;
                Loaded::Mlp(Box::new(linear))
            }
            Self::Block(block) => {
                let moe = Moe::new(device, block)?;
                moe.prepare_for(&input.x, None, &input.out)?;
                Loaded::Block(Box::new(moe))
            }
        })
    }

    /// `count` copies that will run in order. If `choice` prefetches, each does so for the one after it.
    pub fn load_copies(
        &self,
        input: &Input,
        options: LinearOptions,
        choice: Choice,
        count: usize,
    ) -> Result<Vec<Loaded>> {
        let (Self::Mlp(mlp), Choice::Hinted { evict_first, prefetch }) = (self, choice) else {
            return (0..count).map(|_| self.load(input, options)).collect();
        };
        let mut copies: Vec<FusedLinear> = Vec::new();
        for _ in 0..count {
            let next = FusedLinear::with_options(input.x.device(), mlp, options)?;
            next.prepare_hinted(input.x.rows(), evict_first, prefetch)?;
            if let Some(last) = copies.last_mut() {
                last.prefetch_next(next.weights())?;
            }
            copies.push(next);
        }
        Ok(copies.into_iter().map(|linear| Loaded::Mlp(Box::new(linear))).collect())
    }
}

/// An input on the device, room for its output, and the right answer.
pub(crate) struct Input {
    pub x: Tensor,
    pub out: Tensor,
    scheme: Scheme,
    /// The first rows of the right output.
    reference: Vec<f64>,
    /// For an MLP or a block, the relative L2 error that it may have.
    block_tolerance: Option<f64>,
}

impl Input {
    /// What is wrong with `out`, if anything.
    pub fn mismatch(&self, stream: &Stream) -> Result<Option<String>> {
        let expected = Expected::new(self.reference.iter().copied(), self.out.cols())?;
        match self.block_tolerance {
            Some(_) => expected.tolerance(BLOCK_TOLERANCE).mismatch(stream, &self.first_rows()?),
            None => expected.mismatch(stream, &self.out),
        }
    }

    /// How close the first rows of `out` are.
    pub fn accuracy(&self, stream: &Stream) -> Result<Accuracy> {
        let mut accuracy = Accuracy::of(&self.scheme, &self.first_rows()?.to_f32(stream)?, &self.reference);
        accuracy.tolerance = self.block_tolerance.unwrap_or(accuracy.tolerance);
        Ok(accuracy)
    }

    fn first_rows(&self) -> Result<Tensor> {
        self.out.slice_rows(0..self.reference.len() / self.out.cols())
    }
}

/// A subject's weights and kernels on the device.
pub(crate) enum Loaded {
    Layer(Box<Linear>),
    Mlp(Box<FusedLinear>),
    Block(Box<Moe>),
}

impl Loaded {
    pub fn workspace(&self, input: &Input) -> Result<Buffer> {
        let bytes = match self {
            Self::Layer(linear) => linear.workspace_bytes(input.x.rows()),
            Self::Mlp(mlp) => mlp.workspace_bytes(input.x.rows()),
            Self::Block(moe) => moe.workspace_bytes(input.x.rows()),
        };
        Buffer::new(input.x.device(), bytes)
    }

    /// The tiling of a layer's GEMM.
    pub fn tiling(&self, input: &Input) -> Option<Tiling> {
        match self {
            Self::Layer(linear) => linear.tiling(input.x.rows()),
            Self::Mlp(_) | Self::Block(_) => None,
        }
    }

    pub fn forward(&self, stream: &Stream, x: &Tensor, out: &Tensor, workspace: &Buffer) -> Result<()> {
        match self {
            Self::Layer(linear) => linear.forward(stream, x, &mut out.clone(), workspace),
            Self::Mlp(mlp) => mlp.forward(stream, x, Some(&mut x.clone()), &mut out.clone(), workspace),
            Self::Block(moe) => moe.forward(stream, x, &mut out.clone(), workspace),
        }
    }
}
