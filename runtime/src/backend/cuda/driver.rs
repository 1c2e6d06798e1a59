//! Finds the CUDA driver, and makes its absence, its age and its status codes into error values.
//!
//! cudarc supplies only declarations. Its loader panics on a missing library or symbol, and takes the toolkit's stub
//! for the driver. So [`call!`] looks each symbol up itself, on first use, and a call that is never made needs no symbol.
//! Calls that cudarc declares differently, or not at all, depending on the toolkit it was built beside are fetched
//! through `cuGetProcAddress_v2`, in their CUDA 12.0 form.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr;
use std::sync::OnceLock;

use cudarc::driver::sys::CUresult;
use libloading::Library;

use crate::{Error, Result, Version};

const OLDEST_DRIVER: Version = Version::new(12, 0);

/// Makes a driver call with the signature that cudarc declares, and checks its status. It must stand in an `unsafe`
/// block.
macro_rules! call {
    (@infer $argument:expr) => { _ };
    (@unchecked $name:ident($($argument:expr),*)) => {{
        static ADDRESS: std::sync::OnceLock<Option<usize>> = std::sync::OnceLock::new();
        let declared: unsafe fn($(call!(@infer $argument)),*) -> _ = cudarc::driver::sys::$name;
        match *ADDRESS.get_or_init(|| $crate::backend::cuda::driver::address_of(stringify!($name))) {
            Some(address) => Some($crate::backend::cuda::driver::Declared::at(declared, address)($($argument),*)),
            None => None,
        }
    }};
    ($name:ident($($argument:expr),* $(,)?)) => {
        match call!(@unchecked $name($($argument),*)) {
            Some(status) => $crate::backend::cuda::driver::check(stringify!($name), status),
            None => Err($crate::Error::MissingSymbol { symbol: stringify!($name) }),
        }
    };
}

pub(super) use call;

/// The type of one of cudarc's wrappers, from which that of the driver's function follows.
pub(super) trait Declared: Sized {
    type Exported;

    /// # Safety
    /// `address` must be that of the function which `self` wraps.
    unsafe fn at(self, address: usize) -> Self::Exported {
        // SAFETY: passed on to the caller.
        unsafe { std::mem::transmute_copy(&address) }
    }
}

macro_rules! declare {
    () => {};
    ($first:ident $($rest:ident)*) => {
        impl<$first, $($rest),*> Declared for unsafe fn($first, $($rest),*) -> CUresult {
            type Exported = unsafe extern "C" fn($first, $($rest),*) -> CUresult;
        }
        declare!($($rest)*);
    };
}

declare!(A B C D E F G H I J K);

/// The driver installs itself as `libcuda.so.1`. The name without a number is often the toolkit's stub for linking.
fn library() -> Result<&'static Library> {
    static LIBRARY: OnceLock<Result<Library, String>> = OnceLock::new();
    // SAFETY: the driver's initialisers ask nothing of the caller.
    let open = |name: &str| unsafe { Library::new(name) };
    let library = LIBRARY.get_or_init(|| {
        let opened = open("libcuda.so.1").or_else(|error| open("libcuda.so").map_err(|_| error));
        opened.map_err(|error| std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string))
    });
    library.as_ref().map_err(|reason| Error::NoGpu { reason: format!("no NVIDIA driver: {reason}") })
}

pub(super) fn address_of(symbol: &str) -> Option<usize> {
    // SAFETY: the symbol is only looked up, and the library is never unloaded.
    let found = unsafe { library().ok()?.get::<*const c_void>(symbol) };
    found.ok().map(|address| address.expose_provenance())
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
    let (mut name, mut meaning) = (ptr::null(), ptr::null());
    // SAFETY: both are valid destinations, which the driver leaves null or points at a static C string.
    let [name, meaning] = unsafe {
        call!(@unchecked cuGetErrorName(status, &mut name));
        call!(@unchecked cuGetErrorString(status, &mut meaning));
        [name, meaning].map(|text| (!text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy().into_owned()))
    };
    let code = status as u32;
    let name = name.unwrap_or_else(|| format!("error {code}"));
    let message = match meaning {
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
