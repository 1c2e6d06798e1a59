"""Every stored checkpoint, through vLLM's own configs, layers and loaders. What is not listed here is taken whole."""

import json
import os
import re
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from in_vllm import one_rank
from safetensors.torch import load_file
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.model_executor.layers.linear import ColumnParallelLinear
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.models.utils import WeightsMapper
from vllm.transformers_utils.model_arch_config_convertor import ModelArchConfigConvertorBase

from bittile import Checkpoint, Layer
from bittile._engines.formats import Declined

ROOTS = Path(os.environ.get("BITTILE_SHARED", "absent")), Path(__file__).parents[3] / "tests/data"
FOLDERS = {file.parent.name: file.parent for root in ROOTS for file in root.glob("*checkpoints/*/config.json")}

# By patterns for their names, what vLLM says of the configs that it refuses.
REFUSED = {
    "actorder": "actorder",
    "descact": "desc_act",
    "gptq-.*(asym|w[23]-)": "Unsupported quantization config",
    "bnb|bitnet": "Invalid quantization method",
    "mlx": "no quantization_config",
    "modelopt-int4-awq": "ModelOpt currently only supports",
}
# Why the plugin leaves layers to vLLM, which cannot load these either.
DECLINED = {
    "ct-padded": "spare bits",
    "plain-expert": "quantized in different ways",
    "llmc-gptoss-repacked": "loads interleaved experts only",
}
# The names that a model's own rules give to scales.
SCALES = "scale", "weight_scale", "weight_scale_inv"


@pytest.fixture(scope="module")
def rank():
    with one_rank() as config:
        yield config


@pytest.fixture(autouse=True)
def no_layers_yet(rank):
    rank.compilation_config.static_forward_context.clear()


def listed(table, case):
    return next((cause for pattern, cause in table.items() if re.search(pattern, case)), None)


def claimed(folder):
    """The steps of vLLM's `ModelConfig`, which would itself want a whole model."""
    whole, side = json.loads((folder / "config.json").read_text()), folder / "hf_quant_config.json"
    stored = whole.get("quantization_config") or side.exists() and json.loads(side.read_text())
    model, plugin = SimpleNamespace(**whole | {"_name_or_path": str(folder)}), get_quantization_config("bittile")
    if not stored or "quantization" in whole:
        return plugin()
    model.quantization_config = stored
    ModelArchConfigConvertorBase._normalize_quantization_config(None, model)
    plugin.override_quantization_method(stored, "bittile", hf_config=model)
    config = plugin.from_config(stored)
    config.maybe_update_config(str(folder), hf_config=model)
    if whole.get("model_type") == "gemma3":
        # That model's own rule. Its module needs torchvision.
        config.apply_vllm_mapper(WeightsMapper(orig_to_new_prefix={"model.language_model.": "language_model.model."}))
    return config


def below(stored, name, weights):
    scales = next(own.name for own in weights.sources.values() if own.field == "scales")
    own = {key.removeprefix(f"{name}."): tensor for key, tensor in stored.items() if key.startswith(f"{name}.")}
    cached = re.compile(r"[kv]_(scale|bias)")
    return {scales if key in SCALES else key: tensor for key, tensor in own.items() if not cached.fullmatch(key)}


def inputs(scheme):
    """Only a model too narrow for any real one rounds them by another rule than DeepGEMM's."""
    return scheme.split(",")[1].removesuffix(":deepgemm")


def assert_same(packed, layer):
    assert inputs(packed.scheme) == inputs(layer.scheme)
    # Like vLLM, the plugin holds the scales of groups in the model's type.
    rounds = re.search(r"w=int\d:g", layer.scheme) and packed.scheme != layer.scheme
    assert torch.allclose(packed.dequantize(), layer.dequantize(), rtol=2**-8 if rounds else 0, atol=0)
    for name in "input_rotation", "output_rotation", "input_factors":
        ours, theirs = getattr(packed, name), getattr(layer, name)
        assert ours is theirs is None or torch.equal(ours, theirs)


def check_linear(config, stored, layer):
    options = {"bias": layer.bias is not None, "params_dtype": layer.dtype, "quant_config": config}
    module = ColumnParallelLinear(layer.in_features, layer.out_features, prefix=layer.name, **options)
    weights = module.quant_method.weights
    # MiMo's own loader quantizes this layer again, in other blocks.
    if config.is_one_part(layer.name, weights.format):
        return
    for name, tensor in below(stored, layer.name, weights).items():
        parameter = module.get_parameter(name)
        parameter.weight_loader(parameter, tensor)
    weights.pack(module, keep_storage=False)
    assert_same(weights.module.read_back(), layer)


def check_experts(config, stored, checkpoint, prefix, names):
    parts = {name.rpartition(".")[2] for name in names}
    order = ("w1", "w2", "w3") if "w2" in parts else ("gate_proj", "down_proj", "up_proj")
    order = ("up_proj", "down_proj", None) if parts == {"up_proj", "down_proj"} else order
    down, count = checkpoint.layer(f"{prefix}.0.{order[1]}"), len({name.split(".")[-2] for name in names})
    activation = "swigluoai" if "gptoss" in str(checkpoint) else "silu" if order[2] else "relu2_no_mul"
    options = {"params_dtype": down.dtype, "quant_config": config, "ckpt_names": order, "activation": activation}
    sizes = {"num_experts": count, "top_k": 1, "hidden_size": down.out_features, "intermediate_size": down.in_features}
    # vLLM has ungated experts only on a GPU.
    with patch("vllm.model_executor.layers.fused_moe.config.current_platform", is_rocm=lambda: False):
        module = FusedMoEFactory(prefix=prefix, **sizes, **options).routed_experts
    weights = module.quant_method.weights
    stacks = {key[len(prefix) + 1 :]: own for key, own in stored.items() if key.startswith(f"{prefix}.")}
    if any(key.startswith(f"{down.name}.") for key in stored):
        for name in names:
            tensors = below(stored, name, weights).items()
            assert list(module.load_weights((f"{name[len(prefix) + 1 :]}.{key}", own) for key, own in tensors))
    elif "qwen" in str(checkpoint):
        module.is_fused_checkpoint_transposed = "qwen3-vl" in str(checkpoint)
        assert list(module.load_weights(stacks.items()))
    else:
        # The other stacks have a loader in their model.
        assert inputs(weights.format.scheme) == inputs(down.scheme)
        return
    weights.pack(module, keep_storage=False)
    *firsts, last = filter(None, weights.module.read_back(count - 1))
    expert = [checkpoint.layer(name) for name in names if name.startswith(f"{prefix}.{count - 1}.")]
    assert_same(last, next(own for own in expert if own.name.endswith(order[1])))
    # In the order of their names, the gate comes first.
    expected = sorted((own for own in expert if not own.name.endswith(order[1])), key=lambda own: own.name)
    for packed, layer in zip(firsts if len(firsts) == len(expected) else [Layer.fuse(firsts)], expected, strict=True):
        assert_same(packed, layer)


@pytest.mark.parametrize("case", sorted(FOLDERS))
def test_what_both_read_is_taken_and_holds_the_checkpoints_weights(case, tmp_path_factory, monkeypatch):
    folder, checkpoint = tmp_path_factory.mktemp(case), Checkpoint(FOLDERS[case])
    # vLLM would take the expected values for weights.
    for file in FOLDERS[case].iterdir():
        if file.name != "expected.safetensors":
            (folder / file.name).symlink_to(file)
    if refusal := listed(REFUSED, case):
        with pytest.raises(ValueError, match=refusal):
            claimed(folder)
        return

    def fail(self, layer, prefix, reason):
        raise reason

    monkeypatch.setattr("bittile.vllm._takeover.VllmTakeover._fallback", fail)
    config, blocks, linear = claimed(folder), {}, {}
    stored = {name: own for file in folder.glob("model*.safetensors") for name, own in load_file(file).items()}
    for name in checkpoint.layer_names():
        if found := re.fullmatch(r"(.*\.experts)\.\d+\.\w+", name):
            blocks.setdefault(found[1], []).append(name)
        else:
            layer = checkpoint.layer(name)
            linear[layer.scheme, layer.input_rotation is None] = layer

    def check():
        for prefix, names in blocks.items():
            check_experts(config, stored, checkpoint, prefix, names)
        for layer in linear.values():
            check_linear(config, stored, layer)

    if reason := listed(DECLINED, case):
        with pytest.raises(Declined, match=reason):
            check()
    else:
        check()
