//! The passes over the tile IR. Constants are folded and equal nodes shared as it is built, so there are few.

mod fuse;
pub(crate) mod induction;
mod pad;
mod prune;
mod sink_scales;
mod spans;
mod turn;
mod widen;

use crate::error::Result;
use crate::ir::Kernel;

/// A copy whose loads are those that a ring would hold: with spans, and padded.
pub(crate) fn as_copied(kernel: &Kernel) -> Kernel {
    let mut kernel = kernel.clone();
    [prune::run, spans::run, pad::run].into_iter().for_each(|pass| pass(&mut kernel));
    kernel
}

pub(crate) fn run(kernel: &mut Kernel) -> Result<()> {
    for pass in
        [prune::run, turn::running_sums, sink_scales::run, fuse::run, widen::run, spans::run, turn::dots, pad::run]
    {
        pass(kernel);
        kernel.verify()?;
    }
    Ok(())
}
