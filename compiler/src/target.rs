//! What each GPU architecture can do. Passes and planners ask here; nothing else compares compute capabilities.

use std::fmt;

use bittile_formats::{Code, DType};
use serde::{Deserialize, Serialize};

use crate::Tiling;
use crate::error::{Diagnostic, Result};

/// One row of the table of architectures.
#[derive(Debug)]
pub(crate) struct Architecture {
    pub capability: u32,
    /// The lowest PTX version, times ten, that has the instructions every kernel may use.
    pub ptx: u32,
    pub shared_kib_per_block: u32,
    /// bf16, `cp.async`, `redux`, and MMAs of 16 rows by 32 bytes.
    pub ampere: bool,
    pub int4_mma: bool,
    pub fp8_mma: bool,
    /// Whether its fastest fp8 products add up with about 14 bits instead of 24.
    pub short_fp8_sums: bool,
    pub fp8_convert: bool,
    /// `stmatrix` and programmatic dependent launch.
    pub hopper: bool,
    /// `wgmma` with TMA and `setmaxnreg`. Like block scales, it exists at this very capability alone.
    pub warpgroups: bool,
    pub block_scales: bool,
}

const TURING: Architecture = Architecture {
    capability: 75,
    ptx: 65,
    shared_kib_per_block: 64,
    ampere: false,
    int4_mma: true,
    fp8_mma: false,
    short_fp8_sums: false,
    fp8_convert: false,
    hopper: false,
    warpgroups: false,
    block_scales: false,
};
const AMPERE: Architecture =
    Architecture { capability: 80, ptx: 70, shared_kib_per_block: 163, ampere: true, ..TURING };
const AMPERE_SMALL: Architecture = Architecture { capability: 86, ptx: 71, shared_kib_per_block: 99, ..AMPERE };
const ADA: Architecture =
    Architecture { capability: 89, ptx: 78, fp8_mma: true, short_fp8_sums: true, fp8_convert: true, ..AMPERE_SMALL };
const HOPPER: Architecture =
    Architecture { capability: 90, shared_kib_per_block: 227, int4_mma: false, hopper: true, warpgroups: true, ..ADA };
// Here `mma.sync` on fp8 is f16 instructions in disguise, so widening once beforehand is never slower.
const BLACKWELL: Architecture =
    Architecture { capability: 100, ptx: 86, fp8_mma: false, short_fp8_sums: false, warpgroups: false, ..HOPPER };
const BLACKWELL_SMALL: Architecture =
    Architecture { capability: 120, ptx: 87, shared_kib_per_block: 99, fp8_mma: true, block_scales: true, ..BLACKWELL };
/// Later members of a family run its plain code, without the instructions that are tied to one capability.
const LATER: Architecture = Architecture { block_scales: false, ..BLACKWELL_SMALL };

/// The GPU architecture that a kernel is compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Target {
    capability: u32,
}

impl Target {
    /// The target for compute capability `major.minor`, which is at least 7.5.
    pub fn new(major: u32, minor: u32) -> Result<Self> {
        match major.saturating_mul(10).saturating_add(minor) {
            capability @ 75.. => Ok(Self { capability }),
            _ => Err(Diagnostic::new(format!("compute capability {major}.{minor} is too old: bittile needs 7.5"))),
        }
    }

    /// The compute capability as PTX writes it: 90 for sm_90.
    #[doc(hidden)]
    pub fn capability(&self) -> u32 {
        self.capability
    }

    pub(crate) fn architecture(&self) -> &'static Architecture {
        match self.capability {
            ..80 => &TURING,
            80..86 => &AMPERE,
            86..89 => &AMPERE_SMALL,
            89 => &ADA,
            90..100 => &HOPPER,
            100..120 => &BLACKWELL,
            120 => &BLACKWELL_SMALL,
            121.. => &LATER,
        }
    }

    /// The most shared memory that one block can have, in bytes.
    pub fn shared_bytes_per_block(&self) -> u32 {
        self.architecture().shared_kib_per_block * 1024
    }

    /// Whether loops can run on `wgmma`, fed by a producer warpgroup.
    pub fn has_warpgroup_mma(&self) -> bool {
        self.architecture().warpgroups
    }

    /// Whether a loop's product of `tiling.m` x `tiling.n` is one for `wgmma`, as far as the tiling decides that.
    #[doc(hidden)]
    pub fn suits_warpgroups(&self, tiling: Tiling, operand_bits: u32) -> bool {
        let fits = (4..=16).contains(&tiling.warps) && tiling.n % (16 * tiling.warps) == 0;
        // With few tokens `mma.sync` keeps up with memory and starts sooner, but it has no native fp8 here.
        let pays = tiling.m >= 32 || operand_bits == 8;
        self.has_warpgroup_mma() && !tiling.batch_invariant && fits && pays
    }

    /// Every how many columns of K the tensor cores' sums of this type move to true f32, where they have fewer bits.
    pub fn promotion_interval(&self, operand: DType) -> Option<u32> {
        (self.architecture().short_fp8_sums && matches!(operand, DType::E4m3 | DType::E5m2)).then_some(128)
    }

    /// Whether tensor cores multiply operands of this type natively. `E2m1` also needs block scales.
    pub fn multiplies(&self, operand: DType) -> bool {
        let architecture = self.architecture();
        match operand {
            DType::F16 | DType::I8 => true,
            DType::Bf16 => architecture.ampere,
            DType::I4 => architecture.int4_mma,
            DType::E4m3 | DType::E5m2 => architecture.fp8_mma,
            DType::E2m1 => architecture.block_scales,
            _ => false,
        }
    }

    /// Whether the MMA itself applies scales of type `scale`, one per `group` values of both operands.
    pub fn scales_in_mma(&self, operand: DType, scale: DType, group: u32) -> bool {
        self.architecture().block_scales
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
