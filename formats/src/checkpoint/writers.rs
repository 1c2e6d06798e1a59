//! The config keys of tools that write more than one format.

use indexmap::IndexMap;

use super::json::Object;
use super::keys::Keys;
use crate::{Error, InputGranularity, InputScheme, Result};

/// GPTQModel, AutoGPTQ and transformers' own settings, in GPTQ and AWQ configs.
pub(super) const GPTQ_MODEL: Keys = Keys {
    read: &["bits", "w_bit", "group_size", "q_group_size", "checkpoint_format", "format"],
    harmless: &[
        "act_group_aware",
        "backend",
        "batch_size",
        "block_name_to_quantize",
        "cache_block_outputs",
        "damp_auto_increment",
        "damp_percent",
        "dataset",
        "desc_act",
        "disable_exllama",
        "exllama_config",
        "lm_head",
        "max_input_length",
        "meta",
        "model_file_base_name",
        "model_name_or_path",
        "model_seqlen",
        "module_name_preceding_first_block",
        "modules_in_block_to_quantize",
        "mse",
        "pack_dtype",
        "pack_impl",
        "pad_token_id",
        "static_groups",
        "sym",
        "tokenizer",
        "true_sequential",
        "use_cuda_fp16",
        "use_exllama",
    ],
    refused: &[
        ("activation", "quantizing inputs"),
        ("adapter", "a low-rank adapter"),
        ("is_marlin_format", "the Marlin layout"),
        ("rotation", "rotating weights and inputs"),
    ],
};

/// AutoRound's, in its GPTQ, AWQ and fp8 exports. [`check_auto_round`] reads them.
pub(super) const AUTO_ROUND: Keys = Keys {
    read: &["act_bits", "data_type", "extra_config"],
    harmless: &[
        "act_data_type",
        "act_dynamic",
        "act_group_size",
        "act_sym",
        "amp",
        "autoround_version",
        "batch_size",
        "bits",
        "block_name_to_quantize",
        "dataset",
        "enable_alg_ext",
        "enable_full_range",
        "enable_minmax_tuning",
        "enable_norm_bias_tuning",
        "enable_quanted_input",
        "gradient_accumulate_steps",
        "group_size",
        "iters",
        "low_gpu_mem_usage",
        "lr",
        "minmax_lr",
        "nsamples",
        "packing_format",
        "quant_block_list",
        "scale_dtype",
        "seqlen",
        "static_attention_dtype",
        "static_attention_granularity",
        "static_kv_dtype",
        "static_kv_granularity",
        "sym",
        "to_quant_block_names",
        "train_bs",
    ],
    refused: &[
        ("hadamard_config", "rotating weights and inputs"),
        ("rotation_config", "rotating weights and inputs"),
        ("rotation_configs", "rotating weights and inputs"),
        ("spinquant_config", "rotating weights and inputs"),
        ("super_bits", "quantizing scales"),
        ("super_group_size", "quantizing scales"),
    ],
};

/// AutoRound's width for what it leaves unquantized.
pub(super) const UNQUANTIZED_BITS: u32 = 16;

/// Refuses an AutoRound export whose codes are not of the kind `codes` (`int` or `fp`), whose inputs do not have
/// `input_bits`, or which quantizes some layers differently in a way that only AutoRound's own loader knows.
pub(super) fn check_auto_round(config: &Object, codes: &str, input_bits: u32) -> Result<()> {
    let is_other = |word: &String| !word.split('_').any(|part| part.starts_with(codes));
    if let Some(word) = config.word(&["data_type"])?.filter(is_other) {
        return Err(Error::Unsupported(format!("the data_type {word:?}")));
    }
    if let Some(bits) = config.get::<u32>("act_bits")?.filter(|&bits| bits.min(UNQUANTIZED_BITS) != input_bits) {
        return Err(Error::Unsupported(format!("inputs of {bits} bits (act_bits) in this format")));
    }
    for (layer, own) in config.get::<IndexMap<String, Object>>("extra_config")?.unwrap_or_default() {
        if own.get::<u32>("bits")?.is_some_and(|bits| bits >= UNQUANTIZED_BITS) {
            continue;
        }
        let is_refused = AUTO_ROUND.refused.iter().any(|(key, _)| own.is_set(key));
        // GPTQ's `dynamic` repeats the settings of weights, and is read.
        let matters = |key: &&str| match *key {
            "bits" | "group_size" | "sym" => !config.is_set("dynamic"),
            key => key.starts_with("act_") && input_bits < UNQUANTIZED_BITS && config.keys().any(|own| own == key),
        };
        let differs = own.keys().filter(matters).any(|key| !config.agrees_with(&own, key));
        if is_refused || differs || check_auto_round(&own, codes, input_bits).is_err() {
            return Err(Error::Unsupported(format!("giving {layer} settings of its own (extra_config)")));
        }
    }
    Ok(())
}

/// Refuses an AutoRound export that describes its fp8 inputs as something else than `input`.
pub(super) fn check_auto_round_input(config: &Object, input: InputScheme) -> Result<()> {
    let group =
        config.get::<serde_json::Value>("act_group_size")?.and_then(|size| size.as_u64()).filter(|&size| size > 0);
    let disagreements = [
        ("act_data_type", config.word(&["act_data_type"])?.is_some_and(|word| word.contains("int"))),
        ("act_dynamic", config.get("act_dynamic")? == Some(!input.dynamic)),
        ("act_sym", config.get("act_sym")? == Some(false)),
        ("act_group_size", group.is_some_and(|size| input.granularity != InputGranularity::Group(size as u32))),
    ];
    match disagreements.into_iter().find(|(_, disagrees)| *disagrees) {
        Some((key, _)) => Err(Error::Unsupported(format!("that {key} beside inputs of {input}"))),
        None => Ok(()),
    }
}
