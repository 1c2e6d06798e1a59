"""`bittile.from_pretrained`, beside transformers on the dequantized weights."""

import copy
import json
import shutil
from pathlib import Path

import huggingface_hub
import peft
import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

import bittile
from bittile import Layer, check

IDS = torch.tensor([[1, 7, 20]])
SAMPLE = Path(__file__).parents[1] / "frozen/model-1"
SIZES = {
    "vocab_size": 32,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}
FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "gpt2": {"n_inner": 64, "n_positions": 8},
    "qwen3_moe": {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
    "gpt_oss": EXPERTS | {"layer_types": ["full_attention"], "swiglu_limit": 1.0},
    "llama4_text": EXPERTS | {"intermediate_size_mlp": 64},
}


def unquantized(folder, family="llama", seed=0, **changes):
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SIZES | FAMILIES[family] | changes))
    for name, parameter in model.named_parameters():
        if name.endswith("bias") or "router" in name:
            parameter.data.normal_(std=0.2)
    model.half().save_pretrained(folder)
    return folder


def rounded(folder):
    """The model in float32, with each matrix of its layers rounded as W4A16 is."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float16, experts_implementation="eager")
    is_k_first = {"gpt2": 2, "gpt_oss": 3, "llama4_text": 3}.get(model.config.model_type)
    for name, weight in model.named_parameters():
        if any(word in name for word in ("_proj", "c_attn", "c_fc")) and not name.endswith("bias"):
            values = weight.data.float()
            for matrix in (values.mT if values.dim() == is_k_first else values).unsqueeze(0).flatten(0, -3):
                matrix.copy_(Layer.quantize("W4A16", matrix.half()).dequantize())
            weight.data = values
    return model.float()


def logits(model):
    with torch.no_grad():
        return model(IDS).logits.float()


def error(actual, expected):
    return float((actual.float() - expected).norm() / expected.norm())


def load(folder, **options):
    return bittile.from_pretrained(folder, device="cpu", **options)


def rewrite(written, change):
    file = Path(written.folder, "model.safetensors")
    save_file(change({name: own.clone() for name, own in load_file(file).items()}), file)


PUBLISHED = [(kind, format) for format in tiny.FORMATS if format != "mxfp4" for kind in ("dense", "moe")]


@pytest.mark.parametrize(("kind", "format"), [*PUBLISHED, ("shared-expert", "gptq"), ("gpt-oss", "mxfp4")])
def test_a_published_model_gives_its_twins_logits_before_and_after_a_reload(kind, format, tmp_path):
    first, second = (tiny.write(tmp_path / str(seed), kind, format, seed) for seed in (0, 1))
    model, info = load(first.folder, output_loading_info=True)
    assert not any(info.values())
    assert any(isinstance(own, bittile.Moe) for own in model.modules()) == (kind != "dense")
    assert isinstance(model.model.layers[0].self_attn.q_proj, bittile.Linear) == (format != "mxfp4")
    assert error(logits(model), logits(first.twin)) < first.tolerance
    bittile.reload(model, second.folder)
    assert error(logits(model), logits(second.twin)) < second.tolerance


def test_a_checkpoint_has_other_names_than_its_model(tmp_path, monkeypatch):
    monkeypatch.setitem(tiny.MODELS, "mixtral", ("mixtral", {"num_local_experts": 4}))
    written, names = tiny.write(tmp_path, "mixtral", "gptq"), {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}

    def published(name):
        return ".".join((names | {"mlp": "block_sparse_moe"}).get(step, step) for step in name.split("."))

    rewrite(written, lambda stored: {published(name): own for name, own in stored.items()})
    for options, is_packed in [({}, True), ({"skip": ["experts"]}, False)]:
        model = load(tmp_path, **options)
        assert isinstance(model.model.layers[0].mlp.experts, bittile.Moe) == is_packed
        assert error(logits(model), logits(written.twin)) < written.tolerance
    rewrite(written, lambda stored: {name.replace("o_proj", "out"): own for name, own in stored.items()})
    with pytest.raises(bittile.Error, match="self_attn.out has no place"):
        load(tmp_path)


def test_the_model_says_what_its_experts_compute(tmp_path, monkeypatch):
    # Its config has a setting, and its block a tensor, that a checkpoint's reader knows nothing of.
    options = {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 256, "moe_layer_start_index": 0}
    monkeypatch.setitem(tiny.MODELS, "ernie", ("ernie4_5_moe", options | {"moe_router_style": "new"}))
    written = tiny.write(tmp_path, "ernie", "gptq")
    experts = written.twin.model.layers[0].mlp.experts

    def clamped(self, both):
        gate, up = both.chunk(2, -1)
        return torch.nn.functional.silu(gate.clamp(max=self.limit)) * up.clamp(-self.limit, self.limit)

    monkeypatch.setattr(type(experts), "limit", 0.5, raising=False)
    for gating in (type(experts)._apply_gate, clamped):
        monkeypatch.setattr(type(experts), "_apply_gate", gating)
        written.twin.set_experts_implementation("batched_mm")
        model = load(tmp_path)
        assert isinstance(model.model.layers[0].mlp.experts, bittile.Moe)
        assert error(logits(model), logits(written.twin)) < written.tolerance
    monkeypatch.setattr(type(experts), "_apply_gate", lambda self, both: clamped(self, both).tanh())
    with pytest.warns(UserWarning, match="so they are dequantized"):
        model = load(tmp_path, experts_implementation="batched_mm")
    assert error(logits(model), logits(written.twin)) < written.tolerance


def test_falcons_own_linear_layers_are_quantized(tmp_path):
    sizes = {name: own for name, own in SIZES.items() if name != "head_dim"}
    twin = AutoModelForCausalLM.from_config(AutoConfig.for_model("falcon", bias=True, **sizes)).eval()
    twin.save_pretrained(tmp_path)
    model = load(tmp_path, scheme="W8A16")
    assert sum(isinstance(own, bittile.Linear) for own in model.modules()) == 4
    assert error(logits(model), logits(twin)) < 0.03


def test_a_device_map_comes_to_one_device(monkeypatch):
    for device_map in ("auto", "cpu", torch.device("cpu"), {"": "cpu"}, {"model": "cpu", "lm_head": "cpu"}):
        assert check.compare(bittile.from_pretrained(SAMPLE, device_map=device_map), load(SAMPLE))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(bittile.Error, match="over 2 GPUs"):
        bittile.from_pretrained(SAMPLE, device_map="auto")


def test_a_head_is_packed_and_what_is_no_linear_layer_is_dequantized(tmp_path):
    written = tiny.write(tmp_path, "dense", "gptq", lm_head=True)
    for name in ("lm_head", "model.embed_tokens"):
        tensors, weight = tiny.gptq(tiny.VOCABULARY, 128)
        written.twin.get_submodule(name).weight.data = weight
        new = {f"{name}.{key}": own.contiguous() for key, own in tensors.items()}
        rewrite(written, lambda old, name=name, new=new: {key: old[key] for key in old if name not in key} | new)
    with pytest.warns(UserWarning, match="such as model.embed_tokens"):
        model = load(tmp_path, skip="q_proj", dtype="bfloat16")
    assert isinstance(model.lm_head, bittile.Linear)
    assert type(model.model.layers[0].self_attn.q_proj) is torch.nn.Linear
    assert error(logits(model), logits(written.twin)) < 0.03


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_is_quantized_as_it_loads_and_comes_back_from_its_own_files(family, tmp_path):
    folder = unquantized(tmp_path / "float", family)
    model = load(folder, scheme="W4A16")
    assert any(isinstance(own, bittile.Moe) for own in model.modules()) == (family not in ("llama", "gpt2"))
    assert not [name for name, own in model.named_parameters() if "proj" in name and own.dtype != torch.uint8]
    expected = logits(model)
    assert error(expected, logits(rounded(folder))) < 5e-3

    model.save_pretrained(tmp_path / "saved", max_shard_size="12KB")
    again, info = load(tmp_path / "saved", output_loading_info=True)
    assert not any(info.values())
    assert torch.equal(logits(again), expected)
    assert check.compare(again, model)


def test_it_is_the_usual_model(tmp_path):
    folder = unquantized(tmp_path, "qwen3_moe")
    model = load(folder, scheme="W4A16", skip="o_proj", attn_implementation="eager", use_cache=False)
    assert type(model.model.layers[0].self_attn.o_proj) is torch.nn.Linear
    assert (model.config._attn_implementation, model.config.use_cache) == ("eager", False)
    model, twin = load(folder, scheme="W4A16"), rounded(folder)
    assert model.get_memory_footprint() < 0.25 * twin.get_memory_footprint()
    assert torch.equal(model.generate(IDS, max_new_tokens=3), twin.generate(IDS, max_new_tokens=3))
    with torch.no_grad():
        ours, theirs = (own(IDS, output_router_logits=True).router_logits[0] for own in (model, twin))
        assert error(ours, theirs) < 5e-3
    assert torch.equal(logits(torch.compile(copy.deepcopy(model), backend="eager", fullgraph=True)), logits(model))
    assert error(logits(load(folder, scheme="W4A16", dtype=torch.float32)), logits(twin)) < 5e-3


def test_a_reload_takes_everything_or_nothing(tmp_path):
    first, second = (unquantized(tmp_path / str(seed), "qwen3_moe", seed) for seed in (0, 1))
    model, fresh = load(first, scheme="W4A16"), load(second, scheme="W4A16")
    before, addresses = check.snapshot(model), [own.data_ptr() for own in model.parameters()]
    model.save_pretrained(tmp_path / "saved")
    wider = unquantized(tmp_path / "wider", "qwen3_moe", 1, moe_intermediate_size=128)
    for source, message in [
        (wider, "mlp.experts: "),
        (unquantized(tmp_path / "vocab", "qwen3_moe", vocab_size=40), "40"),
    ]:
        with pytest.raises(bittile.Error, match=message):
            bittile.reload(model, source)
    assert check.compare(before, model)
    for source, expected in [(second, fresh), (tmp_path / "saved", before)]:
        check.scramble(model)
        bittile.reload(model, source)
        assert check.compare(expected, model)
    assert [own.data_ptr() for own in model.parameters()] == addresses


def lora(model, targets="all-linear"):
    torch.manual_seed(5)
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False))


def test_an_adapter_loads_and_outlasts_a_reload(tmp_path):
    folder = unquantized(tmp_path / "float")
    twin, plain = lora(rounded(folder)), logits(rounded(folder))
    twin.save_pretrained(tmp_path / "adapter")
    assert error(plain, logits(twin)) > 0.1
    inside = load(folder, scheme="W4A16")
    inside.load_adapter(tmp_path / "adapter")
    wrapped = peft.PeftModel.from_pretrained(
        load(unquantized(tmp_path / "old", seed=1), scheme="W4A16"), tmp_path / "adapter"
    )
    bittile.reload(wrapped, folder)
    for model in (inside, wrapped):
        assert error(logits(model), logits(twin)) < 5e-3
    with pytest.raises(bittile.Error, match="q_proj.weight` is packed"):
        wrapped.merge_and_unload()


@pytest.mark.parametrize(("family", "targets"), [("llama", "all-linear"), ("gpt_oss", ["q_proj", "v_proj"])])
def test_an_adapter_trains_as_on_the_dequantized_weights(family, targets, tmp_path):
    folder = unquantized(tmp_path, family)
    model, twin = lora(load(folder, scheme="W4A16"), targets), lora(rounded(folder), targets)
    twin.load_state_dict({name: own for name, own in model.state_dict().items() if "lora" in name}, strict=False)
    losses = []
    for _ in range(2):
        steps = []
        for own in (model, twin):
            trained = [parameter for parameter in own.train().parameters() if parameter.requires_grad]
            losses.append(own(IDS, labels=IDS).loss)
            steps.append(torch.autograd.grad(losses[-1], trained))
            for parameter, gradient in zip(trained, steps[-1], strict=True):
                parameter.data -= 0.02 * gradient
        assert max(map(error, *steps)) < 0.02
    assert losses[2] < losses[0]


def test_an_adapter_that_needs_the_values_of_weights_is_refused(tmp_path):
    folder = unquantized(tmp_path, "qwen3_moe")
    for options in ({"target_modules": ["q_proj", "down_proj"]}, {"target_modules": ["q_proj"], "use_dora": True}):
        with pytest.raises((bittile.Error, AttributeError), match="proj(.weight)?` is packed"):
            peft.get_peft_model(load(folder, scheme="W4A16"), peft.LoraConfig(**options))


def test_a_hub_id_is_fetched_with_the_hubs_options(tmp_path):
    revision, entry = "0" * 40, tmp_path / "models--someone--tiny"
    shutil.copytree(SAMPLE, entry / "snapshots" / revision)
    model = load("someone/tiny", cache_dir=tmp_path, revision=revision, local_files_only=True)
    assert model.name_or_path == "someone/tiny"
    assert check.compare(model, load(SAMPLE))
    with pytest.raises(huggingface_hub.errors.LocalEntryNotFoundError):
        load("someone/else", cache_dir=tmp_path, local_files_only=True)


def test_the_frozen_sample_of_version_1_loads():
    """It was saved on sim:h100, with the logits that it gave there. Never write it again."""
    assert error(logits(load(SAMPLE)), torch.tensor(json.loads((SAMPLE / "logits.json").read_text()))) < 2e-3


def test_what_cannot_be_done_is_refused(tmp_path):
    folder, later = unquantized(tmp_path / "float"), shutil.copytree(SAMPLE, tmp_path / "later")
    config = json.loads((later / "config.json").read_text())
    (later / "config.json").write_text(json.dumps(config).replace('"version": 1', '"version": 2'))
    for source, options, message in [
        (folder, {}, "is not quantized"),
        (folder, {"scheme": "w=e4m3:tensor,a=e4m3:tensor:static"}, "q_proj: .* calibration"),
        (folder, {"scheme": "W4A16", "device_map": {"model": "cpu", "lm_head": "disk"}}, "runs on one device"),
        (folder, {"scheme": "W4A16", "skip": "layers"}, "no layer that bittile can quantize"),
        (SAMPLE, {"scheme": "W4A16"}, "quantized already"),
        (later, {}, "has version 2"),
        (tmp_path / "absent", {}, "neither a folder nor a hub id"),
    ]:
        with pytest.raises(bittile.Error, match=message):
            load(source, **options)
    with pytest.raises(bittile.Error, match="load it with bittile.from_pretrained"):
        AutoModelForCausalLM.from_pretrained(SAMPLE)
    # As in a process that has not imported bittile, where transformers passes an unknown method over.
    config["quantization_config"]["quant_method"] = "unknown"
    (later / "config.json").write_text(json.dumps(config))
    with pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):
        AutoModelForCausalLM.from_pretrained(later)
