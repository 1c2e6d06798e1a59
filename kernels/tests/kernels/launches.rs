//! What a serving engine relies on: no allocation in a launch, graphs, several streams, and errors before any work.

use bittile_formats::DType;
use bittile_kernels::{Linear, LinearOptions};
use bittile_runtime::{Buffer, Cache, Device, Error, Stream, Tensor, Tiling};
use bittile_test_driver::{TestDriver, calls};
use bittile_tools::verify;

use crate::common::*;

fn split_k() -> LinearOptions {
    LinearOptions::default().tiling(Tiling::new(8, 32, 64).warps(1).stages(2).split(2))
}

fn cuda() -> Device {
    let device = Device::open("cuda").unwrap();
    device.set_cache(Cache::in_memory());
    device
}

#[test]
fn a_graph_replays_a_thousand_times_over_a_stale_workspace() {
    let (device, layer) = (device("a100"), random_layer(scheme("w=int4:g64,a=f16"), [32, 128], 1));
    let (stream, linear) = (Stream::new(&device).unwrap(), Linear::with_options(&device, &layer, split_k()).unwrap());
    let values = verify::random_input(&layer, 2, 1);
    let x = Tensor::from_f32(&device, DType::F16, [2, 128], &values).unwrap();
    let mut out = Tensor::new(&device, DType::F16, [2, 32]).unwrap();
    linear.prepare(1..=2).unwrap();
    let workspace = Buffer::new(&device, linear.workspace_bytes(2)).unwrap();
    let graph = stream.capture(|| linear.forward(&stream, &x, &mut out, &workspace)).unwrap();

    let expected = forward(&linear, &values).unwrap();
    assert_matches_reference(&layer, &values, &expected);
    for _ in 0..1000 {
        [&workspace, out.buffer()].into_iter().for_each(|buffer| buffer.poison(&stream).unwrap());
        graph.replay().unwrap();
        assert_eq!(out.to_f32(&stream).unwrap(), expected);
    }
    assert!(stream.counters().unwrap().to_vec(&stream).unwrap().iter().all(|&byte| byte == 0));
}

#[test]
fn one_layer_runs_on_two_streams_at_once() {
    let (device, layer) = (device("a100"), random_layer(scheme("w=int4:g64,a=int8:token,dtype=f16"), [96, 256], 2));
    let linear = Linear::with_options(&device, &layer, split_k()).unwrap();
    std::thread::scope(|scope| {
        for seed in 0..2 {
            let (linear, layer) = (&linear, &layer);
            scope.spawn(move || (0..10).for_each(|_| assert!(verify::live(linear, layer, 3, seed).unwrap().passed())));
        }
    });
}

/// On Hopper each kernel starts before the last has ended, and the simulator checks what it touches meanwhile.
#[test]
fn layers_in_a_chain_share_one_workspace_without_waiting() {
    let device = device("h100");
    let layers =
        [(1, "W4A16,a=bf16"), (2, "FP8_BLOCK"), (3, "w=int4:g100,a=bf16"), (4, "w=int8:channel,a=int8:tensor")]
            .map(|(seed, text)| with_bias(random_layer(scheme(text), [256, 256], seed), seed));
    let stream = Stream::new(&device).unwrap();
    for (m, tiling) in [(3, Tiling::new(8, 64, 128).split(2)), (70, Tiling::new(64, 64, 128).persistent(3))] {
        let load = |layer| Linear::with_options(&device, layer, LinearOptions::default().tiling(tiling)).unwrap();
        let (linears, input) = (layers.each_ref().map(load), verify::random_input(&layers[0], m, 1));
        let one_by_one = linears.iter().fold(input.clone(), |x, linear| forward(linear, &x).unwrap());

        let needed = linears.iter().map(|linear| linear.workspace_bytes(m)).max().unwrap();
        let workspace = Buffer::new(&device, needed).unwrap();
        let [mut x, mut y] = [(); 2].map(|()| Tensor::from_f32(&device, DType::Bf16, [m, 256], &input).unwrap());
        for linear in &linears {
            linear.forward(&stream, &x, &mut y, &workspace).unwrap();
            std::mem::swap(&mut x, &mut y);
        }
        assert_eq!(bits(&x.to_f32(&stream).unwrap()), bits(&one_by_one), "M = {m}");
    }
}

#[test]
fn a_launch_through_the_driver_neither_allocates_nor_compiles_nor_waits() {
    TestDriver::new().gpu("h100").run(|| {
        let (device, layer) = (cuda(), with_bias(random_layer(scheme("FP8_BLOCK"), [128, 1024], 3), 3));
        let (stream, linear) = (Stream::new(&device).unwrap(), Linear::new(&device, &layer).unwrap());
        let values = verify::random_input(&layer, 5, 3);
        let x = Tensor::from_f32(&device, DType::Bf16, [5, 1024], &values).unwrap();
        let mut out = Tensor::new(&device, DType::Bf16, [5, 128]).unwrap();
        linear.prepare(1..=8).unwrap();
        let workspace = Buffer::new(&device, linear.workspace_bytes(8)).unwrap();
        let graph = stream.capture(|| linear.forward(&stream, &x, &mut out, &workspace)).unwrap();
        graph.replay().unwrap();
        assert_matches_reference(&layer, &values, &out.to_f32(&stream).unwrap());

        let counts = || ["cuMemAlloc_v2", "cuModuleLoadDataEx", "cuModuleLoadData", "cuStreamSynchronize"].map(calls);
        let before = counts();
        assert!(before[0] > 0 && before[1] + before[2] > 0 && before[3] > 0);
        linear.forward(&stream, &x, &mut out, &workspace).unwrap();
        assert_eq!(counts(), before);
        assert_matches_reference(&layer, &values, &out.to_f32(&stream).unwrap());
    });
}

#[test]
fn an_old_driver_runs_the_kernels_that_it_can_and_names_the_version_for_the_rest() {
    TestDriver::new().gpu("rtx4090").version(12, 2).run(|| {
        let run =
            |text| verify::layer(&cuda(), &random_layer(scheme(text), [64, 256], 4), LinearOptions::default(), 3, 4);
        assert!(run("W4A16").unwrap().passed());
        // fp8 `mma` came with PTX 8.4.
        let error = run("FP8_DYNAMIC").unwrap_err();
        assert!(matches!(error, Error::PtxTooNew { .. }), "{error}");
        assert!(error.to_string().contains("8.4") && error.to_string().contains("8.2"), "{error}");
    });
}

#[test]
fn hopper_runs_few_rows_of_fp8_on_an_old_driver() {
    TestDriver::new().gpu("h100").version(12, 2).run(|| {
        let layer = random_layer(scheme("FP8_DYNAMIC"), [64, 2048], 4);
        assert!(verify::layer(&cuda(), &layer, LinearOptions::default(), 1, 4).unwrap().passed());
    });
}

#[test]
fn a_loaded_layer_holds_one_packed_copy() {
    let (device, [n, k]) = (device("a100"), [512, 2048]);
    let linear = Linear::new(&device, &random_layer(scheme("w=int3:g128,a=f16"), [n, k], 5)).unwrap();
    let packed = n * k * 3 / 8 + n * k / 128 * 2;
    // Beside it lies the record of the form that the weights came in.
    let held = packed + 68;
    assert_eq!((linear.weights().bytes(), device.memory_in_use()), (packed, held));
    linear.prepare(1..=8).unwrap();
    linear.reload(&Stream::new(&device).unwrap(), &random_layer(scheme("w=int3:g128,a=f16"), [n, k], 6)).unwrap();
    assert_eq!(device.memory_in_use(), held);
    drop(linear);
    assert_eq!(device.memory_in_use(), 0);
}

#[test]
fn loading_needs_no_device_memory_beyond_the_packed_weights() {
    const PACKED: u64 = 1024 * 4096 / 2 + 1024 * 32 * 2;
    TestDriver::new().memory(PACKED + 1024).run(|| {
        let (device, layer) = (cuda(), random_layer(scheme("W4A16"), [1024, 4096], 7));
        let first = Linear::new(&device, &layer).unwrap();
        assert!(matches!(Linear::new(&device, &layer), Err(Error::OutOfMemory { .. })));
        first.reload(&Stream::new(&device).unwrap(), &layer).unwrap();
    });
}

#[test]
fn bad_arguments_are_named_before_anything_runs() {
    let (device, layer) = (device("a100"), random_layer(scheme("w=int4:g64,a=int8:token,dtype=f16"), [96, 256], 2));
    let (stream, linear) = (Stream::new(&device).unwrap(), Linear::with_options(&device, &layer, split_k()).unwrap());
    linear.prepare(1..=8).unwrap();
    device.start_profile().unwrap();
    let tensor = |dtype, shape| Tensor::zeros(&device, dtype, shape).unwrap();
    let (x, out) = (tensor(DType::F16, [3, 256]), tensor(DType::F16, [3, 96]));
    let workspace = Buffer::new(&device, linear.workspace_bytes(8)).unwrap();
    let call = |x: &Tensor, out: &Tensor, workspace: &Buffer| linear.forward(&stream, x, &mut out.clone(), workspace);

    assert_refused(call(&tensor(DType::F16, [3, 255]), &out, &workspace), "255 columns, but the layer takes 256");
    assert_refused(call(&tensor(DType::Bf16, [3, 256]), &out, &workspace), "the input is bf16");
    assert_refused(call(&x, &tensor(DType::F16, [2, 96]), &workspace), "must be 3 x 96, not 2 x 96");
    assert_refused(call(&x, &tensor(DType::I32, [3, 96]), &workspace), "not i32");
    assert_refused(call(&x, &tensor(DType::F32, [3, 96]), &workspace), "not prepared for M of 1 to 8");
    assert_refused(call(&tensor(DType::F16, [9, 256]), &tensor(DType::F16, [9, 96]), &workspace), "M of 9 to 16");
    assert_refused(call(&x, &out, &Buffer::new(&device, 64).unwrap()), "the workspace has 64 bytes");
    let inside = Tensor::from_buffer(workspace.clone(), 1024, DType::F16, [3, 96], 96).unwrap();
    assert_refused(call(&x, &inside, &workspace), "the workspace overlaps");
    assert!(device.take_profile().is_empty());
    call(&x, &out, &workspace).unwrap();
}

#[test]
fn few_rows_read_each_weight_once_without_bank_conflicts_in_the_loop() {
    for gpu in ["a100", "h100"] {
        let (device, layer) = (device(gpu), random_layer(scheme("W4A16"), [256, 2048], 8));
        let options = LinearOptions::default().tiling(Tiling::new(16, 128, 128).stages(4).split(2));
        let linear = Linear::with_options(&device, &layer, options).unwrap();
        device.start_profile().unwrap();
        assert!(verify::live(&linear, &layer, 16, 8).unwrap().passed());
        let counters = device.take_profile().remove(0).counters;
        for buffer in linear.weights().buffers().iter().flatten() {
            let traffic = counters.allocations.iter().find(|traffic| traffic.address == buffer.address()).unwrap();
            assert_eq!(traffic.bytes_read, buffer.len() as u64, "{gpu}");
        }
        // Four blocks of four warps run everything outside the loop once.
        let in_loop = counters.lines.iter().filter(|line| line.executions > 16);
        assert_eq!(in_loop.map(|line| line.bank_conflicts).sum::<u64>(), 0, "{gpu}");
    }
}
