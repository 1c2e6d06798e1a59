//! What is no longer needed, but cannot be released at the moment when that turns out.
//!
//! Unloading a module waits for its context, and the driver's documentation does not promise that a capture survives
//! that, even in relaxed mode. Nor can one ask whether some stream is being captured. So a module waits here until the
//! driver has allowed an allocation, which it refuses during a capture.

use std::ffi::c_void;

use cudarc::driver::sys;
use parking_lot::Mutex;

use super::context::Context;
use super::driver::call;
use crate::backend::{Handle, Kept};

/// Each entry has the id of its context. Unlike a handle, an id is not used again once the context is gone.
static MODULES: Mutex<Vec<(u64, Handle)>> = Mutex::new(Vec::new());
static HELD_BY_GRAPHS: Mutex<Vec<(u64, Kept)>> = Mutex::new(Vec::new());

/// The captures that bittile has begun. They leave other threads free to allocate.
pub(super) static OWN_CAPTURES: Mutex<usize> = Mutex::new(0);

pub(super) fn add_module(context: &Context, module: Handle) {
    MODULES.lock().extend(context.id.map(|id| (id, module)));
}

/// Call it only just after an allocation that was not in relaxed mode.
pub(super) fn unload_modules(context: &Context) {
    let captures = OWN_CAPTURES.lock();
    if *captures == 0 {
        for module in take(&MODULES, context) {
            // SAFETY: the module's owner was dropped, and its context is alive.
            context.release(|| unsafe { call!(cuModuleUnload(module as sys::CUmodule)) });
        }
    }
}

/// Drops what destroyed graphs have left behind in an adopted context.
pub(super) fn drop_held(context: &Context) {
    drop(take(&HELD_BY_GRAPHS, context));
}

fn take<T>(list: &Mutex<Vec<(u64, T)>>, context: &Context) -> Vec<T> {
    list.lock().extract_if(.., |(id, _)| Some(*id) == context.id).map(|(_, entry)| entry).collect()
}

/// What a graph's user object points at.
pub(super) struct Held {
    pub kept: Kept,
    /// The id of the context, if it is the caller's. That one may be destroyed as soon as the graph is.
    pub adopted_context: Option<u64>,
}

/// The destructor of a user object. It may not call the driver, which dropping a buffer does.
///
/// # Safety
/// `held` must come from `Box::<Held>::into_raw`, and not be used again.
pub(super) unsafe extern "C" fn destroy(held: *mut c_void) {
    // SAFETY: passed on to the caller.
    let Held { kept, adopted_context } = *unsafe { Box::from_raw(held.cast::<Held>()) };
    if let Some(id) = adopted_context {
        return HELD_BY_GRAPHS.lock().push((id, kept));
    }
    // If no thread starts, the closure is dropped here, and must then drop nothing.
    let kept = std::mem::ManuallyDrop::new(kept);
    if let Err(error) = std::thread::Builder::new().spawn(move || drop(std::mem::ManuallyDrop::into_inner(kept))) {
        log::warn!("the memory of a destroyed graph stays allocated: {error}");
    }
}
