//! New experts and routers arrive at the old addresses or not at all, and the checker sees what the kernels see.

use bittile_formats::check::{self, Options, ParallelismInfo, Snapshot, WeightSource};
use bittile_formats::{DType, HostTensor, RouterKind};
use bittile_kernels::moe::{ExpertId, Projection, realistic_routing};
use bittile_kernels::{CheckpointLayout, CheckpointTensors, LiveLayers};
use bittile_tools::ranks::MoeParallel;
use bittile_tools::ranks::MoeSplit;

use super::*;

fn failures(a: &dyn WeightSource, b: &dyn WeightSource, options: &Options) -> Vec<String> {
    check::compare(a, b, options).failures.into_iter().map(|failure| failure.name).collect()
}

fn live<'a>(stream: &'a Stream, moe: &'a Moe) -> LiveLayers<'a> {
    let mut live = LiveLayers::new(stream);
    live.add_moe(moe).unwrap();
    live
}

fn with_shared(mut block: MoeBlock, seed: u64) -> MoeBlock {
    let (text, inner) = (block.experts[0].gate.scheme.to_string(), block.experts[0].inner());
    let mut shared = super::block(&text, [1, block.hidden(), inner], 1, !seed).experts.remove(0);
    layers(&mut shared).into_iter().for_each(|layer| layer.name.insert_str(0, "shared_"));
    block.shared = Some(shared);
    block
}

#[test]
fn a_captured_graph_follows_each_reload_bit_for_bit() {
    let reordered = |seed: u64| {
        let block = with_shared(block("w=int4:g32:zp,a=f16", [3, 128, 64], 2, seed), seed);
        with_layers(block, |layer, expert, _| with_bias(act_order(layer, 10 * seed + expert), seed))
    };
    let static_int8 = |seed: u64| {
        with_layers(
            with_shared(block("w=int8:channel,a=int8:tensor:static,dtype=f16", [3, 128, 64], 2, seed), seed),
            |mut layer, expert, _| {
                layer.input.scale *= (1 + seed + expert) as f32;
                layer
            },
        )
    };
    for make in [&reordered as &dyn Fn(u64) -> MoeBlock, &static_int8] {
        let (device, [a, b]) = (device("a100"), [make(1), make(2)]);
        let (stream, moe, values) = (Stream::new(&device).unwrap(), Moe::new(&device, &a).unwrap(), tokens(&a, 4, 1));
        let x = Tensor::from_f32(&device, DType::F16, [4, 128], &values).unwrap();
        let mut out = Tensor::new(&device, DType::F16, [4, 128]).unwrap();
        moe.prepare(4..=4).unwrap();
        let workspace = Buffer::new(&device, moe.workspace_bytes(4)).unwrap();
        let graph = stream.capture(|| moe.forward(&stream, &x, &mut out, &workspace)).unwrap();
        let mut seen = Vec::new();
        let mut assert_replays = |block: &MoeBlock| {
            graph.replay().unwrap();
            let fresh = bits(&run(&Moe::new(&device, block).unwrap(), &values, None).unwrap());
            assert!(bits(&out.to_f32(&stream).unwrap()) == fresh && !seen.contains(&fresh));
            seen.push(fresh);
        };

        let mut partly = a.clone();
        partly.experts[1] = b.experts[1].clone();
        moe.reload_expert(&stream, ExpertId::Routed(1), &b.experts[1]).unwrap();
        assert_replays(&partly);
        partly.shared = b.shared.clone();
        moe.reload_expert(&stream, ExpertId::Shared, b.shared.as_ref().unwrap()).unwrap();
        assert_replays(&partly);
        for block in [&b, &a] {
            moe.reload(&stream, block).unwrap();
            assert_replays(block);
        }
    }
}

#[test]
fn a_refused_reload_leaves_every_expert_and_the_router() {
    const TEXT: &str = "w=int4:g32,a=int8:tensor:static,dtype=f16";
    let (device, old) = (device("a100"), block(TEXT, [4, 64, 64], 2, 1).select_experts(&[3, 1]).unwrap());
    let (stream, moe) = (Stream::new(&device).unwrap(), Moe::new(&device, &old).unwrap());
    let before = Snapshot::of(&live(&stream, &moe)).unwrap();
    let spoilt = |spoil: &dyn Fn(&mut MoeBlock)| {
        let mut new = block(TEXT, [4, 64, 64], 2, 2).select_experts(&[3, 1]).unwrap();
        spoil(&mut new);
        new
    };
    let attempts = [
        (spoilt(&|new| new.experts[1].down = random_layer(scheme("w=int3:g32,a=f16"), [64, 64], 1)), "one is w=int3"),
        (spoilt(&|new| new.experts[1].down = with_bias(new.experts[1].down.clone(), 1)), "has a bias"),
        (spoilt(&|new| new.experts[1].down = act_order(new.experts[1].down.clone(), 1)), "act-order"),
        (spoilt(&|new| new.experts[1].up.input.scale = 1.0), "differ in input scales"),
        (spoilt(&|new| new.router.kind = RouterKind::TopKThenSoftmax), "the new router differs"),
        (spoilt(&|new| new.expert_map.swap(1, 3)), "other experts"),
    ];
    for (new, words) in &attempts {
        assert_refused(moe.reload(&stream, new), words);
    }
    for (new, words) in &attempts[..4] {
        assert_refused(moe.reload_expert(&stream, ExpertId::Routed(1), &new.experts[1]), words);
    }
    assert_refused(moe.reload_expert(&stream, ExpertId::Routed(2), &old.experts[0]), "holds no expert 2");
    assert_refused(moe.read_back(&stream, ExpertId::Shared), "no quantized shared expert");
    assert_eq!(failures(&before, &live(&stream, &moe), &Options::default()), [""; 0]);
}

#[test]
fn one_projection_reloads_from_the_device_with_the_host_packer_s_bytes() {
    let make =
        |seed| with_layers(block("w=int5:g32,a=f16", [3, 96, 64], 2, seed), |layer, _, _| with_bias(layer, seed));
    let (device, mut expected, new) = (device("a100"), make(1), make(2).experts.remove(0).up);
    let (stream, moe) = (Stream::new(&device).unwrap(), Moe::new(&device, &expected).unwrap());
    let scales = Tensor::from_f32(&device, DType::F16, [64, 3], &new.weights.scales(0..64).unwrap()).unwrap();
    let codes = upload(&device, &new.weights.packed_codes().unwrap());
    let mut tensors = CheckpointTensors::new(CheckpointLayout::CompressedTensors, codes, scales);
    tensors.bias = Some(Tensor::from_f32(&device, DType::F32, [1, 64], new.bias.as_ref().unwrap()).unwrap());
    moe.reload_from_device(&stream, ExpertId::Routed(2), Projection::Up, &tensors).unwrap();

    expected.experts[2].up = new;
    let fresh = Moe::new(&device, &expected).unwrap();
    let arrays = |moe: &Moe| {
        let buffers = moe.weights().flat_map(|stack| stack.buffers().iter().flatten());
        buffers.map(|buffer| buffer.to_vec(&stream).unwrap()).collect::<Vec<_>>()
    };
    assert!(arrays(&moe) == arrays(&fresh));
    for (id, expert) in expected.experts.iter().enumerate() {
        assert_eq!(moe.read_back(&stream, ExpertId::Routed(id)).unwrap().up.bias, expert.up.bias);
    }
}

#[test]
fn a_live_block_equals_its_checkpoint_and_a_scramble_shows_what_an_update_missed() {
    let hash = |source: &dyn WeightSource| {
        check::checksum(&[(ParallelismInfo::default(), source)], &Options::default()).unwrap().per_gpu_checksum
    };
    for (case, dtype) in Case::all().iter().zip([DType::Bf16, DType::F16].into_iter().cycle()) {
        let Some(name) = case.checkpoint.moe_names().pop() else { continue };
        let block = case.checkpoint.moe(&name).unwrap();
        let block = block.clone().with_types(dtype, dtype).unwrap();
        let device = device("h100");
        let (stream, moe) = (Stream::new(&device).unwrap(), Moe::new(&device, &block).unwrap());
        let (live, all) = (live(&stream, &moe), Options::default());
        assert_eq!(failures(&case.checkpoint, &live, &all), [""; 0], "{}", case.name);
        assert_eq!(hash(&case.checkpoint), hash(&live), "{}", case.name);

        let sorted = |mut names: Vec<String>| {
            names.sort();
            names
        };
        let except = |parts: &[&str]| {
            sorted(live.names().into_iter().filter(|name| !parts.iter().any(|part| name.contains(part))).collect())
        };
        live.scramble(&all.clone().skip(".experts.2."), 1).unwrap();
        assert_eq!(sorted(failures(&case.checkpoint, &live, &all)), except(&[".experts.2."]), "{}", case.name);
        moe.reload_expert(&stream, ExpertId::Routed(0), &block.experts[0]).unwrap();
        assert_eq!(sorted(failures(&case.checkpoint, &live, &all)), except(&[".experts.2.", ".experts.0."]));
        moe.reload(&stream, &block).unwrap();
        assert_eq!(hash(&case.checkpoint), hash(&live), "{}", case.name);
    }
}

#[test]
fn one_flipped_bit_names_its_expert() {
    let (device, block) = (device("a100"), block("w=int3:g32:zp,a=f16", [4, 64, 64], 2, 1));
    let (stream, moe) = (Stream::new(&device).unwrap(), Moe::new(&device, &block).unwrap());
    let (live, all) = (live(&stream, &moe), Options::default());
    let before = Snapshot::of(&live).unwrap();
    for buffer in moe.weights().nth(1).unwrap().buffers().iter().flatten() {
        let at = buffer.len() / 4 * 2 + 20;
        let original = buffer.to_vec(&stream).unwrap()[at];
        buffer.upload(&stream, at, &[original ^ 1]).unwrap();
        assert_eq!(failures(&before, &live, &all), ["experts.2.up_proj.weight"]);
        buffer.upload(&stream, at, &[original]).unwrap();
    }
}

#[test]
fn a_shared_expert_that_is_not_quantized_runs_is_cut_reloads_and_is_checked() {
    let make = |seed| with_plain_shared(block("w=int4:g32,a=f16", [3, 96, 64], 2, seed), 75, seed);
    let (device, [old, new]) = (device("h100"), [make(1), make(2)]);
    let (stream, moe) = (Stream::new(&device).unwrap(), Moe::new(&device, &new).unwrap());
    let (live, all) = (live(&stream, &moe), Options::default());
    let before = Snapshot::of(&live).unwrap();
    live.scramble(&all.clone().skip("experts.0").skip("experts.1").skip("experts.2").skip("gate."), 1).unwrap();
    assert_eq!(
        failures(&before, &live, &all),
        ["down", "gate", "up"].map(|role| format!("shared_experts.{role}_proj.weight"))
    );
    moe.reload(&stream, &old).unwrap();
    for count in [1, 20, 300] {
        assert_computes(&moe, &old, &tokens(&old, count, 3), &realistic_routing(count, 3, 2, 4));
    }

    let values = tokens(&old, 1, 3);
    let x = HostTensor::from_f32(DType::F16, &[1, 96], &values).unwrap();
    for split in [MoeSplit::Experts, MoeSplit::Inner] {
        let (y, routing) = MoeParallel::new(2, split).run(&device, &old, Default::default(), &x, None).unwrap();
        assert!(reference::relative_l2(&y.to_f32(), &reference::moe(&old, &values, &routing).unwrap()) < 3e-3);
    }
}
