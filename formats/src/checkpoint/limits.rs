//! The limits on what a checkpoint may hold, which `Checkpoint` publishes.

pub(super) const MAX_CONFIG_BYTES: u64 = 16 << 20;
pub(super) const MAX_INDEX_BYTES: u64 = 128 << 20;
pub(super) const MAX_EXPERTS: usize = 1 << 16;
