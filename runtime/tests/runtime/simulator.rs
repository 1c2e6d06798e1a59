//! What only the simulated devices do: hazards, source lines and counters.

use bittile_runtime::{Buffer, Device, DeviceSpec, Error, Event, Launch, Module, SourceMap, Stream};

use crate::common::*;

fn open() -> (Device, Stream) {
    let device = Device::open("sim:a100").unwrap();
    (device.clone(), Stream::new(&device).unwrap())
}

fn line_of(text: &str) -> u32 {
    1 + KERNELS.lines().position(|line| line.contains(text)).unwrap() as u32
}

fn two_warps() -> Launch {
    Launch::new([1; 3], [64, 1, 1]).shared_bytes(4)
}

#[test]
fn device_names_parse_in_any_case() {
    for (name, canonical) in [("cuda", "cuda:0"), ("CUDA:3", "cuda:3"), ("sim:H100", "sim:h100")] {
        assert_eq!(name.parse::<DeviceSpec>().unwrap().to_string(), canonical);
    }
    for name in ["", "cpu", "cuda:", "cuda:-1", "sim", "sim:v100"] {
        assert_refused(Device::open(name), "t4, a100, rtx4090");
    }
}

#[test]
fn a_hazard_is_an_error_with_its_source_line_and_leaves_the_counters_zero() {
    let (device, stream) = open();
    let source: SourceMap =
        [(1, "race.rs:1".to_owned()), (line_of("st.shared"), "race.rs:7".to_owned())].into_iter().collect();
    let race = Module::load(&device, KERNELS).unwrap().function_with_source("race", source).unwrap();
    let counters = stream.counters().unwrap();

    let error = launch(&stream, &race, two_warps(), 1, counters.address()).unwrap_err();
    assert!(error.to_string().contains("race.rs:7: shared_race"), "{error}");
    let Error::Hazards { hazards, .. } = error else { panic!("{error}") };
    assert_eq!((hazards[0].kind, hazards[0].ptx_line), ("shared_race", line_of("st.shared")));
    assert_eq!(words(&stream, counters)[0], 0);

    device.set_hazard_checks(false);
    launch(&stream, &race, two_warps(), 1, counters.address()).unwrap();
    assert_eq!(words(&stream, counters)[0], 64);
}

#[test]
fn a_fault_names_its_source_line() {
    let (device, stream) = open();
    let source = [(line_of("ld.global"), "add.rs:3".to_owned())].into_iter().collect();
    let function = Module::load(&device, KERNELS).unwrap().function_with_source("add", source).unwrap();
    assert_refused(add(&stream, &function, 1, &Buffer::zeros(&device, 8).unwrap()), "`add` faulted at add.rs:3");
}

#[test]
fn poisoned_memory_may_not_reach_an_output() {
    let (device, stream) = open();
    let values = Buffer::zeros(&device, 4 * WORDS).unwrap();
    values.poison(&stream).unwrap();
    assert_refused(add(&stream, &kernel(&device, "add"), 1, &values), "uninitialized_output");
}

#[test]
fn counts_launches_and_measures_no_time() {
    let (device, stream) = open();
    let (function, values) = (kernel(&device, "add"), Buffer::zeros(&device, 4 * WORDS).unwrap());
    add(&stream, &function, 1, &values).unwrap();
    device.start_profile().unwrap();
    add(&stream, &function, 1, &values).unwrap();

    let [launch] = &device.take_profile()[..] else { panic!("one launch was profiled") };
    assert_eq!((launch.kernel.as_str(), launch.counters.warp_instructions), ("add", 8));
    assert_eq!((launch.counters.global_bytes_read, launch.counters.global_bytes_written), (128, 128));
    assert!(device.take_profile().is_empty());

    let event = Event::new(&device).unwrap();
    assert_refused(event.elapsed_since(&event), "measures no time");
}
