//! The element types of tiles, as rustc sees them.

use bittile_formats::DType;
use half::{bf16, f16};

mod sealed {
    pub trait Sealed {}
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

/// Elements with arithmetic: `i32` and the floats.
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

impl sealed::Sealed for bool {}

impl Element for bool {
    const DTYPE: Option<DType> = Some(DType::I32);
}
