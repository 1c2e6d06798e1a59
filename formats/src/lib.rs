//! Number types, quantization schemes, weight packing and checkpoint readers for bittile.
