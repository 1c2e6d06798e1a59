//! Finds the layers of a block under any of their names, quantized or not, and keeps count of the tensors used.

use std::cell::RefCell;
use std::collections::HashSet;

use super::description::Settings;
use crate::checkpoint::Checkpoint;
use crate::checkpoint::layers::INERT;
use crate::error::ensure;
use crate::{DType, Error, Expert, GateUp, HostTensor, Layer, Parameter, PlainExpert, Result};

/// The names of an expert's layers: gate, up and down, or the first two as one, or up and down alone.
const GATED: [&[&str]; 4] = [
    &["gate_proj", "up_proj", "down_proj"],
    &["w1", "w3", "w2"],
    &["gate_up_proj", "down_proj"],
    &["input_linear", "output_linear"],
];
const UNGATED: [&[&str]; 2] = [&["up_proj", "down_proj"], &["w1", "w2"]];

/// One layer of `module`. In GGUF's names, such as `ffn_*_shexp`, the projection takes the place of the star.
fn member(module: &str, projection: &str) -> String {
    match module.split_once('*') {
        Some((start, end)) => format!("{start}{}{end}", projection.trim_end_matches("_proj")),
        None => format!("{module}.{projection}"),
    }
}

/// Reads the parts of one block.
pub(super) struct Parts<'a> {
    pub checkpoint: &'a Checkpoint,
    pub block: &'a str,
    pub settings: &'a Settings,
    pub used: RefCell<HashSet<String>>,
}

impl Parts<'_> {
    /// The full name of the first of `spellings` that is a tensor or a layer, or else of the first.
    pub fn name(&self, spellings: &str) -> String {
        let mut names = spellings.split('|').map(|name| format!("{}.{name}", self.block));
        let first = names.clone().next().unwrap_or_default();
        names.find(|name| self.checkpoint.store.has(name) || self.is_layer(name)).unwrap_or(first)
    }

    fn is_layer(&self, name: &str) -> bool {
        self.checkpoint.layers.contains(name) || self.checkpoint.store.has(&format!("{name}.weight"))
    }

    pub fn tensor(&self, name: &str) -> Result<HostTensor> {
        self.used.borrow_mut().insert(name.to_owned());
        self.checkpoint.tensor(name)
    }

    pub fn parameter(&self, spellings: &str) -> Result<Parameter> {
        let name = self.name(spellings);
        Ok(Parameter::new(&name, self.tensor(&name)?))
    }

    /// The weight of a router or a gate, which runs unquantized.
    pub fn small_weight(&self, name: &str) -> Result<HostTensor> {
        if !self.checkpoint.layers.contains(name) {
            return self.plain_weight(name);
        }
        let layer = self.quantized(name)?;
        layer.expect_untransformed("a router")?;
        if layer.scheme.input.is_some() {
            return Err(Error::Unsupported("a router with quantized inputs".into()));
        }
        // Its bias counts only where the caller reads it.
        self.used.borrow_mut().remove(&format!("{name}.bias"));
        layer.weights_as(DType::F32)
    }

    fn plain_weight(&self, name: &str) -> Result<HostTensor> {
        let records = INERT.iter().map(|suffix| format!("{name}.{suffix}"));
        self.used.borrow_mut().extend(records.filter(|record| self.checkpoint.store.has(record)));
        self.tensor(&format!("{name}.weight"))
    }

    fn quantized(&self, name: &str) -> Result<Layer> {
        let Checkpoint { layers, store, .. } = self.checkpoint;
        let layer = self.checkpoint.layer(name)?;
        let place = &layers.places[name];
        place.expert.iter().try_for_each(|&(_, count)| self.expect_no_more_than_described(count))?;
        self.used.borrow_mut().extend(place.members(store).map(str::to_owned));
        Ok(layer)
    }

    fn expect_no_more_than_described(&self, count: usize) -> Result<()> {
        let (block, wanted) = (self.block, self.settings.experts);
        ensure!(count <= wanted, "{block}.experts.{wanted}.* has no part in the block that the config describes");
        Ok(())
    }

    /// A layer that has tensors of its own, or is part of a quantized stack.
    pub fn layer(&self, name: &str) -> Result<Layer> {
        if self.checkpoint.layers.contains(name) || !self.is_layer(name) {
            return self.quantized(name);
        }
        let bias = Some(format!("{name}.bias")).filter(|bias| self.checkpoint.store.has(bias));
        self.plain(name, &self.plain_weight(name)?, false, bias.map(|bias| self.tensor(&bias)).transpose()?)
    }

    fn plain(&self, name: &str, weight: &HostTensor, is_transposed: bool, bias: Option<HostTensor>) -> Result<Layer> {
        let layer =
            Layer::of_plain(weight, is_transposed, self.checkpoint.dtype).map_err(|error| error.in_layer(name))?;
        Ok(Layer { name: name.to_owned(), bias: bias.map(|bias| bias.to_f32()), ..layer })
    }

    /// The tensor that holds the unquantized `projection` of all routed experts.
    fn plain_stack(&self, projection: &str) -> Option<String> {
        let (block, store) = (self.block, &self.checkpoint.store);
        let granite = match projection {
            "gate_up_proj" => "input_linear",
            "down_proj" => "output_linear",
            other => other,
        };
        let modules = [format!("experts.{projection}"), granite.to_owned(), member("ffn_*_exps", projection)];
        let names = [format!("experts.{projection}")].into_iter().chain(modules.map(|module| module + ".weight"));
        let is_stack = |name: &String| store.info(name).is_some_and(|info| info.shape.len() == 3);
        names.map(|name| format!("{block}.{name}")).find(is_stack)
    }

    /// Routed expert `index`, which takes `width` columns.
    pub fn routed(&self, index: usize, width: usize) -> Result<Expert> {
        let name = format!("{}.experts.{index}", self.block);
        let stack =
            |projection: &str| self.plain_stack(projection).filter(|_| !self.is_layer(&format!("{name}.{projection}")));
        let form =
            self.form(|projection| self.is_layer(&format!("{name}.{projection}")) || stack(projection).is_some());
        // The side that is `width` long tells N from K, unless both are. Then the other projection tells.
        let is_transposed = |at: usize| {
            let shape = &self.checkpoint.store.info(&stack(form[at])?)?.shape;
            (shape[1] != shape[2]).then(|| (shape[1] == width) != (at + 1 == form.len()))
        };
        let layer = |at: usize| {
            let layer = format!("{name}.{}", form[at]);
            let Some(stack) = stack(form[at]) else { return self.layer(&layer) };
            let order = is_transposed(at).or_else(|| (0..form.len()).find_map(is_transposed));
            let order = order.or((form.len() == 3 || !self.settings.gated).then_some(false));
            let unclear = || Error::Unsupported(format!("{stack}, whose square matrices may have N or K first,"));
            let weights = self.tensor(&stack)?;
            self.expect_no_more_than_described(weights.shape()[0])?;
            let bias = stack.strip_suffix(".weight").map_or(format!("{stack}_bias"), |module| format!("{module}.bias"));
            let bias = self.checkpoint.store.has(&bias).then(|| self.tensor(&bias)?.index(index)).transpose()?;
            let weight = weights.index(index).map_err(|error| error.in_layer(&layer))?;
            self.plain(&layer, &weight, order.ok_or_else(unclear)?, bias)
        };
        self.expert(&name, (0..form.len()).map(layer).collect::<Result<_>>()?)
    }

    pub fn shared(&self, name: &str) -> Result<Expert> {
        let form = self.form(|projection| self.is_layer(&member(name, projection)));
        self.expert(name, form.iter().map(|projection| self.layer(&member(name, projection))).collect::<Result<_>>()?)
    }

    /// The expert `name`, if it is three unquantized weights and nothing else.
    pub fn plain_shared(&self, name: &str) -> Result<Option<PlainExpert>> {
        let tensors = PlainExpert::PROJECTIONS.map(|projection| format!("{name}.{projection}.weight"));
        let has_others =
            self.checkpoint.store.names(&format!("{name}.")).any(|own| !tensors.iter().any(|one| one == own));
        if has_others || !self.settings.gated || name.contains('*') {
            return Ok(None);
        }
        let [gate, up, down] = tensors.map(|tensor| self.tensor(&tensor));
        PlainExpert::new(name, [gate?, up?, down?]).map(Some)
    }

    fn form(&self, is_stored: impl Fn(&str) -> bool) -> &'static [&'static str] {
        let forms: &[&'static [&'static str]] = if self.settings.gated { &GATED } else { &UNGATED };
        forms.iter().find(|form| is_stored(form[0])).unwrap_or(&forms[0])
    }

    fn expert(&self, name: &str, layers: Vec<Layer>) -> Result<Expert> {
        let (both, down) = (&layers[0], layers[layers.len() - 1].clone());
        if let [gate, up, _] = &layers[..] {
            return Expert::new(gate.clone(), up.clone(), down);
        }
        if !self.settings.gated {
            return Expert::ungated(both.clone(), down);
        }
        let rows = both.weights.rows();
        ensure!(rows.is_multiple_of(2), "{} has {rows} rows, which are not as many for gate as for up", both.name);
        both.validate()?;
        let (gate, up, stored_as) = match self.settings.interleaved {
            true => (both.step_rows(0..rows, 2)?, both.step_rows(1..rows, 2)?, GateUp::Interleaved),
            false => (both.slice_rows(0..rows / 2)?, both.slice_rows(rows / 2..rows)?, GateUp::Stacked),
        };
        let named = |layer, projection| Layer { name: format!("{name}.{projection}"), ..layer };
        Ok(Expert { stored_as, ..Expert::new(named(gate, "gate_proj"), named(up, "up_proj"), down)? })
    }
}
