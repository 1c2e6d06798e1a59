//! One quantized linear layer on the host, and how it is fused with others or cut for tensor parallelism.

use std::fmt;
use std::ops::Range;

use crate::error::ensure;
use crate::{DType, Error, InputGranularity, QuantizedMatrix, Result, Rotation, Scheme, StaticInput};

/// A linear layer, `y = quantize(x) · Wᵀ + bias`. Cloning is cheap.
///
/// Where it has them, `x` is first multiplied by its factors and then rotated, and `y` is rotated last.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Layer {
    /// The module's name in its checkpoint; empty for a layer built in memory.
    pub name: String,
    /// The arithmetic. `scheme.weights` is the scheme of `weights`.
    pub scheme: Scheme,
    /// The N × K weight.
    pub weights: QuantizedMatrix,
    /// N values, if there is a bias.
    pub bias: Option<Vec<f32>>,
    /// The stored scales of the input.
    pub input: StaticInput,
    /// K values that multiply the input's columns, as AWQ's `pre_quant_scale` does.
    pub input_factors: Option<Vec<f32>>,
    /// What rotates the input before it is quantized. Its size divides K.
    pub input_rotation: Option<Rotation>,
    /// What rotates the output, bias included. Its size divides N.
    pub output_rotation: Option<Rotation>,
}

/// The axis along which a layer is cut.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Split {
    /// Each rank computes some outputs, which are concatenated.
    N,
    /// Each rank takes some inputs, and the results are summed.
    K,
}

impl fmt::Display for Split {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(if *self == Split::N { "N" } else { "K" })
    }
}

/// One of the ranks that share a layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Rank {
    /// Which one, from 0.
    pub index: usize,
    /// How many there are.
    pub count: usize,
}

impl Rank {
    /// This rank's share of `extent` items. Shares are consecutive, and differ in length by at most one.
    pub fn share(self, extent: usize) -> Result<Range<usize>> {
        let Rank { index, count } = self;
        ensure!(index < count, "there is no rank {index} among {count}");
        ensure!(count <= extent, "{extent} cannot be cut into {count} shares; 1 to {extent} ranks work");
        let start = |index: usize| index * (extent / count) + index.min(extent % count);
        Ok(start(index)..start(index + 1))
    }
}

impl Layer {
    /// What the weight checker calls the factors, and the rotations of the input and the output.
    #[doc(hidden)]
    pub const FACTORS: &str = "pre_quant_scale";
    #[doc(hidden)]
    pub const ROTATIONS: [&str; 2] = ["input_rotation", "output_rotation"];

    /// A layer with no name and no bias, whose static input scales are 1.
    pub fn new(scheme: Scheme, weights: QuantizedMatrix) -> Result<Self> {
        let layer = Self::unchecked(scheme, weights);
        layer.validate()?;
        Ok(layer)
    }

    pub(crate) fn unchecked(scheme: Scheme, weights: QuantizedMatrix) -> Self {
        Layer {
            name: String::new(),
            scheme,
            weights,
            bias: None,
            input: StaticInput::default(),
            input_factors: None,
            input_rotation: None,
            output_rotation: None,
        }
    }

    /// The layer with rotations of its input and its output.
    pub fn with_rotations(self, input: Option<Rotation>, output: Option<Rotation>) -> Result<Self> {
        let layer = Layer { input_rotation: input, output_rotation: output, ..self };
        layer.validate()?;
        Ok(layer)
    }

    /// The rotations that it has, each with its name.
    #[doc(hidden)]
    pub fn rotations(&self) -> impl Iterator<Item = (&'static str, &Rotation)> {
        let both = Self::ROTATIONS.into_iter().zip([&self.input_rotation, &self.output_rotation]);
        both.filter_map(|(name, rotation)| Some((name, rotation.as_ref()?)))
    }

    /// Refuses a layer that has factors or rotations, for a `user` that would drop them.
    #[doc(hidden)]
    pub fn expect_untransformed(&self, user: &str) -> Result<()> {
        match self.first_transform() {
            Some(what) => Err(Error::Unsupported(format!("its {what} in {user}")).in_layer(&self.name)),
            None => Ok(()),
        }
    }

    /// Warns one who takes the weight by itself, if the layer has factors or rotations. Says whether it has.
    #[doc(hidden)]
    pub fn warn_of_transforms(&self) -> bool {
        let what = self.first_transform();
        what.inspect(|what| log::warn!("the weight of {:?} is right only together with its {what}", self.name))
            .is_some()
    }

    fn first_transform(&self) -> Option<&'static str> {
        self.rotations().map(|(name, _)| name).chain(self.input_factors.as_ref().map(|_| Self::FACTORS)).next()
    }

    /// Refuses to keep only `range` of the side that `split` cuts, if that is not whole blocks of its rotation.
    fn expect_whole_blocks(&self, split: Split, range: &Range<usize>, step: usize) -> Result<()> {
        let (side, rotation) =
            if split == Split::N { ("output", &self.output_rotation) } else { ("input", &self.input_rotation) };
        let Some(size) = rotation.as_ref().map(Rotation::size) else { return Ok(()) };
        if step == 1 && range.start.is_multiple_of(size) && range.end.is_multiple_of(size) {
            return Ok(());
        }
        let message = format!("{range:?} along {split} would cut a block of {size} of the rotation of its {side}");
        Err(Error::Invalid(message).in_layer(&self.name))
    }

    /// The layer with a bias of N values.
    pub fn with_bias(self, bias: Vec<f32>) -> Result<Self> {
        let layer = Layer { bias: Some(bias), ..self };
        layer.validate()?;
        Ok(layer)
    }

    /// The layer with stored input scales.
    pub fn with_input(self, input: StaticInput) -> Result<Self> {
        let layer = Layer { input, ..self };
        layer.validate()?;
        Ok(layer)
    }

    /// The layer with another model type and output type. Weights and scales keep their values.
    pub fn with_types(self, dtype: DType, out: DType) -> Result<Self> {
        let layer = Layer { scheme: Scheme { dtype, out, ..self.scheme }, ..self };
        layer.validate()?;
        Ok(layer)
    }

    /// Refuses a layer whose fields do not go together.
    pub fn validate(&self) -> Result<()> {
        self.scheme.validate()?;
        let (scheme, rows) = (self.weights.scheme(), self.weights.rows());
        ensure!(scheme == self.scheme.weights, "the weights are {scheme}, but the scheme says {}", self.scheme.weights);
        if let Some(bias) = &self.bias {
            ensure!(bias.len() == rows, "the bias has {} values for {rows} outputs", bias.len());
        }
        let cols = self.weights.cols();
        if let Some(factors) = &self.input_factors {
            ensure!(factors.len() == cols, "the input has {} factors for {cols} columns", factors.len());
            ensure!(factors.iter().all(|factor| factor.is_finite()), "a factor of the input is not finite");
        }
        for (rotation, width) in [(&self.input_rotation, cols), (&self.output_rotation, rows)] {
            let size = rotation.as_ref().map_or(1, Rotation::size);
            ensure!(width.is_multiple_of(size), "a rotation in blocks of {size} does not fit {width} columns");
        }
        self.scheme.input.iter().try_for_each(|input| self.input.validate(input))
    }

    /// The outputs in `rows`.
    pub fn slice_rows(&self, rows: Range<usize>) -> Result<Self> {
        self.step_rows(rows, 1)
    }

    /// Every `step`-th of the outputs in `rows`.
    #[doc(hidden)]
    pub fn step_rows(&self, rows: Range<usize>, step: usize) -> Result<Self> {
        let weights = self.weights.step_rows(rows.clone(), step)?;
        self.expect_whole_blocks(Split::N, &rows, step)?;
        let bias = self.bias.as_ref().map(|bias| bias.iter().take(rows.end).skip(rows.start).step_by(step));
        Ok(Layer { weights, bias: bias.map(|bias| bias.copied().collect()), ..self.clone() })
    }

    /// The inputs in `cols`. Only the slice that starts at column 0 keeps the bias, so that the slices' outputs sum to
    /// the layer's.
    pub fn slice_cols(&self, cols: Range<usize>) -> Result<Self> {
        let bias = self.bias.clone().filter(|_| cols.start == 0);
        let weights = self.weights.slice_cols(cols.clone())?;
        self.expect_whole_blocks(Split::K, &cols, 1)?;
        let input_factors = self.input_factors.as_ref().map(|all| all.iter().take(cols.end).skip(cols.start));
        Ok(Layer { weights, bias, input_factors: input_factors.map(|own| own.copied().collect()), ..self.clone() })
    }

    /// The outputs or inputs that [`Layer::shard`] gives `rank`: its even share.
    ///
    /// Where inputs are quantized in groups and every rank can have one, a cut along K falls between input groups
    /// instead, so that it does not change how the input is rounded.
    pub fn shard_range(&self, split: Split, rank: Rank) -> Result<Range<usize>> {
        let extent = if split == Split::N { self.weights.rows() } else { self.weights.cols() };
        let unit = if split == Split::K { self.input_unit(rank.count) } else { 1 };
        let units =
            rank.share(extent.div_ceil(unit)).map_err(|error| Error::Invalid(format!("along {split}, {error}")))?;
        Ok(units.start * unit..extent.min(units.end * unit))
    }

    /// The size of an input group if each of `ranks` can have one, and otherwise 1.
    fn input_unit(&self, ranks: usize) -> usize {
        match self.scheme.input.map(|input| input.granularity) {
            Some(InputGranularity::Group(size)) if self.weights.cols().div_ceil(size.max(1) as usize) >= ranks => {
                size.max(1) as usize
            }
            _ => 1,
        }
    }

    /// One rank's part of the layer. Nothing is read or requantized. A cut through a rotation's block is refused.
    pub fn shard(&self, split: Split, rank: Rank) -> Result<Self> {
        let range = self.shard_range(split, rank)?;
        if split == Split::N { self.slice_rows(range) } else { self.slice_cols(range) }
    }

    /// Stacks layers that take the same input along N. The result equals the layers run apart, so they must agree in
    /// scheme, in stored input scales and in rotations. To shard a fused layer, shard its parts and fuse those.
    pub fn fuse(layers: &[Layer]) -> Result<Self> {
        let weights: Vec<QuantizedMatrix> = layers.iter().map(|layer| layer.weights.clone()).collect();
        let name = layers.iter().map(|layer| layer.name.as_str()).collect::<Vec<_>>().join("+");
        let weights = QuantizedMatrix::fuse(&weights).map_err(|error| error.in_layer(&name))?;
        let first = &layers[0];
        for layer in layers {
            let (a, b) = (&first.name, &layer.name);
            ensure!(layer.scheme == first.scheme, "cannot fuse {a} ({}) with {b} ({})", first.scheme, layer.scheme);
            ensure!(layer.input == first.input, "cannot fuse {a} with {b}: their stored input scales differ");
            ensure!(
                layer.input_factors == first.input_factors,
                "cannot fuse {a} with {b}: their inputs' factors differ"
            );
            ensure!(layer.rotations().eq(first.rotations()), "cannot fuse {a} with {b}: their rotations differ");
        }
        let bias_of = |layer: &Layer| layer.bias.clone().unwrap_or_else(|| vec![0.0; layer.weights.rows()]);
        let bias = layers.iter().any(|layer| layer.bias.is_some()).then(|| layers.iter().flat_map(bias_of).collect());
        Ok(Layer { name, weights, bias, ..first.clone() })
    }
}
