"""What only a real driver can say about captures. The hardware check runs every test with `on_a_gpu` in its name."""

import gc

import pytest
import torch
from support import error, random_layer, tokens

import bittile


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU and a CUDA build of torch")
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
