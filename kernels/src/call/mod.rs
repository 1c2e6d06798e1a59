//! What every layer does with a call: check its arguments, find its kernels, and lay out its workspace.

pub(crate) mod arena;
mod arguments;
mod prepared;

pub(crate) use arguments::{check_counters, check_output, check_workspace, describe_ends};
pub(crate) use prepared::{Call, PreparedCalls, serves};
