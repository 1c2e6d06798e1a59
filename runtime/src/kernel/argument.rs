//! The parameters of a kernel and the arguments of a launch, without their Rust types.

use bittile_compiler::lang::{ActivationsSpec, MatrixSpec, WeightsSpec};

use crate::{DeviceWeights, Error, QuantizedTensor, Result, Tensor};

/// One argument of [`Variant::launch`](super::Variant::launch). A kernel's own `launch` makes these.
#[derive(Clone, Copy, Debug)]
pub struct Argument<'a>(pub(crate) Value<'a>);

#[derive(Clone, Copy, Debug)]
pub(crate) enum Value<'a> {
    Absent,
    Matrix(&'a Tensor),
    Weights(&'a DeviceWeights),
    Activations(&'a QuantizedTensor),
    Integer(i32),
    Float(f32),
}

macro_rules! arguments {
    ($($host:ty => $variant:ident),*) => {$(
        impl<'a> From<$host> for Argument<'a> {
            fn from(host: $host) -> Self {
                Self(Value::$variant(host))
            }
        }
    )*};
}

arguments!(&'a Tensor => Matrix, &'a mut Tensor => Matrix, &'a DeviceWeights => Weights, i32 => Integer, f32 => Float);
arguments!(&'a QuantizedTensor => Activations, &'a mut QuantizedTensor => Activations);

impl<'a, A: Into<Argument<'a>>> From<Option<A>> for Argument<'a> {
    fn from(host: Option<A>) -> Self {
        host.map_or(Self(Value::Absent), Into::into)
    }
}

/// What a kernel was specialised on, of one parameter.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Spec {
    Absent,
    Matrix(MatrixSpec),
    Weights(WeightsSpec),
    Activations(ActivationsSpec),
    Integer,
    Float,
    Counters(bool),
    /// A trace-time value as text, or why it cannot be serialised.
    Value(Result<String, String>),
}

macro_rules! specs {
    ($($spec:ty => $variant:ident),*) => {$(
        impl From<$spec> for Spec {
            fn from(spec: $spec) -> Self {
                Self::$variant(spec)
            }
        }

        impl From<Option<$spec>> for Spec {
            fn from(spec: Option<$spec>) -> Self {
                spec.map_or(Self::Absent, Self::$variant)
            }
        }
    )*};
}

specs!(MatrixSpec => Matrix, WeightsSpec => Weights, ActivationsSpec => Activations);

/// One parameter of a kernel.
#[derive(Clone, Debug, PartialEq)]
pub struct Slot {
    pub(crate) name: &'static str,
    pub(crate) spec: Spec,
    pub(crate) writable: bool,
}

#[allow(missing_docs)]
impl Slot {
    pub fn memory(name: &'static str, spec: impl Into<Spec>, writable: bool) -> Self {
        Self { name, spec: spec.into(), writable }
    }

    pub fn integer(name: &'static str) -> Self {
        Self::memory(name, Spec::Integer, false)
    }

    pub fn float(name: &'static str) -> Self {
        Self::memory(name, Spec::Float, false)
    }

    pub fn counters(name: &'static str, present: bool) -> Self {
        Self::memory(name, Spec::Counters(present), false)
    }

    pub fn value(name: &'static str, text: Result<String, String>) -> Self {
        Self::memory(name, Spec::Value(text), false)
    }

    /// Whether a launch has an argument for it.
    pub(crate) fn takes_argument(&self) -> bool {
        !matches!(self.spec, Spec::Counters(_) | Spec::Value(_))
    }
}

impl Tensor {
    /// What a kernel that takes this as a `Matrix` is specialised on: its type, its width and its alignment.
    pub fn spec(&self) -> Result<MatrixSpec> {
        let (cols, limit) = (self.cols(), MatrixSpec::LARGEST_EXTENT);
        if cols > limit as usize {
            return Err(Error::invalid(format!("a kernel takes at most {limit} columns, not {cols}")));
        }
        // The stride counts even for one row, so that the kernel still serves when there are more.
        Ok(MatrixSpec::new(self.dtype(), cols as u32, self.address() as u32 | self.row_stride_bytes() as u32))
    }
}
