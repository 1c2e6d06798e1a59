//! What both kinds of device must do alike. Each test runs on the simulator and through the CUDA path.

use std::panic::{AssertUnwindSafe, catch_unwind};

use bittile_formats::DType;
use bittile_runtime::{
    Buffer, Device, Error, Event, Launch, Module, Stream, Swizzle, Tensor, TensorMap, TensorMapSpec,
};
use bittile_test_driver::{TestDriver, live_objects};

use crate::common::*;

macro_rules! on_both_devices {
    ($(fn $name:ident($device:ident, $stream:ident) $body:block)*) => {$(
        mod $name {
            use super::*;

            fn body($device: &Device, $stream: &Stream) $body

            fn on(name: &str) {
                let device = Device::open(name).unwrap();
                body(&device, &Stream::new(&device).unwrap());
                assert_eq!(device.memory_in_use(), 0);
            }

            #[test]
            fn sim() {
                on("sim:h100");
            }

            #[test]
            fn cuda() {
                TestDriver::new().gpu("h100").run(|| {
                    on("cuda");
                    assert_eq!(live_objects(), 0);
                });
            }
        }
    )*};
}

fn counting(count: usize) -> Vec<f32> {
    (0..count).map(|i| i as f32).collect()
}

on_both_devices! {
    fn describes_itself(device, _stream) {
        let info = device.info();
        assert_eq!((info.sm(), info.sm_count), (90, 132));
        assert_eq!((info.shared_bytes_per_block, info.shared_bytes_per_sm), (227 << 10, 228 << 10));
        assert_eq!(info.max_ptx_version.to_string(), "9.0");
    }

    fn moves_bytes_at_offsets(device, stream) {
        let (a, b) = (Buffer::zeros(device, 8).unwrap(), Buffer::from_bytes(device, &[1, 2, 3, 4]).unwrap());
        assert_eq!(device.memory_in_use(), 12);
        a.upload(stream, 6, &[8, 9]).unwrap();
        a.fill(stream, 1, 2, 7).unwrap();
        a.copy_from(stream, 3, &b, 2, 2).unwrap();
        assert_eq!(a.to_vec(stream).unwrap(), [0, 7, 7, 3, 4, 0, 8, 9]);
        let mut middle = [0; 2];
        a.download(stream, 2, &mut middle).unwrap();
        assert_eq!(middle, [7, 3]);
        b.poison(stream).unwrap();
        assert_eq!(b.to_vec(stream).unwrap(), [0xFF; 4]);
    }

    fn refuses_bad_ranges(device, stream) {
        let buffer = Buffer::zeros(device, 8).unwrap();
        assert_refused(buffer.upload(stream, 7, &[0; 2]), "2 bytes at offset 7 do not fit in a buffer of 8");
        assert_refused(buffer.fill(stream, usize::MAX, 2, 0), "do not fit");
        assert_refused(buffer.copy_from(stream, 0, &buffer, 3, 4), "overlap");
        let elsewhere = Buffer::zeros(&Device::open("sim:h100").unwrap(), 8).unwrap();
        assert_refused(elsewhere.to_vec(stream), "another device");
    }

    fn runs_out_of_memory_and_goes_on(device, stream) {
        for len in [1 << 40, usize::MAX] {
            assert!(matches!(Buffer::new(device, len), Err(Error::OutOfMemory { requested, .. }) if requested == len as u64));
        }
        assert_eq!(Buffer::zeros(device, 2).unwrap().to_vec(stream).unwrap(), [0, 0]);
    }

    fn views_share_memory_and_honour_strides(device, stream) {
        let whole = Tensor::from_f32(device, DType::Bf16, [3, 5], &counting(15)).unwrap();
        let view = whole.slice_rows(1..).unwrap().slice_cols(1..=2).unwrap();
        assert_eq!((view.shape(), view.row_stride(), view.byte_offset()), ([2, 2], 5, 12));
        assert_eq!(view.to_f32(stream).unwrap(), [6.0, 7.0, 11.0, 12.0]);
        view.upload(stream, &[0; 8]).unwrap();
        let expected = [0, 1, 2, 3, 4, 5, 0, 0, 8, 9, 10, 0, 0, 13, 14].map(|i| i as f32);
        assert_eq!(whole.to_f32(stream).unwrap(), expected);
        let adopted = unsafe { Tensor::adopt(device, whole.address() + 8, DType::Bf16, [3, 1], 5) }.unwrap();
        assert_eq!(adopted.to_f32(stream).unwrap(), [4.0, 9.0, 14.0]);
    }

    fn four_bit_rows_start_on_bytes(device, stream) {
        let values = [1.0, -2.0, 3.0, -8.0, 7.0, -1.0];
        let tensor = Tensor::from_f32(device, DType::I4, [2, 3], &values).unwrap();
        assert_eq!(tensor.to_bytes(stream).unwrap(), [0xE1, 0x03, 0x78, 0x0F]);
        assert_eq!(tensor.to_f32(stream).unwrap(), values);
        assert_eq!(tensor.slice_cols(2..).unwrap().to_f32(stream).unwrap(), [3.0, -1.0]);
        assert_refused(tensor.slice_cols(1..), "split a byte");
        assert_refused(tensor.slice_cols(..1), "split a byte");
    }

    fn tensors_may_be_empty(device, stream) {
        let full = Tensor::zeros(device, DType::F16, [2, 8]).unwrap();
        let empties = [
            Tensor::new(device, DType::F16, [0, 8]),
            Tensor::from_f32(device, DType::E2m1, [3, 0], &[]),
            full.slice_cols(4..).and_then(|view| view.slice_rows(2..)),
            full.slice_cols(8..),
        ];
        for empty in empties.map(Result::unwrap) {
            assert!(empty.is_empty() && empty.to_f32(stream).unwrap().is_empty());
        }
    }

    fn refuses_impossible_tensors(device, _stream) {
        let buffer = Buffer::new(device, 64).unwrap();
        let view = |offset, shape, stride| Tensor::from_buffer(buffer.clone(), offset, DType::F32, shape, stride);
        assert_refused(view(0, [2, 4], 3), "row stride of 3");
        assert_refused(view(2, [2, 4], 4), "not aligned");
        assert_refused(view(0, [3, 4], 7), "do not fit");
        assert_refused(view(0, [2, 4], 4).unwrap().slice_rows(1..3), "rows 1..3");
        assert_refused(Tensor::new(device, DType::F32, [usize::MAX, 2]), "larger than any memory");
        assert_refused(Tensor::from_bytes(device, DType::F16, [2, 2], &[0; 7]), "needs 8 bytes");
    }

    fn launches_in_order(device, stream) {
        let (function, values) = (kernel(device, "add"), Buffer::zeros(device, 4 * WORDS).unwrap());
        add(stream, &function, 3, &values).unwrap();
        launch(stream, &function, Launch::new([0, 1, 1], [32, 1, 1]), 100, values.address()).unwrap();
        launch(stream, &function, one_warp().shared_bytes(227 << 10).dependent(true), 4, values.address()).unwrap();
        assert_eq!(words(stream, &values), [7; WORDS]);
    }

    fn refuses_bad_launches_before_they_run(device, stream) {
        let function = kernel(device, "add");
        let refused = |shape, words| assert_refused(launch(stream, &function, shape, 1, 0), words);
        refused(one_warp().shared_bytes(228 << 10), "233472 bytes of dynamic shared memory");
        refused(Launch::new([1; 3], [32, 33, 1]), "1024 threads");
        refused(Launch::new([1, 65_536, 1], [32, 1, 1]), "grid");
        assert_refused(unsafe { stream.launch(&function, &one_warp(), &[0; 12]) }, "take 16 bytes, but 12");
        assert_refused(function.params().push(1u64), "parameter 0 has 4 bytes, not 8");
        stream.synchronize().unwrap();
    }

    fn refuses_bad_modules(device, _stream) {
        assert_refused(Module::load(device, &KERNELS.replace("7.0", "9.4")), "needs PTX 9.4, and the driver supports up to PTX 9.0");
        assert_refused(Module::load(device, &KERNELS.replace("mad.wide", "frobnicate")), "line 14");
        assert_refused(Module::load(device, KERNELS).unwrap().function("sub"), "no kernel `sub`; it has: add, race");
    }

    fn orders_streams_with_events(device, stream) {
        let (other, event) = (Stream::new(device).unwrap(), Event::new(device).unwrap());
        let values = Buffer::zeros(device, 4 * WORDS).unwrap();
        add(&other, &kernel(device, "add"), 1, &values).unwrap();
        values.fill(&other, 0, 4, 0).unwrap();
        event.record(&other).unwrap();
        stream.wait(&event).unwrap();
        assert_eq!(words(stream, &values)[..2], [0, 1]);
    }

    fn each_stream_has_its_own_zeroed_counters(device, stream) {
        let other = Stream::new(device).unwrap();
        let (mine, theirs) = (stream.counters().unwrap(), other.counters().unwrap());
        assert_ne!(mine.address(), theirs.address());
        assert_eq!(mine.address(), stream.clone().counters().unwrap().address());
        assert_eq!(words(&other, theirs), vec![0; Stream::COUNTERS]);
    }

    fn graphs_run_only_when_replayed(device, stream) {
        let total = Buffer::zeros(device, 4 * WORDS).unwrap();
        let (function, scratch) = (kernel(device, "add"), Buffer::new(device, 4 * WORDS).unwrap());
        let unrelated = Buffer::new(device, 1).unwrap();
        let graph = stream.capture(|| {
            drop(unrelated);
            scratch.copy_from(stream, 0, &total, 0, total.len())?;
            add(stream, &function, 2, &scratch)?;
            total.copy_from(stream, 0, &scratch, 0, total.len())
        });
        drop((function, scratch));
        let graph = graph.unwrap();
        assert_eq!(words(stream, &total), [0; WORDS]);
        (0..1000).for_each(|_| graph.replay().unwrap());
        assert_eq!(words(stream, &total), [2000; WORDS]);
    }

    fn a_capture_survives_what_it_refuses(device, stream) {
        let buffer = Buffer::zeros(device, 1).unwrap();
        let graph = stream.capture(|| {
            assert_refused(Buffer::new(device, 1), "cannot allocate while a graph is being captured");
            assert_refused(Module::load(device, KERNELS), "captured");
            assert_refused(buffer.to_vec(stream), "captured");
            assert_refused(stream.synchronize(), "captured");
            assert_refused(stream.capture(|| Ok(())), "captured");
            buffer.fill(stream, 0, 1, 5)
        });
        graph.unwrap().replay().unwrap();
        assert_eq!(buffer.to_vec(stream).unwrap(), [5]);
    }

    fn a_failed_capture_ends(device, stream) {
        let buffer = Buffer::zeros(device, 1).unwrap();
        assert_refused(stream.capture(|| buffer.fill(stream, 0, 1, 5).and(buffer.fill(stream, 1, 1, 5))), "do not fit");
        assert!(catch_unwind(AssertUnwindSafe(|| stream.capture::<Error>(|| panic!("in a capture")))).is_err());
        assert_eq!(buffer.to_vec(stream).unwrap(), [0]);
    }

    fn tensor_maps_describe_views(device, _stream) {
        let tensor = Tensor::new(device, DType::F16, [10, 576]).unwrap();
        let spec = TensorMapSpec::tiles(&tensor.slice_cols(64..).unwrap(), [8, 64], Swizzle::Bytes128).unwrap();
        let mut by_hand = TensorMapSpec::new(1, tensor.address() + 128, &[512, 10], &[1152], &[64, 8]).unwrap();
        by_hand.swizzle = 3;
        assert_eq!(TensorMap::encode(device, &spec).unwrap(), TensorMap::encode(device, &by_hand).unwrap());
        assert_refused(TensorMapSpec::tiles(&tensor.slice_cols(1..).unwrap(), [8, 64], Swizzle::None), "multiples of 16");
        assert!(TensorMap::encode(device, &TensorMapSpec::tiles(&tensor, [8, 128], Swizzle::Bytes128).unwrap()).is_err());
    }
}
