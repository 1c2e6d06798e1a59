//! The form in which weights lie on a device, and the host code that converts to and from it.

mod compound;
mod folded;
mod layout;
mod pack;
mod placement;
mod shuffle;
mod unpack;

pub use layout::{GroupScales, PackedArray, PackedLayout, paired};
pub use pack::PackedChunk;
pub use placement::{Encoding, Piece, Placement, Register};
