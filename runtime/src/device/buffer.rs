//! Untyped device memory. Every access is checked against the buffer's length before it reaches the device.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::stream::expect_thread_not_capturing;
use super::{Device, Stream};
use crate::backend::Rows;
use crate::{Error, Result};

/// A range of device memory, owned or adopted. Clones share it.
#[derive(Clone)]
pub struct Buffer(pub(super) Arc<Allocation>);

pub(super) struct Allocation {
    device: Device,
    address: u64,
    len: usize,
    owner: Owner,
}

enum Owner {
    Bittile,
    /// Nothing is done for its memory.
    Caller,
    /// Freeing the byte at `witness` waits for the device, and unlike a wait for the context it harms no capture. Only
    /// then is the guard dropped, so an allocator that hands the memory out again at once is safe.
    Guard {
        witness: u64,
        guard: Box<dyn Send + Sync>,
    },
}

impl Buffer {
    /// Allocates `len` bytes, aligned to 256, with undefined contents. An empty buffer has address 0.
    pub fn new(device: &Device, len: usize) -> Result<Self> {
        expect_thread_not_capturing("allocate")?;
        device.backend().drop_after_graphs();
        let buffer = Self::allocate(device, len)?;
        if len > 0 {
            device.backend().unload_retired_modules();
        }
        Ok(buffer)
    }

    fn allocate(device: &Device, len: usize) -> Result<Self> {
        let address = if len == 0 { 0 } else { device.backend().allocate(len)? };
        device.0.bytes_in_use.fetch_add(len, Ordering::Relaxed);
        let owner = if len > 0 { Owner::Bittile } else { Owner::Caller };
        Ok(Self(Arc::new(Allocation { device: device.clone(), address, len, owner })))
    }

    /// Allocates `len` zero bytes, ready for any stream on return.
    pub fn zeros(device: &Device, len: usize) -> Result<Self> {
        Self::new(device, len)?.zeroed()
    }

    /// As [`zeros`](Self::zeros), also while this thread captures a graph, and without harming that.
    pub(super) fn zeros_beside_capture(device: &Device, len: usize) -> Result<Self> {
        let mut buffer = None;
        device.backend().beside_capture(&mut || {
            buffer = Some(Self::allocate(device, len)?.zeroed()?);
            Ok(())
        })?;
        Ok(buffer.expect("the work has run"))
    }

    fn zeroed(self) -> Result<Self> {
        if !self.is_empty() {
            let device = self.device();
            device.backend().fill(device.0.setup_stream, self.address(), self.len(), 0)?;
            device.backend().synchronize(device.0.setup_stream)?;
        }
        Ok(self)
    }

    /// Allocates a copy of `bytes`, ready for any stream on return.
    pub fn from_bytes(device: &Device, bytes: &[u8]) -> Result<Self> {
        let buffer = Self::new(device, bytes.len())?;
        if !bytes.is_empty() {
            device.backend().upload(device.0.setup_stream, Rows::dense(buffer.address(), bytes.len()), bytes)?;
        }
        Ok(buffer)
    }

    /// Wraps memory that the caller owns and will free.
    ///
    /// # Safety
    /// The `len` bytes at `address` must be memory of `device`, and stay allocated while work that uses them can run.
    pub unsafe fn adopt(device: &Device, address: u64, len: usize) -> Self {
        Self(Arc::new(Allocation { device: device.clone(), address, len, owner: Owner::Caller }))
    }

    /// Wraps a caller's memory, and keeps `guard` until no clone, graph or queued work can use that any more.
    ///
    /// # Safety
    /// The `len` bytes at `address` must be memory of `device`, and stay allocated for as long as `guard` lives.
    #[doc(hidden)]
    pub unsafe fn borrow(device: &Device, address: u64, len: usize, guard: impl Send + Sync + 'static) -> Result<Self> {
        expect_thread_not_capturing("borrow memory")?;
        let owner = Owner::Guard { witness: device.backend().allocate(1)?, guard: Box::new(guard) };
        Ok(Self(Arc::new(Allocation { device: device.clone(), address, len, owner })))
    }

    /// Whether anyone else has a handle to the memory, and so could write it.
    pub(crate) fn is_reachable_elsewhere(&self) -> bool {
        !matches!(self.0.owner, Owner::Bittile) || Arc::strong_count(&self.0) > 1
    }

    /// The device that holds the memory.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// The device address of the first byte.
    pub fn address(&self) -> u64 {
        self.0.address
    }

    /// The size in bytes.
    pub fn len(&self) -> usize {
        self.0.len
    }

    /// Whether the size is zero.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Writes `bytes` at `offset`, after the stream's earlier work, and waits for it.
    pub fn upload(&self, stream: &Stream, offset: usize, bytes: &[u8]) -> Result<()> {
        stream.upload(Rows::dense(self.locate(stream, offset, bytes.len())?, bytes.len()), bytes)
    }

    /// Reads into `bytes` from `offset`, after the stream's earlier work, and waits for it.
    pub fn download(&self, stream: &Stream, offset: usize, bytes: &mut [u8]) -> Result<()> {
        stream.download(Rows::dense(self.locate(stream, offset, bytes.len())?, bytes.len()), bytes)
    }

    /// Reads the whole buffer, after the stream's earlier work.
    pub fn to_vec(&self, stream: &Stream) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.len()];
        self.download(stream, 0, &mut bytes)?;
        Ok(bytes)
    }

    /// Queues setting `len` bytes from `offset` to `value`. Can be captured.
    pub fn fill(&self, stream: &Stream, offset: usize, len: usize, value: u8) -> Result<()> {
        let address = self.locate(stream, offset, len)?;
        if len == 0 {
            return Ok(());
        }
        stream.queue()?.keep_alive(self);
        self.device().backend().fill(stream.handle(), address, len, value)
    }

    /// Fills the buffer with `0xFF`, a NaN in the 16- and 32-bit float types, to show up what a kernel fails to write
    /// or should not read. The simulator also counts the bytes as uninitialised again.
    pub fn poison(&self, stream: &Stream) -> Result<()> {
        stream.expect_not_capturing("poison a buffer")?;
        self.fill(stream, 0, self.len(), 0xFF)?;
        if self.is_empty() { Ok(()) } else { self.device().backend().mark_uninitialized(self.address(), self.len()) }
    }

    /// Queues copying `len` bytes from `source` at `source_offset` to this buffer at `offset`. Can be captured.
    pub fn copy_from(
        &self,
        stream: &Stream,
        offset: usize,
        source: &Buffer,
        source_offset: usize,
        len: usize,
    ) -> Result<()> {
        let (to, from) = (self.locate(stream, offset, len)?, source.locate(stream, source_offset, len)?);
        if len == 0 {
            return Ok(());
        }
        if to.abs_diff(from) < len as u64 {
            return Err(Error::invalid("the source and the destination of a device copy overlap"));
        }
        let queue = stream.queue()?;
        queue.keep_alive(self);
        queue.keep_alive(source);
        self.device().backend().copy(stream.handle(), to, from, len)
    }

    /// The address of `len` bytes at `offset`, if they are inside the buffer and `stream` can reach them.
    fn locate(&self, stream: &Stream, offset: usize, len: usize) -> Result<u64> {
        stream.device().expect_same(self.device(), "buffer")?;
        self.expect_inside(offset, len)?;
        Ok(self.address() + offset as u64)
    }

    pub(crate) fn expect_inside(&self, offset: usize, len: usize) -> Result<()> {
        match offset.checked_add(len) {
            Some(end) if end <= self.len() => Ok(()),
            _ => Err(Error::OutOfBounds { offset, len, size: self.len() }),
        }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} bytes at {:#x} on {})", self.len(), self.address(), self.device())
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        match std::mem::replace(&mut self.owner, Owner::Caller) {
            Owner::Bittile => {
                self.device.backend().free(self.address);
                self.device.0.bytes_in_use.fetch_sub(self.len, Ordering::Relaxed);
            }
            Owner::Guard { witness, guard } => {
                if !self.device.backend().free(witness) {
                    log::warn!("borrowed memory is not given back, since the device may still use it");
                    std::mem::forget(guard);
                }
            }
            Owner::Caller => {}
        }
    }
}
