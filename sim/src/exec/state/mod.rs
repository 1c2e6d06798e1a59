//! What a block keeps between instructions.

pub mod barriers;
pub mod copies;
pub mod tensor_memory;
pub mod warp;
pub mod warpgroups;
