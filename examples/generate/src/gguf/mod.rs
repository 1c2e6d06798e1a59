//! A GGUF file in the terms of transformers: the names of its tensors, its config and its tokenizer.

mod tokenizer;

use anyhow::{Context, Result, ensure};
use bittile::formats::Checkpoint;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
pub(crate) use tokenizer::Vocabulary;

/// Mistral's files say `llama`.
const ARCHITECTURES: [&str; 3] = ["llama", "qwen2", "qwen3"];

/// Parts of a module's name, in transformers and in GGUF.
const NAMES: [(&str, &str); 15] = [
    ("model.embed_tokens", "token_embd"),
    ("model.norm", "output_norm"),
    ("lm_head", "output"),
    ("model.layers", "blk"),
    ("input_layernorm", "attn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
];

/// Settings that are not built here, each with the value at which it does nothing.
const NOT_BUILT: [(&str, f64); 4] =
    [("expert_count", 0.0), ("attention.scale", 0.0), ("rope.scaling.attn_factor", 1.0), ("rope.scaling.alpha", 0.0)];

pub(crate) fn name(module: &str) -> String {
    NAMES.iter().fold(module.to_owned(), |name, (theirs, own)| name.replace(theirs, own))
}

fn required<T: DeserializeOwned>(file: &Checkpoint, key: &str) -> Result<T> {
    file.gguf_value(key)?.with_context(|| format!("the GGUF key {key} is missing"))
}

/// What the model's `config.json` would hold.
pub(crate) fn config(file: &Checkpoint) -> Result<Value> {
    let kind: String = required(file, "general.architecture")?;
    ensure!(ARCHITECTURES.contains(&kind.as_str()), "general.architecture is {kind:?}, not one of {ARCHITECTURES:?}");
    let number = |key: &str| file.gguf_value::<f64>(&format!("{kind}.{key}"));
    let count = |key: &str| required::<usize>(file, &format!("{kind}.{key}"));
    for (key, idle) in NOT_BUILT {
        ensure!(number(key)?.is_none_or(|value| value == idle), "{kind}.{key} is set, which is not built here");
    }
    let (width, heads) = (count("embedding_length")?, count("attention.head_count")?);
    let size = file.gguf_value(&format!("{kind}.attention.key_length"))?.unwrap_or(width / heads.max(1));
    let turned = number("rope.dimension_count")?;
    ensure!(turned.is_none_or(|turned| turned == size as f64), "{kind}.rope.dimension_count is not a whole head");

    let factor = number("rope.scaling.factor")?.or(number("rope.scale_linear")?).filter(|&factor| factor != 0.0);
    let scaling: Option<String> = file.gguf_value(&format!("{kind}.rope.scaling.type"))?;
    let rope_type = match (scaling.as_deref().unwrap_or("linear"), factor) {
        ("none", _) | ("linear", None) => "default",
        (other, _) => other,
    };
    Ok(json!({
        "model_type": kind,
        "num_hidden_layers": count("block_count")?,
        "max_position_embeddings": count("context_length")?,
        "rms_norm_eps": required::<f64>(file, &format!("{kind}.attention.layer_norm_rms_epsilon"))?,
        "tie_word_embeddings": true,
        "hidden_size": width,
        "num_attention_heads": heads,
        "head_dim": size,
        "rope_parameters": {"rope_type": rope_type, "rope_theta": number("rope.freq_base")?, "factor": factor},
    }))
}
