//! The `bittile` command.

fn main() {}
