//! Graphs that a host application captures, replays and destroys with its own calls to the driver.

use std::ffi::c_void;
use std::thread;
use std::time::{Duration, Instant};

use bittile_runtime::{Buffer, Device, Error, Stream};
use bittile_test_driver::{TestDriver, calls, cu};

use crate::common::*;
use crate::cuda::{GLOBAL_CAPTURE, application_context, application_stream, made, open};

/// The first GPU, with its primary context current as in torch.
fn primary() -> Device {
    let device = Device::open("cuda").unwrap();
    let context = made(|context| unsafe { cu!(cuDevicePrimaryCtxRetain(context, 0i32)) });
    assert_eq!(unsafe { cu!(cuCtxPushCurrent_v2(context)) }, 0);
    device
}

fn adopt(device: &Device, handle: usize) -> Stream {
    unsafe { Stream::adopt(device, handle as *mut c_void) }.unwrap()
}

/// An executable graph. Its source is destroyed at once, as torch does.
fn capture(stream: usize, work: impl FnOnce()) -> usize {
    assert_eq!(unsafe { cu!(cuStreamBeginCapture_v2(stream, GLOBAL_CAPTURE)) }, 0);
    work();
    let graph = made(|graph| unsafe { cu!(cuStreamEndCapture(stream, graph)) });
    let executable = made(|executable| unsafe { cu!(cuGraphInstantiateWithFlags(executable, graph, 0u64)) });
    assert_eq!(unsafe { cu!(cuGraphDestroy(graph)) }, 0);
    executable
}

/// Captures work whose code, memory and `Stream` are dropped, and destroys the graph while a replay is queued.
fn replay_an_orphan(device: &Device) {
    let (side, replaying) = (application_stream(), application_stream());
    let result = Buffer::zeros(device, 4 * WORDS).unwrap();
    let graph = {
        let (stream, function) = (adopt(device, side), kernel(device, "add"));
        let weights = Buffer::from_bytes(device, &7u32.to_le_bytes().repeat(WORDS)).unwrap();
        capture(side, || {
            add(&stream, &function, 1, stream.counters().unwrap()).unwrap();
            add(&stream, &function, 1, &weights).unwrap();
            result.copy_from(&stream, 0, &weights, 0, weights.len()).unwrap();
        })
    };
    Buffer::new(device, 1).unwrap();
    assert_eq!(unsafe { cu!(cuGraphLaunch(graph, replaying)) }, 0);
    assert_eq!(unsafe { cu!(cuGraphExecDestroy(graph)) }, 0);
    assert_eq!(calls("cuModuleUnload"), 0);
    assert_eq!(words(&adopt(device, replaying), &result), [8; WORDS]);
}

#[test]
fn a_graph_keeps_what_it_uses_and_then_frees_it() {
    TestDriver::new().run(|| {
        let device = primary();
        replay_an_orphan(&device);
        let started = Instant::now();
        while device.memory_in_use() > 0 {
            assert!(started.elapsed() < Duration::from_secs(60), "the graph's memory was not freed");
            thread::yield_now();
        }
    });
}

#[test]
fn in_an_adopted_context_only_the_callers_threads_free() {
    TestDriver::new().run(|| {
        let device = unsafe { Device::adopt(application_context(0) as *mut c_void) }.unwrap();
        replay_an_orphan(&device);
        assert_eq!(device.memory_in_use(), 0);
        Buffer::new(&device, 1).unwrap();
        assert_eq!(calls("cuModuleUnload"), 1);
    });
}

#[test]
fn each_graph_has_its_own_counters() {
    TestDriver::new().run(|| {
        let (device, side) = (primary(), application_stream());
        let stream = adopt(&device, side);
        let counters = || stream.counters().unwrap().address();
        let mut seen = vec![counters()];
        for _ in 0..2 {
            capture(side, || {
                seen.push(counters());
                assert_eq!(seen.last(), Some(&counters()));
            });
        }
        assert!(seen[0] != seen[1] && seen[1] != seen[2] && seen[0] != seen[2], "{seen:?}");
        assert_eq!(counters(), seen[0]);
    });
}

#[test]
fn the_per_thread_stream_has_counters_for_each_thread() {
    const PER_THREAD: usize = 2;
    TestDriver::new().run(|| {
        let stream = adopt(&primary(), PER_THREAD);
        let counters = || stream.counters().unwrap().address();
        assert_ne!(counters(), thread::scope(|scope| scope.spawn(counters).join().unwrap()));
        assert_eq!(counters(), counters());
    });
}

#[test]
fn code_that_is_dropped_during_a_capture_is_unloaded_after_it() {
    TestDriver::new().run(|| {
        let (device, unseen) = (primary(), application_stream());
        let function = kernel(&device, "add");
        capture(unseen, || drop((function, device)));
        let (device, stream) = open();

        let captured = stream.capture::<Error>(|| {
            stream.counters()?;
            thread::scope(|scope| scope.spawn(|| Buffer::new(&device, 1).map(drop)).join().unwrap())
        });
        captured.unwrap();
        assert_eq!(calls("cuModuleUnload"), 0);
        Buffer::new(&device, 1).unwrap();
        assert_eq!(calls("cuModuleUnload"), 1);
    });
}
