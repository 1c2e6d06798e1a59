//! Layers whose weights lie in a caller's memory.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bittile::{Buffer, Device, Result, Stream, Tensor};
use bittile_formats::{DType, Layer};
use bittile_kernels::{GroupedLinear, Linear, Moe, Part, Storage};
use bittile_test_driver::TestDriver;
use bittile_tools::verify::moe::random_block;
use bittile_tools::verify::{self, random_input};

use crate::common::*;

/// Stands for an engine's allocator, which hands memory out again as soon as it gets it back.
struct Engine {
    device: Device,
    lent: RefCell<Vec<(&'static str, Buffer)>>,
    returned: Arc<AtomicUsize>,
}

struct Guard(Buffer, Arc<AtomicUsize>);

impl Drop for Guard {
    fn drop(&mut self) {
        let stream = Stream::new(self.0.device()).unwrap();
        self.0.fill(&stream, 0, self.0.len(), 0xff).and_then(|()| stream.synchronize()).unwrap();
        self.1.fetch_add(1, Ordering::Relaxed);
    }
}

impl Engine {
    fn new(device: &Device) -> Self {
        Self { device: device.clone(), lent: RefCell::default(), returned: Arc::default() }
    }

    fn lend(&self, part: Part) -> Result<Buffer> {
        let memory = Buffer::new(&self.device, part.bytes)?;
        self.lent.borrow_mut().push((part.name, memory.clone()));
        let (address, guard) = (memory.address(), Guard(memory, self.returned.clone()));
        // SAFETY: the guard holds the memory.
        unsafe { Buffer::borrow(&self.device, address, part.bytes, guard) }
    }

    fn linear(&self, layer: &Layer) -> Linear {
        Linear::in_storage(&self.device, layer, Default::default(), Storage::Borrowed(&|part| self.lend(part))).unwrap()
    }

    fn returned(&self) -> usize {
        self.returned.load(Ordering::Relaxed)
    }
}

#[test]
fn a_layer_keeps_every_part_in_the_callers_memory_until_it_is_dropped() {
    let engine = Engine::new(&device("h100"));
    let layers = [1, 2].map(|seed| with_bias(random_layer(scheme("W4A8"), [48, 256], seed), seed));
    let linear = engine.linear(&layers[0]);
    let names: Vec<_> = engine.lent.borrow().iter().map(|(name, _)| *name).collect();
    assert_eq!(names, ["codes", "scales", "bias", "input_scales", "origin"]);
    assert!(verify::live(&linear, &layers[0], 5, 0).unwrap().passed());

    let stream = Stream::new(&engine.device).unwrap();
    let codes = || engine.lent.borrow()[0].1.to_vec(&stream).unwrap();
    let before = codes();
    linear.reload(&stream, &layers[1]).unwrap();
    assert!(codes() != before && verify::live(&linear, &layers[1], 5, 0).unwrap().passed());

    assert_eq!(engine.returned(), 0);
    drop(linear);
    assert_eq!(engine.returned(), names.len());
}

#[test]
fn queued_work_and_graphs_end_before_the_memory_goes_back() {
    TestDriver::new().run(|| {
        let engine = Engine::new(&Device::open("cuda").unwrap());
        let (device, layer) = (&engine.device, random_layer(scheme("W4A16"), [32, 128], 1));
        let (stream, values) = (Stream::new(device).unwrap(), random_input(&layer, 2, 0));
        let x = Tensor::from_f32(device, DType::F16, [2, 128], &values).unwrap();
        let workspace = Buffer::new(device, 1 << 16).unwrap();
        for captures in [false, true] {
            let (linear, before) = (engine.linear(&layer), engine.returned());
            let mut out = Tensor::zeros(device, DType::F16, [2, 32]).unwrap();
            linear.prepare_for(&x, &out).unwrap();
            // Without this, freeing what the kernels own could be what waits.
            let _same_kernels = Linear::new(device, &layer).and_then(|own| own.prepare_for(&x, &out).map(|()| own));
            let mut forward = || linear.forward(&stream, &x, &mut out, &workspace);
            if captures {
                let graph = stream.capture(forward).unwrap();
                drop(linear);
                // No kernel reads the origin.
                assert_eq!(engine.returned(), before + 1);
                graph.replay().unwrap();
            } else {
                forward().unwrap();
                drop(linear);
            }
            assert_eq!(engine.returned(), before + 3);
            assert_matches_reference(&layer, &values, &out.to_f32(&stream).unwrap());
        }
    });
}

#[test]
fn experts_give_the_same_bits_from_either_memory() {
    let engine = Engine::new(&device("a100"));
    let (device, lend) = (&engine.device, |part: Part| engine.lend(part));
    let block = random_block(scheme("W4A16"), [4, 128, 128], 2, 0).unwrap();
    let stream = Stream::new(device).unwrap();
    let x = Tensor::from_f32(device, DType::F16, [3, 128], &random_input(&block.experts[0].gate, 3, 0)).unwrap();
    let [owned, borrowed] = [Storage::Owned, Storage::Borrowed(&lend)].map(|storage| {
        let moe = Moe::in_storage(device, &block, Default::default(), storage).unwrap();
        bits(&moe.run(&stream, &x, None).unwrap().0.to_f32(&stream).unwrap())
    });
    assert!(owned == borrowed && owned.iter().any(|&bits| bits != 0));
    assert_eq!(engine.returned(), 9);

    let gates: Vec<Layer> = block.experts.iter().map(|expert| expert.gate.clone()).collect();
    let grouped = GroupedLinear::in_storage(device, &gates, Default::default(), Storage::Borrowed(&lend)).unwrap();
    assert_eq!(
        grouped.weights().bytes(),
        engine.lent.borrow()[9..11].iter().map(|(_, memory)| memory.len()).sum::<usize>()
    );
}

#[test]
fn memory_of_another_size_or_device_is_refused() {
    let (own, other) = (device("a100"), device("h100"));
    let layer = random_layer(scheme("W4A16"), [32, 128], 1);
    for (lender, extra) in [(&own, 16), (&other, 0)] {
        let lend = |part: Part| Buffer::new(lender, part.bytes + extra);
        let refused = Linear::in_storage(&own, &layer, Default::default(), Storage::Borrowed(&lend));
        assert_refused(refused, "`codes` needs 2048 bytes on sim:a100");
    }
}

#[test]
fn parts_that_share_memory_are_refused() {
    let (device, lent) = (device("a100"), RefCell::new(HashMap::new()));
    let block = random_block(scheme("W4A16"), [4, 128, 128], 2, 0).unwrap();
    let load = |by_stack: bool| {
        let lend = |part: Part| {
            let key = (by_stack.then_some(part.stack), part.name);
            Ok(lent.borrow_mut().entry(key).or_insert_with(|| Buffer::new(&device, part.bytes).unwrap()).clone())
        };
        Moe::in_storage(&device, &block, Default::default(), Storage::Borrowed(&lend))
    };
    load(true).unwrap();
    assert_refused(load(false), "`codes` of stack 1 was given memory that another part has");
}
