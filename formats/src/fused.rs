//! Dense layers together with the steps around them, on the host.

use serde::{Deserialize, Serialize};

use crate::error::ensure;
use crate::{Activation, Error, Layer, Rank, Result, Split};

/// `x / sqrt(mean(x²) + epsilon) × weight` for each row, in f32 and rounded once. For Gemma, give `1 + w` as the weight.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct RmsNorm {
    /// Its module's name, for the weight checker. If empty, it is `<first projection>.norm`.
    pub name: String,
    /// One value for each column.
    pub weight: Vec<f32>,
    /// What is added to the mean square.
    pub epsilon: f32,
}

impl RmsNorm {
    /// The most columns that a norm takes.
    pub const MAX_COLS: usize = 32768;

    /// The norm with that weight and epsilon.
    pub fn new(weight: Vec<f32>, epsilon: f32) -> Self {
        Self { name: String::new(), weight, epsilon }
    }

    /// Refuses a norm that cannot serve rows of `cols` values.
    #[doc(hidden)]
    pub fn validate(&self, cols: usize) -> Result<()> {
        let Self { weight, epsilon, .. } = self;
        ensure!(weight.len() == cols, "the norm's weight has {} values for {cols} inputs", weight.len());
        ensure!(cols <= Self::MAX_COLS, "a norm of {cols} columns is past the limit of {}", Self::MAX_COLS);
        ensure!(epsilon.is_finite() && *epsilon >= 0.0, "the norm's epsilon is {epsilon}, not a number from 0 on");
        Ok(())
    }
}

/// Where a [`FusedLayer`] meets the residual.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Residual {
    /// Nowhere.
    #[default]
    None,
    /// The input is added to the residual, in place, and the norm reads the sum.
    Before,
    /// The residual is added to the output.
    After,
    /// Both: the output gets the new residual.
    Around,
}

impl Residual {
    /// Whether the input is added to the residual.
    pub fn is_before(self) -> bool {
        matches!(self, Self::Before | Self::Around)
    }

    /// Whether the residual is added to the output.
    pub fn is_after(self) -> bool {
        matches!(self, Self::After | Self::Around)
    }
}

/// The up projection that makes a layer a gate, and the activation that joins the two.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Gating {
    /// It has the gate's shape.
    pub up: Layer,
    /// The activation.
    pub activation: Activation,
}

/// A layer, a gated layer or an MLP, with its norm and residual. Cloning is cheap.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct FusedLayer {
    /// What the input passes first.
    pub norm: Option<RmsNorm>,
    /// The first projection: the only one, or the gate.
    pub layer: Layer,
    /// Set if `layer` is a gate.
    pub gating: Option<Gating>,
    /// The projection of a gated layer's result.
    pub down: Option<Layer>,
    /// Where the residual is added.
    pub residual: Residual,
}

impl FusedLayer {
    /// `layer` alone.
    pub fn new(layer: Layer) -> Result<Self> {
        Self { norm: None, layer, gating: None, down: None, residual: Residual::None }.validated()
    }

    /// `activation(gate(x), up(x))`.
    pub fn gated(gate: Layer, up: Layer, activation: Activation) -> Result<Self> {
        Self { gating: Some(Gating { up, activation }), ..Self::new(gate)? }.validated()
    }

    /// `down(activation(gate(x), up(x)))`.
    pub fn mlp(gate: Layer, up: Layer, down: Layer, activation: Activation) -> Result<Self> {
        Self { down: Some(down), ..Self::gated(gate, up, activation)? }.validated()
    }

    /// With a norm before the first projection.
    pub fn with_norm(self, norm: RmsNorm) -> Result<Self> {
        Self { norm: Some(norm), ..self }.validated()
    }

    /// With a residual. One that comes before needs a norm.
    pub fn with_residual(self, residual: Residual) -> Result<Self> {
        Self { residual, ..self }.validated()
    }

    /// The first projection, then up and down where there are such.
    pub fn layers(&self) -> impl Iterator<Item = &Layer> {
        [Some(&self.layer), self.gating.as_ref().map(|gating| &gating.up), self.down.as_ref()].into_iter().flatten()
    }

    /// The projection whose rows are the outputs, and whose scheme gives their type.
    pub fn last(&self) -> &Layer {
        self.down.as_ref().unwrap_or(&self.layer)
    }

    /// What the weight checker calls the norm.
    #[doc(hidden)]
    pub fn norm_name(&self) -> String {
        let own = self.norm.as_ref().map(|norm| norm.name.clone()).filter(|name| !name.is_empty());
        own.unwrap_or_else(|| format!("{}.norm", self.layer.name))
    }

    /// The widths of the output and of the input.
    pub fn shape(&self) -> [usize; 2] {
        [self.last().weights.rows(), self.layer.weights.cols()]
    }

    fn validated(self) -> Result<Self> {
        self.validate().map(|()| self)
    }

    /// Refuses parts that do not go together.
    pub fn validate(&self) -> Result<()> {
        let shape = |layer: &Layer| [layer.weights.rows(), layer.weights.cols()];
        let ([outputs, _], [inner, k]) = (self.shape(), shape(&self.layer));
        for layer in self.layers() {
            layer.validate()?;
            let (own, first) = (layer.scheme.dtype, self.layer.scheme.dtype);
            ensure!(own == first, "the layers' model types differ: {first} and {own}");
        }
        if let Some(Gating { up, activation }) = &self.gating {
            activation.validate(false)?;
            let [rows, cols] = shape(up);
            ensure!([rows, cols] == [inner, k], "the gate is {inner} x {k}, but the up projection {rows} x {cols}");
            if self.layer.input_factors != up.input_factors || self.layer.input_rotation != up.input_rotation {
                let what = "a gate and an up projection whose inputs have different factors or rotations";
                return Err(Error::Unsupported(what.into()).in_layer(&up.name));
            }
            if let Some(layer) = [&self.layer, up].into_iter().find(|layer| layer.output_rotation.is_some()) {
                let what = "a rotation between a projection and the activation (run gate and up as `Linear` layers)";
                return Err(Error::Unsupported(what.into()).in_layer(&layer.name));
            }
        }
        if let Some(cols) = self.down.as_ref().map(|down| down.weights.cols()) {
            ensure!(self.gating.is_some(), "a down projection needs a gated layer before it");
            ensure!(cols == inner, "the gate has {inner} outputs, but the down projection takes {cols}");
        }
        self.norm.iter().try_for_each(|norm| norm.validate(k))?;
        ensure!(self.norm.is_some() || !self.residual.is_before(), "a residual before the layer needs a norm");
        let fits = self.residual != Residual::Around || outputs == k;
        ensure!(fits, "one residual cannot meet both {k} inputs and {outputs} outputs");
        Ok(())
    }

    /// One rank's part, with the [`last`](Self::last) projection cut along `split`. An MLP's usual cut is along K:
    /// every rank takes the whole input and a share of the inner width, and their outputs are summed.
    ///
    /// Along K, only rank 0 adds the residual to its output. Along N, each rank takes its own columns of it.
    pub fn shard(&self, split: Split, rank: Rank) -> Result<Self> {
        self.validate()?;
        let (range, mut shard) = (self.last().shard_range(split, rank)?, self.clone());
        let (last, is_mlp) = (self.last().shard(split, rank)?, self.down.is_some());
        if split == Split::K && !is_mlp {
            ensure!(
                self.norm.is_none() && self.gating.is_none(),
                "a norm or a gate needs all of K, so it cannot be cut"
            );
        }
        if let Some(gating) = shard.gating.as_mut().filter(|_| is_mlp == (split == Split::K)) {
            gating.up = gating.up.slice_rows(range.clone())?;
            shard.layer = self.layer.slice_rows(range)?;
        }
        *shard.down.as_mut().unwrap_or(&mut shard.layer) = last;
        if split == Split::K && rank.index > 0 {
            shard.residual = if self.residual.is_before() { Residual::Before } else { Residual::None };
        }
        shard.validated()
    }
}
