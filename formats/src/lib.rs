//! Number types, quantization schemes, weight packing and checkpoint readers for bittile.

pub mod check;
mod checkpoint;
mod code;
mod dtype;
mod error;
mod fractal_nz;
mod fused;
mod ggml;
mod input;
mod layer;
mod matrix;
mod moe;
mod packed;
mod pool;
pub mod reference;
mod rotation;
mod scale_layout;
mod scheme;
mod tensor;
mod tensor_file;

pub use checkpoint::{Checkpoint, DeclaredLayer, Format, MoeDescription};
pub use code::{BNB_FP4, Code, Codebook, IQ4_NL, NF4};
pub use dtype::DType;
pub use error::{Error, Result};
pub use fused::{FusedLayer, Gating, Residual, RmsNorm};
pub use input::{QuantizedInput, StaticInput};
pub use layer::{Layer, Rank, Split};
#[doc(hidden)]
pub use matrix::blocks::{Bits, BlockFloat, BlockFormat, Integers};
#[doc(hidden)]
pub use matrix::{ColumnGroups, Regularized};
pub use matrix::{GlobalScale, MatrixBuilder, QuantizedMatrix};
pub use moe::{
    Activation, Expert, GateUp, Latent, MoeBlock, Norm, Parameter, PlainExpert, Router, RouterKind, Routing, Score,
    Scoring,
};
#[doc(hidden)]
pub use packed::{Encoding, PackedArray, PackedChunk, Piece, Placement, Register, paired};
pub use packed::{GroupScales, PackedLayout};
#[doc(hidden)]
pub use pool::in_pool;
pub use rotation::Rotation;
#[doc(hidden)]
pub use rotation::RotationParts;
pub use scheme::{
    Granularity, InputGranularity, InputScheme, Multipliers, Rounding, ScaleLayout, Scheme, WeightScheme,
};
pub use tensor::HostTensor;
pub use tensor_file::TensorFile;
#[doc(hidden)]
pub use tensor_file::{destination, replace_file};
