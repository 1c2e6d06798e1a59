//! A stretch of memory that knows which of its bits were never written, and takes no room while it is uniform.

/// What uninitialised memory reads as: a NaN in the float formats, and an invalid address.
const POISON: u8 = 0xff;

struct Plane {
    /// The value of every byte while `bytes` is empty.
    uniform: u8,
    bytes: Vec<u8>,
}

impl Plane {
    #[inline]
    fn read(&self, offset: usize, into: &mut [u8]) {
        match self.bytes.is_empty() {
            true => into.fill(self.uniform),
            false => into.copy_from_slice(&self.bytes[offset..][..into.len()]),
        }
    }

    #[inline]
    fn expand(&mut self, size: usize) -> &mut [u8] {
        if self.bytes.is_empty() {
            self.bytes = vec![self.uniform; size];
        }
        &mut self.bytes
    }

    fn fill(&mut self, size: usize, offset: usize, len: usize, byte: u8) {
        if len == size {
            *self = Plane { uniform: byte, bytes: Vec::new() };
        } else if !self.bytes.is_empty() || byte != self.uniform {
            self.expand(size)[offset..][..len].fill(byte);
        }
    }
}

/// Callers check bounds. Each byte of data has a byte beside it whose ones mark its uninitialised bits.
pub struct Bytes {
    size: usize,
    data: Plane,
    undefined: Plane,
}

impl Bytes {
    pub fn uninitialized(size: usize) -> Bytes {
        let plane = |uniform| Plane { uniform, bytes: Vec::new() };
        Bytes { size, data: plane(POISON), undefined: plane(0xff) }
    }

    pub fn size(&self) -> usize {
        self.size
    }

    #[inline]
    pub fn read(&self, offset: usize, data: &mut [u8], undefined: &mut [u8]) {
        self.data.read(offset, data);
        self.undefined.read(offset, undefined);
    }

    /// Writes `data`, all of it initialised if `undefined` is `None`.
    #[inline]
    pub fn write(&mut self, offset: usize, data: &[u8], undefined: Option<&[u8]>) {
        self.data.expand(self.size)[offset..][..data.len()].copy_from_slice(data);
        match undefined {
            Some(bits) => self.undefined.expand(self.size)[offset..][..bits.len()].copy_from_slice(bits),
            None => self.undefined.fill(self.size, offset, data.len(), 0),
        }
    }

    /// Sets a range to one byte, or with `None` makes it uninitialised.
    pub fn fill(&mut self, offset: usize, len: usize, byte: Option<u8>) {
        self.data.fill(self.size, offset, len, byte.unwrap_or(POISON));
        self.undefined.fill(self.size, offset, len, if byte.is_some() { 0 } else { 0xff });
    }

    /// Whether writing `data` would change no byte.
    pub fn holds(&self, offset: usize, data: &[u8]) -> bool {
        self.data.bytes.get(offset..offset + data.len()) == Some(data)
    }
}

/// Whether any bit is set.
#[inline]
pub fn any_set(bytes: &[u8]) -> bool {
    bytes.iter().fold(0, |all, byte| all | byte) != 0
}

/// The number in up to 8 little-endian bytes.
pub fn from_le(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte))
}
