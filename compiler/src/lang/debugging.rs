//! Looking into a kernel: while it is traced, and while it runs.

use std::any::type_name;
use std::fmt;

use bittile_formats::DType;

use super::tracer::{Tracer, size, type_of, with};
use super::{Element, Tile, block_id};
use crate::ir::{Message, Op, Type};

/// Prints `tile` on standard output whenever a block gets here, with this line, the block and `label`.
///
/// A GPU's lines appear when the host next waits for it, and those of different blocks may be mixed.
#[track_caller]
pub fn print<T: Element>(label: impl fmt::Display, tile: Tile<T>) {
    let (label, block) = (label.to_string(), [block_id(0).value, block_id(1).value, block_id(2).value]);
    with(|t| {
        Tile::<T>::check_indices(t, false);
        let (dtype, conversion) = match t.kernel.dtype(tile.value).is_float() {
            true => (DType::F32, "%.7g"),
            false => (DType::I32, if T::IS_UNSIGNED { "%u" } else { "%d" }),
        };
        let (wide, message) = (t.cast(tile.value, dtype), t.message(label));
        t.pinned(Op::Print(message, conversion, wide, block), Type::INDEX);
    });
}

/// Stops the kernel unless every element of `holds` does, and reports this line with `message`.
///
/// On a GPU the report goes to standard error, and as after any fault the context is lost.
#[track_caller]
pub fn assert(holds: Tile<bool>, message: impl fmt::Display) {
    let text = message.to_string();
    with(|t| t.pinned(Op::Assert(holds.value, Some(t.message(text))), Type::INDEX));
}

impl Tracer {
    /// The driver would end the text at a zero byte.
    fn message(&self, text: String) -> Message {
        Message { text: text.replace('\0', "\\0"), site: self.site }
    }
}

/// Shows the type and the shape, as in `Tile<f32>[64x128]`. The values exist only on the device: see [`print()`].
impl<T> fmt::Debug for Tile<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = type_name::<T>().rsplit("::").next().unwrap_or_default();
        match type_of(self.value) {
            Some(ty) if name == "Any" => write!(f, "Tile<{}>[{}]", ty.dtype, size(ty.shape)),
            Some(ty) => write!(f, "Tile<{name}>[{}]", size(ty.shape)),
            None => write!(f, "Tile<{name}>"),
        }
    }
}
