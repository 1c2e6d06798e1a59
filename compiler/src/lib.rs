//! The tile language of bittile and its compiler to PTX.
