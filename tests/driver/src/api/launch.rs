//! Launches and tensor maps.

use std::slice::from_raw_parts;
use std::sync::atomic::{AtomicU64, Ordering};

use bittile_sim::{Gpu, Launch, TensorMap};

use super::{counted, exports};
use crate::settings::SETTINGS;
use crate::state::{Driver, Handle, Work, find};
use crate::status::{Result, Status, require};

const CLUSTER_DIMENSION: u32 = 4;
const PROGRAMMATIC_STREAM_SERIALIZATION: u32 = 6;

type Pointers = *const *const u8;

/// `CUlaunchConfig`.
#[repr(C)]
pub(super) struct Config {
    grid: [u32; 3],
    block: [u32; 3],
    shared_bytes: u32,
    stream: Handle,
    attributes: *const Attribute,
    attribute_count: u32,
}

/// `CUlaunchAttribute`.
#[repr(C)]
struct Attribute {
    id: u32,
    value: [u64; 8],
}

/// Only `kernelParams` is taken: the layout of a buffer in `extra` is the cubin's, which this driver cannot know.
///
/// # Safety
/// `config` and `pointers` must be as `cuLaunchKernelEx` asks.
unsafe fn queue(driver: &mut Driver, config: &Config, handle: Handle, pointers: Pointers, extra: Pointers) -> Result {
    let context = driver.context()?;
    let function = find(&mut context.functions, handle)?;
    let within =
        |sides: [u32; 3], limits: [u32; 3]| sides.iter().zip(limits).all(|(side, max)| (1..=max).contains(side));
    require(within(config.grid, Gpu::MAX_GRID) && within(config.block, Gpu::MAX_BLOCK), Status::InvalidValue)?;
    require(config.block.iter().product::<u32>() <= function.entry.max_threads(), Status::InvalidValue)?;
    require(config.shared_bytes <= function.max_dynamic_shared_bytes, Status::InvalidValue)?;
    require(extra.is_null(), Status::NotSupported)?;
    require(!pointers.is_null() || function.entry.params().is_empty(), Status::InvalidValue)?;

    let mut launch = Launch::new(config.grid, config.block);
    launch.dynamic_shared_bytes = config.shared_bytes;
    launch.hazards = SETTINGS.hazards;
    for i in 0..config.attribute_count as usize {
        // SAFETY: there are that many attributes.
        let attribute = unsafe { &*config.attributes.add(i) };
        require(SETTINGS.gpu.compute_capability.0 >= 9, Status::NotSupported)?;
        let word = |index: usize| (attribute.value[index / 2] >> (32 * (index % 2))) as u32;
        match attribute.id {
            CLUSTER_DIMENSION => launch.cluster = Some(std::array::from_fn(word)),
            PROGRAMMATIC_STREAM_SERIALIZATION => launch.dependent = word(0) != 0,
            _ => return Err(Status::NotSupported),
        }
    }
    launch.cluster_shape(SETTINGS.gpu, &function.entry).map_err(|_| Status::InvalidClusterSize)?;
    let mut params = vec![0; function.entry.param_bytes()];
    for (i, param) in function.entry.params().iter().enumerate() {
        // SAFETY: there is one pointer for each parameter, to as many bytes as the parameter has.
        params[param.offset..][..param.size].copy_from_slice(unsafe { from_raw_parts(*pointers.add(i), param.size) });
    }
    EARLY_STARTS.fetch_add(launch.dependent.into(), Ordering::Relaxed);
    context.queue(config.stream, Work::Kernel { function: handle, launch, params: params.into() })
}

/// The launches that were allowed to start before the kernel ahead of them ends.
static EARLY_STARTS: AtomicU64 = AtomicU64::new(0);

#[unsafe(no_mangle)]
extern "C" fn bittileTestDriverEarlyStarts() -> u64 {
    EARLY_STARTS.load(Ordering::Relaxed)
}

/// The null mode is the baseline of a benchmark, so it does not even lock.
fn unless_null(name: &'static str, body: impl FnOnce(&mut Driver) -> Result) -> u32 {
    if SETTINGS.null { 0 } else { counted(name, body) }
}

#[unsafe(no_mangle)]
#[rustfmt::skip]
unsafe extern "C" fn cuLaunchKernel(
    function: Handle, gx: u32, gy: u32, gz: u32, bx: u32, by: u32, bz: u32,
    shared_bytes: u32, stream: Handle, pointers: Pointers, extra: Pointers,
) -> u32 {
    let (grid, block) = ([gx, gy, gz], [bx, by, bz]);
    let config = Config { grid, block, shared_bytes, stream, attributes: std::ptr::null(), attribute_count: 0 };
    // SAFETY: passed on to the caller.
    unless_null("cuLaunchKernel", |driver| unsafe { queue(driver, &config, function, pointers, extra) })
}

#[unsafe(no_mangle)]
pub(super) unsafe extern "C" fn cuLaunchKernelEx(
    config: &Config,
    function: Handle,
    pointers: Pointers,
    extra: Pointers,
) -> u32 {
    // SAFETY: passed on to the caller.
    unless_null("cuLaunchKernelEx", |driver| unsafe { queue(driver, config, function, pointers, extra) })
}

exports! {
    fn cuTensorMapEncodeTiled(
        driver, map: *mut [u8; 128], data_type: u32, rank: u32, address: u64,
        dims: *const u64, strides: *const u64, box_dims: *const u32, element_strides: *const u32,
        interleave: u32, swizzle: u32, l2_promotion: u32, oob_fill: u32,
    ) {
        driver.context()?;
        require(SETTINGS.gpu.compute_capability.0 >= 9, Status::NotSupported)?;
        require(!map.is_null() && map.addr().is_multiple_of(64) && (1..=5).contains(&rank), Status::InvalidValue)?;
        let rank = rank as usize;
        // SAFETY: each array has `rank` entries, but for the strides, which have one fewer; `map` is writable.
        unsafe {
            let (dims, strides) = (from_raw_parts(dims, rank).into(), from_raw_parts(strides, rank - 1).into());
            let box_dims = from_raw_parts(box_dims, rank).into();
            let element_strides = from_raw_parts(element_strides, rank).into();
            let arguments = TensorMap {
                data_type, address, dims, strides, box_dims, element_strides, interleave, swizzle, l2_promotion, oob_fill,
            };
            map.write(arguments.encode()?);
        }
        Ok(())
    }
}
