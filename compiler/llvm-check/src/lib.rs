//! Only a build script, which says how to get LLVM when there is none.
//!
//! Cargo starts first what most other steps wait for. As a dependency of the compiler's own build script this one runs
//! before llvm-sys can stop the build, with its advice to compile LLVM from source.
