//! MoE blocks, put together as their description says. The arithmetic is not in a checkpoint, so a family that has no
//! description is refused, never guessed, and so is a tensor that the description has no use for.

mod description;
mod experts;
mod unread;

pub use description::MoeDescription;
use description::{Rule, Settings};
use experts::Parts;
pub(super) use unread::{Unread, of_layer};

use super::Checkpoint;
use super::layers::is_empty;
use crate::error::ensure;
use crate::tensor_file::some_of;
use crate::{Error, Latent, MoeBlock, Norm, Parameter, Result, Router};

/// The table by which the first layers of DeepSeek-V4 look up a token's experts, below the router and in GGUF.
const HASH_TABLE: &str = "tid2eid";
const GGUF_HASH_TABLE: &str = "ffn_gate_tid2eid.weight";

impl Checkpoint {
    /// The blocks that have quantized experts, such as `model.layers.3.mlp`, in the model's order.
    pub fn moe_names(&self) -> Vec<String> {
        self.layers.blocks.iter().cloned().collect()
    }

    /// One MoE block, with its router and all its experts, quantized or not. Their codes stay in the mapped files.
    pub fn moe(&self, name: &str) -> Result<MoeBlock> {
        self.read_moe(name, None, true)
    }

    /// As [`Checkpoint::moe`], without the shared expert, for a caller that adds that expert's output itself.
    pub fn routed_moe(&self, name: &str) -> Result<MoeBlock> {
        self.read_moe(name, None, false)
    }

    /// As [`Checkpoint::moe`], for a block that computes as `description` says.
    pub fn moe_as(&self, name: &str, description: &MoeDescription) -> Result<MoeBlock> {
        self.read_moe(name, Some(description), true)
    }

    /// Whether `name` has routed experts, even if none is quantized.
    #[doc(hidden)]
    pub fn has_moe(&self, name: &str) -> bool {
        let has = |module| self.store.has_module(&format!("{name}.{module}"));
        self.layers.blocks.contains(name)
            || has("experts")
            || has("ffn_down_exps")
            || has("input_linear") && has("router")
    }

    #[doc(hidden)]
    pub fn read_moe(&self, name: &str, description: Option<&MoeDescription>, with_shared: bool) -> Result<MoeBlock> {
        if !self.has_moe(name) {
            let blocks = some_of(&self.moe_names());
            let error = Error::NotFound(format!("there is no quantized MoE block {name:?}; {blocks}"));
            return Err(error.in_file(&self.folder));
        }
        let config = self.gguf.as_ref().map_or(self.folder.join("config.json"), |header| header.path.clone());
        let in_config = |error: Error| match error {
            Error::InFile { .. } => error,
            _ => error.in_layer(name).in_file(&config),
        };
        let read = || {
            let own = self.gguf.as_ref().map(|header| header.describe(&self.store, name, description)).transpose()?;
            let settings = Settings::of(self.models.of(name), name, own.as_ref().or(description))?;
            self.expect_known_layouts(name)?;
            Parts { checkpoint: self, block: name, settings: &settings, used: Default::default() }.block(with_shared)
        };
        read().map_err(in_config)
    }

    /// Gives the error of a stack that was not taken apart into experts, which would else just seem to be missing.
    fn expect_known_layouts(&self, block: &str) -> Result<()> {
        let stacks =
            ["gate_up_proj", "gate_proj", "up_proj", "down_proj"].map(|stack| format!("{block}.experts.{stack}"));
        stacks.iter().filter(|stack| self.layers.contains(stack)).try_for_each(|stack| self.layer(stack).map(drop))
    }
}

impl Parts<'_> {
    fn block(&self, with_shared: bool) -> Result<MoeBlock> {
        let (settings, activation, router) = (self.settings, self.settings.activation()?, self.router()?);
        let latent = settings.latent.as_ref().map(|names| names.each_ref().map(|name| self.layer(&self.name(name))));
        let latent = latent.map(|[to, from]| Ok::<_, Error>(Latent::new(to?, from?))).transpose()?;
        let width = latent.as_ref().map_or(router.hidden(), |latent| latent.to.weights.rows());
        let experts = (0..settings.experts).map(|index| self.routed(index, width)).collect::<Result<_>>()?;

        let mut block = MoeBlock::unchecked(router, activation, experts);
        (block.name, block.latent, block.weights_input) = (self.block.to_owned(), latent, settings.weights_input);
        block.input_norm = self.norm(&settings.input_norm)?;
        if let Some(name) = settings.shared.as_ref().filter(|_| with_shared).map(|name| self.module(name)) {
            block.plain_shared = self.plain_shared(&name)?;
            block.shared = block.plain_shared.is_none().then(|| self.shared(&name)).transpose()?;
        }
        if let Some(name) = settings.shared_gate.as_ref().filter(|_| with_shared).map(|name| self.name(name)) {
            block.shared_gate = Some(Parameter::new(format!("{name}.weight"), self.small_weight(&name)?));
        }
        self.expect_all_used(with_shared)?;
        block.validate().map(|()| block)
    }

    /// As [`name`](Self::name), for a module that holds layers.
    fn module(&self, spellings: &str) -> String {
        let is_stored = |name: &&str| self.checkpoint.store.has_module(&format!("{}.{name}", self.block));
        self.name(spellings.split('|').find(is_stored).unwrap_or(spellings))
    }

    fn norm(&self, weight: &Option<String>) -> Result<Option<Norm>> {
        weight.as_ref().map(|name| Ok(Norm::new(self.parameter(name)?, self.settings.epsilon))).transpose()
    }

    fn router(&self) -> Result<Router> {
        let (settings, store, name) = (self.settings, &self.checkpoint.store, self.name(&self.settings.router));
        if settings.score == Rule::External {
            let router = Router::external(
                settings.experts,
                self.checkpoint.models.of(self.block).require(&["hidden_size"])?,
                settings.top_k,
            )?;
            return Ok(Router { name, ..router });
        }
        let tables = [format!("{name}.{HASH_TABLE}"), format!("{}.{GGUF_HASH_TABLE}", self.block)];
        if let Some(table) = tables.iter().find(|table| store.has(table)) {
            let way_out = r#"route it yourself, with the description {"score": "external"}"#;
            return Err(Error::Unsupported(format!("hash routing by {table} ({way_out})")));
        }
        let mut router = Router::new(self.small_weight(&name)?, settings.kind()?, settings.top_k);
        let optional = |name: &Option<String>| name.as_ref().map(|name| self.parameter(name)).transpose();
        if let Some(Parameter { name, values }) = optional(&settings.choice_bias)? {
            (router.choice_bias, router.choice_bias_name) = (Some(values.to_f32()), Some(name));
        }
        let bias = format!("{name}.bias");
        if settings.router_bias || store.has(&bias) && router.choice_bias_name.as_ref() != Some(&bias) {
            router.bias = Some(self.tensor(&bias)?.to_f32());
        }
        if settings.scale_logits {
            router.logit_scale = (router.hidden() as f32).sqrt().recip();
        }
        (router.expert_scales, router.norm) = (optional(&settings.expert_scales)?, self.norm(&settings.router_norm)?);
        Ok(Router { name, scale: settings.scale, jitter: settings.jitter, ..router })
    }

    /// Refuses a tensor of the block that its arithmetic would pass over.
    fn expect_all_used(&self, with_shared: bool) -> Result<()> {
        let (settings, store, used) = (self.settings, &self.checkpoint.store, self.used.borrow());
        let is_below = |name: &str, spellings: &str| {
            let own = name.split('.').next().unwrap_or(name);
            spellings.split('|').filter_map(|spelling| spelling.split('.').next()).any(|module| {
                module
                    .split_once('*')
                    .map_or(own == module, |(start, end)| own.starts_with(start) && own.ends_with(end))
            })
        };
        let shared = [&settings.shared, &settings.shared_gate].into_iter().flatten().filter(|_| !with_shared);
        let routing = [&settings.choice_bias, &settings.expert_scales, &settings.router_norm].into_iter().flatten();
        let routing = routing.chain([&settings.router]).filter(|_| settings.score == Rule::External);
        let left_to_caller: Vec<&String> = shared.chain(routing).collect();
        let prefix = format!("{}.", self.block);
        for name in store.names(&prefix).filter(|name| !used.contains(*name) && !is_empty(store, name)) {
            let member = &name[prefix.len()..];
            // GGUF shortens "experts" to `exp`.
            let is_outside = settings.whole_layer && !member.contains("exp") && !is_below(member, &settings.router);
            let is_known = is_outside || left_to_caller.iter().any(|module| is_below(member, module));
            ensure!(is_known, "{name} has no part in the block that the config describes");
        }
        Ok(())
    }
}
