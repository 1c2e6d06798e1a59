//! The checks and timings behind the `bittile` command. This is no interface for other programs.

extern crate bittile_runtime as bittile;

pub mod bench;
mod choice;
pub mod ranks;
pub mod replay;
pub mod selftest;
mod subject;
pub mod timings;
#[cfg(feature = "terminal")]
pub mod tune;
pub mod verify;

/// An argument or a result that breaks the rule which `message` states.
fn invalid(message: impl Into<String>) -> bittile::Error {
    bittile::Error::InvalidArgument { message: message.into() }
}
