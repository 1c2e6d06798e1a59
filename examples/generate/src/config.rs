//! The parts of `config.json` that shape the model. What would change its answers and is not built here is refused.

use std::f64::consts::TAU;
use std::num::NonZeroUsize;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

use crate::files::read_json;
use crate::{Weights, gguf};

const MODEL_TYPES: [&str; 4] = ["llama", "mistral", "qwen2", "qwen3"];

#[derive(Deserialize)]
pub(crate) struct Config {
    pub model_type: String,
    pub num_hidden_layers: usize,
    pub max_position_embeddings: usize,
    pub rms_norm_eps: f64,
    #[serde(default)]
    pub tie_word_embeddings: bool,
    hidden_size: NonZeroUsize,
    num_attention_heads: NonZeroUsize,
    head_dim: Option<NonZeroUsize>,
    hidden_act: Option<String>,
    sliding_window: Option<NonZeroUsize>,
    #[serde(default)]
    use_sliding_window: bool,
    rope_theta: Option<f64>,
    rope_scaling: Option<Rope>,
    rope_parameters: Option<Rope>,
    /// Whether the values of a head that turn together are neighbours, and not half a head apart.
    #[serde(skip)]
    pub turns_neighbours: bool,
    /// What divides each pair's frequency, which is how GGUF stores Llama 3's scaling.
    #[serde(skip)]
    divisors: Option<Vec<f64>>,
}

#[derive(Clone, Default, Deserialize)]
struct Rope {
    rope_type: Option<String>,
    r#type: Option<String>,
    rope_theta: Option<f64>,
    factor: Option<f64>,
    low_freq_factor: Option<f64>,
    high_freq_factor: Option<f64>,
    original_max_position_embeddings: Option<f64>,
}

impl Config {
    pub fn read(weights: &Weights) -> Result<Self> {
        let Some(file) = weights.gguf() else {
            return Self::parse(read_json(&weights.folder().join("config.json"))?, "config.json");
        };
        let config = Self::parse(gguf::config(file)?, "the GGUF header")?;
        let divisors = weights.has("rope_freqs").then(|| file.tensor("rope_freqs.weight")).transpose()?;
        let divisors = divisors.map(|tensor| tensor.to_f64());
        let pairs = config.head_size() / 2;
        ensure!(divisors.as_ref().is_none_or(|all| all.len() == pairs), "rope_freqs does not have {pairs} values");
        Ok(Self { turns_neighbours: config.model_type == "llama", divisors, ..config })
    }

    fn parse(json: serde_json::Value, source: &str) -> Result<Self> {
        let kind = &json["model_type"];
        ensure!(MODEL_TYPES.iter().any(|known| kind == known), "model_type is {kind}, not one of {MODEL_TYPES:?}");
        let config: Self = serde_json::from_value(json).with_context(|| format!("cannot read {source}"))?;
        if let Some(other) = config.hidden_act.as_ref().filter(|name| *name != "silu") {
            bail!("hidden_act is {other}, and only silu is built here");
        }
        ensure!(!config.use_sliding_window, "use_sliding_window is set, and windows in only some layers are not built");
        ensure!((2..=1024).contains(&config.head_size()), "heads of {} values are not built", config.head_size());
        Ok(config)
    }

    pub fn head_size(&self) -> usize {
        self.head_dim.map_or(self.hidden_size.get() / self.num_attention_heads, NonZeroUsize::get)
    }

    /// How many positions a token attends to, its own included.
    pub fn window(&self) -> usize {
        self.sliding_window.filter(|_| self.model_type == "mistral").map_or(usize::MAX, NonZeroUsize::get)
    }

    /// The angle per position by which each pair of a head turns.
    pub fn frequencies(&self) -> Result<Vec<f64>> {
        let rope = self.rope_scaling.as_ref().or(self.rope_parameters.as_ref()).cloned().unwrap_or_default();
        let (theta, size) = (rope.rope_theta.or(self.rope_theta).unwrap_or(1e4), self.head_size());
        let divisor = |pair: usize| self.divisors.as_ref().map_or(1.0, |all| all[pair]);
        let plain = (0..size / 2).map(|pair| theta.powf(-2.0 * pair as f64 / size as f64) / divisor(pair));
        let kind = rope.rope_type.or(rope.r#type).unwrap_or("default".into());
        let bands = (rope.low_freq_factor, rope.high_freq_factor, rope.original_max_position_embeddings);
        Ok(match (kind.as_str(), rope.factor, bands) {
            ("default", ..) => plain.collect(),
            ("linear", Some(factor), _) => plain.map(|frequency| frequency / factor).collect(),
            ("llama3", Some(factor), (Some(low), Some(high), Some(trained))) => {
                // Pairs that turned often in training keep their speed, and those that hardly did are slowed in full.
                let kept = |frequency: f64| ((trained * frequency / TAU - low) / (high - low)).clamp(0.0, 1.0);
                plain.map(|frequency| frequency * (kept(frequency) + (1.0 - kept(frequency)) / factor)).collect()
            }
            _ => bail!("the rope type {kind} is not linear or llama3, or lacks a parameter"),
        })
    }
}
