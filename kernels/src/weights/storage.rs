//! Whose memory a layer's weights lie in.

use std::ops::Range;

use bittile::{Buffer, Device, Result};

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
    /// `codes`, `scales`, `zeros`, `offsets`, `multipliers`, `row_scales`, `bias`, `columns`, `input_scales`, or a table
    /// of the input's factors or of a rotation.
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

    pub(super) fn buffer(&mut self, layer: &str, name: &'static str, bytes: usize) -> Result<Buffer> {
        let device = self.device;
        let Storage::Borrowed(lend) = self.storage else { return Buffer::new(device, bytes) };
        let buffer = lend(Part { stack: self.stacks, layer, name, bytes })?;
        if buffer.device() != device || buffer.len() != bytes || !buffer.address().is_multiple_of(ALIGN) {
            let needs = format!("{bytes} bytes on {device} that start on {ALIGN}");
            return Err(invalid(format!("`{name}` needs {needs}, not {buffer:?}")));
        }
        let own = buffer.address()..buffer.address() + bytes as u64;
        if self.borrowed.iter().any(|other| other.start < own.end && own.start < other.end) {
            return Err(invalid(format!("`{name}` of stack {} was given memory that another part has", self.stacks)));
        }
        self.borrowed.push(own);
        Ok(buffer)
    }
}
