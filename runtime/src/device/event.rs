//! Points in a stream, for timing and for ordering one stream after another.

use std::time::Duration;

use super::{Device, Stream};
use crate::Result;
use crate::backend::Handle;

/// A marker that happens when a stream reaches it.
#[derive(Debug)]
pub struct Event {
    device: Device,
    handle: Handle,
}

impl Event {
    /// Creates an event that has not been recorded.
    pub fn new(device: &Device) -> Result<Self> {
        Ok(Self { device: device.clone(), handle: device.backend().create_event()? })
    }

    /// The device that the event belongs to.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Places the event after the work queued on `stream` so far, replacing any earlier placement.
    pub fn record(&self, stream: &Stream) -> Result<()> {
        stream.device().expect_same(&self.device, "event")?;
        stream.expect_not_capturing("record an event")?;
        self.device.backend().record_event(self.handle, stream.handle())
    }

    /// Waits for both events, and gives the GPU's time from `start` to this one. The simulator measures no time.
    pub fn elapsed_since(&self, start: &Event) -> Result<Duration> {
        self.device.expect_same(&start.device, "event")?;
        self.device.backend().elapsed(start.handle, self.handle)
    }

    pub(super) fn handle(&self) -> Handle {
        self.handle
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        self.device.backend().destroy_event(self.handle);
    }
}
