//! The checks and timings behind the `bittile` command. This is no interface for other programs.
#![doc(hidden)]

extern crate bittile_runtime as bittile;

pub mod bench;
mod choice;
pub mod selftest;
mod subject;
pub mod timings;

/// An argument or a result that breaks the rule which `message` states.
fn invalid(message: impl Into<String>) -> bittile::Error {
    bittile::Error::InvalidArgument { message: message.into() }
}
