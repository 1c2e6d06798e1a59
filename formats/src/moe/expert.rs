//! The MLPs of a block.

use serde::{Deserialize, Serialize};

use crate::error::ensure;
use crate::{DType, HostTensor, Layer, QuantizedMatrix, Rank, Result, Split};

/// What joins the gate and up projections. An ungated expert has its up projection as `gate`, and 1 as `up`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Activation {
    /// `gate × sigmoid(gate) × up`.
    Silu,
    /// `gelu(gate) × up`, with the error function.
    Gelu,
    /// `gelu(gate) × up`, with the tanh approximation.
    GeluTanh,
    /// gpt-oss: with `a = min(gate, limit)` and `u = clamp(up, -limit, limit)`, `(u + 1) × a × sigmoid(alpha × a)`.
    ClampedSwiglu {
        /// 7 in gpt-oss.
        limit: f32,
        /// 1.702 in gpt-oss.
        alpha: f32,
    },
    /// `max(gate, 0)² × up`.
    Relu2,
    /// DeepSeek-V4: with `a = min(gate, limit)`, `a × sigmoid(a) × clamp(up, -limit, limit)`.
    ClampedSilu {
        /// 10 in DeepSeek-V4.
        limit: f32,
    },
}

impl Activation {
    pub(crate) fn validate(self, has_ungated_experts: bool) -> Result<()> {
        let (limit, alpha) = match self {
            Activation::ClampedSwiglu { limit, alpha } => (limit, alpha),
            Activation::ClampedSilu { limit } => (limit, 1.0),
            _ => return Ok(()),
        };
        ensure!(
            limit > 0.0 && alpha.is_finite(),
            "a clamped activation cannot have the limit {limit} and alpha {alpha}"
        );
        ensure!(!has_ungated_experts, "a clamped activation needs gated experts");
        Ok(())
    }
}

/// How a checkpoint stores the gate and up projections of an expert.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum GateUp {
    /// As two layers.
    Apart,
    /// As one `gate_up_proj`, with the gate's rows first.
    Stacked,
    /// As one `gate_up_proj`, whose even rows are the gate's.
    Interleaved,
    /// As an up projection alone: see [`Expert::ungated`].
    Ungated,
}

impl GateUp {
    /// The name of the one layer that holds the gate projection named `gate`.
    #[doc(hidden)]
    pub fn fused_name(gate: &str) -> String {
        format!("{}gate_up_proj", gate.strip_suffix("gate_proj").unwrap_or(gate))
    }
}

/// One MLP. Gate and up are always apart here, however the checkpoint stores them. Any of its layers may be
/// [unquantized](Layer::unquantized).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Expert {
    /// I × H.
    pub gate: Layer,
    /// I × H.
    pub up: Layer,
    /// H × I. Its bias is added before the routing weight.
    pub down: Layer,
    /// The form under which the weight checker knows `gate` and `up`.
    pub stored_as: GateUp,
}

impl Expert {
    /// An expert of layers whose shapes fit each other.
    pub fn new(gate: Layer, up: Layer, down: Layer) -> Result<Self> {
        let expert = Expert { gate, up, down, stored_as: GateUp::Apart };
        expert.validate(expert.gate.weights.cols())?;
        Ok(expert)
    }

    /// `down(activation(up x))`. Its `gate` is a copy of `up`, which nothing runs.
    pub fn ungated(up: Layer, down: Layer) -> Result<Self> {
        Ok(Expert { stored_as: GateUp::Ungated, ..Expert::new(up.clone(), up, down)? })
    }

    /// I, the width between the projections.
    pub fn inner(&self) -> usize {
        self.gate.weights.rows()
    }

    /// Whether it has a gate projection.
    pub fn is_gated(&self) -> bool {
        self.stored_as != GateUp::Ungated
    }

    /// The layers that run: the gate if there is one, up and down.
    pub fn layers(&self) -> impl Iterator<Item = &Layer> {
        [&self.gate, &self.up, &self.down].into_iter().skip(usize::from(!self.is_gated()))
    }

    /// Gate and up as one `gate_up_proj`, if that is how they are stored. It undoes what the reader did.
    #[doc(hidden)]
    pub fn stored_gate_up(&self) -> Result<Option<Layer>> {
        if matches!(self.stored_as, GateUp::Apart | GateUp::Ungated) {
            return Ok(None);
        }
        self.validate(self.gate.weights.cols())?;
        let mut both = Layer::fuse(&[self.gate.clone(), self.up.clone()])?;
        both.name = GateUp::fused_name(&self.gate.name);
        if self.stored_as == GateUp::Interleaved {
            let rows = || (0..self.inner()).flat_map(|row| [row, self.inner() + row]);
            let parts = rows().map(|row| both.weights.slice_rows(row..row + 1)).collect::<Result<Vec<_>>>()?;
            both.weights = QuantizedMatrix::fuse(&parts)?;
            both.bias = both.bias.map(|bias| rows().map(|row| bias[row]).collect());
        }
        Ok(Some(both))
    }

    pub(super) fn validate(&self, hidden: usize) -> Result<()> {
        let inner = self.inner();
        let roles =
            [("gate", &self.gate, inner, hidden), ("up", &self.up, inner, hidden), ("down", &self.down, hidden, inner)];
        for (role, layer, n, k) in roles {
            layer.validate()?;
            let (name, rows, cols) = (&layer.name, layer.weights.rows(), layer.weights.cols());
            ensure!((rows, cols) == (n, k), "the {role} projection {name} is {rows} x {cols}, not {n} x {k}");
        }
        Ok(())
    }

    /// One rank's share of the inner width. The ranks' outputs sum to the expert's.
    pub fn shard(&self, rank: Rank) -> Result<Expert> {
        let inner = self.down.shard_range(Split::K, rank)?;
        let (gate, up) = (self.gate.slice_rows(inner.clone())?, self.up.slice_rows(inner.clone())?);
        Ok(Expert { gate, up, down: self.down.slice_cols(inner)?, stored_as: self.stored_as })
    }
}

/// A gated MLP that is not quantized and has no biases. It runs with its weights rounded to the model's type.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PlainExpert {
    /// The module's name in its checkpoint.
    pub name: String,
    /// Gate and up, I × H, then down, H × I. Each is f32, f16 or bf16.
    pub weights: [HostTensor; 3],
}

impl PlainExpert {
    /// What checkpoints call the three.
    #[doc(hidden)]
    pub const PROJECTIONS: [&str; 3] = ["gate_proj", "up_proj", "down_proj"];

    /// An expert of gate, up and down weights whose shapes fit each other.
    pub fn new(name: impl Into<String>, weights: [HostTensor; 3]) -> Result<Self> {
        let expert = PlainExpert { name: name.into(), weights };
        expert.validate(expert.weights[0].shape().get(1).copied().unwrap_or(0))?;
        Ok(expert)
    }

    /// I, the width between the projections.
    pub fn inner(&self) -> usize {
        self.weights[0].shape().first().copied().unwrap_or(0)
    }

    pub(super) fn validate(&self, hidden: usize) -> Result<()> {
        let (name, inner) = (&self.name, self.inner());
        let shapes = [[inner, hidden], [inner, hidden], [hidden, inner]];
        for ((role, weight), [n, k]) in Self::PROJECTIONS.into_iter().zip(&self.weights).zip(shapes) {
            let is_float = matches!(weight.dtype(), DType::F32 | DType::F16 | DType::Bf16);
            let fits = is_float && weight.shape() == [n, k] && !weight.is_empty();
            ensure!(fits, "{name}.{role} is {weight:?}, not {n} x {k} of f32, f16 or bf16");
        }
        Ok(())
    }

    /// As [`Expert::shard`].
    pub fn shard(&self, rank: Rank) -> Result<Self> {
        self.validate(self.weights[2].shape().first().copied().unwrap_or(0))?;
        let (inner, own) = (self.inner(), rank.share(self.inner())?);
        // Each of `runs` runs has as many bytes for each inner column.
        let cut = |weight: &HostTensor, runs: usize, shape: [usize; 2]| {
            let unit = weight.bytes().len() / runs / inner;
            let kept = weight.bytes().chunks(unit * inner).flat_map(|run| &run[own.start * unit..own.end * unit]);
            HostTensor::new(weight.dtype(), &shape, kept.copied().collect())
        };
        let ([gate, up, down], hidden) = (&self.weights, self.weights[2].shape()[0]);
        let [gate, up] = [gate, up].map(|weight| cut(weight, 1, [own.len(), hidden]));
        Self::new(&self.name, [gate?, up?, cut(down, hidden, [hidden, own.len()])?])
    }
}
