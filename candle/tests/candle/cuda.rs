//! candle's own kernels cannot run here, so every tensor is contiguous and of the model's type.

use std::thread;

use bittile::{LinearOptions, Stream, Tiling};
use bittile_candle::{Backend, Linear};
use candle_core::{DType, Device, Module};

use crate::common::*;
use crate::driver::{self, calls};

fn on_driver(test: fn() -> Outcome) {
    driver::run(|| test().unwrap());
}

/// It needs a workspace and the stream's counters.
fn split_k() -> LinearOptions {
    LinearOptions::default().tiling(Tiling::new(8, 64, 128).split(2))
}

#[test]
fn layers_chain_on_candles_stream_with_no_copy_and_no_wait() {
    on_driver(|| {
        for gpu in [Device::new_cuda(0)?, Device::new_cuda_with_stream(0)?] {
            let (backend, layers) = (Backend::new(&gpu)?, [layer("W8A8", 256, 256), layer("MXFP4A16", 40, 256)]);
            let [first, second] = layers.each_ref().map(|layer| Linear::with_options(&backend, layer, split_k()));
            let (first, second, x) = (first?, second?, input(&[2, 2, 256], DType::BF16));
            second.forward(&first.forward(&x.to_device(&gpu)?)?)?;

            // The driver runs nothing until it has to, so a launch on another stream would miss this upload.
            let on_gpu = x.to_device(&gpu)?;
            let costly = ["cuStreamSynchronize", "cuMemAlloc_v2", "cuMemcpyDtoDAsync_v2", "cuMemcpyDtoHAsync_v2"];
            let before = costly.map(calls);
            assert!(calls("cuMemAlloc_v2") > 0);
            let hidden = first.forward(&on_gpu)?;
            let y = second.forward(&hidden)?;
            drop(on_gpu);
            assert_eq!(costly.map(calls), before);
            assert!(y.device().same_device(&gpu) && y.dims() == [2, 2, 40]);
            assert_computes(&layers[1], &hidden, &y);
            assert_computes(&layers[0], &x, &hidden);
        }
        Ok(())
    });
}

#[test]
fn a_view_is_read_where_it_starts() {
    on_driver(|| {
        let (gpu, layer, all) = (Device::new_cuda(0)?, layer("W4A16", 24, 128), input(&[3 + 2 * 128], DType::F16));
        let view = |all: &candle_core::Tensor| all.narrow(0, 3, 2 * 128)?.reshape((2, 128));
        let y = Linear::new(&Backend::new(&gpu)?, &layer)?.forward(&view(&all.to_device(&gpu)?)?)?;
        assert_computes(&layer, &view(&all)?, &y);
        Ok(())
    });
}

#[test]
fn each_thread_has_counters_of_its_own() {
    on_driver(|| {
        let (gpu, layer, x) = (Device::new_cuda(0)?, layer("W4A16", 64, 256), input(&[1, 256], DType::F16));
        let backend = Backend::new(&gpu)?;
        let (linear, loaded) = (Linear::with_options(&backend, &layer, split_k())?, backend.device().memory_in_use());
        let call = || assert_computes(&layer, &x, &linear.forward(&x.to_device(&gpu).unwrap()).unwrap());
        call();
        thread::scope(|scope| drop(scope.spawn(call)));
        call();
        assert_eq!(backend.device().memory_in_use() - loaded, 2 * 4 * Stream::COUNTERS);
        Ok(())
    });
}

#[test]
fn tensors_of_another_device_are_refused() {
    on_driver(|| {
        let (gpu, x) = (Device::new_cuda(0)?, input(&[1, 128], DType::F16));
        let linear = Linear::new(&Backend::new(&gpu)?, &layer("W4A16", 16, 128))?;
        assert_refused(linear.forward(&x), "the tensor is on Cpu");
        assert_refused(linear.forward(&x.to_device(&Device::new_cuda_with_stream(0)?)?), "the tensor is on Cuda");
        Ok(())
    });
}

#[test]
fn an_moe_block_runs_on_candles_buffers() {
    on_driver(|| check_moe(&Device::new_cuda(0)?));
}
