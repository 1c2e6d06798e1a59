//! The architecture that a kernel is compiled for, and what its tensor cores take.

use std::fmt;

use bittile_formats::{Code, DType};
use serde::{Deserialize, Serialize};

use crate::error::{Diagnostic, Result};
use crate::gpus::{self, Gpu};

/// Every how many columns of K short fp8 sums move to true f32.
const FP8_PROMOTION_INTERVAL: u32 = 128;

/// The GPU architecture that a kernel is compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Target {
    capability: u32,
}

impl Target {
    /// The target for compute capability `major.minor`, which is at least 7.5.
    pub fn new(major: u32, minor: u32) -> Result<Self> {
        let capability = major.saturating_mul(10).saturating_add(minor);
        match gpus::find(capability, "") {
            Some(_) => Ok(Self { capability }),
            None => Err(Diagnostic::new(format!("compute capability {major}.{minor} is too old: bittile needs 7.5"))),
        }
    }

    /// The compute capability as PTX writes it: 90 for sm_90.
    #[doc(hidden)]
    pub fn capability(&self) -> u32 {
        self.capability
    }

    /// Its row in the table of GPUs.
    #[doc(hidden)]
    pub fn architecture(&self) -> &'static Gpu {
        self.gpu_named("")
    }

    /// The row of the product with this name, which differs from its architecture's in the rates alone.
    #[doc(hidden)]
    pub fn gpu_named(&self, name: &str) -> &'static Gpu {
        // One that was read from a file may be older than any row.
        gpus::find(self.capability.max(gpus::OLDEST), name).expect("the oldest architecture has a row")
    }

    /// The most shared memory that one block can have, in bytes.
    pub fn shared_bytes_per_block(&self) -> u32 {
        self.architecture().shared_kib_per_block * 1024
    }

    /// Whether loops can run on `wgmma`, fed by a loader warpgroup.
    #[deprecated = "the compiler chooses the instruction; a variant's `summary` names it"]
    pub fn has_warpgroup_mma(&self) -> bool {
        self.architecture().wgmma
    }

    /// Every how many columns of K the tensor cores' sums of this type move to true f32, where they have fewer bits.
    pub fn promotion_interval(&self, operand: DType) -> Option<u32> {
        (self.architecture().short_fp8_sums && matches!(operand, DType::E4m3 | DType::E5m2))
            .then_some(FP8_PROMOTION_INTERVAL)
    }

    /// Whether tensor cores multiply operands of this type natively. `E2m1` also needs block scales.
    pub fn multiplies(&self, operand: DType) -> bool {
        let architecture = self.architecture();
        match operand {
            DType::F16 | DType::I8 => true,
            DType::Bf16 => architecture.bf16_mma,
            DType::I4 => architecture.int4_mma,
            DType::E4m3 | DType::E5m2 => architecture.fp8_mma,
            DType::E2m1 => architecture.block_scales || architecture.tensor_memory,
            _ => false,
        }
    }

    /// Whether the MMA itself applies scales of type `scale`, one per `group` values of both operands.
    pub fn scales_in_mma(&self, operand: DType, scale: DType, group: u32) -> bool {
        let architecture = self.architecture();
        // On `tcgen05` the scale of a longer group is repeated.
        let repeats = architecture.tensor_memory && scale == DType::E8m0 && group.is_multiple_of(32);
        let group = if repeats { group.min(32) } else { group };
        (architecture.block_scales || architecture.tensor_memory)
            && matches!(
                (operand, scale, group),
                (DType::E4m3 | DType::E5m2 | DType::E2m1, DType::E8m0, 32) | (DType::E2m1, DType::E4m3, 16)
            )
    }

    /// Whether weights of type `code` can be decoded to `operand` with every value exact, up to one power of two.
    /// A codebook's entries are rounded to the 16-bit operand, as its dequantized weights would be.
    pub fn decodes(&self, code: Code, zero_points: bool, operand: DType) -> bool {
        let fits = match (code, operand) {
            (Code::Int { .. } | Code::Codebook(_), DType::F16 | DType::Bf16) => true,
            (Code::Int { bits }, DType::I8 | DType::I4) => u32::from(bits) + u32::from(zero_points) <= operand.bits(),
            (Code::Int { bits }, DType::E4m3) => bits <= 4,
            (Code::Float { exponent: 5, mantissa: 2 }, DType::F16 | DType::E5m2) => true,
            (Code::Float { exponent, .. }, DType::F16) => exponent <= 4,
            (Code::Float { .. }, DType::Bf16) => true,
            (Code::Float { exponent, mantissa }, DType::E4m3) => exponent <= 4 && mantissa <= 3,
            (Code::Float { exponent: 2, mantissa: 1 }, DType::E2m1) => true,
            _ => false,
        };
        fits && self.multiplies(operand)
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sm_{}", self.capability)
    }
}
