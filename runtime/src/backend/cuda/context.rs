//! A CUDA context, made current for the length of each call and no longer.

use std::ffi::{CStr, c_int};
use std::ptr;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};

use super::driver::{self, Versioned, call};
use crate::backend::Handle;
use crate::{DeviceInfo, DeviceSpec, Error, Result, Version};

pub(super) struct Context {
    pub handle: Handle,
    /// Tells it from every other context that the process has had.
    pub id: Option<u64>,
    /// The device whose primary context this is, if the reference to it is ours to release.
    retained: Option<sys::CUdevice>,
}

pub(super) fn device_count() -> Result<u32> {
    driver::init()?;
    let mut count = 0;
    // SAFETY: `count` is a valid destination.
    unsafe { call!(cuDeviceGetCount(&mut count)) }?;
    Ok(count as u32)
}

impl Context {
    pub fn primary(ordinal: u32) -> Result<Self> {
        let count = device_count()?;
        if ordinal >= count {
            return Err(Error::NoGpu {
                reason: format!("there is no cuda:{ordinal}; the driver shows {count} GPU(s)"),
            });
        }
        let (mut device, mut context) = (0, ptr::null_mut());
        // SAFETY: both are valid destinations.
        unsafe {
            call!(cuDeviceGet(&mut device, ordinal as c_int))?;
            call!(cuDevicePrimaryCtxRetain(&mut context, device))?;
        }
        Ok(Self::new(context as Handle, Some(device)))
    }

    pub fn adopt(handle: Handle) -> Result<Self> {
        driver::init()?;
        if handle == 0 {
            return Err(Error::invalid("the context to adopt is null"));
        }
        Ok(Self::new(handle, None))
    }

    fn new(handle: Handle, retained: Option<sys::CUdevice>) -> Self {
        type GetId = unsafe extern "C" fn(sys::CUcontext, *mut u64) -> sys::CUresult;
        // SAFETY: that is the signature in cuda.h.
        static GET_ID: Versioned<GetId> = unsafe { Versioned::new(c"cuCtxGetId") };
        let mut id = 0;
        // SAFETY: the context is live, and `id` is a valid destination.
        let found = GET_ID.call(|get| unsafe { get(handle as sys::CUcontext, &mut id) });
        Self { handle, id: found.ok().map(|()| id), retained }
    }

    pub fn is_adopted(&self) -> bool {
        self.retained.is_none()
    }

    /// Runs `work` with this context current. The thread may be the caller's, with another GPU's context current.
    #[inline]
    pub fn enter<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let mut current = ptr::null_mut();
        // SAFETY: `current` is a valid destination.
        unsafe { call!(cuCtxGetCurrent(&mut current)) }?;
        if current as Handle == self.handle {
            return work();
        }
        // SAFETY: the context is retained, or whoever adopted it keeps it alive.
        unsafe { call!(cuCtxPushCurrent_v2(self.handle as sys::CUcontext)) }?;
        let result = work();
        // SAFETY: this undoes the push above.
        let popped = unsafe { call!(cuCtxPopCurrent_v2(&mut current)) };
        result.and_then(|value| popped.map(|()| value))
    }

    /// Runs `work` with the thread's capture mode relaxed. Otherwise the driver would invalidate a capture in progress
    /// on seeing an allocation, a release or a wait.
    pub fn relaxed(&self, work: impl FnOnce() -> Result<()>) -> Result<()> {
        let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: `mode` is a valid source and destination.
        let mut exchange = || unsafe { call!(cuThreadExchangeStreamCaptureMode(&mut mode)) };
        self.enter(|| {
            exchange()?;
            work().and(exchange())
        })
    }

    /// Releases a resource, and says whether it could. A value can be dropped at any moment, also during a capture.
    pub fn release(&self, release: impl FnOnce() -> Result<()>) -> bool {
        self.relaxed(release).inspect_err(|error| log::debug!("a CUDA resource was not released: {error}")).is_ok()
    }

    pub fn info(&self) -> Result<DeviceInfo> {
        let driver = driver::init()?;
        let (mut device, mut name, mut memory_bytes) = (0, [0u8; 256], 0);
        // SAFETY: all are valid destinations, and the name's last byte stays zero.
        unsafe {
            self.enter(|| call!(cuCtxGetDevice(&mut device)))?;
            call!(cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as c_int - 1, device))?;
            call!(cuDeviceTotalMem_v2(&mut memory_bytes, device))?;
        }
        let get = |attribute| {
            let mut value = 0;
            // SAFETY: `value` is a valid destination.
            unsafe { call!(cuDeviceGetAttribute(&mut value, attribute, device)) }.map(|()| value as u32)
        };
        Ok(DeviceInfo {
            spec: DeviceSpec::Cuda(device as u32),
            name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned(),
            compute_capability: Version::new(
                get(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
                get(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            ),
            sm_count: get(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            shared_bytes_per_block: get(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
            shared_bytes_per_sm: get(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR)?,
            memory_bytes: memory_bytes as u64,
            driver_version: Some(driver),
            max_ptx_version: driver::max_ptx_version(driver),
            cache: Default::default(),
        })
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if let Some(device) = self.retained {
            // SAFETY: this is the reference that `primary` took.
            let _ = unsafe { call!(cuDevicePrimaryCtxRelease_v2(device)) };
        }
    }
}
