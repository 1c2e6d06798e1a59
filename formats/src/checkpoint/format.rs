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
    /// Intel AutoRound's own format.
    AutoRound,
    /// AMD Quark's own format.
    Quark,
    /// bitsandbytes' NF4 and FP4.
    Bitsandbytes,
    /// torchao's tensor subclasses.
    Torchao,
    /// Apple's MLX, which has no `quant_method`.
    Mlx,
    /// BitNet b1.58.
    BitNet,
    /// llama.cpp's GGUF.
    Gguf,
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
            Format::AutoRound => "auto-round",
            Format::Quark => "quark",
            Format::Bitsandbytes => "bitsandbytes",
            Format::Torchao => "torchao",
            Format::Mlx => "mlx",
            Format::BitNet => "bitnet",
            Format::Gguf => "gguf",
        })
    }
}
