"""Tokens per second in vLLM, with its default kernels and with bittile's, on the same checkpoint."""

import argparse
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file

VOCABULARY = 4096
# The relative error of the first token's logits beyond which the two cannot both be right.
TOLERANCE = 0.15

# The layers of Llama 3 8B and of Qwen3-30B-A3B. Fewer of them make the start shorter, and still overflow L2.
DENSE = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "num_hidden_layers": 12}
DENSE |= {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
MOE = {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"], "num_hidden_layers": 6}
MOE |= {"hidden_size": 2048, "moe_intermediate_size": 768, "num_attention_heads": 32, "num_key_value_heads": 4}
MOE |= {"num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True}
TINY = {"hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 128, "num_hidden_layers": 1}
TINY |= {"num_attention_heads": 1, "num_key_value_heads": 1}

INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128}
FP8 = {"type": "float", "num_bits": 8}
W4A16 = {"format": "pack-quantized", "weights": INT4}
W8A8 = {"format": "float-quantized", "weights": FP8 | {"strategy": "channel"}}
W8A8 |= {"input_activations": FP8 | {"strategy": "token", "dynamic": True}}
CASES = {"dense-w4a16": (DENSE, W4A16), "moe-w4a16": (MOE, W4A16), "dense-fp8": (DENSE, W8A8)}


class Load(NamedTuple):
    requests: int
    prompt: int
    new: int

    @property
    def tokens(self) -> int:
        """Those that count: the new ones, or for a prefill the prompts'."""
        return self.requests * (self.new if self.new > 1 else self.prompt)

    def __str__(self) -> str:
        return f"decode, batch {self.requests}" if self.new > 1 else f"prefill, {self.requests} x {self.prompt}"


LOADS = [Load(1, 16, 128), Load(16, 16, 128), Load(128, 16, 128), Load(8, 1024, 1)]
REHEARSED_LOADS = [Load(2, 4, 2), Load(1, 8, 1)]


def write_model(folder: Path, config: dict[str, Any], group: dict[str, Any]) -> None:
    """Random weights, of a size that keeps the tokens apart, so that the router spreads them over the experts."""
    torch.manual_seed(0)
    hidden, heads, stored = config["hidden_size"], config["num_attention_heads"], {}

    def quantized(name: str, n: int, k: int) -> None:
        if group is W4A16:
            # Codes from -7 to 7, since a mean other than 0 would give all tokens the same direction.
            pairs = torch.randint(1, 16, (2, n, k // 2), dtype=torch.uint8)
            stored[f"{name}.weight_packed"] = (pairs[0] + 16 * pairs[1]).view(torch.int32)
            stored[f"{name}.weight_scale"] = torch.full((n, k // 128), 0.1 / k**0.5, dtype=torch.float16)
            stored[f"{name}.weight_shape"] = torch.tensor([n, k])
        else:
            stored[f"{name}.weight"] = torch.randn(n, k).to(torch.float8_e4m3fn)
            stored[f"{name}.weight_scale"] = torch.full((n, 1), 0.4 / k**0.5, dtype=torch.float16)

    plain = {"model.embed_tokens": torch.randn(VOCABULARY, hidden), "model.norm": torch.ones(hidden)}
    plain["lm_head"] = torch.randn(VOCABULARY, hidden) / hidden**0.5
    for layer in (f"model.layers.{index}" for index in range(config["num_hidden_layers"])):
        plain |= {f"{layer}.{name}_layernorm": torch.ones(hidden) for name in ("input", "post_attention")}
        for name, count in ("q", heads), ("k", config["num_key_value_heads"]), ("v", config["num_key_value_heads"]):
            quantized(f"{layer}.self_attn.{name}_proj", 128 * count, hidden)
        quantized(f"{layer}.self_attn.o_proj", hidden, 128 * heads)
        if experts := config.get("num_experts"):
            plain |= {f"{layer}.self_attn.{name}_norm": torch.ones(128) for name in "qk"}
            plain[f"{layer}.mlp.gate"] = torch.randn(experts, hidden) / hidden**0.5
        inner = config["moe_intermediate_size" if experts else "intermediate_size"]
        for mlp in [f"{layer}.mlp.experts.{index}" for index in range(experts)] if experts else [f"{layer}.mlp"]:
            for name, n, k in ("gate", inner, hidden), ("up", inner, hidden), ("down", hidden, inner):
                quantized(f"{mlp}.{name}_proj", n, k)
    save_file(stored | {f"{name}.weight": own.half() for name, own in plain.items()}, folder / "model.safetensors")

    quantization = {
        "quant_method": "compressed-tensors",
        "format": group["format"],
        "ignore": ["lm_head", "re:.*gate$"],
    }
    common = {"vocab_size": VOCABULARY, "head_dim": 128, "dtype": "float16", "tie_word_embeddings": False}
    common["quantization_config"] = quantization | {"config_groups": {"all": group | {"targets": ["Linear"]}}}
    (folder / "config.json").write_text(json.dumps(config | common))


def measure(model: str, quantization: str | None, is_rehearsal: bool) -> tuple[list[float], list[float]]:
    """The tokens per second under each load, and the logits of one first token. It needs a process to itself."""
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    from vllm import LLM, SamplingParams

    options: dict[str, object] = {"max_model_len": 2048, "max_num_seqs": 128, "gpu_memory_utilization": 0.6}
    if is_rehearsal:
        options = {"max_model_len": 16, "max_num_batched_tokens": 16, "max_num_seqs": 2, "enforce_eager": True}
        options |= {"kv_cache_memory_bytes": 4 << 20, "compilation_config": {"custom_ops": ["none"]}}
        options |= {"kernel_config": {"enable_jit_warmup": False}}
    options |= {"skip_tokenizer_init": True, "enable_prefix_caching": False, "max_logprobs": -1}
    llm = LLM(model, quantization=quantization, **options)

    def generate(load: Load, **sampling: object) -> Any:  # noqa: ANN401
        texts = torch.randint(VOCABULARY, (load.requests, load.prompt), generator=torch.Generator().manual_seed(0))
        greedy = SamplingParams(temperature=0, max_tokens=load.new, ignore_eos=True, detokenize=False, **sampling)
        return llm.generate([{"prompt_token_ids": text} for text in texts.tolist()], greedy, use_tqdm=False)

    speeds = []
    for load in REHEARSED_LOADS if is_rehearsal else LOADS:
        seconds = []
        for _ in range(4):
            start = time.perf_counter()
            generate(load)
            seconds.append(time.perf_counter() - start)
        speeds.append(load.tokens / statistics.median(seconds[1:]))
    first = generate(Load(1, 8, 1), logprobs=-1)[0].outputs[0].logprobs[0]
    llm.llm_engine.engine_core.shutdown()
    return speeds, [first[token].logprob for token in sorted(first)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help=f"a quantized checkpoint, or random weights: {', '.join(CASES)}")
    parser.add_argument("--device", default="cuda", help="cuda:N, or sim:G to rehearse on a tiny model")
    parser.add_argument("--output", type=Path, help="a file for the results, as JSON")
    arguments = parser.parse_args()
    is_rehearsal = arguments.device.startswith("sim:")
    if index := arguments.device.partition("cuda:")[2]:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        os.environ["CUDA_VISIBLE_DEVICES"] = visible.split(",")[int(index)] if visible else index
    os.environ |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1"}

    with tempfile.TemporaryDirectory() as folder:
        if arguments.model in CASES:
            config, group = CASES[arguments.model]
            write_model(Path(folder), config | TINY if is_rehearsal else config, group)
        results = []
        for quantization in (None, "bittile"):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                model = folder if arguments.model in CASES else arguments.model
                results.append(process.submit(measure, model, quantization, is_rehearsal).result())

    theirs, ours = (torch.tensor(logits) - statistics.fmean(logits) for _, logits in results)
    error, basis = float((ours - theirs).norm() / theirs.norm()), "rehearsal" if is_rehearsal else "measured"
    if not error < TOLERANCE:
        sys.exit(f"error: bittile's logits differ from those of vLLM's kernels by {error:.2g}")
    rows = []
    for load, default, own in zip(
        REHEARSED_LOADS if is_rehearsal else LOADS, results[0][0], results[1][0], strict=True
    ):
        rows.append(load._asdict() | {"default": default, "bittile": own})
        print(f"{load}: {own:.1f} tokens/s with bittile, {default:.1f} by default, ratio {own / default:.2f} ({basis})")
    if arguments.output:
        header = {"version": 1, "model": arguments.model, "basis": basis, "vllm": metadata.version("vllm")}
        arguments.output.write_text(json.dumps(header | {"logit_error": error, "tokens_per_second": rows}, indent=1))


if __name__ == "__main__":
    main()
