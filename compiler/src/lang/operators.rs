//! Rust's operators and comparisons on tiles. Integers wrap, divide towards zero and shift modulo 32.

use std::ops;

use half::{bf16, f16};

use super::{Element, IntoTile, Number, Operand, Tile};
use crate::ir::{Binary, Compare};

impl<T: Element> Tile<T> {
    #[track_caller]
    fn binary(self, op: Binary, other: impl Operand<T>) -> Self {
        let (a, b) = (self.value, other.into_operand().value);
        Self::build(|t| if T::IS_UNSIGNED { t.unsigned_binary(op, a, b) } else { t.binary(op, a, b) })
    }
}

macro_rules! operators {
    ($generics:tt $element:ty: $($op:ident $name:ident $method:ident $assign_name:ident $assign:ident),*) => {
        $(operators!(@one $generics $element: $op $name $method $assign_name $assign);)*
    };
    (@one [$($generics:tt)*] $element:ty: $op:ident $name:ident $method:ident $assign_name:ident $assign:ident) => {
        impl<$($generics)* R: Operand<$element>> ops::$name<R> for Tile<$element> {
            type Output = Self;

            #[track_caller]
            fn $method(self, other: R) -> Self {
                self.binary(Binary::$op, other)
            }
        }

        impl<$($generics)* R: Operand<$element>> ops::$assign_name<R> for Tile<$element> {
            #[track_caller]
            fn $assign(&mut self, other: R) {
                *self = self.binary(Binary::$op, other);
            }
        }
    };
}

operators!([T: Number,] T: Add Add add AddAssign add_assign, Sub Sub sub SubAssign sub_assign);
operators!([T: Number,] T: Mul Mul mul MulAssign mul_assign, Div Div div DivAssign div_assign);
operators!([] i32: Rem Rem rem RemAssign rem_assign, Xor BitXor bitxor BitXorAssign bitxor_assign);
operators!([] i32: Shl Shl shl ShlAssign shl_assign, Shr Shr shr ShrAssign shr_assign);
operators!([] i32: And BitAnd bitand BitAndAssign bitand_assign, Or BitOr bitor BitOrAssign bitor_assign);
operators!([] u32: Rem Rem rem RemAssign rem_assign, Xor BitXor bitxor BitXorAssign bitxor_assign);
operators!([] u32: Shl Shl shl ShlAssign shl_assign, Shr Shr shr ShrAssign shr_assign);
operators!([] u32: And BitAnd bitand BitAndAssign bitand_assign, Or BitOr bitor BitOrAssign bitor_assign);
operators!([] bool: And BitAnd bitand BitAndAssign bitand_assign, Or BitOr bitor BitOrAssign bitor_assign);

macro_rules! number_on_the_left {
    ($($number:ty, $element:ty);*) => {
        $(number_on_the_left!(@all $number, $element: Add add, Sub sub, Mul mul, Div div);)*
    };
    (@all $number:ty, $element:ty: $($name:ident $method:ident),*) => {$(
        impl ops::$name<Tile<$element>> for $number {
            type Output = Tile<$element>;

            #[track_caller]
            fn $method(self, other: Tile<$element>) -> Tile<$element> {
                IntoTile::<$element>::into_tile(self).binary(Binary::$name, other)
            }
        }
    )*};
}

number_on_the_left!(i32, i32; f32, f32; f32, f16; f32, bf16);

impl<T: Number> ops::Neg for Tile<T> {
    type Output = Self;

    #[track_caller]
    fn neg(self) -> Self {
        Self::build(|t| {
            let minus_one = if T::KNOWN.is_float() { t.float(-1.0, T::KNOWN) } else { t.int(-1) };
            t.binary(Binary::Mul, self.value, minus_one)
        })
    }
}

impl ops::Not for Tile<bool> {
    type Output = Self;

    #[track_caller]
    fn not(self) -> Self {
        Self::build(|t| t.binary_with(Binary::Xor, self.value, 1))
    }
}

macro_rules! comparisons {
    ($($method:ident $op:ident $swap:literal $doc:literal;)*) => {$(
        #[doc = $doc]
        #[track_caller]
        pub fn $method(self, other: impl Operand<T>) -> Tile<bool> {
            let (op, other) = (Compare::$op, other.into_operand().value);
            let (a, b) = if $swap { (other, self.value) } else { (self.value, other) };
            Tile::build(|t| if T::IS_UNSIGNED { t.unsigned_compare(op, a, b) } else { t.compare(op, a, b) })
        }
    )*};
}

impl<T: Number> Tile<T> {
    comparisons! {
        eq Eq false "Where the elements are equal.";
        ne Ne false "Where the elements differ, or one is NaN.";
        lt Lt false "Where this tile's element is smaller.";
        le Le false "Where this tile's element is smaller or equal.";
        gt Lt true "Where this tile's element is larger.";
        ge Le true "Where this tile's element is larger or equal.";
    }

    /// The smaller of two elements. NaN loses to a number.
    #[track_caller]
    pub fn min(self, other: impl Operand<T>) -> Self {
        self.binary(Binary::Min, other)
    }

    /// The larger of two elements. NaN loses to a number.
    #[track_caller]
    pub fn max(self, other: impl Operand<T>) -> Self {
        self.binary(Binary::Max, other)
    }

    /// Limits each element to a range. NaN stays NaN.
    #[track_caller]
    pub fn clamp(self, low: impl Operand<T>, high: impl Operand<T>) -> Self {
        let limited = self.max(low).min(high);
        if T::KNOWN.is_float() { self.ne(self).select(self, limited) } else { limited }
    }
}

impl Tile<i32> {
    /// Divides an element that is not negative, rounding up.
    #[track_caller]
    pub fn div_ceil(self, divisor: impl IntoTile<i32>) -> Self {
        (self + (divisor.into_tile() - 1)) / divisor
    }
}

impl Tile<bool> {
    /// `yes` where this holds, and `no` elsewhere.
    #[track_caller]
    pub fn select<T: Element>(self, yes: Tile<T>, no: impl Operand<T>) -> Tile<T> {
        let no = no.into_operand();
        Tile::build(|t| t.select(self.value, yes.value, no.value))
    }
}
