//! The crate as its users see it. Cases written by real libraries come from `tests/data/checkpoints`, and also from
//! the folder that `BITTILE_SHARED` names.

mod accounting;
mod checker;
mod compound;
mod configs;
mod damage;
mod field;
mod gguf;
mod layouts;
mod matrices;
mod moe;
mod numbers;
mod packing;
mod paths;
mod published;
mod refusals;
mod renamings;
mod rotations;
mod settings;
mod stacks;
mod support;
