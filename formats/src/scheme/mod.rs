//! The arithmetic of a quantized layer, as plain values: what the codes mean, which share a scale, and how inputs
//! are rounded. A scheme says nothing of how a checkpoint or a device stores the data.

mod presets;
mod text;
mod validate;

use serde::{Deserialize, Serialize};

use crate::{Code, DType};

/// Which weights of an N × K matrix share a scale and a zero point.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Granularity {
    /// All of them.
    Tensor,
    /// One row: an output channel.
    Channel,
    /// This many columns of one row. The last group may be short.
    Group(u32),
    /// A rectangle. Blocks on the edges may be short.
    Block {
        /// Its extent along N.
        rows: u32,
        /// Its extent along K.
        cols: u32,
    },
}

impl Granularity {
    /// How many rows share a scale, or `None` if all do.
    pub const fn rows(self) -> Option<u32> {
        match self {
            Granularity::Tensor => None,
            Granularity::Channel | Granularity::Group(_) => Some(1),
            Granularity::Block { rows, .. } => Some(rows),
        }
    }

    /// How many columns share a scale, or `None` if all do.
    pub const fn cols(self) -> Option<u32> {
        match self {
            Granularity::Tensor | Granularity::Channel => None,
            Granularity::Group(cols) | Granularity::Block { cols, .. } => Some(cols),
        }
    }

    /// The shape of the scales of a whole `rows` × `cols` matrix.
    pub fn scale_shape(self, rows: usize, cols: usize) -> [usize; 2] {
        let count = |extent: usize, step: Option<u32>| step.map_or(1, |step| extent.div_ceil(step.max(1) as usize));
        [count(rows, self.rows()), count(cols, self.cols())]
    }
}

/// Two levels of scale, as in GGUF's K-quants. Each `span` columns of a row share one f16 scale, and a group's scale is
/// that times a small integer of its own. Offsets have the same two levels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Multipliers {
    /// The width of each integer, from 2 to 8.
    pub bits: u8,
    /// Whether they start at `-2^(bits - 1)`, and not at 0.
    pub signed: bool,
    /// The columns that share the f16 scale: a power of two, and whole groups.
    pub span: u32,
}

impl Multipliers {
    /// Integers of `bits` that multiply one scale for each `span` columns.
    pub const fn new(bits: u8, signed: bool, span: u32) -> Self {
        Multipliers { bits, signed, span }
    }

    /// They are held unsigned, like codes. This is the one that means zero.
    #[doc(hidden)]
    pub const fn zero(self) -> u8 {
        (self.signed as u8) << (self.bits - 1)
    }

    /// The largest, which for signed ones is one short of the largest magnitude.
    pub(crate) const fn highest(self) -> u8 {
        (u8::MAX >> (8 - self.bits)) - self.zero()
    }
}

/// How weights are quantized: `W[n, k] = (value(code) - zero) × scale × global`, or with offsets
/// `W[n, k] = code × scale + offset`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct WeightScheme {
    /// The number format of one weight.
    pub code: Code,
    /// Which weights share a scale.
    pub granularity: Granularity,
    /// The type in which scales are held: f32, f16, bf16, e4m3 or e8m0.
    pub scale_type: DType,
    /// Whether each scale comes with an unsigned zero point. Integer codes only.
    pub zero_point: bool,
    /// Whether a second, f32 scale applies to whole rows, as in NVFP4.
    pub global_scale: bool,
    /// Whether each scale comes with a float offset of the same type, as in MLX. Integer codes in groups only, which
    /// then count from 0.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub offset: bool,
    /// The integers that make each group's scale from a scale that several groups share.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub multipliers: Option<Multipliers>,
}

impl WeightScheme {
    /// A scheme with one level of scale, and neither zero points nor offsets.
    pub const fn new(code: Code, granularity: Granularity, scale_type: DType) -> Self {
        let (zero_point, global_scale, offset, multipliers) = (false, false, false, None);
        WeightScheme { code, granularity, scale_type, zero_point, global_scale, offset, multipliers }
    }

    /// Whether it has offsets or multipliers. Such weights are decoded whole, to 16-bit operands.
    #[doc(hidden)]
    pub const fn is_compound(&self) -> bool {
        self.offset || self.multipliers.is_some()
    }

    /// How many neighbouring groups of a row share one stored scale.
    pub(crate) fn groups_per_span(&self) -> usize {
        self.multipliers.zip(self.granularity.cols()).map_or(1, |(levels, size)| (levels.span / size) as usize)
    }
}

/// Which values of an M × K input share a scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum InputGranularity {
    /// All of them.
    Tensor,
    /// One row.
    Token,
    /// This many consecutive values of one row. The last group may be short.
    Group(u32),
}

/// The exact f32 formulas by which an input is quantized. Ties are common, so the order of operations matters.
///
/// `amax` is the largest magnitude among the values that share a scale, `lo` and `hi` the limits of the input type,
/// and `round` goes to the nearest code, ties to even, saturating. The value used in the product is `(q - z) × s`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Rounding {
    /// compressed-tensors, and every static scale: `q = round(x / s + z)`.
    ///
    /// Dynamic and symmetric, `s = amax / ((hi - lo) / 2)`: 127.5 for int8, 7.5 for int4, `hi` for floats.
    /// Asymmetric, with `min` and `max` widened to include 0, `s = (max - min) / (hi - lo)` and
    /// `z = round(lo - min / s)`. An `s` of 0 becomes [`Rounding::TINY_SCALE`].
    Standard,
    /// vLLM's dynamic int8. Symmetric: `s = amax / 127`, `q = round(x × (127 / amax))`, and `q = 0` if that factor is
    /// not finite. Asymmetric, without widening: `s = (max - min) / 255`, `z = rne(-128 - min / s)` unclamped,
    /// `q = clamp(rne(x / s) + z)`. A constant row is widened to include 0, and an `s` of 0 then becomes
    /// [`Rounding::TINY_SCALE`].
    Vllm,
    /// DeepGEMM's fp8: `s = max(amax, 1e-4) / hi`, `q = round(x × (1 / s))`.
    DeepGemm,
    /// As [`Rounding::DeepGemm`], with `s` rounded up to a power of two.
    DeepGemmUe8m0,
    /// compressed-tensors' microscaling. With `amax = m × 2^e` and `1 <= m < 2`, add 1 to `e` if `m >= 1.75`;
    /// `s = 2^(e - floor(log2(hi)))`, at least `2^-127`; `q = round(x / s)`.
    Mx,
    /// compressed-tensors' NVFP4, with a static `global` that divides: `t = e4m3(global × (amax / 6))`, 0.125 if that
    /// is 0; `s = t / global`; `q = round(x / s)`.
    Nvfp4,
    /// ModelOpt's NVFP4, with a static `global` that multiplies: `t = e4m3(clamp(amax / (6 × global), 2^-9, 448))`,
    /// 1 if `amax` is 0; `s = t × global`; `q = round(x / s)`.
    ModelOptNvfp4,
    /// The OCP microscaling specification's rule: as [`Rounding::Mx`], but `e` is never raised.
    MxFloor,
    /// As [`Rounding::Mx`], but `e` is raised only if `m` rounds up to 2 in the mantissa of the input type: from 1.9375
    /// on for e4m3. For e2m1 the two are the same.
    MxEven,
}

impl Rounding {
    /// Every rule.
    #[doc(hidden)]
    pub const ALL: [Rounding; 9] = {
        use Rounding::*;
        [Standard, Vllm, DeepGemm, DeepGemmUe8m0, Mx, Nvfp4, ModelOptNvfp4, MxFloor, MxEven]
    };

    /// What stands in for a dynamic scale of zero.
    pub const TINY_SCALE: f32 = f32::EPSILON;

    /// The narrowest type that holds the rule's dynamic scales exactly (`t`, for the NVFP4 rules).
    pub const fn scale_type(self) -> DType {
        match self {
            Rounding::Standard | Rounding::Vllm | Rounding::DeepGemm => DType::F32,
            Rounding::DeepGemmUe8m0 | Rounding::Mx | Rounding::MxFloor | Rounding::MxEven => DType::E8m0,
            Rounding::Nvfp4 | Rounding::ModelOptNvfp4 => DType::E4m3,
        }
    }

    /// [`Rounding::MxEven`], under the name that it shares with other formats where they agree.
    pub(crate) fn mx_even(dtype: DType) -> Self {
        if dtype == DType::E2m1 { Rounding::Mx } else { Rounding::MxEven }
    }

    /// What a microscaling rule adds to the bits of `amax`, to carry into its exponent.
    #[doc(hidden)]
    pub const fn mx_carry(self, dtype: DType) -> u32 {
        match (self, dtype) {
            (Rounding::MxFloor, _) => 0,
            (Rounding::MxEven, DType::E4m3) => 1 << 19,
            (Rounding::MxEven, DType::E5m2) => 1 << 20,
            _ => 1 << 21,
        }
    }

    /// Whether the rule needs a static global scale beside its dynamic ones.
    pub const fn has_global_scale(self) -> bool {
        matches!(self, Rounding::Nvfp4 | Rounding::ModelOptNvfp4)
    }
}

/// How a layer's input is quantized before the product.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct InputScheme {
    /// The type of the quantized values: `I8`, `I4`, `E4m3`, `E5m2` or `E2m1`.
    pub dtype: DType,
    /// Which values share a scale.
    pub granularity: InputGranularity,
    /// Whether scales are computed from each input. If not, the layer holds one scale for the whole tensor.
    pub dynamic: bool,
    /// Whether there is no zero point. Only integers can be asymmetric.
    pub symmetric: bool,
    /// The formulas.
    pub rounding: Rounding,
}

impl InputScheme {
    /// Symmetric quantization with scales computed from each input.
    pub const fn dynamic(dtype: DType, granularity: InputGranularity, rounding: Rounding) -> Self {
        InputScheme { dtype, granularity, dynamic: true, symmetric: true, rounding }
    }

    /// Symmetric quantization with one scale that the layer holds.
    pub const fn fixed(dtype: DType) -> Self {
        InputScheme { dynamic: false, ..Self::dynamic(dtype, InputGranularity::Tensor, Rounding::Standard) }
    }
}

/// The whole arithmetic of a quantized linear layer.
///
/// It prints as, and parses from, text such as `w=int4:g128,a=f16`. Parsing also takes the names in
/// [`Scheme::presets`].
///
/// ```
/// use bittile_formats::Scheme;
///
/// let scheme: Scheme = "w4a16".parse()?;
/// assert_eq!(scheme.to_string(), "w=int4:g128,a=f16");
/// # Ok::<(), bittile_formats::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Scheme {
    /// How the weights are quantized.
    pub weights: WeightScheme,
    /// How the input is quantized, if it is.
    pub input: Option<InputScheme>,
    /// The model's type, f16 or bf16, in which inputs arrive.
    pub dtype: DType,
    /// The type of the output: f16, bf16 or f32.
    pub out: DType,
}

impl Scheme {
    /// A scheme with unquantized inputs, and output in the model's type.
    pub const fn weight_only(weights: WeightScheme, dtype: DType) -> Self {
        Scheme { weights, input: None, dtype, out: dtype }
    }
}

/// How the `[M, S]` scales of a quantized input lie in memory. `M'` is M rounded up to a multiple of 4.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ScaleLayout {
    /// f32; scale `(m, j)` is element `m × S + j`.
    RowMajor,
    /// f32; scale `(m, j)` is element `j × M' + m`. DeepGEMM's layout on Hopper.
    ColumnMajor,
    /// Exponent bytes, four to an i32; scale `(m, j)` is byte `j % 4` of word `(j / 4) × M' + m`. DeepGEMM's layout
    /// on Blackwell. It holds only powers of two.
    PackedUe8m0,
}

impl ScaleLayout {
    /// Every layout.
    #[doc(hidden)]
    pub const ALL: [ScaleLayout; 3] = [ScaleLayout::RowMajor, ScaleLayout::ColumnMajor, ScaleLayout::PackedUe8m0];
}
