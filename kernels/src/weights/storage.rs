//! Whose memory a layer's weights lie in.

use bittile::{Buffer, Device, Result};

use crate::invalid;

/// What every part starts on, for the widest loads and for TMA.
const ALIGN: u64 = 16;

/// One array of a stack of layers. It holds one expert after the other, in equal shares.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Part<'a> {
    /// The name of the stack's first layer.
    pub layer: &'a str,
    /// `codes`, `scales`, `zeros`, `row_scales`, `bias`, `columns` or `input_scales`.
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

impl Storage<'_> {
    pub(super) fn buffer(self, device: &Device, part: Part) -> Result<Buffer> {
        let Self::Borrowed(lend) = self else { return Buffer::new(device, part.bytes) };
        let (buffer, Part { name, bytes, .. }) = (lend(part)?, part);
        if buffer.device() == device && buffer.len() == bytes && buffer.address().is_multiple_of(ALIGN) {
            return Ok(buffer);
        }
        Err(invalid(format!("`{name}` needs {bytes} bytes on {device} that start on {ALIGN}, not {buffer:?}")))
    }
}
