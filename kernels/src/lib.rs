//! The kernels and layers that ship with bittile.
