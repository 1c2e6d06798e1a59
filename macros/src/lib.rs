//! The kernel attributes of bittile.
