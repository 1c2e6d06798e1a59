//! What overlapping work could spoil: weights that are fetched early, and the counters of a caller's graphs.

use std::ffi::c_void;

use bittile::lang::*;
use bittile::{Buffer, Cache, Device, Stream, Tensor, Tiling, quant_kernel};
use bittile_formats::{DType, Layer, QuantizedMatrix};
use bittile_kernels::{CheckpointLayout, CheckpointTensors, Linear, LinearOptions};
use bittile_test_driver::{TestDriver, calls, cu};

use crate::common::*;

#[quant_kernel(grid = [scales.rows()])]
fn double(scales: MatrixMut<Any>) {
    let at = (block_id(0), 0);
    scales.store(at, (scales.load(at, [1, scales.width()]).cast::<f32>() * 2.0).cast_to(scales.dtype()));
}

const N: usize = 64;
const K: usize = 256;

/// Every weight is 1.
fn ones() -> Layer {
    let scheme = scheme("W4A16");
    let codes = vec![scheme.weights.code.nearest(1.0); N * K];
    let weights = QuantizedMatrix::builder(scheme.weights, N, K).codes(codes).scales(vec![1.0; N * K / 128]);
    Layer::new(scheme, weights.build().unwrap()).unwrap()
}

/// A layer that is ready to launch, with an input of ones.
struct Ready {
    linear: Linear,
    x: Tensor,
    out: Tensor,
    workspace: Buffer,
}

impl Ready {
    fn new(device: &Device, rows: usize, options: LinearOptions) -> Self {
        let linear = Linear::with_options(device, &ones(), options).unwrap();
        linear.prepare(rows..=rows).unwrap();
        Self {
            x: Tensor::from_f32(device, DType::F16, [rows, K], &vec![1.0; rows * K]).unwrap(),
            out: Tensor::new(device, DType::F16, [rows, N]).unwrap(),
            workspace: Buffer::new(device, linear.workspace_bytes(rows)).unwrap(),
            linear,
        }
    }

    fn launch(&self, stream: &Stream) -> bittile::Result<()> {
        self.linear.forward(stream, &self.x, &mut self.out.clone(), &self.workspace)
    }
}

fn cuda() -> Device {
    let device = Device::open("cuda").unwrap();
    device.set_cache(Cache::in_memory());
    device
}

#[test]
fn a_kernel_may_write_the_weights_of_the_next() {
    for rows in [1, 64] {
        let device = device("h100");
        let (stream, ready) = (Stream::new(&device).unwrap(), Ready::new(&device, rows, LinearOptions::default()));
        let buffer = ready.linear.weights().clone().buffers()[1].clone().unwrap();
        let cols = buffer.len() / 2;
        let scales = Tensor::from_buffer(buffer, 0, DType::F16, [1, cols], cols).unwrap();
        let kernel = double::prepare(&device, &scales).unwrap();
        let both = || kernel.launch(&stream, &mut scales.clone()).and_then(|()| ready.launch(&stream));

        both().unwrap();
        assert_eq!(ready.out.to_f32(&stream).unwrap(), vec![2.0 * K as f32; rows * N]);
        stream.capture(both).unwrap().replay().unwrap();
        assert_eq!(ready.out.to_f32(&stream).unwrap(), vec![4.0 * K as f32; rows * N]);
    }
}

#[test]
fn launches_start_early_until_the_buffers_are_handed_out() {
    TestDriver::new().gpu("h100").run(|| {
        let device = cuda();
        let (stream, ready) = (Stream::new(&device).unwrap(), Ready::new(&device, 1, LinearOptions::default()));
        let starts_early = || {
            let before = calls("cuLaunchKernelEx");
            ready.launch(&stream).unwrap();
            calls("cuLaunchKernelEx") > before
        };
        assert!(starts_early());

        ready.linear.reload(&stream, &ones()).unwrap();
        let codes = Tensor::from_f32(&device, DType::I8, [N, K], &[3.0; N * K]).unwrap();
        let scales = Tensor::from_f32(&device, DType::F16, [N, K / 128], &[1.0; N * K / 128]).unwrap();
        let tensors = CheckpointTensors::new(CheckpointLayout::CompressedTensors, codes, scales);
        ready.linear.reload_from_device(&stream, &tensors).unwrap();
        ready.linear.read_back(&stream).unwrap();
        assert!(starts_early());
        assert_eq!(ready.out.to_f32(&stream).unwrap(), [3.0 * K as f32; N]);

        ready.linear.weights().buffers();
        assert!(!starts_early());
    });
}

#[test]
fn a_callers_graph_needs_neither_the_streams_counters_nor_the_layer() {
    // SAFETY: the calls have the signatures of cuda.h, and the stream is never destroyed.
    TestDriver::new().gpu("h100").run(|| unsafe {
        let device = cuda();
        let [mut context, mut handle, mut graph, mut executable] = [0usize; 4];
        assert_eq!(cu!(cuDevicePrimaryCtxRetain(&mut context, 0i32)) | cu!(cuCtxPushCurrent_v2(context)), 0);
        assert_eq!(cu!(cuStreamCreate(&mut handle, 1u32)), 0);
        let stream = Stream::adopt(&device, handle as *mut c_void).unwrap();
        let split_k = LinearOptions::default().tiling(Tiling::new(8, 32, 64).warps(1).stages(2).split(2));
        let ready = Ready::new(&device, 2, split_k);

        assert_eq!(cu!(cuStreamBeginCapture_v2(handle, 0u32)), 0);
        ready.launch(&stream).unwrap();
        let out = ready.out.clone();
        drop(ready);
        assert_eq!(cu!(cuStreamEndCapture(handle, &mut graph)), 0);
        assert_eq!(cu!(cuGraphInstantiateWithFlags(&mut executable, graph, 0u64)), 0);

        // As a launch on the stream that is midway would leave them.
        let counters = stream.counters().unwrap();
        counters.fill(&stream, 0, counters.len(), 1).unwrap();
        Buffer::new(&device, 1).unwrap();
        assert_eq!(cu!(cuGraphLaunch(executable, handle)), 0);
        assert_eq!(out.to_f32(&stream).unwrap(), [K as f32; 2 * N]);
    });
}
