//! The problem that the cost model rates.

use bittile_compiler::lang::{ActivationsSpec, WeightsSpec};
use bittile_compiler::planning::{Gemm, WeightsForm};
use bittile_compiler::{Target, Tiling};
use bittile_formats::{DType, PackedLayout};

/// What the model knows of one product of M x K activations and N x K weights.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Workload {
    /// Rows of activations, for each matrix of weights.
    pub m: u32,
    /// Rows of weights.
    pub n: u32,
    /// The length of the sums.
    pub k: u32,
    /// How many such products one launch computes, each with weights of its own.
    pub matrices: u32,
    /// Stored bits per weight, scales and zero points included.
    pub weight_bits: f64,
    /// Bits of the tensor cores' operands, in which the activations are stored.
    pub operand_bits: u32,
    /// Whether weights pass through registers to be decoded.
    pub decodes: bool,
    /// Every how many columns of K the sums are scaled, if they are. That takes a second set of accumulators.
    pub scales_sums_every: Option<u32>,
    /// Whether one more set of accumulators holds a running total.
    pub keeps_total: bool,
    /// Whether rows of activations are gathered.
    #[doc(hidden)]
    pub gathers: bool,
    /// The different matrices of weights and the rows of all products, if some share the former or lack the latter.
    #[doc(hidden)]
    pub in_memory: Option<[u32; 2]>,
    /// The forms of the operands, unless they are plain matrices.
    pub(crate) forms: Option<(ActivationsSpec, PackedLayout)>,
}

impl Workload {
    /// One product whose weights are decoded to operands of `operand_bits`, with one set of accumulators.
    pub fn new([m, n, k]: [u32; 3], weight_bits: f64, operand_bits: u32) -> Self {
        Self {
            m,
            n,
            k,
            matrices: 1,
            weight_bits,
            operand_bits,
            decodes: true,
            scales_sums_every: None,
            keeps_total: false,
            gathers: false,
            in_memory: None,
            forms: None,
        }
    }

    /// The product of `rows` rows of `x` times one matrix of `w`.
    pub fn of(target: Target, rows: u32, x: ActivationsSpec, w: WeightsSpec) -> Self {
        let (layout, operand) = (w.layout, w.layout.operand);
        // Padding would make a tiny matrix seem to have huge weights.
        let [n, k] = [w.n, w.k].map(|side| side.next_multiple_of(256) as usize);
        let bytes: usize = layout.arrays(n, k).iter().flatten().map(|array| array.bytes()).sum();
        let mut work = Self::new([rows, w.n, w.k], (8 * bytes) as f64 / (n * k) as f64, operand.bits());
        work.decodes = layout.code.bits() != operand.bits() || layout.zero_points;
        work.forms = Some((x, layout));
        // A tile that is tall, and longer than any group, shows what the scheme itself asks for.
        let longest = Tiling::new(64, 64, 4096);
        let outline = work.gemm().outline(target, longest);
        work.scales_sums_every = outline.and_then(|outline| outline.promotes_every).filter(|&k| k < longest.k as u32);
        work
    }

    /// What the compiler's plan is asked about.
    pub(super) fn gemm(&self) -> Gemm {
        let Self { k, gathers, keeps_total, scales_sums_every, .. } = *self;
        let plain_operand = match self.operand_bits {
            ..=4 => DType::I4,
            5..=8 => DType::I8,
            _ => DType::F16,
        };
        let plain_weights = WeightsForm::Plain { bits: self.weight_bits.ceil() as u32 };
        Gemm {
            operand: self.forms.map_or(plain_operand, |(_, layout)| layout.operand),
            x: self.forms.map(|(x, _)| x),
            w: self.forms.map_or(plain_weights, |(_, layout)| WeightsForm::Packed(layout)),
            k,
            gathers,
            keeps_total,
            scales_sums_every,
        }
    }

    /// How many output tiles there are, with those past the edge that fill a cluster up.
    pub fn tiles(&self, t: Tiling) -> u64 {
        let along = |length: u32, side: i32, blocks: i32| {
            u64::from(length.div_ceil(side as u32)).next_multiple_of(blocks.max(1) as u64)
        };
        u64::from(self.matrices) * along(self.m, t.m, t.cluster[0]) * along(self.n, t.n, t.cluster[1])
    }

    pub(super) fn stage_bytes(&self, t: Tiling) -> f64 {
        f64::from(t.k) * (f64::from(t.n) * self.weight_bits + f64::from(t.m) * f64::from(self.operand_bits)) / 8.0
    }

    /// What a trip reads. Rows past M take room in the ring, but no traffic.
    pub(super) fn fetched_bytes(&self, t: Tiling) -> f64 {
        let mut live = t;
        live.m = t.m.min(self.m as i32);
        self.stage_bytes(live)
    }
}
