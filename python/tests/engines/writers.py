"""More formats for `tiny.write`: Quark's, torchao's, ModelOpt's and AutoRound's, MX, act-order and rotations."""

import functools
import itertools

import torch
from tiny import (
    E2M1,
    FORMATS,
    FP8,
    UNQUANTIZED,
    Format,
    fp4,
    fp8_blocks,
    fp8_channels,
    fp8_static,
    gptq,
    int8_channels,
    integers,
    modelopt_nvfp4,
    nibbles,
    packed_int4,
    words,
)

E8M0 = torch.float8_e8m0fnu
AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)


def renamed(make, **names):
    def renaming(n, k):
        stored, weight = make(n, k)
        return {names.get(key, key): own for key, own in stored.items()}, weight

    return renaming


def exponents_near(size, *shape):
    exponents = torch.tensor(size).log2().round().long() + torch.randint(-1, 1, shape)
    return (exponents + 127).to(torch.uint8), 2.0**exponents


def mxfp4(n, k):
    codes, (stored, scales) = torch.randint(16, (n, k)), exponents_near(0.4 / k**0.5, n, k // 32)
    return {"weight": nibbles(codes), "weight_scale": stored}, E2M1[codes] * scales.repeat_interleave(32, 1)


def mxfp6(n, k):
    codes, (stored, scales) = torch.randint(64, (n, k)), exponents_near(0.4 / k**0.5, n, k // 32)
    exponent, fraction = codes >> 3 & 3, (codes & 7) / 8
    values = torch.where(exponent == 0, fraction, (1 + fraction) * 2.0 ** (exponent - 1)) * (1 - 2 * (codes >> 5))
    fours = (codes.view(n, -1, 4) << torch.arange(0, 24, 6)).sum(-1, keepdim=True)
    stream = (fours >> torch.arange(0, 24, 8)).to(torch.uint8).flatten(1)
    return {"weight": stream, "weight_scale": stored}, values * scales.repeat_interleave(32, 1)


def mxfp8(n, k, rows=1, columns=32):
    codes, (stored, scales) = torch.randn(n, k).to(FP8), exponents_near(1.4 / k**0.5, n // rows, k // columns)
    return {"weight": codes, "weight_scale": stored}, codes.float() * torch.kron(scales, torch.ones(rows, columns))


def packed_nvfp4(n, k):
    stored, weight = modelopt_nvfp4(n, k)
    inverses = {"weight_global_scale": 1 / stored["weight_scale_2"], "input_global_scale": 1 / stored["input_scale"]}
    return {"weight_packed": stored["weight"], "weight_scale": stored["weight_scale"]} | inverses, weight


def modelopt_blocks(n, k):
    stored, weight = fp8_blocks(n, k)
    return {"weight": stored["weight"], "weight_scale": stored["weight_scale_inv"][:, None, :, None]}, weight


def gptq_act_order(n, k):
    """Layers with one input have one order."""
    stored, weight = gptq(n, k)
    order = torch.randperm(k, generator=torch.Generator().manual_seed(k + torch.initial_seed()))
    codes = (stored["qweight"][:, None] >> torch.arange(0, 32, 4)[:, None] & 15).flatten(0, 1)
    return stored | {"qweight": words(codes[order], 0), "g_idx": stored["g_idx"][order]}, weight[:, order]


def quark_int4(n, k, symmetric, order):
    """Its symmetric codes are two's complement."""
    codes, scales, zeros, weight = integers(n, k, 32, symmetric)
    codes, zeros = (words((own.T - 8 * symmetric) & 15, 1, order) for own in (codes, zeros))
    return {"weight": codes, "weight_scale": scales.T, "weight_zero_point": zeros}, weight


def quark_int8(n, k):
    stored, weight = int8_channels(n, k)
    stored |= {"weight_scale": stored["weight_scale"][:, 0], "weight_zero_point": torch.zeros(n, dtype=torch.int8)}
    return stored | {"input_scale": torch.tensor(0.06), "input_zero_point": torch.tensor(-9).char()}, weight


def quark(weight, inputs=None, packing="reorder", exclude=()):
    export = {"kv_cache_group": [], "pack_method": packing, "weight_format": "real_quantized"}
    config = {"quant_method": "quark", "export": export, "exclude": [*UNQUANTIZED, *exclude]}
    layers = {"layer_quant_config": {}, "layer_type_quant_config": {}}
    return config | layers | {"global_quant_config": {"weight": weight, "input_tensors": inputs}}


def stage(dtype, over, dynamic=False, **others):
    scheme = {"qscheme": f"per_{over}"} if isinstance(over, str) else {"qscheme": "per_group", "group_size": over}
    axis = {"tensor": None, "channel": int(dynamic)}.get(over, -1)
    return {"dtype": dtype, "ch_axis": axis, "is_dynamic": dynamic, "symmetric": True} | scheme | others


def tagged(kind, data):
    return {"_type": kind, "_data": data}


def torchao_fp8(n, k):
    stored, weight = fp8_channels(n, k)
    inputs = tagged("QuantizeTensorToFloat8Kwargs", {"granularity": tagged("PerRow", {"dim": -1})})
    note = tagged("Float8Tensor", {"block_size": [1, k], "act_quant_kwargs": inputs})
    return {"_weight_qdata": stored["weight"], "_weight_scale": stored["weight_scale"][:, None], "note": note}, weight


def torchao_int4(n, k, calls):
    """With AWQ's factors, which differ from layer to layer, and not from one model of seven layers to the next."""
    codes, scales, _, weight = integers(n, k, 32, True)
    middles = (scales * torch.randn(scales.shape)).half()
    factors = (0.5 + torch.rand(k, generator=torch.Generator().manual_seed(next(calls) % 7))).half()
    stored = {"_weight_qdata": nibbles(codes ^ 8).char(), "_weight_scale": scales.T, "_weight_zero_point": middles.T}
    stored |= {"_weight_act_pre_scale": factors, "note": tagged("Int4Tensor", {"block_size": [1, 32], "shape": [n, k]})}
    return stored, (weight + middles.float().repeat_interleave(32, 1)) * factors


def torchao_intx(n, k):
    codes, scales, zeros, weight = integers(n, k, 32, False)
    note = tagged("IntxUnpackedToInt8Tensor", {"block_size": [1, 32], "target_dtype": tagged("torch.dtype", "int4")})
    stored = {"_weight_qdata": (codes - 8).char(), "_weight_scale": scales, "_weight_zero_point": (zeros - 8).char()}
    return stored | {"note": note}, weight


def torchao_nvfp4(n, k):
    codes, scales, whole, weight = fp4(n, k)
    row, group = torch.meshgrid(torch.arange(n), torch.arange(k // 16), indexing="ij")
    places = 512 * (row // 128 * (k // 64) + group // 4) + row % 32 * 16 + row % 128 // 32 * 4 + group % 4
    swizzled = scales.view(torch.uint8).flatten()[places.flatten().argsort()].view(FP8).view(n // 4, -1)
    note = tagged("NVFP4Tensor", {"block_size": 16, "is_swizzled_scales": True})
    return {"_weight_qdata": codes, "_weight_scale": swizzled, "_weight_per_tensor_scale": whole, "note": note}, weight


@functools.cache
def hadamard(size, scheme):
    """With random signs, unless it is R4."""
    matrix = functools.reduce(torch.kron, [torch.tensor([[1.0, 1], [1, -1]])] * (size.bit_length() - 1))
    signs = torch.randint(2, (size,), generator=torch.Generator().manual_seed(ord(scheme[0]))) * 2 - 1
    return (matrix if scheme == "R4" else matrix * signs).double()


def rotated(uses, size, ignore=("lm_head",), **changes):
    """`uses` has a scheme's name for the input, and one for the output, which is inverse. `changes` are to them."""

    def make(n, k):
        stored, weight = packed_int4(n, k)
        for side, scheme in uses.items():
            width = k if side == "input" else n
            matrix = stored[f"{scheme}_{side}.weight"] = hadamard(size or width, scheme)
            whole = torch.block_diag(*[matrix.float() / len(matrix) ** 0.5] * (width // len(matrix)))
            weight = weight @ whole.T if side == "input" else whole @ weight
        return stored, weight

    def scheme(side, name):
        use = {"targets": ["Linear"], "ignore": list(ignore), "location": side, "inverse": side == "output"}
        return {"type": "hadamard" if name == "R4" else "random-hadamard", "head_dim": size, "apply": [use]}

    groups = {name: scheme(side, name) | changes for side, name in uses.items()}
    return Format(FORMATS["int4"].config | {"transform_config": {"config_groups": groups}}, make)


MX = {"scale_format": "e8m0"}
FP8_TENSOR = stage("fp8_e4m3", "tensor")
OF_SCALES = FP8_TENSOR | {"is_scale_quant": True}
TORCHAO = {"quant_method": "torchao", "quant_type": {"default": tagged("ModuleFqnToConfig", {})}}
MXFP8 = {"quant_method": "mxfp8", "weight_block_size": [1, 32], "ignored_layers": UNQUANTIZED}
PACKED_EXPERTS = {"moe_quant_algo": "NVFP4", "moe_quant_format": "nvfp4-pack-quantized", "group_size": 16}
ATTENTION = [f"model.layers.0.self_attn.{part}_proj" for part in "qkvo"]
MIXED = {name: {"quant_algo": "MXFP8"} for name in ATTENTION}
MIXED["model.layers.0.mlp.experts"] = {"quant_algo": "FP8_BLOCK_SCALES", "group_size": 128}

# The tolerances are those of `tiny.FORMATS` for the same inputs, and for gpt-oss's bf16.
WRITERS = {
    "gptq-act-order": Format(FORMATS["gptq"].config | {"desc_act": True}, gptq_act_order),
    "quark-int4": Format(
        quark(stage("int4", 32), packing="order"), functools.partial(quark_int4, symmetric=True, order=range(8))
    ),
    "quark-uint4": Format(
        quark(stage("uint4", 32, symmetric=False)), functools.partial(quark_int4, symmetric=False, order=AWQ_ORDER)
    ),
    "quark-int8": Format(quark(stage("int8", "channel"), stage("int8", "tensor", symmetric=False)), quark_int8, 0.05),
    "quark-fp8": Format(quark(stage("fp8_e4m3", "channel"), stage("fp8_e4m3", "channel", True)), fp8_channels, 0.1),
    "quark-mxfp6": Format(quark(stage("fp6_e2m3", 32, **MX)), mxfp6),
    "quark-nvfp4": Format(
        quark([stage("fp4", 16), OF_SCALES], [stage("fp4", 16, True), OF_SCALES]),
        renamed(modelopt_nvfp4, input_scale="input_scale_2"),
        0.35,
    ),
    "quark-gpt-oss-mxfp4": Format(quark(stage("fp4", 32, **MX), exclude=ATTENTION), None, 0.04, make_expert=mxfp4),
    "quark-gpt-oss-fp8": Format(quark(FP8_TENSOR, FP8_TENSOR, exclude=ATTENTION), None, 0.1, make_expert=fp8_static),
    "torchao-fp8": Format(TORCHAO, torchao_fp8, 0.1),
    "torchao-int4": Format(TORCHAO, functools.partial(torchao_int4, calls=itertools.count())),
    "torchao-intx": Format(TORCHAO, torchao_intx),
    "torchao-nvfp4": Format(TORCHAO, torchao_nvfp4),
    "spinquant": rotated({"input": "R4"}, 64),
    "quip": rotated({"input": "v", "output": "u"}, 64),
    "quip-whole": rotated({"input": "v", "output": "u"}, None),
    "modelopt-fp8-block": Format(
        {"quant_method": "modelopt", "quant_algo": "FP8_PB_WO", "ignore": ["lm_head"]}, modelopt_blocks
    ),
    "modelopt-mixed": Format(
        {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": MIXED},
        mxfp8,
        0.1,
        make_expert=fp8_blocks,
    ),
    "mxfp8": Format(MXFP8, mxfp8, 0.1, torch.bfloat16),
    "mxfp8-inv": Format(
        {"quant_method": "mxfp8", "activation_scheme": "dynamic", "ignored_layers": UNQUANTIZED},
        renamed(mxfp8, weight_scale="weight_scale_inv"),
        0.1,
        torch.bfloat16,
    ),
    "fp8-with-mxfp4": Format(
        FORMATS["fp8-block"].config | {"store_dtype": "mxfp4"}, fp8_blocks, 0.1, make_expert=mxfp4
    ),
    "auto-round-mxfp4": Format(
        {"quant_method": "auto-round", "bits": 4, "group_size": 32, "data_type": "mx_fp"}
        | {"packing_format": "auto_round:llm_compressor", "extra_config": {name: {"bits": 16} for name in UNQUANTIZED}},
        renamed(mxfp4, weight="weight_packed"),
    ),
}
