//! PTX's type names, and its literals.

use crate::number::*;
use crate::ptx::Operand;

/// Why a statement is refused. The caller adds the line.
pub type Refusal = String;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Predicate,
    Bits,
    Unsigned,
    Signed,
    Float(Format),
    /// `ue8m0`: a bare exponent.
    Exponent,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Type {
    pub name: &'static str,
    /// Of the whole value.
    pub bits: u32,
    pub kind: Kind,
    /// Elements packed in the value.
    pub count: u32,
}

const fn scalar(name: &'static str, bits: u32, kind: Kind) -> Type {
    Type { name, bits, kind, count: 1 }
}

const fn pair(name: &'static str, bits: u32, kind: Kind) -> Type {
    Type { name, bits, kind, count: 2 }
}

pub const PRED: Type = scalar("pred", 1, Kind::Predicate);
pub const B16: Type = Type::untyped(16);
pub const B32: Type = Type::untyped(32);
pub const B64: Type = Type::untyped(64);

const TYPES: &[Type] = &[
    PRED,
    Type::untyped(8),
    B16,
    B32,
    B64,
    scalar("b128", 128, Kind::Bits),
    scalar("u8", 8, Kind::Unsigned),
    scalar("u16", 16, Kind::Unsigned),
    scalar("u32", 32, Kind::Unsigned),
    scalar("u64", 64, Kind::Unsigned),
    scalar("s8", 8, Kind::Signed),
    scalar("s16", 16, Kind::Signed),
    scalar("s32", 32, Kind::Signed),
    scalar("s64", 64, Kind::Signed),
    scalar("f16", 16, Kind::Float(F16)),
    scalar("bf16", 16, Kind::Float(BF16)),
    scalar("tf32", 32, Kind::Float(TF32)),
    scalar("f32", 32, Kind::Float(F32)),
    scalar("f64", 64, Kind::Float(F64)),
    pair("u16x2", 32, Kind::Unsigned),
    pair("s16x2", 32, Kind::Signed),
    pair("f16x2", 32, Kind::Float(F16)),
    pair("bf16x2", 32, Kind::Float(BF16)),
    pair("f32x2", 64, Kind::Float(F32)),
    pair("e4m3x2", 16, Kind::Float(E4M3)),
    pair("e5m2x2", 16, Kind::Float(E5M2)),
    pair("e2m3x2", 16, Kind::Float(E2M3)),
    pair("e3m2x2", 16, Kind::Float(E3M2)),
    pair("e2m1x2", 8, Kind::Float(E2M1)),
    pair("ue8m0x2", 16, Kind::Exponent),
];

/// Lists of type names, for [`Decoder::ty`](super::operands::Decoder::ty).
pub const INTEGERS: &str = "u16 u32 u64 s16 s32 s64";
pub const SCALARS: &str = "b16 b32 b64 u16 u32 u64 s16 s32 s64 f32 f64";
pub const FLOATS: &str = "f16 f16x2 bf16 bf16x2 f32 f64";

/// The mask of the low `bits` bits.
pub fn low_bits(bits: u32) -> u64 {
    u64::MAX.checked_shl(bits).map_or(u64::MAX, |high| !high)
}

impl Type {
    pub fn named(name: &str) -> Option<Type> {
        TYPES.iter().copied().find(|ty| ty.name == name)
    }

    pub const fn untyped(bits: u32) -> Type {
        let name = match bits {
            8 => "b8",
            16 => "b16",
            32 => "b32",
            _ => "b64",
        };
        scalar(name, bits, Kind::Bits)
    }

    pub fn signed(self) -> bool {
        self.kind == Kind::Signed
    }

    pub fn format(self) -> Option<Format> {
        if let Kind::Float(format) = self.kind { Some(format) } else { None }
    }

    pub fn element_bits(self) -> u32 {
        self.bits / self.count
    }

    /// The integer in the lowest element of `bits`.
    #[inline]
    pub fn integer(self, bits: u64) -> i128 {
        let unused = 64 - (self.bits >> (self.count - 1));
        if self.signed() { ((bits << unused) as i64 >> unused).into() } else { (bits << unused >> unused).into() }
    }

    /// The nearest value of this integer type.
    pub fn clamp(self, value: i128) -> i128 {
        let max = i128::from(low_bits(self.element_bits() - u32::from(self.signed())));
        value.clamp(if self.signed() { -max - 1 } else { 0 }, max)
    }

    /// Applies `element` to each packed element of the operands.
    pub fn map<const N: usize>(self, operands: [u64; N], element: impl Fn([u64; N]) -> u64) -> u64 {
        let (bits, mask) = (self.element_bits(), low_bits(self.element_bits()));
        (0..self.count).map(|i| (element(operands.map(|x| x >> (i * bits) & mask)) & mask) << (i * bits)).sum()
    }
}

/// The bits of a number as a value of `ty`.
pub fn literal(operand: &Operand, ty: Type) -> Option<u64> {
    let integer = matches!(ty.kind, Kind::Signed | Kind::Unsigned);
    match (operand, ty.bits) {
        (&Operand::Integer(value), 1) => Some(if value == 0 { 0 } else { u32::MAX.into() }),
        (&Operand::Integer(value), _) if value == 0 || ty.format().is_none() => Some(value & low_bits(ty.bits)),
        (&Operand::Single(bits), 32) if !integer => Some(bits.into()),
        (&Operand::Single(bits), 64) if !integer => Some(f64::from(f32::from_bits(bits)).to_bits()),
        (&Operand::Double(value), 32) if !integer => Some((value as f32).to_bits().into()),
        (&Operand::Double(value), 64) if !integer => Some(value.to_bits()),
        _ => None,
    }
}
