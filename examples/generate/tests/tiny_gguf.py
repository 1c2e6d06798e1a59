"""Converts the models of tests/data/models to GGUF, and stores the f32 logits that transformers gives for those files.

python examples/generate/tests/tiny_gguf.py tests/data/models
"""

import sys
from itertools import cycle
from pathlib import Path

import gguf
import torch
from gguf import GGMLQuantizationType as Kind
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, PreTrainedModel

KINDS = [Kind.Q8_0, Kind.Q4_0, Kind.Q4_1, Kind.Q5_0, Kind.Q5_1, Kind.MXFP4]
PIECES = ["<unk>", "<s>", "</s>", "<0x0A>", "▁", "a", "b", "c", "bc", "▁a", "ab", "▁ab"]
BYTES = ["<pad>", "<s>", "</s>", "Ġ", "a", "b", "1", "2", "ab", "12", "<|im_end|>", "c"]
TEMPLATE = "{{ bos_token }}{{ messages[0].content }}{{ eos_token }}"


def add_tokenizer(writer: gguf.GGUFWriter, has_pieces: bool) -> None:
    tokens = (PIECES if has_pieces else BYTES) + list("defghijklmno")
    writer.add_tokenizer_model("llama" if has_pieces else "gpt2")
    writer.add_token_list(tokens)
    writer.add_token_types([6 if token == "<0x0A>" else 3 if token[0] == "<" else 1 for token in tokens])
    if has_pieces:
        writer.add_token_scores([-float(index) for index in range(len(tokens))])
    else:
        writer.add_tokenizer_pre("qwen2")
        writer.add_token_merges(["a b", "1 2"])
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    writer.add_chat_template(TEMPLATE)


def add_settings(writer: gguf.GGUFWriter, model: PreTrainedModel) -> None:
    config, frequencies = model.config, model.model.rotary_emb.inv_freq
    rope, pairs = config.rope_parameters, len(frequencies)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(2 * pairs)
    writer.add_value_length(2 * pairs)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "llama3":
        plain = rope["rope_theta"] ** (-torch.arange(pairs) / pairs)
        writer.add_tensor("rope_freqs.weight", (plain / frequencies).numpy())


def write(kind: str, folder: Path) -> None:
    model, path = AutoModelForCausalLM.from_pretrained(folder / kind, dtype=torch.float32), folder / f"{kind}.gguf"
    writer, kinds = gguf.GGUFWriter(path, kind), cycle(KINDS)
    add_settings(writer, model)
    add_tokenizer(writer, kind == "llama")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[kind.upper()], model.config.num_hidden_layers)
    for name, values in model.named_parameters():
        if kind == "llama" and ("q_proj" in name or "k_proj" in name):
            values = values.unflatten(0, (-1, 2, model.config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        own = Kind.F32 if values.ndim == 1 else Kind.F16 if values.shape[1] % 32 else next(kinds)
        writer.add_tensor(names.get_name(name, (".weight", ".bias")), gguf.quantize(values.numpy(), own), raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    # transformers reads the weights back. It does not read the rope's scaling, so the config stays the model's own.
    read = AutoModelForCausalLM.from_pretrained(folder, gguf_file=path.name, config=model.config, dtype=torch.float32)
    ids = load_file(folder / f"{kind}.safetensors")["input_ids"]
    save_file({"input_ids": ids, "logits": read(ids[None]).logits[0]}, f"{path}.safetensors")


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for kind in ["llama", "qwen2", "qwen3"]:
        write(kind, Path(sys.argv[1]))
