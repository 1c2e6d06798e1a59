//! Data on its way between registers and memory.

use crate::lanes::first;
use crate::order::Span;

pub type Addresses = [u64; 32];

/// Data on its way, with a one beside each uninitialised bit. Lanes lie one after another, as closely as they fit.
pub struct Staging<const N: usize = 1024> {
    pub data: [u8; N],
    pub undefined: [u8; N],
}

impl<const N: usize> Staging<N> {
    pub fn new() -> Self {
        Staging { data: [0; N], undefined: [0; N] }
    }

    pub fn io(&mut self, write: bool, range: std::ops::Range<usize>) -> Io<'_> {
        let (data, undefined) = (&mut self.data[range.clone()], &mut self.undefined[range]);
        if write { Io::Write(data, undefined) } else { Io::Read(data, undefined) }
    }
}

pub enum Io<'b> {
    Read(&'b mut [u8], &'b mut [u8]),
    Write(&'b [u8], &'b [u8]),
    /// The access counts from now, but its data moves later.
    Claim,
}

/// Joins neighbouring lanes whose accesses of `size` bytes follow each other in memory.
pub fn spans(mut lanes: u32, addresses: &Addresses, size: usize) -> impl Iterator<Item = Span> {
    std::iter::from_fn(move || {
        let start = (lanes != 0).then(|| first(lanes))?;
        let follows =
            |lane: usize| lanes >> lane & 1 != 0 && addresses[lane] == addresses[lane - 1].wrapping_add(size as u64);
        let end = (start + 1..32).find(|&lane| !follows(lane)).unwrap_or(32);
        lanes &= u32::MAX.unbounded_shl(end as u32);
        Some(Span { address: addresses[start], len: (end - start) * size, lanes: 1 << start, stride: size })
    })
}
