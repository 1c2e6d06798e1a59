//! Devices and contexts.

use std::ffi::{c_char, c_int};

use super::{Out, code, exports, give};
use crate::settings::SETTINGS;
use crate::state::{CONTEXT_STACK, Context, Handle, current_context, insert};
use crate::status::{Result, Status, require};

fn expect_device(device: c_int) -> Result {
    require((0..SETTINGS.gpus).contains(&device), Status::InvalidDevice)
}

/// Every launch asks this, so it takes no lock, like the real one.
#[unsafe(no_mangle)]
extern "C" fn cuCtxGetCurrent(context: Out<Handle>) -> u32 {
    code(give(context, current_context()))
}

exports! {
    fn cuDeviceGetCount(_, count: Out<c_int>) {
        give(count, SETTINGS.gpus)
    }

    fn cuDeviceGet(_, device: Out<c_int>, ordinal: c_int) {
        expect_device(ordinal)?;
        give(device, ordinal)
    }

    fn cuDeviceGetName(_, name: *mut c_char, len: c_int, device: c_int) {
        expect_device(device)?;
        // SAFETY: the caller gives room for `len` bytes.
        unsafe { super::code::write_c_string(name, len as usize, &format!("{} (test driver)", SETTINGS.gpu.name)) };
        Ok(())
    }

    fn cuDeviceTotalMem_v2(_, bytes: Out<u64>, device: c_int) {
        expect_device(device)?;
        give(bytes, SETTINGS.memory)
    }

    fn cuDeviceGetAttribute(_, value: Out<u32>, attribute: u32, device: c_int) {
        expect_device(device)?;
        let gpu = SETTINGS.gpu;
        give(value, match attribute {
            16 => gpu.sm_count,
            39 => gpu.threads_per_sm,
            75 => gpu.compute_capability.0,
            76 => gpu.compute_capability.1,
            81 => gpu.shared_bytes_per_sm,
            97 => gpu.shared_bytes_per_block,
            106 => gpu.blocks_per_sm,
            // It has memory pools.
            115 => 1,
            _ => return Err(Status::InvalidValue),
        })
    }

    fn cuDevicePrimaryCtxRetain(driver, context: Out<Handle>, device: c_int) {
        expect_device(device)?;
        let create = || (insert(&mut driver.contexts, Context::new(device)), 0);
        let (handle, references) = driver.primaries.entry(device).or_insert_with(create);
        *references += 1;
        give(context, *handle)
    }

    fn cuDevicePrimaryCtxRelease_v2(driver, device: c_int) {
        let (handle, references) = driver.primaries.get_mut(&device).ok_or(Status::InvalidContext)?;
        *references -= 1;
        if *references == 0 {
            driver.contexts.remove(handle);
            driver.primaries.remove(&device);
        }
        Ok(())
    }

    fn cuCtxCreate_v2(driver, context: Out<Handle>, _flags: u32, device: c_int) {
        expect_device(device)?;
        let handle = insert(&mut driver.contexts, Context::new(device));
        CONTEXT_STACK.with_borrow_mut(|stack| stack.push(handle));
        give(context, handle)
    }

    fn cuCtxPushCurrent_v2(driver, context: Handle) {
        require(driver.contexts.contains_key(&context), Status::InvalidContext)?;
        // A value in thread-local storage can be dropped after the stack is.
        CONTEXT_STACK.try_with(|stack| stack.borrow_mut().push(context)).or(Err(Status::InvalidContext))
    }

    fn cuCtxSetCurrent(driver, context: Handle) {
        require(driver.contexts.contains_key(&context), Status::InvalidContext)?;
        let replace = |stack: &mut Vec<Handle>| drop(stack.splice(stack.len().saturating_sub(1).., [context]));
        CONTEXT_STACK.try_with(|stack| replace(&mut stack.borrow_mut())).or(Err(Status::InvalidContext))
    }

    fn cuCtxSynchronize(driver) {
        driver.context_outside_capture()?.drain_where(|_, _| true)
    }

    fn cuCtxPopCurrent_v2(_, context: Out<Handle>) {
        let popped = CONTEXT_STACK.with_borrow_mut(Vec::pop).ok_or(Status::InvalidContext)?;
        if context.is_some() { give(context, popped) } else { Ok(()) }
    }

    fn cuCtxGetId(driver, context: Handle, id: Out<u64>) {
        require(driver.contexts.contains_key(&context), Status::InvalidContext)?;
        give(id, context as u64)
    }

    fn cuCtxGetDevice(driver, device: Out<c_int>) {
        give(device, driver.context()?.device)
    }
}
