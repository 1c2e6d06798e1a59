"""Starts the real vLLM on a tiny model. With one rank it runs in this process, and more are forked from it."""

import contextlib
import gc
import os
import tempfile

import tiny
import torch

os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_WORKER_MULTIPROC_METHOD": "fork"}
# For `apply_model`, which sends a function to this test's own workers.
os.environ["VLLM_ALLOW_INSECURE_SERIALIZATION"] = "1"

from vllm import LLM, SamplingParams  # noqa: E402
from vllm.config import VllmConfig, set_current_vllm_config  # noqa: E402
from vllm.distributed import (  # noqa: E402
    cleanup_dist_env_and_memory,
    init_distributed_environment,
    initialize_model_parallel,
)
from vllm.plugins import load_general_plugins  # noqa: E402

# vLLM collects ten times for each model, which takes longer than all the rest.
gc.collect = lambda *_: 0

PROMPT = [5, 41, 17, 60, 2]


@contextlib.contextmanager
def serving(model, **options):
    small = {"max_model_len": 16, "max_num_batched_tokens": 16, "max_num_seqs": 2, "kv_cache_memory_bytes": 4 << 20}
    on_cpu = {"compilation_config": {"custom_ops": ["none"]}, "kernel_config": {"enable_jit_warmup": False}}
    plain = {"skip_tokenizer_init": True, "enable_prefix_caching": False, "enforce_eager": True, "max_logprobs": -1}
    with contextlib.ExitStack() as ending:
        ending.callback(cleanup_dist_env_and_memory)
        llm = LLM(model.folder, quantization="bittile", **small | on_cpu | plain | options)
        ending.callback(llm.llm_engine.engine_core.shutdown)
        yield llm


@contextlib.contextmanager
def one_rank(config=None):
    """What a worker sets up for its layers, with no engine around them."""
    load_general_plugins()
    config = config or VllmConfig()
    with tempfile.TemporaryDirectory() as folder, set_current_vllm_config(config):
        init_distributed_environment(1, 0, f"file://{folder}/rank", 0, "gloo")
        initialize_model_parallel()
        try:
            yield config
        finally:
            cleanup_dist_env_and_memory()


def generate(llm, prompts=(PROMPT,), **options):
    """The first prompt with its two new tokens, and their logits."""
    greedy = SamplingParams(temperature=0, max_tokens=2, logprobs=tiny.VOCABULARY, detokenize=False)
    results = llm.generate([{"prompt_token_ids": own} for own in prompts], greedy, use_tqdm=False, **options)
    output = results[0].outputs[0]
    logits = [[step[token].logprob for token in range(tiny.VOCABULARY)] for step in output.logprobs]
    return [*prompts[0], *output.token_ids], torch.tensor(logits)


def assert_serves(llm, model, **options):
    error = model.error(*generate(llm, **options))
    assert error < model.tolerance


def reload(llm, model):
    llm.collective_rpc("reload_weights", kwargs={"weights_path": model.folder})


def methods(model):
    layers = {name: own for name, own in model.named_modules() if name.endswith(("_proj", "routed_experts"))}
    return {name: type(own.quant_method).__name__ for name, own in layers.items()}


def addresses(model):
    return {name: own.data_ptr() for name, own in model.named_parameters() if own.numel()}


def assert_serves_and_reloads(tmp_path, model, format, **options):
    first, second = (tiny.write(tmp_path / str(seed), model, format, seed) for seed in (0, 1))
    with serving(first, **options) as llm:
        for chosen in llm.apply_model(methods):
            quantized = [own for name, own in chosen.items() if model != "gpt-oss" or "experts" in name]
            assert quantized and all(own.startswith("Bittile") for own in quantized)
        before = llm.apply_model(addresses)
        assert_serves(llm, first)
        reload(llm, second)
        assert_serves(llm, second)
        assert llm.apply_model(addresses) == before
