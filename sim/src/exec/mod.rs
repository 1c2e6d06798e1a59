//! Runs a decoded kernel. [`grid`] schedules clusters on host threads, [`cluster`] schedules a cluster's warps, [`warp`]
//! their diverged lanes; each other file adds one family of instructions to [`cluster::Cluster`].

mod access;
mod atomic;
mod barrier;
mod bulk;
mod cluster;
mod collective;
mod counters;
mod cp_async;
mod descriptor;
mod grid;
mod launch_control;
mod mbarrier;
mod mma;
mod operands;
mod printing;
mod product;
mod registers;
mod staging;
mod state;
mod store_async;
mod tcgen05;
mod tile;
mod transfer;
mod warp;
mod warpgroup;
mod wgmma;

pub use grid::run_grid;

use crate::Error;

/// Boxed, because every instruction returns one.
type Step<T = ()> = Result<T, Box<Error>>;

/// The `index`th of a permutation of `0..count` that `seed` chooses. Seed 0 gives the identity.
fn shuffled(index: u32, count: u32, seed: u64) -> u32 {
    // Multiplying by a prime above `count` permutes the residues.
    const PRIMES: [u64; 4] = [4_294_967_311, 6_000_000_001, 8_589_934_609, 10_000_000_019];
    if seed == 0 {
        return index;
    }
    let (mixed, count) = (seed.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 24, u64::from(count));
    let position = (u64::from(index) * (PRIMES[mixed as usize % 4] % count) + mixed / 8 % count) % count;
    (if mixed & 4 == 0 { position } else { count - 1 - position }) as u32
}
