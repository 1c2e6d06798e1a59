"""Starts SGLang's real model runner on a CPU, as its own benchmark does. Each rank is forked from this process."""

# ruff: noqa: I001
import without_torchvision  # noqa: F401

import os
from types import SimpleNamespace

import torch
from sglang.benchmark import model_batch
from sglang.srt.configs import update_config
from sglang.srt.layers.moe.token_dispatcher import standard
from sglang.srt.layers.quantization import QUANTIZATION_METHODS, Mxfp4Config
from sglang.srt.models import llama, qwen3_moe  # noqa: F401
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import prepare_server_args

PROMPT = [5, 41, 17, 60, 2]
FLAGS = "--quantization bittile --device cpu --attention-backend torch_native --skip-tokenizer-init --host 127.0.0.1"
SMALL = "--max-total-tokens 64 --chunked-prefill-size 16"

load_plugins()
# SGLang compiles small helpers, each of which would wait for a C++ compiler.
torch.compiler.set_stance("force_eager")
standard.get_device = lambda: "cpu"
# As on a GPU, where it has this method and pads no model.
QUANTIZATION_METHODS["mxfp4"] = Mxfp4Config
update_config.get_moe_padding_size = lambda _: 1
model_batch.get_tokenizer = lambda *_, **__: None


def run(test, model, flags="", ranks=1):
    """Calls `test` with each rank's runner."""

    def on_rank(rank):
        os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{model.folder}/ranks"
        os.environ["SGLANG_CPU_OMP_THREADS_BIND"] = "|".join("0" * ranks)
        torch.set_grad_enabled(False)
        arguments = prepare_server_args(
            ["--model-path", model.folder, *f"{FLAGS} {SMALL} --tp {ranks} {flags}".split()]
        )
        arguments.resolve_once()
        test(model_batch._load_rank_model(arguments, SimpleNamespace(nccl_port=0), 0, rank, False)[0].torch_runner)

    torch.multiprocessing.start_processes(on_rank, nprocs=ranks, start_method="fork")


def assert_serves(runner, model):
    requests = model_batch.prepare_synthetic_inputs_for_latency_test(1, len(PROMPT), [PROMPT], 2)
    first, before, batch = model_batch.extend(requests, runner)
    second, after = model_batch.decode(first, batch, runner)
    assert model.error([*PROMPT, int(first), int(second)], torch.cat([before, after]).float()) < model.tolerance
