//! Assembling, loading and launching code through the driver. Every function here expects a current context.

use std::ffi::{CStr, CString, c_int, c_uint, c_void};
use std::ptr;

use cudarc::driver::sys::{self, CUfunction_attribute, CUjit_option, CUresult};
use smallvec::SmallVec;

use super::driver::{Versioned, call};
use crate::backend::{Handle, LoadedFunction};
use crate::device::ptx_header;
use crate::{Error, Function, Launch, Result, TensorMap, TensorMapSpec};

/// Runs `work` with the assembler's options, and reports its complaints if it fails. `target` is a `CUjit_target`.
fn with_options<T>(
    target: Option<usize>,
    work: impl FnOnce(c_uint, *mut CUjit_option, *mut *mut c_void) -> Result<T>,
) -> Result<T> {
    use CUjit_option::{CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES, CU_JIT_TARGET};
    let mut log = vec![0u8; 16 << 10];
    let mut options = [CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES, CU_JIT_TARGET];
    let [len, target_value] = [log.len() - 1, target.unwrap_or(0)].map(ptr::without_provenance_mut);
    let mut values = [log.as_mut_ptr().cast(), len, target_value];
    work(2 + c_uint::from(target.is_some()), options.as_mut_ptr(), values.as_mut_ptr()).map_err(|error| {
        match CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy().trim() {
            "" => error,
            log => Error::InvalidPtx { message: format!("{log}\n{error}") },
        }
    })
}

fn c_string(text: &str) -> Result<CString> {
    CString::new(text).map_err(|_| Error::InvalidPtx { message: "the text holds a zero byte".into() })
}

/// The linker takes the context's plain architecture unless it is told of an `a` target.
fn specific_target(ptx: &str) -> Option<usize> {
    const ACCELERATED_TARGET_BASE: usize = 0x10000;
    let sm: usize = ptx_header::target(ptx)?.strip_prefix("sm_")?.strip_suffix('a')?.parse().ok()?;
    sm.checked_add(ACCELERATED_TARGET_BASE)
}

pub(super) fn assemble(ptx: &str) -> Result<Vec<u8>> {
    let (target, ptx) = (specific_target(ptx), c_string(ptx)?.into_bytes_with_nul());
    with_options(target, |count, options, values| {
        let (mut linker, mut cubin, mut len) = (ptr::null_mut(), ptr::null_mut(), 0);
        let (kind, text, name) = (sys::CUjitInputType::CU_JIT_INPUT_PTX, ptx.as_ptr().cast_mut().cast(), c"kernel.ptx");
        // SAFETY: the options outlive the linker, the text is only read, and the cubin is copied while it is alive.
        unsafe {
            call!(cuLinkCreate_v2(count, options, values, &mut linker))?;
            let linker = scopeguard::guard(linker, |linker| drop(call!(cuLinkDestroy(linker))));
            call!(cuLinkAddData_v2(
                *linker,
                kind,
                text,
                ptx.len(),
                name.as_ptr(),
                0,
                ptr::null_mut(),
                ptr::null_mut()
            ))?;
            call!(cuLinkComplete(*linker, &mut cubin, &mut len))?;
            Ok(std::slice::from_raw_parts(cubin.cast::<u8>(), len).to_vec())
        }
    })
}

pub(super) fn load(ptx: &str, cubin: Option<&[u8]>) -> Result<Handle> {
    // A copy, because the driver reads a cubin in place as ELF structures, and a slice of a file may be unaligned.
    let image = match cubin {
        Some(cubin) => cubin.to_vec(),
        None => c_string(ptx)?.into_bytes_with_nul(),
    };
    with_options(None, |count, options, values| {
        let mut module = ptr::null_mut();
        // SAFETY: the image is terminated text or an intact cubin, and there are `count` options and values.
        unsafe { call!(cuModuleLoadDataEx(&mut module, image.as_ptr().cast(), count, options, values)) }?;
        Ok(module as Handle)
    })
}

/// The opt-in is a ceiling that all users of the function share, so it is set once, to the most that can be had.
pub(super) fn function(module: Handle, name: &str, shared_bytes: u32) -> Result<LoadedFunction> {
    use CUfunction_attribute::{CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES};
    let (name, mut function, mut fixed) = (c_string(name)?, ptr::null_mut(), 0);
    // SAFETY: the module is loaded, the name is terminated, and the rest are valid destinations.
    unsafe {
        call!(cuModuleGetFunction(&mut function, module as sys::CUmodule, name.as_ptr()))?;
        call!(cuFuncGetAttribute(&mut fixed, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function))?;
        let dynamic = shared_bytes.saturating_sub(fixed as u32);
        call!(cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, dynamic as c_int))?;
        Ok(LoadedFunction { handle: function as Handle, max_dynamic_shared_bytes: dynamic })
    }
}

/// `CUlaunchConfig`.
#[repr(C)]
struct LaunchConfig {
    grid: [c_uint; 3],
    block: [c_uint; 3],
    shared_bytes: c_uint,
    stream: sys::CUstream,
    attributes: *const LaunchAttribute,
    attribute_count: c_uint,
}

/// `CUlaunchAttribute`.
#[repr(C, align(8))]
struct LaunchAttribute {
    id: c_uint,
    padding: c_uint,
    value: [c_uint; 16],
}

impl LaunchAttribute {
    fn new(id: c_uint, words: &[c_uint]) -> Self {
        Self { id, padding: 0, value: std::array::from_fn(|i| words.get(i).copied().unwrap_or(0)) }
    }
}

const CLUSTER_DIMENSION: c_uint = 4;
const PROGRAMMATIC_STREAM_SERIALIZATION: c_uint = 6;

type Pointers = *mut *mut c_void;
type LaunchKernelEx = unsafe extern "C" fn(*const LaunchConfig, sys::CUfunction, Pointers, Pointers) -> CUresult;

/// The driver gets one pointer per parameter, not the packed bytes: a cubin aligns parameters by their address in the
/// constant bank, so on sm_90 a leading 64-aligned tensor map lies at offset 48, and only the driver knows that.
pub(super) fn launch(stream: Handle, function: &Function, launch: &Launch, params: &[u8]) -> Result<()> {
    // SAFETY: that is the signature in cuda.h.
    static LAUNCH_EX: Versioned<LaunchKernelEx> = unsafe { Versioned::new(c"cuLaunchKernelEx") };
    let mut pointers: SmallVec<[*mut c_void; 128]> =
        function.param_slots().iter().map(|slot| params[slot.start..].as_ptr().cast_mut().cast()).collect();
    let Launch { grid, block, shared_bytes, dependent, cluster } = *launch;
    let (stream, function) = (stream as sys::CUstream, function.handle() as sys::CUfunction);
    let (pointers, extra) = (pointers.as_mut_ptr(), ptr::null_mut());
    if !dependent && cluster.is_none() {
        let ([gx, gy, gz], [bx, by, bz]) = (grid, block);
        // SAFETY: the handles are live, and each pointer is to as many bytes as its parameter has.
        return unsafe {
            call!(cuLaunchKernel(function, gx, gy, gz, bx, by, bz, shared_bytes, stream, pointers, extra))
        };
    }
    let mut attributes = SmallVec::<[LaunchAttribute; 2]>::new();
    attributes.extend(dependent.then(|| LaunchAttribute::new(PROGRAMMATIC_STREAM_SERIALIZATION, &[1])));
    attributes.extend(cluster.map(|blocks| LaunchAttribute::new(CLUSTER_DIMENSION, &blocks)));
    let attribute_count = attributes.len() as c_uint;
    let config = LaunchConfig { grid, block, shared_bytes, stream, attributes: attributes.as_ptr(), attribute_count };
    // SAFETY: as above, and `config` points at as many attributes as it counts.
    LAUNCH_EX.call(|launch| unsafe { launch(&config, function, pointers, extra) })
}

#[rustfmt::skip]
type EncodeTiled = unsafe extern "C" fn(
    map: *mut TensorMap, element: c_uint, rank: c_uint, address: u64,
    dims: *const u64, strides: *const u64, tile: *const u32, element_strides: *const u32,
    interleave: c_uint, swizzle: c_uint, l2_promotion: c_uint, fill: c_uint,
) -> CUresult;

pub(super) fn encode_tensor_map(spec: &TensorMapSpec) -> Result<TensorMap> {
    // SAFETY: that is the signature in cuda.h, and `TensorMap` has the size and alignment of `CUtensorMap`.
    static ENCODE: Versioned<EncodeTiled> = unsafe { Versioned::new(c"cuTensorMapEncodeTiled") };
    let mut map = TensorMap([0; 128]);
    // SAFETY: every array has room for the highest rank.
    ENCODE.call(|encode| unsafe {
        encode(
            &mut map,
            spec.element,
            spec.rank as c_uint,
            spec.address,
            spec.dims.as_ptr(),
            spec.strides.as_ptr(),
            spec.tile.as_ptr(),
            spec.element_strides.as_ptr(),
            spec.interleave,
            spec.swizzle,
            spec.l2_promotion,
            spec.fill,
        )
    })?;
    Ok(map)
}
