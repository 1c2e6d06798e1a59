//! The shape of a launch and its parameters, built without touching the heap.

use smallvec::SmallVec;

use super::{Function, TensorMap};
use crate::{Error, Result};

/// The grid, the block and the options of one launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Launch {
    /// Blocks along x, y and z.
    pub grid: [u32; 3],
    /// Threads of a block along x, y and z.
    pub block: [u32; 3],
    /// Dynamic shared memory of a block.
    pub shared_bytes: u32,
    /// Lets the kernel start before the one queued ahead of it ends. Has no effect on a kernel without
    /// `griddepcontrol.wait`.
    pub dependent: bool,
    /// Blocks of a cluster, for PTX that does not state them itself.
    #[doc(hidden)]
    pub cluster: Option<[u32; 3]>,
}

impl Launch {
    /// An ordinary launch with no dynamic shared memory.
    pub fn new(grid: [u32; 3], block: [u32; 3]) -> Self {
        Self { grid, block, shared_bytes: 0, dependent: false, cluster: None }
    }

    /// Sets the dynamic shared memory of a block.
    pub fn shared_bytes(self, shared_bytes: u32) -> Self {
        Self { shared_bytes, ..self }
    }

    /// Asks for programmatic dependent launch.
    pub fn dependent(self, dependent: bool) -> Self {
        Self { dependent, ..self }
    }
}

/// A value that a kernel can take as one parameter.
pub trait Param {
    /// The value's little-endian bytes.
    fn bytes(&self) -> impl AsRef<[u8]>;
}

macro_rules! number_params {
    ($($number:ty),*) => {$(
        impl Param for $number {
            fn bytes(&self) -> impl AsRef<[u8]> {
                self.to_le_bytes()
            }
        }
    )*};
}

number_params!(u32, i32, u64, i64, f32);

impl Param for &[u8] {
    fn bytes(&self) -> impl AsRef<[u8]> {
        self
    }
}

impl Param for &TensorMap {
    fn bytes(&self) -> impl AsRef<[u8]> {
        self.as_bytes()
    }
}

/// Packs parameters in order, checking each against the kernel's signature. The first 2 KiB live on the stack.
#[derive(Debug)]
pub struct Params<'a> {
    function: &'a Function,
    count: usize,
    bytes: SmallVec<[u8; 2048]>,
}

impl<'a> Params<'a> {
    pub(super) fn new(function: &'a Function) -> Self {
        Self { function, count: 0, bytes: SmallVec::new() }
    }

    /// Appends the next parameter.
    pub fn push(&mut self, value: impl Param) -> Result<&mut Self> {
        let bytes = value.bytes();
        let (bytes, index, slots) = (bytes.as_ref(), self.count, self.function.param_slots());
        let slot = slots.get(index).ok_or_else(|| self.refuse(format!("it takes only {} parameters", slots.len())))?;
        if slot.len() != bytes.len() {
            return Err(self.refuse(format!("parameter {index} has {} bytes, not {}", slot.len(), bytes.len())));
        }
        self.bytes.resize(slot.start, 0);
        self.bytes.extend_from_slice(bytes);
        self.count += 1;
        Ok(self)
    }

    /// The packed parameters, for [`Stream::launch`](super::Stream::launch), which refuses them if some are missing.
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }

    fn refuse(&self, reason: String) -> Error {
        Error::BadLaunch { kernel: self.function.name().to_owned(), reason }
    }
}
