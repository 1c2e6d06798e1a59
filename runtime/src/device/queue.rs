//! Where one operation on a stream goes: to the device, or into the graph that is being captured.

use std::any::Any;
use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::{Buffer, Function, Launch, Stream, counters};
use crate::Result;
use crate::backend::Kept;

/// What the work that one stream put into one graph uses. The graph owns it.
#[derive(Default)]
pub(super) struct Holdings {
    /// By address, so that each is there once.
    kept: Mutex<HashMap<usize, Kept>>,
    counters: Mutex<Option<Buffer>>,
}

/// A stream whose capture has been looked up, for the length of one operation.
pub(crate) struct Queue<'a> {
    pub stream: &'a Stream,
    pub(super) graph: Option<Arc<Holdings>>,
}

impl Queue<'_> {
    /// Makes the graph, if there is one, hold `buffer`.
    pub fn keep_alive(&self, buffer: &Buffer) {
        self.keep(&buffer.0);
    }

    pub(super) fn keep<T: Any + Send + Sync>(&self, used: &Arc<T>) {
        if let Some(graph) = &self.graph {
            graph.kept.lock().entry(Arc::as_ptr(used).addr()).or_insert_with(|| used.clone());
        }
    }

    /// Counters that nothing which can run at the same time uses.
    ///
    /// A caller's graph may replay on any stream, so it has its own. On a stream that bittile created, every graph is
    /// a [`Graph`](super::Graph), which takes its turn on that stream.
    pub fn counters(&self) -> Result<Buffer> {
        match &self.graph {
            Some(graph) if self.stream.is_adopted() => {
                let mut own = graph.counters.lock();
                if let Some(shared) = self.stream.own_counters().of_graphs.get().filter(|_| own.is_none()) {
                    *own = Some(counters::in_slot(&mut shared.lock(), self.stream)?);
                }
                counters::in_slot(&mut own, self.stream)
            }
            _ => self.stream.own_counters().of_stream(self.stream),
        }
    }

    /// # Safety
    /// As for [`Stream::launch`].
    pub unsafe fn launch(&self, function: &Function, launch: &Launch, params: &[u8]) -> Result<()> {
        let (stream, device) = (self.stream, self.stream.device());
        device.expect_same(function.device(), "kernel")?;
        function.check_launch(launch, params)?;
        if launch.grid.contains(&0) {
            return Ok(());
        }
        self.keep(&function.0);
        // Starting early is only safe for code that waits for its predecessor.
        let launch = launch.dependent(launch.dependent && function.waits_for_predecessor());
        stream.recover(device.backend().launch(stream.handle(), function, &launch, params))
    }
}
