"""Writes the random models of tests/data/models, each with the f32 logits that transformers gives.

python examples/generate/tests/tiny_models.py tests/data/models
"""

import sys
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

SIZES = {
    "vocab_size": 24,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32,
    "eos_token_id": 2,
}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 28}
MODELS: dict[str, dict[str, Any]] = {
    "llama": {"rope_parameters": {"rope_type": "llama3", "rope_theta": 50.0, **LLAMA3}, "tie_word_embeddings": True},
    "mistral": {"sliding_window": 5},
    "qwen2": {"rope_parameters": {"rope_type": "linear", "rope_theta": 50.0, "factor": 2.0}},
    "qwen3": {"head_dim": 16},
}


def write(kind: str, folder: Path) -> None:
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SIZES, **MODELS[kind]))
    for name, values in model.named_parameters():
        # Large enough that every part of the model shows in its logits.
        values.normal_(1.0 if "norm" in name else 0.0, 0.2)
        values.copy_(values.to(torch.float8_e4m3fn))
    model.to(torch.bfloat16).save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    ids = torch.randint(SIZES["vocab_size"], (1, 12))
    logits = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(ids).logits
    save_file({"input_ids": ids[0].int(), "logits": logits[0]}, folder.with_suffix(".safetensors"))


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for kind in MODELS:
        write(kind, Path(sys.argv[1]) / kind)
