//! Arrival counters for split-K. Kernels that can run at the same time must not share a set.

use std::collections::HashMap;
use std::sync::OnceLock;
use std::thread::{self, ThreadId};

use parking_lot::Mutex;

use super::{Buffer, Stream};
use crate::Result;
use crate::backend::Handle;

/// `CU_STREAM_PER_THREAD`, which names another stream in each thread.
const PER_THREAD_STREAM: Handle = 2;

/// The sets that one [`Stream`] holds.
#[derive(Default)]
pub(super) struct Counters {
    shared: Mutex<Option<Buffer>>,
    per_thread: Mutex<HashMap<ThreadId, Option<Buffer>>>,
    pinned: OnceLock<Box<Pinned>>,
    /// The set of all the graphs that the caller captures, if they never run at the same time.
    pub of_graphs: OnceLock<Mutex<Option<Buffer>>>,
}

/// A list that only grows, so that its entries can be borrowed.
struct Pinned {
    set: Buffer,
    next: OnceLock<Box<Pinned>>,
}

impl Counters {
    /// The set of the work that runs on `stream` itself.
    pub fn of_stream(&self, stream: &Stream) -> Result<Buffer> {
        if stream.is_adopted() && stream.handle() == PER_THREAD_STREAM {
            return in_slot(self.per_thread.lock().entry(thread::current().id()).or_default(), stream);
        }
        in_slot(&mut self.shared.lock(), stream)
    }

    /// The set of a stream that all threads share, if it has been used.
    pub fn existing(&self) -> Option<Buffer> {
        self.shared.lock().clone()
    }

    /// Keeps `set` for as long as the stream lives.
    pub fn pin(&self, set: &Buffer) -> &Buffer {
        let mut link = &self.pinned;
        loop {
            let entry = link.get_or_init(|| Box::new(Pinned { set: set.clone(), next: OnceLock::new() }));
            if entry.set.address() == set.address() {
                return &entry.set;
            }
            link = &entry.next;
        }
    }
}

/// The set in `slot`, which is allocated on first use. That may be during a capture.
pub(super) fn in_slot(slot: &mut Option<Buffer>, stream: &Stream) -> Result<Buffer> {
    if let Some(set) = slot {
        return Ok(set.clone());
    }
    let set = Buffer::zeros_beside_capture(stream.device(), Stream::COUNTERS * size_of::<u32>())?;
    Ok(slot.insert(set).clone())
}
