//! The exported functions. Each has the C signature and the safety contract of its namesake in `cuda.h`, with handles
//! as integers, enums as `u32`, and a pointer to one value as an optional reference.

mod code;
mod context;
mod graph;
mod launch;
mod memory;
mod stream;

use std::ffi::{CStr, c_char, c_int};
use std::mem::MaybeUninit;

pub(crate) use code::ErrorLog;
pub(crate) use graph::UserObject;

use crate::settings::SETTINGS;
use crate::state::{DRIVER, Driver};
use crate::status::{self, Result, Status, require};

type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

fn give<T>(out: Out<T>, value: T) -> Result {
    out.ok_or(Status::InvalidValue)?.write(value);
    Ok(())
}

fn code(result: Result) -> u32 {
    result.map_or_else(|status| status as u32, |()| 0)
}

fn counted(name: &'static str, body: impl FnOnce(&mut Driver) -> Result) -> u32 {
    assert!(!graph::IN_DESTRUCTOR.get(), "the destructor of a user object called {name}");
    let mut driver = DRIVER.lock();
    *driver.calls.entry(name).or_default() += 1;
    code(require(driver.initialized, Status::NotInitialized).and_then(|()| body(&mut driver)))
}

/// Exports functions that need `cuInit`. Each body gets the locked driver as its first parameter.
macro_rules! exports {
    ($(fn $name:ident($driver:pat_param $(, $argument:ident: $type:ty)* $(,)?) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        pub(super) unsafe extern "C" fn $name($($argument: $type),*) -> u32 {
            $crate::api::counted(stringify!($name), |$driver| $body)
        }
    )*};
}

use exports;

#[unsafe(no_mangle)]
extern "C" fn cuInit(flags: u32) -> u32 {
    let result = require(flags == 0, Status::InvalidValue).and(require(SETTINGS.gpus > 0, Status::NoDevice));
    DRIVER.lock().initialized |= result.is_ok();
    code(result)
}

#[unsafe(no_mangle)]
extern "C" fn cuDriverGetVersion(version: Out<c_int>) -> u32 {
    code(give(version, SETTINGS.version))
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorName(error: u32, text: Out<*const c_char>) -> u32 {
    code(status::describe(error).ok_or(Status::InvalidValue).and_then(|[name, _]| give(text, name.as_ptr())))
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorString(error: u32, text: Out<*const c_char>) -> u32 {
    code(status::describe(error).ok_or(Status::InvalidValue).and_then(|[_, meaning]| give(text, meaning.as_ptr())))
}

/// As the real one does, this succeeds with a null address for a name that it does not have.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuGetProcAddress_v2(
    symbol: *const c_char,
    address: Out<*const ()>,
    version: c_int,
    _flags: u64,
    found: Out<u32>,
) -> u32 {
    // SAFETY: the caller passes a C string.
    let symbol = unsafe { CStr::from_ptr(symbol) }.to_string_lossy();
    let function = match &*symbol {
        _ if SETTINGS.missing.iter().any(|missing| *missing == symbol) => std::ptr::null(),
        "cuCtxGetId" => context::cuCtxGetId as *const (),
        "cuStreamGetCaptureInfo" => graph::cuStreamGetCaptureInfo_v2 as *const (),
        "cuEventElapsedTime" => stream::cuEventElapsedTime as *const (),
        "cuLaunchKernelEx" => launch::cuLaunchKernelEx as *const (),
        "cuTensorMapEncodeTiled" => launch::cuTensorMapEncodeTiled as *const (),
        _ => std::ptr::null(),
    };
    if let Some(found) = found {
        found.write(function.is_null().into());
    }
    code(require(version <= SETTINGS.version, Status::InvalidValue).and_then(|()| give(address, function)))
}

#[unsafe(no_mangle)]
extern "C" fn bittileTestDriverCalls(name: &&str) -> u64 {
    DRIVER.lock().calls.get(*name).copied().unwrap_or(0)
}

#[unsafe(no_mangle)]
extern "C" fn bittileTestDriverLiveObjects() -> usize {
    DRIVER.lock().contexts.values().map(|context| 1 + context.live_objects()).sum()
}
