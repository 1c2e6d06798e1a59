//! The order that a kernel establishes between its accesses, and the record of those accesses.

mod block;
mod clock;
mod loads;
mod shadow;

pub use block::{Agent, Order, Released};
pub use clock::{Blocks, Clock, Fence, Phases};
pub use shadow::{Cause, Cell, LINE, Line, PageShadow, Probe, Record, Span};
