//! The decoder, for one sequence. Everything between the projections is candle's, in f32.

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Module, Tensor};
use candle_nn::RmsNorm;
use candle_nn::ops::softmax_last_dim;
use candle_nn::rotary_emb::{rope, rope_i};

use crate::config::Config;
use crate::weights::{Embedding, Projection, Weights, dense};

const EMBEDDING: &str = "model.embed_tokens";

/// A model, and the keys and values of the tokens that it has seen.
pub struct Model {
    config: Config,
    frequencies: Vec<f64>,
    embedding: Embedding,
    blocks: Vec<Block>,
    norm: RmsNorm,
    head: Projection,
    seen: usize,
}

struct Block {
    attention_norm: RmsNorm,
    query_key_value: [Projection; 3],
    /// Qwen3 normalises each head of the queries and the keys.
    head_norms: Option<[RmsNorm; 2]>,
    output: Projection,
    mlp_norm: RmsNorm,
    gate_up_down: [Projection; 3],
    past: Option<[Tensor; 2]>,
}

/// What attention needs to know of where the new tokens stand.
struct Positions {
    cos: Tensor,
    sin: Tensor,
    mask: Tensor,
    turns_neighbours: bool,
}

impl Model {
    /// Loads every layer.
    pub fn load(weights: &Weights) -> Result<Self> {
        let config = Config::read(weights)?;
        let frequencies = config.frequencies()?;
        let norm =
            |name: &str| anyhow::Ok(RmsNorm::new(weights.plain(name)?.to_dtype(DType::F32)?, config.rms_norm_eps));
        let block = |index: usize| {
            let norm = |name: &str| norm(&format!("model.layers.{index}.{name}"));
            let linear = |name: &str| weights.projection(&format!("model.layers.{index}.{name}_proj"));
            let head_norms = || anyhow::Ok([norm("self_attn.q_norm")?, norm("self_attn.k_norm")?]);
            Ok(Block {
                attention_norm: norm("input_layernorm")?,
                query_key_value: [linear("self_attn.q")?, linear("self_attn.k")?, linear("self_attn.v")?],
                head_norms: (config.model_type == "qwen3").then(head_norms).transpose()?,
                output: linear("self_attn.o")?,
                mlp_norm: norm("post_attention_layernorm")?,
                gate_up_down: [linear("mlp.gate")?, linear("mlp.up")?, linear("mlp.down")?],
                past: None,
            })
        };
        let embedding = weights.embedding(EMBEDDING)?;
        let tied = config.tie_word_embeddings && !weights.has("lm_head");
        Ok(Self {
            blocks: (0..config.num_hidden_layers).map(block).collect::<Result<_>>()?,
            norm: norm("model.norm")?,
            head: match &embedding {
                Embedding::Plain(table) if tied => dense(table, None)?,
                _ => weights.projection(if tied { EMBEDDING } else { "lm_head" })?,
            },
            embedding,
            frequencies,
            config,
            seen: 0,
        })
    }

    /// How many more tokens the model's context holds.
    pub fn room(&self) -> usize {
        self.config.max_position_embeddings - self.seen
    }

    /// Appends `tokens` to the sequence, and gives a row of logits for each.
    pub fn logits(&mut self, tokens: &[u32]) -> Result<Tensor> {
        let hidden = self.advance(tokens)?;
        Ok(self.head.forward(&hidden)?)
    }

    /// Appends `tokens` to the sequence, and gives the likeliest next one.
    pub fn next_token(&mut self, tokens: &[u32]) -> Result<u32> {
        let last = self.advance(tokens)?.narrow(0, tokens.len() - 1, 1)?;
        let logits = self.head.forward(&last)?.squeeze(0)?;
        let finite = logits.sum_all()?.to_scalar::<f32>()?.is_finite();
        ensure!(finite, "the logits are not finite; if the model outgrows f16, pass --dtype bf16");
        Ok(logits.argmax(0)?.to_scalar()?)
    }

    fn advance(&mut self, tokens: &[u32]) -> Result<Tensor> {
        let (count, room, known) = (tokens.len(), self.room(), self.embedding.tokens()?);
        ensure!(count > 0, "the prompt has no tokens");
        ensure!(count <= room, "{count} tokens do not fit the model's context, which has room for {room}");
        ensure!(tokens.iter().all(|&token| (token as usize) < known), "a token is not among the model's {known}");
        let (positions, size) = (self.positions(count)?, self.config.head_size());
        let mut hidden = self.embedding.look_up(tokens)?;
        for (index, block) in self.blocks.iter_mut().enumerate() {
            hidden = block.forward(&hidden, &positions, size).with_context(|| format!("model.layers.{index}"))?;
        }
        self.seen += count;
        Ok(self.norm.forward(&hidden)?)
    }

    fn positions(&self, count: usize) -> candle_core::Result<Positions> {
        let (device, total, window) = (self.embedding.device(), self.seen + count, self.config.window());
        let table = |wave: fn(f64) -> f64| {
            let row = |at: usize| self.frequencies.iter().map(move |frequency| wave(at as f64 * frequency) as f32);
            Tensor::from_iter((self.seen..total).flat_map(row), device)?.reshape((count, ()))
        };
        let row = |at: usize| (0..total).map(move |to| if to <= at && at - to < window { 0.0 } else { f32::MIN });
        let mask = Tensor::from_iter((self.seen..total).flat_map(row), device)?.reshape((count, total))?;
        Ok(Positions {
            cos: table(f64::cos)?,
            sin: table(f64::sin)?,
            mask,
            turns_neighbours: self.config.turns_neighbours,
        })
    }
}

impl Block {
    fn forward(&mut self, x: &Tensor, positions: &Positions, head_size: usize) -> candle_core::Result<Tensor> {
        let x = (x + self.attend(&self.attention_norm.forward(x)?, positions, head_size)?)?;
        let ([gate, up, down], normed) = (&self.gate_up_down, self.mlp_norm.forward(&x)?);
        x + down.forward(&(gate.forward(&normed)?.silu()? * up.forward(&normed)?)?)?
    }

    fn attend(&mut self, x: &Tensor, positions: &Positions, size: usize) -> candle_core::Result<Tensor> {
        let count = x.dim(0)?;
        let heads =
            |linear: &Projection| linear.forward(x)?.reshape((1, count, (), size))?.transpose(1, 2)?.contiguous();
        let [query, key, value] = self.query_key_value.each_ref().map(heads);
        let (mut query, mut key, mut value) = (query?, key?, value?);
        if let Some([for_query, for_key]) = &self.head_norms {
            (query, key) = (for_query.forward(&query)?, for_key.forward(&key)?);
        }
        let rotate = if positions.turns_neighbours { rope_i } else { rope };
        let turn = |heads: &Tensor| rotate(heads, &positions.cos, &positions.sin);
        (query, key) = (turn(&query)?, turn(&key)?);
        if let Some([keys, values]) = &self.past {
            (key, value) = (Tensor::cat(&[keys, &key], 2)?, Tensor::cat(&[values, &value], 2)?);
        }

        // The query heads that share a key head become more rows of one product.
        let (_, groups, total, _) = key.dims4()?;
        let scores = (query.reshape((1, groups, (), size))?.matmul(&key.t()?)? / (size as f64).sqrt())?;
        let scores = scores.reshape(((), count, total))?.broadcast_add(&positions.mask)?;
        let mixed = softmax_last_dim(&scores)?.reshape((1, groups, (), total))?.matmul(&value)?;
        self.past = Some([key, value]);
        self.output.forward(&mixed.reshape(((), count, size))?.transpose(0, 1)?.reshape((count, ()))?)
    }
}
