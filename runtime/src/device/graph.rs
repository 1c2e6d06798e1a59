//! Captured work, replayed with one call to the driver.

use std::fmt;
use std::sync::Arc;

use super::Stream;
use super::queue::Holdings;
use crate::Result;
use crate::backend::Handle;

/// The work recorded by [`Stream::capture`].
pub struct Graph {
    stream: Stream,
    handle: Handle,
    _holdings: Option<Arc<Holdings>>,
}

impl Graph {
    pub(super) fn new(stream: Stream, handle: Handle, holdings: Option<Arc<Holdings>>) -> Self {
        Self { stream, handle, _holdings: holdings }
    }

    /// Queues the work again. It goes on the stream that captured it, in order with its other work.
    pub fn replay(&self) -> Result<()> {
        self.stream.expect_not_capturing("replay a graph")?;
        self.stream.recover(self.stream.device().backend().replay(self.handle, self.stream.handle()))
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Graph").field(&self.stream).finish()
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        self.stream.device().backend().destroy_graph(self.handle);
    }
}
