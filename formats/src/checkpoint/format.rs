//! The names of the formats.

use std::fmt;

/// The convention by which a checkpoint stores its quantized layers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Format {
    /// No layer is quantized.
    Unquantized,
    /// vLLM's compressed-tensors.
    CompressedTensors,
    /// GPTQ: v1, v2 or planar.
    Gptq,
    /// AWQ's gemm layout.
    Awq,
    /// fp8 in blocks, as DeepSeek's, or per tensor.
    Fp8,
    /// gpt-oss's MXFP4 experts.
    Mxfp4,
    /// NVIDIA ModelOpt.
    ModelOpt,
    /// fp8 with an E8M0 scale for each 32 weights.
    Mxfp8,
}

impl fmt::Display for Format {
    /// The format's `quant_method`.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Format::Unquantized => "unquantized",
            Format::CompressedTensors => "compressed-tensors",
            Format::Gptq => "gptq",
            Format::Awq => "awq",
            Format::Fp8 => "fp8",
            Format::Mxfp4 => "mxfp4",
            Format::ModelOpt => "modelopt",
            Format::Mxfp8 => "mxfp8",
        })
    }
}
