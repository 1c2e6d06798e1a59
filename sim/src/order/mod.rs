//! The order that a kernel establishes between its accesses, and the record of those accesses.

mod clock;
mod cluster;
mod loads;
mod shadow;

pub use clock::{Clock, Clusters, Fence, Phases, Times};
pub use cluster::{Agent, Event, Order, Released};
pub use shadow::{Cause, Cell, LINE, Line, PageShadow, Probe, Record, Span};
