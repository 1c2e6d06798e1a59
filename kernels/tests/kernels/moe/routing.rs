//! The router's choices, and what becomes of routing that names no expert.

use bittile_formats::{DType, HostTensor, Router, RouterKind, Score, Scoring};
use bittile_kernels::moe::realistic_routing;
use bittile_runtime::Error;

use super::*;

const SMALL: &str = "w=int4:g32,a=f16";

/// A block whose router has `experts` experts, of which it holds one.
fn routed_by(router: Router, text: &str) -> MoeBlock {
    let one = block(text, [1, router.hidden(), 16], 1, 1);
    let map = (0..router.experts()).map(|id| if id == 0 { 0 } else { -1 }).collect();
    MoeBlock::with_map(router, one.activation, one.experts, map, None).unwrap()
}

fn route(gpu: &str, block: &MoeBlock, x: &[f32]) -> Routing {
    let (device, count) = (device(gpu), x.len() / block.hidden());
    let (stream, moe) = (Stream::new(&device).unwrap(), Moe::new(&device, block).unwrap());
    let x = Tensor::from_f32(&device, moe.plan().dtype(), [count, block.hidden()], x).unwrap();
    let mut routing = DeviceRouting::new(&device, count, block.router.top_k).unwrap();
    moe.prepare(count..=count).unwrap();
    moe.route(&stream, &x, &mut routing, &Buffer::new(&device, moe.workspace_bytes(count)).unwrap()).unwrap();
    routing.to_host(&stream).unwrap()
}

#[test]
fn every_rule_gives_the_reference_s_experts_and_weights() {
    let sigmoid = |groups, kept_groups, renormalize| RouterKind::GroupedSigmoid { groups, kept_groups, renormalize };
    let softmax = |renormalize| RouterKind::SoftmaxThenTopK { renormalize };
    let scored = |score, [groups, kept_groups, group_top]: [usize; 3], renormalize| {
        let mut scoring = Scoring::new(score, renormalize);
        (scoring.groups, scoring.kept_groups, scoring.group_top) = (groups, kept_groups, group_top);
        RouterKind::Scored(scoring)
    };
    let cases = [
        (softmax(true), [128, 600, 8, 3], DType::F16, "f16"),
        (softmax(false), [60, 70, 4, 300], DType::F32, "f16"),
        (RouterKind::TopKThenSoftmax, [32, 520, 4, 19], DType::Bf16, "bf16"),
        (sigmoid(8, 4, true), [256, 96, 8, 9], DType::F32, "bf16"),
        (sigmoid(5, 2, false), [35, 64, 6, 40], DType::Bf16, "f16"),
        (sigmoid(1, 1, true), [384, 33, 8, 2], DType::F16, "bf16"),
        (sigmoid(6, 3, true), [6, 64, 3, 5], DType::F16, "f16"),
        (softmax(true), [1, 64, 1, 5], DType::F16, "f16"),
        (softmax(false), [1024, 32, 32, 3], DType::F16, "f16"),
        (scored(Score::Softmax, [8, 3, 1], false), [160, 64, 6, 20], DType::Bf16, "bf16"),
        (scored(Score::SqrtSoftplus, [1, 1, 2], true), [384, 1100, 6, 1], DType::F32, "bf16"),
        (scored(Score::Sigmoid, [1, 1, 2], false), [16, 64, 1, 9], DType::F16, "f16"),
        (scored(Score::Softmax, [3, 2, 2], true), [450, 64, 4, 4], DType::F16, "f16"),
        (RouterKind::SparseMixer, [16, 64, 2, 40], DType::Bf16, "bf16"),
    ];
    for (index, (kind, [experts, hidden, top_k, count], stored, dtype)) in cases.into_iter().enumerate() {
        let mut rng = fastrand::Rng::with_seed(index as u64);
        let mut noise = |len: usize| (0..len).map(|_| (rng.f32() - 0.5) * 0.4).collect::<Vec<_>>();
        let weight = HostTensor::from_f32(stored, &[experts, hidden], &noise(experts * hidden)).unwrap();
        let mut router = Router::new(weight, kind, top_k);
        router.bias = (kind == RouterKind::TopKThenSoftmax).then(|| noise(experts));
        router.jitter = 0.3;
        if matches!(kind, RouterKind::GroupedSigmoid { .. }) || matches!(kind, RouterKind::Scored(_)) && index % 2 == 0
        {
            // Below zero, an expert of a dropped group must still lose.
            (router.choice_bias, router.scale) = (Some(noise(experts).iter().map(|bias| bias - 1.0).collect()), 2.5);
        }
        let block = routed_by(router, &format!("w=int4:g32,a={dtype}"));
        let x = tokens(&block, count, 1);
        let (actual, expected) =
            (route(["a100", "h100"][index % 2], &block, &x), reference::route(&block.router, &x).unwrap());
        assert_eq!(actual.ids, expected.ids, "case {index}");
        let error = reference::relative_l2(&actual.weights, &expected.weights);
        assert!(error < 3e-6, "case {index}: {error}");
    }
}

#[test]
fn ties_go_to_the_lower_index_and_nan_still_names_different_experts() {
    let block = block(SMALL, [6, 64, 32], 3, 1);
    let x = [[0.0; 64], [f32::NAN; 64], [f32::INFINITY; 64]].concat();
    let routing = route("a100", &block, &x);
    assert_eq!((&routing.ids[..3], &routing.weights[..3]), (&[0, 1, 2][..], &[1.0 / 3.0; 3][..]));
    for ids in routing.ids.chunks(3) {
        assert!((0..3).all(|at| (0..6).contains(&ids[at]) && !ids[..at].contains(&ids[at])), "{ids:?}");
    }
    let y = run(&Moe::new(&device("a100"), &block).unwrap(), &x, None).unwrap();
    assert!(y[..64] == [0.0; 64] && y[64..].iter().all(|value| value.is_nan()));
}

#[test]
fn a_slot_that_names_no_expert_here_adds_nothing() {
    let whole = block(SMALL, [8, 64, 32], 2, 1);
    let ids = [3, -1, -1, -1, 0, 7, 8, i32::MIN, i32::MAX, 3];
    for (block, repeats) in
        [(whole.clone(), 1), (whole.select_experts(&[7, 3]).unwrap(), 1), (whole.select_experts(&[7, 3]).unwrap(), 9)]
    {
        let ids = ids.repeat(repeats);
        let is_live = |id: i32| usize::try_from(id).is_ok_and(|id| block.expert_map.get(id).is_some_and(|&at| at >= 0));
        let routing = Routing {
            top_k: 2,
            weights: ids.iter().map(|&id| if is_live(id) { 0.5 } else { f32::NAN }).collect(),
            ids,
        };
        let (moe, x) = (Moe::new(&device("h100"), &block).unwrap(), tokens(&block, 5 * repeats, 2));
        assert_computes(&moe, &block, &x, &routing);
        let y = run(&moe, &x, Some(&routing)).unwrap();
        assert!([1, 3].iter().all(|row| bits(&y[row * 64..][..64]) == [0; 64]));
    }
}

#[test]
fn a_batch_of_nothing_but_padding_reads_no_weights() {
    let (device, block) = (device("a100"), block("w=int4:g32,a=int8:token,dtype=f16", [8, 64, 32], 2, 1));
    let moe = Moe::new(&device, &block).unwrap();
    for count in [3, 2100] {
        let routing = Routing { top_k: 2, ids: vec![-1; 2 * count], weights: vec![1.0; 2 * count] };
        device.start_profile().unwrap();
        assert_eq!(run(&moe, &tokens(&block, count, 2), Some(&routing)).unwrap(), vec![0.0; count * 64]);
        assert!(super::work::weight_traffic(&moe, &device.take_profile()).all(|(read, _)| read == 0));
    }
}

#[test]
fn one_expert_may_get_every_slot() {
    let block = block(SMALL, [8, 64, 32], 4, 1);
    let moe = Moe::new(&device("a100"), &block).unwrap();
    for count in [8, 1100] {
        let routing = Routing { top_k: 4, ids: vec![5; 4 * count], weights: vec![0.25; 4 * count] };
        assert_computes(&moe, &block, &tokens(&block, count, 2), &routing);
    }
}

#[test]
fn many_slots_are_sorted_with_work_that_does_not_grow_with_the_experts() {
    let work = |experts| {
        let (device, whole) = (device("a100"), block(SMALL, [experts, 16, 16], 8, 1));
        let (moe, routing) = (Moe::new(&device, &whole).unwrap(), realistic_routing(2100, experts, 8, 1));
        device.start_profile().unwrap();
        assert_computes(&moe, &whole, &tokens(&whole, 2100, 2), &routing);
        let sorts = ["bittile_count_slots", "bittile_place_slots"];
        let launches = device.take_profile().into_iter().filter(|launch| sorts.contains(&&*launch.kernel));
        launches.map(|launch| launch.counters.warp_instructions).sum::<u64>()
    };
    let [few, many] = [16, 256].map(work);
    assert!(few > 0 && many < 2 * few, "{few} and {many}");
}

#[test]
fn one_token_reaches_each_of_its_experts_in_any_pool_and_on_any_rank() {
    let mut pools = block(SMALL, [9, 64, 32], 5, 1);
    pools.experts[..4].clone_from_slice(&block("w=int8:channel,a=f16", [4, 64, 32], 1, 2).experts);
    pools.shared = block(SMALL, [1, 64, 48], 1, 3).experts.pop();
    let every_lane = block(SMALL, [40, 64, 32], 32, 1);
    let mut one_more = every_lane.clone();
    one_more.shared = one_more.experts.first().cloned();
    let mut merged = pools.select_experts(&[8, 7]).unwrap();
    merged.expert_map = (0..9).map(|id| id % 2).collect();
    for block in [pools.select_experts(&[8, 2]).unwrap(), pools, every_lane, one_more, merged] {
        let moe = Moe::new(&device("h100"), &block).unwrap();
        for x in tokens(&block, 4, 2).chunks(64) {
            let expected = reference::moe(&block, x, &reference::route(&block.router, x).unwrap()).unwrap();
            assert!(reference::relative_l2(&run(&moe, x, None).unwrap(), &expected) <= moe::tolerance(&block));
        }
    }
}

#[test]
fn no_tokens_need_no_launch() {
    let (device, block) = (device("a100"), block(SMALL, [8, 64, 32], 2, 1));
    let moe = Moe::new(&device, &block).unwrap();
    device.start_profile().unwrap();
    assert_eq!(run(&moe, &[], None).unwrap(), [0.0; 0]);
    assert_eq!(run(&moe, &[], Some(&Routing { top_k: 2, ids: vec![], weights: vec![] })).unwrap(), [0.0; 0]);
    assert!(device.take_profile().is_empty() && moe.workspace_bytes(0) == 0);
}

#[test]
fn one_graph_serves_every_routing_over_a_stale_workspace() {
    let (device, block) = (device("h100"), block(SMALL, [8, 64, 32], 2, 1));
    let (stream, moe) = (Stream::new(&device).unwrap(), Moe::new(&device, &block).unwrap());
    for count in [4, 20] {
        let (x, mut out) = [0; 2].map(|_| Tensor::new(&device, DType::F16, [count, 64]).unwrap()).into();
        moe.prepare(count..=count).unwrap();
        let workspace = Buffer::new(&device, moe.workspace_bytes(count)).unwrap();
        let graph = stream.capture(|| moe.forward(&stream, &x, &mut out, &workspace)).unwrap();
        for seed in 0..6 {
            let values = tokens(&block, count, seed);
            x.upload(&stream, HostTensor::from_f32(DType::F16, &[count, 64], &values).unwrap().bytes()).unwrap();
            if seed % 2 == 0 {
                workspace.fill(&stream, 0, workspace.len(), 0xff).unwrap();
            }
            graph.replay().unwrap();
            let routing = reference::route(&block.router, &values).unwrap();
            let expected = reference::moe(&block, &values, &routing).unwrap();
            assert!(reference::relative_l2(&out.to_f32(&stream).unwrap(), &expected) < moe::tolerance(&block));
        }
    }
    assert!(stream.counters().unwrap().to_vec(&stream).unwrap().iter().all(|&byte| byte == 0));
}

#[test]
fn views_with_strides_and_odd_starts_work_and_nothing_beside_them_is_written() {
    let (device, block) = (device("h100"), block(SMALL, [4, 64, 32], 2, 1));
    let (stream, moe) = (Stream::new(&device).unwrap(), Moe::new(&device, &block).unwrap());
    let (values, routing) = (tokens(&block, 5, 2), realistic_routing(5, 4, 3, 3));
    let view = |dtype, cols: usize| {
        let whole = Tensor::zeros(&device, dtype, [5, cols + 3]).unwrap();
        (whole.slice_cols(1..=cols).unwrap(), whole)
    };
    let ((x, _), (mut out, around)) = (view(DType::F16, 64), view(DType::F32, 64));
    let given = DeviceRouting { ids: view(DType::I32, 3).0, weights: view(DType::F32, 3).0 };
    x.upload(&stream, HostTensor::from_f32(DType::F16, &[5, 64], &values).unwrap().bytes()).unwrap();
    given.ids.upload(&stream, HostTensor::from_i32(&[5, 3], &routing.ids).unwrap().bytes()).unwrap();
    given
        .weights
        .upload(&stream, HostTensor::from_f32(DType::F32, &[5, 3], &routing.weights).unwrap().bytes())
        .unwrap();
    moe.prepare_for(&x, Some(&given), &out).unwrap();
    moe.forward_routed(&stream, &x, &given, &mut out, &Buffer::new(&device, moe.workspace_bytes(5)).unwrap()).unwrap();
    let expected = reference::moe(&block, &values, &routing).unwrap();
    assert!(reference::relative_l2(&out.to_f32(&stream).unwrap(), &expected) < moe::tolerance(&block));
    assert!(around.to_f32(&stream).unwrap().chunks(67).all(|row| [row[0], row[65], row[66]] == [0.0; 3]));
}

#[test]
fn bad_arguments_are_named_before_anything_runs() {
    let (device, mut block) = (device("a100"), block(SMALL, [4, 64, 32], 2, 1));
    block.router = Router::external(4, 64, 2).unwrap();
    let (stream, moe) = (Stream::new(&device).unwrap(), Moe::new(&device, &block).unwrap());
    moe.prepare(3..=4).unwrap();
    let tensor = |dtype, shape| Tensor::zeros(&device, dtype, shape).unwrap();
    let routing = |dtype, ids, weights| DeviceRouting { ids: tensor(dtype, ids), weights: tensor(DType::F32, weights) };
    let (x, out, good) =
        (tensor(DType::F16, [3, 64]), tensor(DType::F16, [3, 64]), routing(DType::I32, [3, 2], [3, 2]));
    let workspace = Buffer::new(&device, moe.workspace_bytes(4)).unwrap();
    let call = |x: &Tensor, routing: &DeviceRouting, workspace: &Buffer| {
        moe.forward_routed(&stream, x, routing, &mut out.clone(), workspace)
    };
    device.start_profile().unwrap();
    assert_refused(moe.forward(&stream, &x, &mut out.clone(), &workspace), "no router of its own");
    assert_refused(call(&tensor(DType::F16, [3, 63]), &good, &workspace), "63 columns, but the block takes 64");
    assert_refused(call(&tensor(DType::Bf16, [3, 64]), &good, &workspace), "the input is bf16");
    assert_refused(call(&tensor(DType::F16, [2, 64]), &good, &workspace), "must be 2 x 64");
    assert_refused(call(&x, &routing(DType::F32, [3, 2], [3, 2]), &workspace), "ids must be i32");
    assert_refused(call(&x, &routing(DType::I32, [3, 2], [3, 1]), &workspace), "weights must be 3 x 2");
    assert_refused(call(&x, &routing(DType::I32, [2, 2], [2, 2]), &workspace), "the routing has 2 rows");
    assert_refused(call(&x, &routing(DType::I32, [3, 33], [3, 33]), &workspace), "1 to 32 expert ids");
    assert!(matches!(call(&x, &routing(DType::I32, [3, 1], [3, 1]), &workspace), Err(Error::NotPrepared { .. })));
    assert_refused(call(&x, &good, &Buffer::new(&device, 64).unwrap()), "the workspace has 64 bytes");
    assert!(device.take_profile().is_empty());
    call(&x, &good, &workspace).unwrap();

    assert_refused(
        Moe::new(&device, &routed_by(Router::external(1025, 64, 2).unwrap(), SMALL)),
        "limits are 1024 experts",
    );
    block.experts[1].down.scheme.dtype = DType::Bf16;
    assert_refused(Moe::new(&device, &block), "one model type");
}
