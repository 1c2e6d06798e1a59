//! The passes over the tile IR. Constants are folded and equal nodes shared as it is built, so there are few.

mod prune;
mod sink_scales;
mod widen;

use crate::error::Result;
use crate::ir::Kernel;

pub(crate) fn run(kernel: &mut Kernel) -> Result<()> {
    for pass in [prune::run, sink_scales::run, widen::run] {
        pass(kernel);
        kernel.verify()?;
    }
    Ok(())
}
