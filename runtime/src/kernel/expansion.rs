//! What the attributes expand to. Not for use by hand.

#![allow(missing_docs)]

use std::fmt;

use bittile_compiler::Tiling;
pub use bittile_compiler::expansion::{branch, for_loop, set_grid, while_loop};
use bittile_compiler::lang::{ActivationsSpec, MatrixSpec, WeightsSpec, require};
use bittile_formats::DType;

pub use super::argument::Slot;
pub use super::family::Identity;
pub use super::spelling::{SpellBySerde, Spelled, Spelling, spell_fields};
use crate::{DeviceWeights, Family, QuantizedTensor, Result, Tensor};

pub fn family(
    kernel: Identity,
    slots: Vec<Slot>,
    space: Space,
    body: impl Fn(Tiling) + Send + Sync + 'static,
) -> Family {
    Family::new(kernel, slots, space, body)
}

/// What a kernel does with a parameter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Memory {
        writable: bool,
        holds_i64: bool,
    },
    Scalar,
    /// The kernel is specialised on it.
    Value,
}

/// Supplies a kernel's `family_from` with one parameter after the other, so that a binding can call any kernel.
pub trait Source<T> {
    fn take(&mut self, name: &'static str, role: Role) -> Option<T>;
}

/// The attribute's `tune(..)`. Fields that it leaves out keep the default tiling's values.
pub struct Space(Vec<Tiling>);

impl Default for Space {
    fn default() -> Self {
        Self(vec![Tiling::default()])
    }
}

impl Space {
    pub fn vary<T: Copy>(self, values: &[T], set: fn(&mut Tiling, T)) -> Self {
        let vary = |mut tiling| {
            values.iter().map(move |&value| {
                set(&mut tiling, value);
                tiling
            })
        };
        Self(self.0.into_iter().flat_map(vary).collect())
    }

    /// The value of a kernel's own parameter `name`. A tiling that has none gets the first of the `values` to tune.
    pub fn value_of(tiling: Tiling, name: &str, values: &[i32]) -> i32 {
        tiling.parameter(name).or(values.first().copied()).unwrap_or_default()
    }

    pub(super) fn has_parameter(&self, name: &str) -> bool {
        self.0.iter().any(|tiling| tiling.parameter(name).is_some())
    }

    pub(super) fn tilings(&self) -> Vec<Tiling> {
        self.0.clone()
    }
}

/// A host argument that has a spec.
pub trait Specialize {
    type Spec;

    fn specialize(self) -> Result<Self::Spec>;
}

impl Specialize for &Tensor {
    type Spec = MatrixSpec;

    fn specialize(self) -> Result<MatrixSpec> {
        self.spec()
    }
}

impl Specialize for &QuantizedTensor {
    type Spec = ActivationsSpec;

    fn specialize(self) -> Result<ActivationsSpec> {
        self.spec()
    }
}

impl Specialize for &DeviceWeights {
    type Spec = WeightsSpec;

    fn specialize(self) -> Result<WeightsSpec> {
        Ok(self.spec())
    }
}

impl<S: Specialize> Specialize for Option<S> {
    type Spec = Option<S::Spec>;

    fn specialize(self) -> Result<Self::Spec> {
        self.map(S::specialize).transpose()
    }
}

/// The element type of a generic: that of the first matrix that is there, if its bound admits it.
#[track_caller]
pub fn element(holders: &[(&str, Option<MatrixSpec>)], admitted: &[DType]) -> Option<DType> {
    let Some((name, dtype)) = holders.iter().find_map(|(name, spec)| Some((name, spec.as_ref()?.dtype))) else {
        return admitted.first().copied();
    };
    require(admitted.contains(&dtype), format_args!("`{name}` holds {dtype}, but this kernel takes {}", or(admitted)));
    Some(dtype)
}

#[derive(Clone, Copy, PartialEq)]
pub enum Scales {
    Channel,
    AnyGroup,
    Group(u32),
}

impl fmt::Display for Scales {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Channel => f.write_str("per channel"),
            Self::AnyGroup => f.write_str("per group"),
            Self::Group(size) => write!(f, "per group of {size}"),
        }
    }
}

#[track_caller]
pub fn restrict_bits(name: &str, spec: impl Into<Option<WeightsSpec>>, admitted: impl IntoIterator<Item = u32>) {
    let Some(bits) = spec.into().map(|spec| spec.layout.code.bits()) else { return };
    let admitted: Vec<u32> = admitted.into_iter().take_while(|&bits| bits <= 32).collect();
    let message = format_args!("`{name}` has {bits}-bit weights, but this kernel's `bits` are {}", or(&admitted));
    require(admitted.contains(&bits), message);
}

#[track_caller]
pub fn restrict_scales(name: &str, spec: impl Into<Option<WeightsSpec>>, admitted: &[Scales]) {
    let Some(spec) = spec.into() else { return };
    let scales = spec.layout.groups.map_or(Scales::Channel, |groups| Scales::Group(groups.size));
    let fits = admitted.contains(&scales) || scales != Scales::Channel && admitted.contains(&Scales::AnyGroup);
    require(fits, format_args!("`{name}` has scales {scales}, but this kernel's `scales` are {}", or(admitted)));
}

fn or(items: &[impl fmt::Display]) -> String {
    let mut words: Vec<String> = items.iter().map(ToString::to_string).collect();
    let last = words.pop().unwrap_or_else(|| "none".into());
    if words.is_empty() { last } else { format!("{} or {last}", words.join(", ")) }
}
