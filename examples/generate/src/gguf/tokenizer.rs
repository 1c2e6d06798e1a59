//! The tokenizer in a GGUF header. It has the vocabulary, but only a name for the rule that cuts text into words.

use std::collections::HashMap;

use anyhow::{Context, Error, Result, bail, ensure};
use bittile::formats::Checkpoint;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokenizers::{AddedToken, Tokenizer};

use super::required;

// The values of `tokenizer.ggml.token_type`.
const UNKNOWN: i32 = 2;
const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;

/// Tokens that end an answer. A header has room for one end of text, and models have several.
const ENDS: [&str; 5] = ["<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>"];

const GPT2_WORDS: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";

/// Llama 3's and Qwen's words, whose numbers have up to `digits` digits.
fn words(digits: u32) -> String {
    let letters = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+";
    format!(r"{letters}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+")
}

/// The tokens of a file.
pub(crate) struct Vocabulary<'a> {
    file: &'a Checkpoint,
    tokens: Vec<String>,
}

impl<'a> Vocabulary<'a> {
    pub fn read(file: &'a Checkpoint) -> Result<Self> {
        Ok(Self { file, tokens: required(file, "tokenizer.ggml.tokens")? })
    }

    fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        Ok(self.file.gguf_value(&format!("tokenizer.ggml.{key}"))?)
    }

    /// The token that has a `role`, such as `bos`.
    pub fn token(&self, role: &str) -> Result<Option<&String>> {
        Ok(self.get(&format!("{role}_token_id"))?.and_then(|id: usize| self.tokens.get(id)))
    }

    pub fn ends(&self) -> Result<Vec<u64>> {
        let stated = [self.token("eos")?, self.token("eot")?, self.token("eom")?];
        let is_end = |token: &String| stated.contains(&Some(token)) || ENDS.contains(&token.as_str());
        Ok((0..).zip(&self.tokens).filter(|(_, token)| is_end(token)).map(|(id, _)| id).collect())
    }

    pub fn tokenizer(&self) -> Result<Tokenizer> {
        let ids: HashMap<&str, usize> = self.tokens.iter().map(String::as_str).zip(0..).collect();
        let (mut parts, usually_begins) = match required::<String>(self.file, "tokenizer.ggml.model")?.as_str() {
            "gpt2" => self.byte_level()?,
            "llama" => (self.sentence_piece(&ids)?, true),
            other => bail!("tokenizer.ggml.model is {other:?}, and only gpt2 and llama are built here"),
        };
        parts["model"]["vocab"] = json!(ids);
        if self.get("add_bos_token")?.unwrap_or(usually_begins) {
            let first = self.token("bos")?.context("tokenizer.ggml.bos_token_id names no token")?;
            let text = json!({"Sequence": {"id": "A", "type_id": 0}});
            parts["post_processor"] = json!({
                "type": "TemplateProcessing",
                "single": [{"SpecialToken": {"id": first, "type_id": 0}}, text],
                "pair": [text],
                "special_tokens": {first: {"id": first, "ids": [ids[first.as_str()]], "tokens": [first]}},
            });
        }
        let mut tokenizer: Tokenizer = parts.to_string().parse().map_err(Error::msg)?;
        let kinds: Vec<i32> = self.get("token_type")?.unwrap_or_default();
        let whole = self.tokens.iter().zip(kinds).filter(|(_, kind)| [UNKNOWN, CONTROL, USER_DEFINED].contains(kind));
        let added = whole.map(|(token, kind)| AddedToken::from(token, kind != USER_DEFINED).normalized(false));
        tokenizer.add_tokens(added).map_err(Error::msg)?;
        Ok(tokenizer)
    }

    /// Also says whether such a tokenizer starts a text with a token of its own.
    fn byte_level(&self) -> Result<(Value, bool)> {
        let (rules, is_llama) = match required::<String>(self.file, "tokenizer.ggml.pre")?.as_str() {
            "llama-bpe" | "llama3" | "llama-v3" | "falcon3" => (vec![words(3)], true),
            "qwen2" | "deepseek-r1-qwen" => (vec![words(1)], false),
            "smollm" => (vec![r"\p{N}".into(), GPT2_WORDS.into()], false),
            "gpt-2" => (vec![GPT2_WORDS.into()], false),
            other => bail!("tokenizer.ggml.pre is {other:?}, which is not built here"),
        };
        let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
        let split =
            |rule| json!({"type": "Split", "pattern": {"Regex": rule}, "behavior": "Isolated", "invert": false});
        let steps: Vec<Value> = rules.iter().map(split).chain([bytes.clone()]).collect();
        let merges: Vec<String> = required(self.file, "tokenizer.ggml.merges")?;
        let parts = json!({
            "model": {"type": "BPE", "merges": merges, "ignore_merges": is_llama},
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
            "decoder": bytes,
        });
        Ok((parts, is_llama))
    }

    /// SentencePiece lists no merges: it joins the neighbours that make the token with the best score.
    fn sentence_piece(&self, ids: &HashMap<&str, usize>) -> Result<Value> {
        let scores: Vec<f64> = required(self.file, "tokenizer.ggml.scores")?;
        ensure!(scores.len() == self.tokens.len(), "tokenizer.ggml.scores does not have one for each token");
        let mut ranked: Vec<_> = self.tokens.iter().zip(scores).collect();
        ranked.sort_by(|one, other| other.1.total_cmp(&one.1));
        let cuts = ranked.iter().flat_map(|(token, _)| token.char_indices().skip(1).map(|(at, _)| token.split_at(at)));
        let merges: Vec<_> = cuts.filter(|(left, right)| ids.contains_key(left) && ids.contains_key(right)).collect();

        let replace = |from: &str, to: &str| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
        let mut encode = vec![replace(" ", "▁")];
        let mut decode = vec![replace("▁", " "), json!({"type": "ByteFallback"}), json!({"type": "Fuse"})];
        if self.get("add_space_prefix")?.unwrap_or(true) {
            encode.push(json!({"type": "Prepend", "prepend": "▁"}));
            decode.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
        }
        Ok(json!({
            "model": {"type": "BPE", "merges": merges, "byte_fallback": true, "unk_token": self.token("unknown")?},
            "normalizer": {"type": "Sequence", "normalizers": encode},
            "decoder": {"type": "Sequence", "decoders": decode},
        }))
    }
}
