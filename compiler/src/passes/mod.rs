//! The passes over the tile IR. Constants are folded and equal nodes shared as it is built, so there are few.

pub(crate) mod induction;
mod pad;
mod prune;
mod sink_scales;
mod spans;
mod turn;
mod widen;

use crate::error::Result;
use crate::ir::Kernel;

pub(crate) fn run(kernel: &mut Kernel) -> Result<()> {
    for pass in [prune::run, turn::running_sums, sink_scales::run, widen::run, spans::run, turn::dots, pad::run] {
        pass(kernel);
        kernel.verify()?;
    }
    Ok(())
}
