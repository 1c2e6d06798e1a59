//! Device memory and copies.

use super::{Out, exports, give};
use crate::state::{Context, Handle, Work};
use crate::status::{Result, Status, require};

fn expect_allocated(context: &Context, address: u64, len: u64) -> Result {
    require(context.machine.allocation(address).is_some_and(|range| len <= range.end - address), Status::InvalidValue)
}

exports! {
    fn cuMemGetInfo_v2(driver, free: Out<u64>, total: Out<u64>) {
        let usage = driver.context()?.machine.memory();
        give(free, usage.capacity - usage.current).and(give(total, usage.capacity))
    }

    fn cuMemAlloc_v2(driver, address: Out<u64>, len: u64) {
        let context = driver.context_outside_capture()?;
        require(len > 0, Status::InvalidValue)?;
        give(address, context.machine.alloc(len)?)?;
        context.allocations += 1;
        Ok(())
    }

    fn cuMemFree_v2(driver, address: u64) {
        let context = driver.context_outside_capture()?;
        context.drain_where(|_, _| true)?;
        context.machine.free(address)?;
        context.allocations -= 1;
        Ok(())
    }

    fn cuMemAllocAsync(driver, address: Out<u64>, len: u64, stream: Handle) {
        let context = driver.context()?;
        context.forbid_capture(stream)?;
        give(address, context.machine.alloc(len)?)?;
        context.allocations += 1;
        Ok(())
    }

    fn cuMemFreeAsync(driver, address: u64, stream: Handle) {
        driver.context()?.queue(stream, Work::Free(address))
    }

    fn cuMemcpyHtoDAsync_v2(driver, to: u64, host: *const u8, len: usize, stream: Handle) {
        let context = driver.context()?;
        expect_allocated(context, to, len as u64)?;
        context.forbid_capture(stream)?;
        // SAFETY: the caller gives `len` readable bytes.
        let bytes = unsafe { std::slice::from_raw_parts(host, len) }.into();
        context.queue(stream, Work::Upload { to, bytes })
    }

    fn cuMemcpyDtoHAsync_v2(driver, host: *mut u8, from: u64, len: usize, stream: Handle) {
        let context = driver.context()?;
        expect_allocated(context, from, len as u64)?;
        context.forbid_capture(stream)?;
        context.queue(stream, Work::Download { host: host as usize, from, len })
    }

    fn cuMemcpyDtoDAsync_v2(driver, to: u64, from: u64, len: u64, stream: Handle) {
        let context = driver.context()?;
        expect_allocated(context, to, len).and(expect_allocated(context, from, len))?;
        context.queue(stream, Work::Copy { to, from, len })
    }

    fn cuMemsetD8Async(driver, address: u64, value: u8, len: u64, stream: Handle) {
        let context = driver.context()?;
        expect_allocated(context, address, len)?;
        context.queue(stream, Work::Fill { address, len, value })
    }
}
