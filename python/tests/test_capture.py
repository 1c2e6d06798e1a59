"""What only a real driver can say about captures. The hardware check runs every test with `on_a_gpu` in its name."""

import gc

import pytest
import torch
from support import error, random_layer, tokens

import bittile

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU and a CUDA build of torch")


def captured(linear, x):
    linear(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = linear(x)
    return graph, y


def test_on_a_gpu_a_capture_outlives_a_layer_that_is_dropped_during_it():
    layer = random_layer()
    kept, dropped = bittile.Linear(layer), bittile.Linear(random_layer(n=128))
    x = tokens(2, 256).cuda()
    kept(x), dropped(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        before = kept(x)
        del dropped
        gc.collect()
        after = kept(x)
    x.normal_()
    graph.replay()
    assert torch.equal(before, after)
    assert error(after, x.cpu().float() @ layer.dequantize().T) < 1e-3


def test_on_a_gpu_a_graph_outlives_its_layer():
    layer, x = random_layer(k=4096), tokens(2, 4096).cuda()
    graph, y = captured(bittile.Linear(layer), x)
    gc.collect()
    # Its weights would take the place of any that were freed.
    bittile.Linear(random_layer(k=4096))(x)
    x.normal_()
    graph.replay()
    assert error(y, x.cpu().float() @ layer.dequantize().T) < 1e-3


def test_on_a_gpu_two_graphs_that_split_k_replay_at_once():
    linear, inputs = bittile.Linear(random_layer(k=16384)), tokens(2, 2, 16384).cuda()
    graphs, outputs = zip(*(captured(linear, x) for x in inputs), strict=True)
    expected, streams = [linear(x) for x in inputs], [torch.cuda.Stream() for _ in inputs]
    for _ in range(300):
        for y in outputs:
            y.fill_(torch.nan)
        # Both streams wait for one long kernel, so that the graphs start together however slow the host is.
        torch.cuda._sleep(1_000_000)
        for graph, stream in zip(graphs, streams, strict=True):
            stream.wait_stream(torch.cuda.default_stream())
            with torch.cuda.stream(stream):
                graph.replay()
        torch.cuda.synchronize()
        assert all(map(torch.equal, outputs, expected))
