//! Why a valid scheme has no plan on a GPU. Each reason names a way out.

use bittile_compiler::Target;
use bittile_formats::{Code, DType};

/// Why a layer cannot run on a GPU. It is given when the layer is loaded, never at a launch.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum Refusal {
    /// The GPU has no bf16.
    #[error("{target} has no bf16; run the model in f16 (--dtype f16)")]
    NoBf16 {
        /// The GPU's architecture.
        target: Target,
    },
    /// The type in which the product would be computed cannot hold the weights' codes.
    #[error("{dtype} cannot hold the range of {code} weights; run the model in bf16 (--dtype bf16), on sm_80 or later")]
    CodeOutOfRange {
        /// The weights' type.
        code: Code,
        /// The type that is too narrow.
        dtype: DType,
    },
    /// The quantizer has no groups of this size.
    #[error("inputs cannot be quantized in groups of {size}; use a power of two from 16 to {largest}")]
    InputGroup {
        /// The size asked for.
        size: u32,
        /// The largest that works.
        largest: u32,
    },
    /// vLLM's asymmetric rule has zero points of any size, which only integer arithmetic subtracts exactly.
    #[error(
        "vLLM's asymmetric int8 rounding needs the int8 tensor cores: integer weights of up to 8 bits (7 with zero \
         points), and groups that are multiples of 32; use such weights, or the standard rounding"
    )]
    UnboundedZeroPoint,
    /// The weights' groups need their columns reordered, which would tear the input's groups apart.
    #[error(
        "the weights' groups (act-order, a size that is no multiple of 16, or a cut inside a group) do not line up \
         with the input's groups; quantize the input per token, or cut K between groups"
    )]
    ReorderedInputGroups,
    /// A scale computed from the whole input makes each row depend on the others.
    #[error("a dynamic scale per tensor depends on the whole batch, so it cannot be batch-invariant; scale per token")]
    BatchDependentScale,
    /// No tiling is small enough for the GPU.
    #[error("no tiling fits this GPU's shared memory and registers")]
    NoTiling,
}
