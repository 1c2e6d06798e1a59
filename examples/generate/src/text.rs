//! Between text and tokens: the tokenizer, the chat template, and the tokens that end an answer.

use std::path::Path;

use anyhow::{Context, Error, Result};
use minijinja::{Environment, context};
use serde_json::{Value, json};
use tokenizers::Tokenizer;

use crate::Weights;
use crate::files::read_optional_json;
use crate::gguf::Vocabulary;

/// A model's view of text.
pub struct Text {
    tokenizer: Tokenizer,
    /// `tokenizer_config.json`.
    settings: Value,
    template: Option<String>,
    ends: Vec<u64>,
}

impl Text {
    /// Reads what goes with `weights`: the header of a GGUF file, or else the files of their folder.
    pub fn of(weights: &Weights) -> Result<Self> {
        let Some(file) = weights.gguf() else { return Self::read(weights.folder()) };
        let vocabulary = Vocabulary::read(file)?;
        Ok(Self {
            tokenizer: vocabulary.tokenizer().context("cannot build the tokenizer")?,
            settings: json!({"bos_token": vocabulary.token("bos")?, "eos_token": vocabulary.token("eos")?}),
            template: file.gguf_value("tokenizer.chat_template")?,
            ends: vocabulary.ends()?,
        })
    }

    /// Reads the files of a model's folder.
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join("tokenizer.json");
        let mut tokenizer = Tokenizer::from_file(&path)
            .map_err(Error::msg)
            .with_context(|| format!("cannot read {}", path.display()))?;
        // A tokenizer saved after calibration keeps that run's limits.
        tokenizer.with_padding(None).with_truncation(None).map_err(Error::msg)?;

        let settings: Value = read_optional_json(&folder.join("tokenizer_config.json"))?;
        let (own_file, listed) = (folder.join("chat_template.jinja"), &settings["chat_template"]);
        let named = listed.as_array().and_then(|all| all.iter().find(|one| one["name"] == "default"));
        let template = match own_file.exists() {
            true => Some(std::fs::read_to_string(&own_file).context("cannot read chat_template.jinja")?),
            false => named.map_or(listed, |named| &named["template"]).as_str().map(str::to_owned),
        };

        let mut ends = Vec::new();
        for file in ["config.json", "generation_config.json"] {
            let ids = &read_optional_json::<Value>(&folder.join(file))?["eos_token_id"];
            ends.extend(ids.as_array().into_iter().flatten().chain([ids]).filter_map(Value::as_u64));
        }
        Ok(Self { tokenizer, settings, template, ends })
    }

    /// The tokens of `prompt`: as a user's turn if the model has a chat template, unless it is `raw`.
    pub fn encode(&self, prompt: &str, raw: bool) -> Result<Vec<u32>> {
        let chat = self.template.as_deref().filter(|_| !raw).map(|template| self.chat(template, prompt)).transpose();
        let chat = chat.context("the chat template failed; --raw does without it")?;
        // A template writes the special tokens itself.
        let encoded = self.tokenizer.encode(chat.as_deref().unwrap_or(prompt), chat.is_none());
        Ok(encoded.map_err(Error::msg)?.get_ids().to_vec())
    }

    fn chat(&self, template: &str, prompt: &str) -> Result<String, minijinja::Error> {
        let mut jinja = Environment::new();
        jinja.set_trim_blocks(true);
        jinja.set_lstrip_blocks(true);
        jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        let [bos_token, eos_token] = ["bos_token", "eos_token"]
            .map(|name| self.settings[name].as_str().or(self.settings[name]["content"].as_str()).unwrap_or_default());
        let messages = [context! { role => "user", content => prompt }];
        jinja.render_str(template, context! { messages, bos_token, eos_token, add_generation_prompt => true })
    }

    /// Whether `token` ends an answer.
    pub fn is_end(&self, token: u32) -> bool {
        self.ends.contains(&token.into())
    }

    /// Takes one token after another, and gives the text that each completes.
    pub fn decoder(&self) -> impl FnMut(u32) -> Result<String> {
        let mut stream = self.tokenizer.decode_stream(true);
        move |token| Ok(stream.step(token).map_err(Error::msg)?.unwrap_or_default())
    }
}
