//! The element types of tiles, as rustc sees them.

use bittile_formats::DType;
use half::{bf16, f16};

mod sealed {
    pub trait Sealed {
        /// Whether it is `u32`, which the IR holds as i32.
        const IS_UNSIGNED: bool = false;
        /// Whether it is `i64`, which takes two columns of i32.
        const IS_PAIR: bool = false;
    }
}

/// What a tile can hold.
pub trait Element: sealed::Sealed + Copy + 'static {
    /// The type in memory, where the Rust type decides it.
    const DTYPE: Option<DType>;
}

/// An element type that the Rust type decides.
pub trait Known: Element {
    /// The type in memory.
    const KNOWN: DType;
}

/// Elements with arithmetic: `i32`, `u32` and the floats.
pub trait Number: Known {}

/// `f32`, `f16` and `bf16`.
pub trait Float: Number {}

/// An element type that is a value while tracing, such as one that a scheme chooses.
/// Such tiles can be loaded, stored, cast and multiplied by `dot`.
#[derive(Clone, Copy, Debug)]
pub enum Any {}

impl sealed::Sealed for Any {}

impl Element for Any {
    const DTYPE: Option<DType> = None;
}

macro_rules! elements {
    ($($rust:ty => $dtype:ident $(+ $class:ident)*;)*) => {$(
        impl sealed::Sealed for $rust {}

        impl Element for $rust {
            const DTYPE: Option<DType> = Some(DType::$dtype);
        }

        impl Known for $rust {
            const KNOWN: DType = DType::$dtype;
        }

        $(impl $class for $rust {})*
    )*};
}

elements! {
    f32 => F32 + Number + Float;
    f16 => F16 + Number + Float;
    bf16 => Bf16 + Number + Float;
    i32 => I32 + Number;
    i8 => I8;
    u8 => U8;
}

impl sealed::Sealed for u32 {
    const IS_UNSIGNED: bool = true;
}

/// In memory, these are the bits of an i32 tensor.
impl Element for u32 {
    const DTYPE: Option<DType> = Some(DType::I32);
}

impl Known for u32 {
    const KNOWN: DType = DType::I32;
}

impl Number for u32 {}

impl sealed::Sealed for i64 {
    const IS_PAIR: bool = true;
}

/// Indices, which can be loaded and cast to `i32`. In memory, each is two columns of an i32 tensor, the low half first.
impl Element for i64 {
    const DTYPE: Option<DType> = Some(DType::I32);
}

impl sealed::Sealed for bool {}

impl Element for bool {
    const DTYPE: Option<DType> = Some(DType::I32);
}
