//! Weights with offsets or multipliers. Their scale and offset are worked out once for each group, and go on the decoded
//! codes in one multiply-add: a pure function of the tile's loads.

use bittile_formats::{DType, PackedLayout};

use super::tracer::Tracer;
use crate::ir::{Binary, BitField, Op, SCALAR, Value};

/// The scales or the offsets of a tile.
#[derive(Clone, Copy, Debug)]
struct Term {
    /// Rows x spans, as they are stored.
    floats: Value,
    /// Rows x groups, in f16.
    multipliers: Option<Value>,
}

impl Term {
    /// Rows x groups. In f32 they are exact.
    fn values(self, t: &mut Tracer, dtype: DType) -> Value {
        let floats = t.cast(self.floats, dtype);
        let Some(multipliers) = self.multipliers else { return floats };
        let multipliers = t.cast(multipliers, dtype);
        let floats = t.repeat(floats, t.kernel.shape(multipliers));
        t.binary(Binary::Mul, multipliers, floats)
    }
}

/// How the scales and offsets meet the codes.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Way {
    /// In their own type, which is the operand's.
    Direct,
    /// f16 scales are rounded to bf16. Codes are centred first, so that the rounding is of small terms that do not cancel.
    Centred,
    /// In f32, which is slow. Each weight is rounded once.
    Wide,
}

/// The scales and offsets of a tile of weights.
#[derive(Clone, Copy, Debug)]
pub(super) struct Compound {
    layout: PackedLayout,
    scales: Term,
    offsets: Option<Term>,
}

impl Compound {
    /// From the tiles of the layout's second and third array.
    pub fn new(t: &mut Tracer, layout: PackedLayout, [second, third]: [Value; 2]) -> Self {
        let Some(levels) = layout.multipliers else {
            let [scales, offsets] = [second, third].map(|floats| Term { floats, multipliers: None });
            return Self { layout, scales, offsets: Some(offsets) };
        };
        let mut term = |index: u32| {
            let (bits, zero) = (layout.multiplier_bits(), levels.zero().into());
            let field = BitField { at: index * bits, bits, zero };
            let multipliers = Some(t.pure(Op::Unpack(field, third), DType::F16, t.kernel.shape(third)));
            let low = if index == 0 { second } else { t.binary_with(Binary::ShrUnsigned, second, 16) };
            Term { floats: t.pure(Op::Bitcast(low), DType::F16, t.kernel.shape(low)), multipliers }
        };
        Self { layout, scales: term(0), offsets: layout.offsets.then(|| term(1)) }
    }

    /// Rows x groups.
    pub fn scales(&self, t: &mut Tracer, dtype: DType) -> Value {
        self.scales.values(t, dtype)
    }

    /// Rows x groups.
    pub fn offsets(&self, t: &mut Tracer, dtype: DType) -> Option<Value> {
        self.offsets.map(|offsets| offsets.values(t, dtype))
    }

    fn way(&self, t: &Tracer) -> Way {
        match (t.kernel.dtype(self.scales.floats), self.layout.operand) {
            (own, operand) if own == operand => Way::Direct,
            (DType::F16, DType::Bf16) => Way::Centred,
            _ => Way::Wide,
        }
    }

    /// The zero point with which [`apply`](Self::apply) wants the codes decoded, unless that is the default.
    pub fn zero(&self, t: &mut Tracer) -> Option<Value> {
        (self.offsets.is_some() && self.way(t) != Way::Centred).then(|| t.pure(Op::Constant(0), DType::U8, SCALAR))
    }

    /// The weights, from their decoded `codes`.
    pub fn apply(&self, t: &mut Tracer, codes: Value) -> Value {
        let (way, operand, shape) = (self.way(t), self.layout.operand, t.kernel.shape(codes));
        let per_group = if way == Way::Direct { operand } else { DType::F32 };
        let (scales, mut offsets) = (self.scales(t, per_group), self.offsets(t, per_group));
        if let Some(offsets) = offsets.as_mut().filter(|_| way == Way::Centred) {
            let middle = t.float(self.layout.code.max_magnitude(), DType::F32);
            let [scales, middle] = t.broadcast([scales, middle]);
            *offsets = t.pure(Op::Fma([scales, middle, *offsets]), DType::F32, t.kernel.shape(scales));
        }
        let per_weight = if way == Way::Wide { DType::F32 } else { operand };
        let mut spread = |x: Value| {
            let x = t.cast(x, per_weight);
            t.repeat(x, shape)
        };
        let weights = match (spread(codes), spread(scales), offsets.map(&mut spread)) {
            (codes, scales, Some(offsets)) => t.pure(Op::Fma([codes, scales, offsets]), per_weight, shape),
            (codes, scales, None) => t.binary(Binary::Mul, codes, scales),
        };
        t.cast(weights, operand)
    }
}
