//! The CUDA path against the test driver: drivers that are missing or old, a host application's objects, and failures.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::ffi::c_void;

use bittile_formats::DType;
use bittile_runtime::{Buffer, Device, Error, Event, Module, Stream, Swizzle, Tensor, TensorMap, TensorMapSpec};
use bittile_test_driver::{Plant, TestDriver, calls, cu, live_objects};
use bittile_tools::replay::Case;

use crate::common::*;

pub const GLOBAL_CAPTURE: u32 = 0;

pub fn open() -> (Device, Stream) {
    let device = Device::open("cuda").unwrap();
    (device.clone(), Stream::new(&device).unwrap())
}

/// The handle that a driver call writes.
#[track_caller]
pub fn made(call: impl FnOnce(&mut usize) -> u32) -> usize {
    let mut handle = 0;
    assert_eq!(call(&mut handle), 0);
    handle
}

/// Starts as a CUDA application would, leaving a new context current.
pub fn application_context(ordinal: i32) -> usize {
    assert_eq!(unsafe { cu!(cuInit(0u32)) }, 0);
    made(|context| unsafe { cu!(cuCtxCreate_v2(context, 0u32, ordinal)) })
}

pub fn application_stream() -> usize {
    made(|stream| unsafe { cu!(cuStreamCreate(stream, 1u32)) })
}

fn current_context() -> usize {
    made(|context| unsafe { cu!(cuCtxGetCurrent(context)) })
}

fn with_griddep_wait() -> String {
    let ptx = KERNELS.replace("7.0", "7.8").replace("sm_80", "sm_90");
    ptx.replace("    ld.global", "    griddepcontrol.wait;\n    ld.global")
}

#[test]
fn without_a_driver_the_default_is_the_simulator() {
    TestDriver::absent().run(|| {
        assert_refused(Device::open("cuda"), "no NVIDIA driver");
        assert_refused(unsafe { Device::adopt(16 as *mut c_void) }, "no NVIDIA driver");
        assert_eq!(Device::open_default().unwrap().to_string(), "sim:a100");
    });
}

#[test]
fn the_toolkits_stub_is_not_taken_for_the_driver() {
    TestDriver::new().behind_a_stub().run(|| {
        let (device, stream) = open();
        let values = Buffer::zeros(&device, 4 * WORDS).unwrap();
        add(&stream, &kernel(&device, "add"), 1, &values).unwrap();
        assert_eq!(words(&stream, &values), [1; WORDS]);
    });
}

#[test]
fn a_driver_without_gpus_says_so() {
    TestDriver::new().gpus(0).run(|| {
        assert_refused(Device::open("cuda"), "CUDA_ERROR_NO_DEVICE");
        assert!(Device::open_default().unwrap().is_simulated());
    });
}

#[test]
fn an_old_driver_is_refused_with_both_versions() {
    TestDriver::new().version(11, 8).without("cuGetProcAddress_v2").run(|| {
        assert_refused(Device::open("cuda"), "supports CUDA 11.8, and bittile needs 12.0");
    });
}

#[test]
fn ptx_newer_than_the_driver_is_refused_with_both_versions() {
    TestDriver::new().version(12, 2).run(|| {
        let (device, _) = open();
        let newer = KERNELS.replace("7.0", "8.3");
        assert_refused(Module::load(&device, &newer), "needs PTX 8.3, and the driver supports up to PTX 8.2");
        assert_refused(Module::assemble(&device, &newer), "needs PTX 8.3");
        Module::load(&device, &KERNELS.replace("7.0", "8.2")).unwrap();
    });
}

#[test]
fn a_missing_symbol_fails_only_the_calls_that_need_it() {
    let driver = TestDriver::new().gpu("h100").without("cuTensorMapEncodeTiled").without("cuEventCreate");
    driver.run(|| {
        let (device, stream) = open();
        let tensor = Tensor::zeros(&device, DType::I32, [1, WORDS]).unwrap();
        add(&stream, &kernel(&device, "add"), 1, tensor.buffer()).unwrap();
        assert_eq!(words(&stream, tensor.buffer()), [1; WORDS]);
        assert_refused(Event::new(&device), "no `cuEventCreate`");
        let spec = TensorMapSpec::tiles(&tensor, [1, 4], Swizzle::None).unwrap();
        assert_refused(TensorMap::encode(&device, &spec), "no `cuTensorMapEncodeTiled`");
    });
}

#[test]
fn gpus_are_told_apart() {
    TestDriver::new().gpus(2).run(|| {
        let [first, again, second] = ["cuda", "cuda:0", "cuda:1"].map(|name| Device::open(name).unwrap());
        assert!(first == again && first != second);
        assert_refused(Device::open("cuda:2"), "there is no cuda:2");
        let buffer = Buffer::zeros(&first, 4).unwrap();
        assert_eq!(buffer.to_vec(&Stream::new(&again).unwrap()).unwrap(), [0; 4]);
        assert_refused(buffer.to_vec(&Stream::new(&second).unwrap()), "(cuda:0) than the one in use (cuda:1)");
    });
}

#[test]
fn works_in_the_callers_context_stream_and_memory() {
    TestDriver::new().gpus(2).run(|| {
        let (context, raw_stream) = (application_context(1), application_stream());
        let address = made(|address| unsafe { cu!(cuMemAlloc_v2(address, 4 * WORDS)) }) as u64;
        assert_eq!(unsafe { cu!(cuMemsetD8Async(address, 0u8, 4 * WORDS, raw_stream)) }, 0);
        let (other_context, foreign_stream) = (application_context(0), application_stream());
        let held = live_objects();
        {
            let device = unsafe { Device::adopt(context as *mut c_void) }.unwrap();
            assert_eq!(device.to_string(), "cuda:1");
            assert_refused(unsafe { Stream::adopt(&device, foreign_stream as *mut c_void) }, "another context");
            let stream = unsafe { Stream::adopt(&device, raw_stream as *mut c_void) }.unwrap();
            let values = unsafe { Buffer::adopt(&device, address, 4 * WORDS) };
            let function = kernel(&device, "add");
            add(&stream, &function, 1, &values).unwrap();
            std::thread::scope(|scope| scope.spawn(|| add(&stream, &function, 2, &values).unwrap()).join().unwrap());
            assert_eq!(words(&stream, &values), [3; WORDS]);
            assert_eq!(device.memory_in_use(), 0);
        }
        // The module waits for the next allocation in its context, from whichever device.
        Buffer::new(&unsafe { Device::adopt(context as *mut c_void) }.unwrap(), 1).unwrap();
        assert_eq!((current_context(), live_objects()), (other_context, held));
    });
}

#[test]
fn launches_go_into_the_callers_capture() {
    TestDriver::new().run(|| {
        let (context, raw_stream) = (application_context(0), application_stream());
        let device = unsafe { Device::adopt(context as *mut c_void) }.unwrap();
        let stream = unsafe { Stream::adopt(&device, raw_stream as *mut c_void) }.unwrap();
        let (function, values) = (kernel(&device, "add"), Buffer::zeros(&device, 4 * WORDS).unwrap());
        let unrelated = Buffer::new(&device, 1).unwrap();

        assert_eq!(unsafe { cu!(cuStreamBeginCapture_v2(raw_stream, GLOBAL_CAPTURE)) }, 0);
        add(&stream, &function, 5, &values).unwrap();
        let counters = stream.counters().unwrap();
        add(&stream, &function, 1, counters).unwrap();
        assert_refused(stream.synchronize(), "captured");
        drop(unrelated);
        let graph = made(|graph| unsafe { cu!(cuStreamEndCapture(raw_stream, graph)) });

        let executable = made(|executable| unsafe { cu!(cuGraphInstantiateWithFlags(executable, graph, 0u64)) });
        (0..3).for_each(|_| assert_eq!(unsafe { cu!(cuGraphLaunch(executable, raw_stream)) }, 0));
        assert_eq!(words(&stream, &values), [15; WORDS]);
        assert_eq!(words(&stream, counters)[..WORDS], [3; WORDS]);
    });
}

#[test]
fn out_of_memory_says_how_much_is_free() {
    TestDriver::new().memory(1 << 20).run(|| {
        let (device, _) = open();
        let first = Buffer::new(&device, 768 << 10).unwrap();
        assert_refused(Buffer::new(&device, 512 << 10), "524288 bytes requested, 262144 free");
        drop(first);
        Buffer::new(&device, 512 << 10).unwrap();
    });
}

#[test]
fn a_fault_shows_at_the_next_wait_and_everything_can_still_be_dropped() {
    TestDriver::new().run(|| {
        let (device, stream) = open();
        let (function, too_short) = (kernel(&device, "add"), Buffer::zeros(&device, 8).unwrap());
        add(&stream, &function, 1, &too_short).unwrap();
        assert!(matches!(stream.synchronize(), Err(Error::Driver { code: 700, .. })));
        assert_refused(add(&stream, &function, 1, &too_short), "CUDA_ERROR_ILLEGAL_ADDRESS");
        drop((device, stream, function, too_short));
        assert_eq!((live_objects(), current_context()), (0, 0));
    });
}

#[test]
fn a_cubin_loads_without_assembling_again() {
    TestDriver::new().run(|| {
        let (device, stream) = open();
        let cubin = Module::assemble(&device, KERNELS).unwrap().unwrap();
        let function = unsafe { Module::load_cubin(&device, KERNELS, &cubin) }.unwrap().function("add").unwrap();
        let values = Buffer::zeros(&device, 4 * WORDS).unwrap();
        add(&stream, &function, 9, &values).unwrap();
        assert_eq!(words(&stream, &values), [9; WORDS]);
        assert_refused(Module::assemble(&device, &KERNELS.replace("mad.wide", "frobnicate")), "line 14");
        assert_eq!(calls("cuLinkCreate_v2"), calls("cuLinkDestroy"));
    });
}

#[test]
fn hopper_code_goes_through_the_linker_unless_that_would_slow_it() {
    TestDriver::new().gpu("h100").run(|| {
        let ptx = KERNELS.replace("7.0", "8.0").replace("sm_80", "sm_90a");
        assert!(Module::assemble(&open().0, &ptx).unwrap().is_some());
        for instruction in ["setmaxnreg.dec.sync.aligned.u32 40;", "wgmma.fence.sync.aligned;"] {
            let ptx = ptx.replace("    ld.global", &format!("    {instruction}\n    ld.global"));
            assert_eq!(Module::assemble(&open().0, &ptx).unwrap(), None);
        }
    });
}

#[test]
fn only_kernels_that_wait_are_launched_early() {
    TestDriver::new().gpu("h100").run(|| {
        let (device, stream) = open();
        let waiting = Module::load(&device, &with_griddep_wait()).unwrap().function("add").unwrap();
        let values = Buffer::zeros(&device, 4 * WORDS).unwrap();
        for function in [&kernel(&device, "add"), &waiting, &waiting] {
            launch(&stream, function, one_warp().dependent(true), 1, values.address()).unwrap();
        }
        assert_eq!((calls("cuLaunchKernel"), calls("cuLaunchKernelEx")), (1, 2));
        assert_eq!(words(&stream, &values), [3; WORDS]);
    });
}

#[test]
fn events_give_the_drivers_time() {
    let driver = TestDriver::new().version(12, 0).plant("add grid=1x1x1", Plant::Microseconds(125.0));
    driver.plant("shared=16", Plant::Skip).run(|| {
        let (device, stream) = open();
        let (function, values) = (kernel(&device, "add"), Buffer::zeros(&device, 4 * WORDS).unwrap());
        let (start, end) = (Event::new(&device).unwrap(), Event::new(&device).unwrap());
        start.record(&stream).unwrap();
        add(&stream, &function, 1, &values).unwrap();
        launch(&stream, &function, one_warp().shared_bytes(16), 1, values.address()).unwrap();
        end.record(&stream).unwrap();
        assert_eq!(end.elapsed_since(&start).unwrap().as_micros(), 250);
        assert_refused(start.elapsed_since(&end), "before the start");
        assert_eq!(words(&stream, &values), [1; WORDS]);
    });
}

#[test]
fn other_compilers_kernels_run() {
    TestDriver::new().gpu("h100").run(|| {
        let (device, _) = open();
        for name in ["sm80_w4a16", "sm80_split_k_last_block", "sm90_tma_wgmma", "sm90_bulk_griddep"] {
            let report = Case::read(corpus().join(name)).unwrap().run(&device).unwrap().report;
            assert!(report.passed && !report.checks.is_empty(), "{report:?}");
        }
    });
}

/// The driver is the judge of every test above, so its own strictness is checked too.
#[test]
fn the_test_driver_refuses_what_the_documentation_forbids() {
    TestDriver::new().version(12, 2).run(|| unsafe {
        let (mut out, none) = (0usize, 0usize);
        assert_eq!(cu!(cuMemAlloc_v2(&mut out, 4usize)), 3, "before cuInit");
        assert_eq!(cu!(cuInit(0u32)), 0);
        assert_eq!(cu!(cuMemAlloc_v2(&mut out, 4usize)), 201, "with no current context");
        let (_, stream) = (application_context(0), application_stream());

        let (ptx, newer) = (format!("{KERNELS}\0"), KERNELS.replace("7.0", "8.3") + "\0");
        assert_eq!(cu!(cuModuleLoadDataEx(&mut out, newer.as_ptr(), 0u32, none, none)), 222, "newer PTX");
        let module = made(|module| cu!(cuModuleLoadDataEx(module, ptx.as_ptr(), 0u32, none, none)));
        let function = made(|function| cu!(cuModuleGetFunction(function, module, c"add".as_ptr())));
        let (params, one) = ([&0u64, &0], 1u32);
        let launch = |shared: u32| {
            cu!(cuLaunchKernel(function, one, one, one, one, one, one, shared, stream, params.as_ptr(), none))
        };
        assert_eq!((launch(48 << 10), launch(49 << 10)), (0, 1), "shared memory without the opt-in");

        assert_eq!(cu!(cuStreamBeginCapture_v2(stream, GLOBAL_CAPTURE)), 0);
        assert_eq!(cu!(cuMemAlloc_v2(&mut out, 4usize)), 900, "allocating in a capture");
        assert_eq!(cu!(cuStreamEndCapture(stream, &mut out)), 901);

        application_context(0);
        assert_eq!(launch(0), 400, "a function of another context");
    });
}

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

struct CountingAllocator;

unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

#[test]
fn a_warm_launch_neither_allocates_nor_waits() {
    TestDriver::new().gpu("h100").null().run(|| {
        let (device, stream) = open();
        let function = Module::load(&device, &with_griddep_wait()).unwrap().function("add").unwrap();
        let tensor = Tensor::new(&device, DType::F16, [64, 64]).unwrap();
        let step = || {
            let view = tensor.slice_rows(1..).unwrap();
            TensorMap::encode(&device, &TensorMapSpec::tiles(&view, [8, 64], Swizzle::Bytes128).unwrap()).unwrap();
            add(&stream, &function, 1, stream.counters().unwrap()).unwrap();
            launch(&stream, &function, one_warp().dependent(true), 1, view.address()).unwrap();
        };
        let costs = || (calls("cuMemAlloc_v2"), calls("cuStreamSynchronize"));
        step();
        let (costs_before, allocations_before) = (costs(), ALLOCATIONS.get());
        step();
        assert_eq!(ALLOCATIONS.get(), allocations_before);
        assert_eq!(costs(), costs_before);
    });
}
