//! The language, its launcher, the cache and the tuner, through the public API alone.

mod blackwell;
mod bundles;
mod cache;
mod casts;
mod clusters;
mod common;
mod control;
mod dots;
mod elementwise;
mod epilogues;
mod examples;
mod hints;
mod launch;
mod memory;
mod messages;
mod overflow;
mod ping_pong;
mod plans;
mod programs;
mod reductions;
mod release;
mod tuner;
mod weights;
