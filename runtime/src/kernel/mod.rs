//! Kernels written in the language, from their specs to a checked launch.
//!
//! A [`Family`] is a kernel specialised on its arguments; a [`Variant`] is a family with one tiling, loaded on a
//! device. The module that `#[quant_kernel]` generates is a typed front for the two.

mod argument;
mod call;
pub mod expansion;
mod family;
mod quantized;
mod spelling;
mod variant;
mod weights;

pub use argument::Argument;
pub(crate) use argument::{Slot, Spec, Value};
pub use family::Family;
pub(crate) use family::{Identity, warn_once};
pub use quantized::QuantizedTensor;
pub(crate) use spelling::{Spelled, spell, spell_fields, spell_name, spell_wrapped};
pub use variant::Variant;
pub(crate) use variant::WeakVariant;
pub use weights::DeviceWeights;
