//! Finds the CUDA driver, and makes its absence, its age and its status codes into error values.
//!
//! cudarc panics on a missing library or symbol. So [`call!`] looks each symbol up before cudarc does, on first use,
//! and a call that is never made needs no symbol. Calls that cudarc binds differently, or not at all, depending on the
//! toolkit it was built beside are fetched through `cuGetProcAddress_v2`, in their CUDA 12.0 form.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr;
use std::sync::OnceLock;

use cudarc::driver::sys::{self, CUresult};
use libloading::Library;

use crate::{Error, Result, Version};

const OLDEST_DRIVER: Version = Version::new(12, 0);

/// Makes a driver call through cudarc and checks its status. It must stand in an `unsafe` block.
macro_rules! call {
    ($name:ident($($argument:expr),* $(,)?)) => {{
        static PRESENT: std::sync::OnceLock<bool> = std::sync::OnceLock::new();
        const NAME: &str = stringify!($name);
        if *PRESENT.get_or_init(|| $crate::backend::cuda::driver::exports(NAME)) {
            $crate::backend::cuda::driver::check(NAME, cudarc::driver::sys::$name($($argument),*))
        } else {
            Err($crate::Error::MissingSymbol { symbol: NAME })
        }
    }};
}

pub(super) use call;

fn library() -> Result<&'static Library> {
    static LIBRARY: OnceLock<Result<Library, String>> = OnceLock::new();
    // SAFETY: the driver's initialisers ask nothing of the caller. The order is cudarc's, so both find the same file.
    let open = || unsafe { Library::new("libcuda.so").or_else(|_| Library::new("libcuda.so.1")) };
    let library = LIBRARY.get_or_init(|| {
        open().map_err(|error| std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string))
    });
    library.as_ref().map_err(|reason| Error::NoGpu { reason: format!("no NVIDIA driver: {reason}") })
}

pub(super) fn exports(symbol: &str) -> bool {
    // SAFETY: the symbol is only looked up.
    library().is_ok_and(|library| unsafe { library.get::<*const c_void>(symbol) }.is_ok())
}

/// Loads and initialises the driver, and gives the CUDA version that it supports.
pub(super) fn init() -> Result<Version> {
    library()?;
    let unusable = |error: Error| Error::NoGpu { reason: error.to_string() };
    let mut version = 0;
    // SAFETY: `version` is a valid destination.
    unsafe { call!(cuDriverGetVersion(&mut version)) }.map_err(unusable)?;
    let found = Version::new(version as u32 / 1000, version as u32 % 1000 / 10);
    if found < OLDEST_DRIVER {
        return Err(Error::DriverTooOld { found, required: OLDEST_DRIVER });
    }
    // SAFETY: no pointers are passed.
    unsafe { call!(cuInit(0)) }.map_err(unusable)?;
    Ok(found)
}

/// The newest PTX that a driver can assemble. The two numbers move together, except that CUDA 12.6 brought no new PTX.
pub(super) fn max_ptx_version(driver: Version) -> Version {
    let behind = u32::from(driver.major == 12 && driver.minor >= 6);
    Version::new(driver.major - 4, driver.minor - behind)
}

#[inline]
pub(super) fn check(call: &'static str, status: CUresult) -> Result<()> {
    if status == CUresult::CUDA_SUCCESS { Ok(()) } else { Err(describe(call, status)) }
}

#[cold]
fn describe(call: &'static str, status: CUresult) -> Error {
    let text = |symbol, get: unsafe fn(CUresult, *mut *const c_char) -> CUresult| {
        let mut text = ptr::null();
        // SAFETY: the symbol exists, and on success the driver points `text` at a static C string.
        unsafe {
            (exports(symbol) && get(status, &mut text) == CUresult::CUDA_SUCCESS && !text.is_null())
                .then(|| CStr::from_ptr(text).to_string_lossy().into_owned())
        }
    };
    let code = status as u32;
    let name = text("cuGetErrorName", sys::cuGetErrorName).unwrap_or_else(|| format!("error {code}"));
    let message = match text("cuGetErrorString", sys::cuGetErrorString) {
        Some(meaning) => format!("{meaning} ({name})"),
        None => name,
    };
    Error::Driver { call, code, message }
}

/// A driver function of type `F`, fetched when it is first used.
pub(super) struct Versioned<F> {
    symbol: &'static CStr,
    function: OnceLock<Option<F>>,
}

impl<F: Copy> Versioned<F> {
    /// # Safety
    /// `F` must be the function pointer type that `symbol` has in CUDA 12.0.
    pub const unsafe fn new(symbol: &'static CStr) -> Self {
        Self { symbol, function: OnceLock::new() }
    }

    /// Runs `call` with the function, and checks the status that it gives.
    pub fn call(&self, call: impl FnOnce(F) -> CUresult) -> Result<()> {
        let symbol = self.symbol.to_str().unwrap_or_default();
        let function = self.function.get_or_init(|| self.fetch()).ok_or_else(|| Error::MissingSymbol { symbol })?;
        check(symbol, call(function))
    }

    fn fetch(&self) -> Option<F> {
        type GetProcAddress = unsafe extern "C" fn(*const c_char, *mut *mut c_void, c_int, u64, *mut u32) -> u32;
        let (mut address, mut status) = (ptr::null_mut(), 0);
        // SAFETY: that is the signature in cuda.h, and `new`'s caller vouches for `F`.
        unsafe {
            let get = library().ok()?.get::<GetProcAddress>("cuGetProcAddress_v2").ok()?;
            let found = get(self.symbol.as_ptr(), &mut address, 12_000, 0, &mut status) == 0 && !address.is_null();
            found.then(|| std::mem::transmute_copy(&address))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn drivers_map_to_the_ptx_of_their_release() {
        for (driver, ptx) in [((12, 0), "8.0"), ((12, 5), "8.5"), ((12, 6), "8.5"), ((12, 8), "8.7"), ((13, 1), "9.1")]
        {
            assert_eq!(max_ptx_version(Version::new(driver.0, driver.1)).to_string(), ptx);
        }
    }
}
