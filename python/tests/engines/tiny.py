"""Tiny random models in published formats, each with a twin in transformers that holds the dequantized weights."""

import copy
import json
from collections.abc import Callable
from typing import NamedTuple

import torch
import transformers
from safetensors.torch import save_file

VOCABULARY = 64
FP8 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def words(codes, axis, order=range(8)):
    """Eight 4-bit codes to an int32."""
    eights = codes.movedim(axis, -1).unflatten(-1, (-1, 8))[..., list(order)]
    return (eights << torch.arange(0, 32, 4)).sum(-1).int().movedim(-1, axis).contiguous()


def nibbles(codes):
    return (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)


def scales_near(size, *shape, dtype=torch.float32):
    return (size * (0.5 + torch.rand(shape))).to(dtype)


def integers(n, k, group, symmetric):
    codes, scales = torch.randint(16, (n, k)), scales_near(0.2 / k**0.5, n, k // group, dtype=torch.float16)
    zeros = torch.full_like(codes[:, ::group], 8) if symmetric else torch.randint(6, 10, scales.shape)
    return (
        codes,
        scales,
        zeros,
        (codes - zeros.repeat_interleave(group, 1)) * scales.float().repeat_interleave(group, 1),
    )


def packed_int4(n, k):
    codes, scales, zeros, weight = integers(n, k, 32, False)
    stored = {"weight_packed": words(codes, 1), "weight_scale": scales, "weight_zero_point": words(zeros, 0)}
    return stored | {"weight_shape": torch.tensor([n, k])}, weight


def gptq(n, k):
    codes, scales, zeros, weight = integers(n, k, 64, True)
    stored = {"qweight": words(codes.T, 0), "scales": scales.T, "qzeros": words(zeros.T - 1, 1)}
    return stored | {"g_idx": torch.arange(k).int() // 64}, weight


def awq(n, k):
    (codes, scales, zeros, weight), order = integers(n, k, 32, False), (0, 2, 4, 6, 1, 3, 5, 7)
    return {"qweight": words(codes.T, 1, order), "scales": scales.T, "qzeros": words(zeros.T, 1, order)}, weight


def int8_channels(n, k):
    codes, scales = torch.randint(-127, 128, (n, k)).char(), scales_near(0.013 / k**0.5, n, 1, dtype=torch.float16)
    return {"weight": codes, "weight_scale": scales}, codes * scales.float()


def fp8_blocks(n, k):
    codes, scales = torch.randn(n, k).to(FP8), scales_near(k**-0.5, n // 128, k // 128)
    return {"weight": codes, "weight_scale_inv": scales}, codes.float() * torch.kron(scales, torch.ones(128, 128))


def fp8_static(n, k):
    codes, scale = torch.randn(n, k).to(FP8), scales_near(k**-0.5)
    return {"weight": codes, "weight_scale": scale, "input_scale": scales_near(k / 4096)}, codes.float() * scale


def fp8_channels(n, k):
    codes, scales = torch.randn(n, k).to(FP8), scales_near(k**-0.5, n)
    return {"weight": codes, "weight_scale": scales}, codes.float() * scales[:, None]


def fp4(n, k):
    codes, scales, whole = (
        torch.randint(16, (n, k)),
        scales_near(64, n, k // 16, dtype=FP8),
        scales_near(0.005 / k**0.5),
    )
    return nibbles(codes), scales, whole, E2M1[codes] * scales.float().repeat_interleave(16, 1) * whole


def nvfp4_weights(n, k):
    codes, scales, whole, weight = fp4(n, k)
    return {"weight_packed": codes, "weight_scale": scales, "weight_global_scale": 1 / whole.view(1)}, weight


def modelopt_nvfp4(n, k):
    codes, scales, whole, weight = fp4(n, k)
    stored = {"weight": codes, "weight_scale": scales, "weight_scale_2": whole}
    return stored | {"input_scale": scales_near(k / 32768)}, weight


def compressed(storage, weights, inputs=None):
    group = {"targets": ["Linear"], "weights": {"symmetric": True, **weights}, "input_activations": inputs}
    config = {"quant_method": "compressed-tensors", "format": storage, "quantization_status": "compressed"}
    return config | {"config_groups": {"group_0": group}, "ignore": ["lm_head", "re:.*gate$"]}


class Format(NamedTuple):
    config: dict
    make: Callable
    # Of the logits. The twin does not round its inputs, so where the format does, that is most of the error.
    tolerance: float = 0.01
    dtype: torch.dtype = torch.float16
    # For routed experts, where they differ.
    make_expert: Callable | None = None


INT4, INT8 = ({"type": "int", "num_bits": bits} for bits in (4, 8))
UNQUANTIZED = ["lm_head", "model.layers.0.mlp.gate", "model.layers.0.mlp.shared_expert_gate"]
FORMATS = {
    "int4": Format(
        compressed("pack-quantized", INT4 | {"strategy": "group", "group_size": 32, "symmetric": False}), packed_int4
    ),
    "gptq": Format({"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": True, "desc_act": False}, gptq),
    "awq": Format({"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "gemm"}, awq),
    "int8": Format(
        compressed("int-quantized", INT8 | {"strategy": "channel"}, INT8 | {"strategy": "token", "dynamic": True}),
        int8_channels,
        0.05,
    ),
    "fp8-block": Format(
        {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
        | {"ignored_layers": UNQUANTIZED},
        fp8_blocks,
        0.1,
    ),
    "fp8-static": Format(
        {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": UNQUANTIZED}, fp8_static, 0.1
    ),
    "nvfp4a16": Format(
        compressed(
            "nvfp4-pack-quantized", {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
        ),
        nvfp4_weights,
    ),
    "modelopt-nvfp4": Format(
        {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16, "ignore": UNQUANTIZED},
        modelopt_nvfp4,
        0.35,
    ),
    "modelopt-fp8-channel": Format(
        {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN", "ignore": UNQUANTIZED},
        fp8_channels,
        0.1,
    ),
    "auto-round": Format(
        {"quant_method": "auto-round", "bits": 4, "group_size": 64, "packing_format": "auto_round:auto_gptq"}
        | {"sym": True, "extra_config": {name: {"bits": 16} for name in UNQUANTIZED}},
        gptq,
    ),
    "mxfp4": Format({"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}, None, 0.04),
}

SIZES = {"vocab_size": VOCABULARY, "hidden_size": 128, "intermediate_size": 256, "max_position_embeddings": 64}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 128, "tie_word_embeddings": False}
SIZES |= {"bos_token_id": None, "eos_token_id": None, "num_hidden_layers": 1, "num_experts_per_tok": 2}
MODELS = {
    "dense": ("llama", {"attention_bias": True}),
    "unbiased": ("llama", {"num_key_value_heads": 1}),
    "moe": ("qwen3_moe", {"num_experts": 4, "moe_intermediate_size": 256, "norm_topk_prob": True}),
    # vLLM runs this one through transformers' code.
    "shared-expert": (
        "qwen2_moe",
        {"num_experts": 4, "moe_intermediate_size": 256, "shared_expert_intermediate_size": 256},
    ),
    "scaled": (
        "glm4_moe",
        {"n_routed_experts": 4, "moe_intermediate_size": 256, "first_k_dense_replace": 0, "routed_scaling_factor": 2.5},
    ),
    "gpt-oss": ("gpt_oss", {"layer_types": ["full_attention"], "intermediate_size": 96, "num_local_experts": 4}),
}


class Tiny(NamedTuple):
    folder: str
    twin: torch.nn.Module
    tolerance: float

    def expected(self, tokens, count):
        """The logits behind the last `count` tokens."""
        with torch.no_grad():
            return self.twin(torch.tensor([tokens[:-1]])).logits[0, -count:]

    def error(self, tokens, logits):
        """Logits and their logarithms of probabilities differ by a constant."""
        actual, expected = (own - own.mean(-1, keepdim=True) for own in (logits, self.expected(tokens, len(logits))))
        return float((actual - expected).norm() / expected.norm())


def adapted(folder, model, rank=8):
    """Writes a LoRA adapter for every projection, each expert's too, and adds it to the weights of a new twin."""
    twin, stored = copy.deepcopy(model.twin), {}
    for name, tensor in twin.state_dict().items():
        for module, weight in projections(name, tensor):
            down, up = (
                (torch.randn(n, k) / k**0.5 / 2).half() for n, k in ((rank, weight.size(1)), (len(weight), rank))
            )
            stored |= {f"base_model.model.{module}.lora_{key}.weight": own for key, own in (("A", down), ("B", up))}
            weight += up.float() @ down.float()
    folder.mkdir()
    targets = sorted({name.split(".")[-3] for name in stored})
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file(stored, folder / "adapter_model.safetensors")
    return model._replace(folder=str(folder), twin=twin)


def projections(name, tensor):
    """The checkpoint's layers within one of the twin's tensors, each with its view of it."""
    module, _, last = name.rpartition(".")
    if not last.endswith("_proj"):
        return [(module, tensor)] if module.endswith("_proj") and last == "weight" else []
    parts = ["gate_proj", "up_proj"] if last == "gate_up_proj" else [last]
    experts = enumerate(zip(parts, expert.chunk(len(parts)), strict=True) for expert in tensor)
    return [(f"{module}.{index}.{part}", own) for index, expert in experts for part, own in expert]


def write(folder, model, format, seed=0, **changes):
    """`format` is one, or its name. `changes` go into the quantization config."""
    torch.manual_seed(seed)
    format = FORMATS[format] if isinstance(format, str) else format
    (kind, options), (quantization, make, tolerance, dtype, make_expert) = MODELS[model], format
    config = transformers.AutoConfig.for_model(kind, **SIZES | options)
    twin = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32, experts_implementation="eager")
    dtype, stored, notes = torch.bfloat16 if model == "gpt-oss" else dtype, {}, {}

    for name, tensor in twin.eval().state_dict().items():
        last = name.rpartition(".")[2]
        if model == "gpt-oss" and make_expert is not None and ".experts." in name:
            # Quark makes a linear layer of each expert's gate and up, and of its down.
            for index, own in enumerate(tensor):
                module = f"{name.rpartition('.')[0]}.{index}.{last.removesuffix('_bias')}"
                bias = (0.3 * torch.randn(len(own))).to(dtype)
                tensors, values = ({"bias": bias}, bias) if own.dim() == 1 else make_expert(*own.T.shape)
                stored |= {f"{module}.{key}": own for key, own in tensors.items()}
                own.copy_(values.t())
        elif model == "gpt-oss" and last.endswith("_proj"):
            count, k, n = tensor.shape
            codes, exponents = torch.randint(16, (count, n, k // 32, 32)), torch.randint(120, 124, (count, n, k // 32))
            stored |= {f"{name}_blocks": nibbles(codes), f"{name}_scales": exponents.to(torch.uint8)}
            tensor.copy_((E2M1[codes] * 2.0 ** (exponents[..., None] - 127)).flatten(2).mT)
        elif make is not None and (layers := projections(name, tensor)):
            for module, weight in layers:
                tensors, values = (make_expert if make_expert and ".experts." in module else make)(*weight.shape)
                if "note" in tensors:
                    notes[f"{module}.weight"] = json.dumps(tensors.pop("note"))
                stored |= {f"{module}.{key}": own.contiguous() for key, own in tensors.items()}
                weight.copy_(values)
        else:
            size = 1 if "embed" in name else 0.3 if last != "weight" or tensor.dim() == 1 else tensor.size(1) ** -0.5
            stored[name] = (size * torch.randn(tensor.shape) + ("norm" in name)).to(dtype)
            tensor.copy_(stored[name])

    folder.mkdir(parents=True, exist_ok=True)
    described = {"architectures": [type(twin).__name__], "dtype": str(dtype).removeprefix("torch.")}
    described["quantization_config"] = quantization | changes
    (folder / "config.json").write_text(json.dumps(config.to_diff_dict() | described))
    # As transformers saves tied tensors.
    once = {own.data_ptr(): name for name, own in stored.items()}.values()
    save_file({name: stored[name] for name in once}, folder / "model.safetensors", notes or None)
    return Tiny(str(folder), twin, tolerance)
