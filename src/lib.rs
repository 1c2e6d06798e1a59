//! A tile language and compiler for quantized GEMM and MoE kernels.
