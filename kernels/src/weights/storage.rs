//! Whose memory a layer's weights lie in.

use std::ops::Range;

use bittile::{Buffer, Device, Result, Tensor};

use crate::invalid;

/// What every part starts on, for the widest loads and for TMA.
const ALIGN: u64 = 16;

/// One array of a stack of layers. It holds one expert after the other, in equal shares.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Part<'a> {
    /// Counts a layer's stacks from 0. A block has gate, up and down for each pool of experts.
    pub stack: usize,
    /// The name of the stack's first layer, which may be empty.
    pub layer: &'a str,
    /// `codes`, `scales`, `zeros`, `offsets`, `multipliers`, `row_scales`, `bias`, `columns`, `input_scales`, `origin`,
    /// or a table of the input's factors or of a rotation.
    pub name: &'static str,
    /// Its size.
    pub bytes: usize,
}

/// Where a layer puts its weights.
#[derive(Clone, Copy)]
pub enum Storage<'a> {
    /// In memory of its own.
    Owned,
    /// In what the function gives for each part, such as a [`Buffer::borrow`] of an engine's tensor. No work that uses
    /// that memory may still be queued.
    Borrowed(&'a dyn Fn(Part) -> Result<Buffer>),
    /// As `Owned`, but codes and scales are [nowhere] and are not packed, since they will come from the device.
    Unplaced,
    /// Every part is [nowhere]. Such a layer only plans and compiles.
    Absent,
}

/// Stands for memory that a layer has yet to be given. Its address is 0.
pub fn nowhere(device: &Device, bytes: usize) -> Buffer {
    // SAFETY: no work is queued on it, and a device refuses address 0 if some is.
    unsafe { Buffer::adopt(device, 0, bytes) }
}

/// Finds the memory of one layer's stacks.
pub(crate) struct Allocator<'a> {
    pub device: &'a Device,
    storage: Storage<'a>,
    /// How many stacks have their memory.
    pub(super) stacks: usize,
    borrowed: Vec<Range<u64>>,
}

impl<'a> Allocator<'a> {
    pub fn new(device: &'a Device, storage: Storage<'a>) -> Self {
        Self { device, storage, stacks: 0, borrowed: Vec::new() }
    }

    pub fn is_absent(&self) -> bool {
        matches!(self.storage, Storage::Absent)
    }

    /// Whether codes and scales get memory.
    pub(super) fn packs(&self) -> bool {
        !matches!(self.storage, Storage::Unplaced | Storage::Absent)
    }

    pub(super) fn buffer(&mut self, layer: &str, name: &'static str, bytes: usize) -> Result<Buffer> {
        let device = self.device;
        if self.is_absent() {
            return Ok(nowhere(device, bytes));
        }
        let Storage::Borrowed(lend) = self.storage else { return Buffer::new(device, bytes) };
        let buffer = lend(Part { stack: self.stacks, layer, name, bytes })?;
        expect_room(name, &buffer, device, bytes)?;
        let own = buffer.address()..buffer.address() + bytes as u64;
        if self.borrowed.iter().any(|other| other.start < own.end && own.start < other.end) {
            return Err(invalid(format!("`{name}` of stack {} was given memory that another part has", self.stacks)));
        }
        self.borrowed.push(own);
        Ok(buffer)
    }
}

fn expect_room(name: &str, buffer: &Buffer, device: &Device, bytes: usize) -> Result<()> {
    if buffer.device() == device && buffer.len() == bytes && buffer.address().is_multiple_of(ALIGN) {
        return Ok(());
    }
    Err(invalid(format!("`{name}` needs {bytes} bytes on {device} that start on {ALIGN}, not {buffer:?}")))
}

/// One array of a layer or a block, where it lies now.
#[derive(Clone, Copy, Debug)]
pub struct Array<'a> {
    /// Unlike any other of the layer. Saved states use it.
    pub name: &'a str,
    /// How many equal shares it has: one for each expert, or 1.
    pub experts: usize,
    /// Its memory.
    pub memory: &'a Buffer,
}

/// Gives each array of a layer other memory, always in the same order.
pub(crate) struct Mover<'a> {
    pub place: &'a mut dyn FnMut(Array) -> Result<Buffer>,
    /// See [`DeviceWeights::moved`](bittile::DeviceWeights::moved).
    pub settled: bool,
}

impl Mover<'_> {
    pub(super) fn buffer(&mut self, name: &str, experts: usize, memory: &Buffer) -> Result<Buffer> {
        let buffer = (self.place)(Array { name, experts, memory })?;
        expect_room(name, &buffer, memory.device(), memory.len()).map(|()| buffer)
    }

    /// `tensor` fills its buffer.
    pub fn tensor(&mut self, name: &str, experts: usize, tensor: &Tensor) -> Result<Tensor> {
        let buffer = self.buffer(name, experts, tensor.buffer())?;
        Tensor::from_buffer(buffer, 0, tensor.dtype(), tensor.shape(), tensor.cols())
    }

    pub fn optional(&mut self, name: &str, experts: usize, tensor: &Option<Tensor>) -> Result<Option<Tensor>> {
        tensor.as_ref().map(|tensor| self.tensor(name, experts, tensor)).transpose()
    }
}
