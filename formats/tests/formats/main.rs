//! The crate as its users see it. Cases written by real libraries come from `tests/data/checkpoints`, and also from
//! the folder that `BITTILE_SHARED` names.

mod checker;
mod configs;
mod layouts;
mod matrices;
mod moe;
mod numbers;
mod packing;
mod published;
mod refusals;
mod support;
