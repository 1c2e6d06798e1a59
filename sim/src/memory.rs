//! Global memory: bounded allocations, made of pages that exist once touched. Each page has its own lock, under which
//! blocks on different host threads reach its data and its record of accesses.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use crate::bytes::Bytes;
use crate::order::PageShadow;
use crate::{Error, Result};

pub const PAGE: usize = 16 << 10;
const PAGES_PER_CHUNK: usize = 256;
const CHUNK: u64 = (PAGE * PAGES_PER_CHUNK) as u64;
/// The addresses for allocations: above 2^32, so that a truncated pointer faults, and below the generic windows.
const ADDRESSES: std::ops::Range<u64> = 0x0100_0000_0000..0x7000_0000_0000;
/// The least distance between allocations, so that an overrun does not land in the next one.
const GAP: u64 = 1 << 20;

/// Locks a mutex whose contents stay usable even if another thread panicked.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The numbers of the running launch and of the last one known to have finished. Launches count from 1.
#[derive(Clone, Copy, Default)]
pub struct Launches {
    pub current: u64,
    pub finished: u64,
}

/// The bytes of a page that were written by launches up to `launch`, one bit each.
#[derive(Default)]
struct Written {
    launch: u64,
    bits: Vec<u64>,
}

/// The words of a bit set that a range of bits falls in, each with its mask.
fn bit_range(start: usize, len: usize) -> impl Iterator<Item = (usize, u64)> {
    (start / 64..(start + len).div_ceil(64)).map(move |word| {
        let from = |bit: usize| u64::MAX.unbounded_shl(bit.saturating_sub(64 * word) as u32);
        (word, from(start) & !from(start + len))
    })
}

pub struct Page {
    pub bytes: Bytes,
    /// The accesses of the running launch.
    pub shadow: Option<Box<PageShadow>>,
    /// What earlier launches wrote, and what the last to write here did.
    written: [Written; 2],
}

impl Page {
    pub fn write_by_kernel(&mut self, offset: usize, data: &[u8], launches: Launches) {
        self.bytes.write(offset, data, None);
        let [earlier, last] = &mut self.written;
        if last.launch != launches.current {
            if earlier.launch > launches.finished {
                last.bits.iter_mut().zip(&earlier.bits).for_each(|(word, more)| *word |= more);
            }
            let fresh = Written { launch: launches.current, bits: vec![0; self.bytes.size().div_ceil(64)] };
            *earlier = std::mem::replace(last, fresh);
        }
        bit_range(offset, data.len()).for_each(|(word, mask)| last.bits[word] |= mask);
    }

    /// Whether an earlier launch that may still be running wrote any of these bytes.
    pub fn awaits_earlier_launch(&self, offset: usize, len: usize, launches: Launches) -> bool {
        let mut unfinished =
            self.written.iter().filter(|w| (launches.finished + 1..launches.current).contains(&w.launch));
        unfinished.any(|written| bit_range(offset, len).any(|(word, mask)| written.bits[word] & mask != 0))
    }

    /// The bytes, for the host to overwrite this range of them.
    pub fn for_host_write(&mut self, offset: usize, len: usize) -> &mut Bytes {
        for written in self.written.iter_mut().filter(|written| written.launch != 0) {
            bit_range(offset, len).for_each(|(word, mask)| written.bits[word] &= !mask);
        }
        &mut self.bytes
    }
}

pub struct Allocation {
    pub start: u64,
    pub size: u64,
    chunks: Vec<OnceLock<Vec<Mutex<Page>>>>,
}

/// The part of a range that lies in one page.
pub struct Piece<'a> {
    pub page: MutexGuard<'a, Page>,
    /// Where it starts in the page.
    pub offset: usize,
    /// Where it lies in the range.
    pub range: std::ops::Range<usize>,
}

impl Allocation {
    fn page(&self, offset: u64) -> MutexGuard<'_, Page> {
        let chunk = self.chunks[(offset / CHUNK) as usize].get_or_init(|| {
            let size = (self.size - offset / CHUNK * CHUNK).min(CHUNK) as usize;
            let bytes = (0..size).step_by(PAGE).map(|start| Bytes::uninitialized(PAGE.min(size - start)));
            bytes.map(|bytes| Mutex::new(Page { bytes, shadow: None, written: Default::default() })).collect()
        });
        lock(&chunk[(offset % CHUNK) as usize / PAGE])
    }

    /// The pages of a range inside this allocation. Drop each before taking the next.
    pub fn pieces(&self, address: u64, len: usize) -> impl Iterator<Item = Piece<'_>> {
        let mut done = 0;
        std::iter::from_fn(move || {
            let position = address - self.start + done as u64;
            let (start, offset) = (done, position as usize % PAGE);
            done = len.min(done + PAGE - offset);
            (start < len).then(|| Piece { page: self.page(position), offset, range: start..done })
        })
    }
}

#[derive(Default)]
pub struct Memory {
    allocations: BTreeMap<u64, Allocation>,
    /// How much of the address space is spent. Addresses are not reused, so that a use after free faults.
    spent: u64,
}

impl Memory {
    /// `None` when the address space is spent.
    pub fn allocate(&mut self, size: u64) -> Option<u64> {
        // An odd multiple of 256 exposes kernels that assume more alignment than the driver promises.
        let start = ADDRESSES.start + self.spent + 256;
        let end = start.checked_add(size).filter(|&end| end < ADDRESSES.end)?;
        self.spent = (end - ADDRESSES.start + GAP).next_multiple_of(GAP);
        let chunks = (0..size.div_ceil(CHUNK)).map(|_| OnceLock::new()).collect();
        self.allocations.insert(start, Allocation { start, size, chunks });
        Some(start)
    }

    /// Returns the size that was freed.
    pub fn free(&mut self, address: u64) -> Result<u64> {
        self.allocations.remove(&address).map(|freed| freed.size).ok_or(Error::InvalidAddress { address, len: 0 })
    }

    /// The last allocation that starts at or before `address`.
    pub fn nearest(&self, address: u64) -> Option<&Allocation> {
        self.allocations.range(..=address).next_back().map(|(_, allocation)| allocation)
    }

    /// The allocation that holds the whole range.
    pub fn find(&self, address: u64, len: u64) -> Result<&Allocation> {
        let holds = |allocation: &&Allocation| (address - allocation.start).saturating_add(len) <= allocation.size;
        self.nearest(address).filter(holds).ok_or(Error::InvalidAddress { address, len })
    }
}
