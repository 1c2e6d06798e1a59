//! Live layers as the weight checker sees them: read back from the device, and unpacked.

use std::collections::BTreeMap;

use bittile::{Result, Stream};
use bittile_formats::check::{Entry, Options, Snapshot, WeightSource};
use bittile_formats::{Error, InputScheme, Layer, Rounding, StaticInput};

/// One module on a device: a quantized matrix with its bias and its stored input scales, or a router.
pub(crate) trait Live: Sync {
    /// The name that its entries start with.
    fn name(&self) -> String;

    /// Its entries, with no values.
    fn outline(&self) -> Result<Snapshot>;

    /// Its entries as the device holds them. Unless `with_weights`, its weights may be a placeholder.
    fn read(&self, stream: &Stream, with_weights: bool) -> Result<Snapshot>;

    /// Overwrites the parts that `chosen` picks by their suffix (`weight`, `bias`, `input_scale`, ...) with random values.
    fn scramble(&self, stream: &Stream, chosen: &dyn Fn(&str) -> bool, seed: u64) -> Result<()>;
}

/// Layers on one device, for `check::compare`, `check::checksum` and `Snapshot::of`. Entries have the names that a
/// checkpoint gives them, and only one layer at a time is on the host.
pub struct LiveLayers<'a> {
    stream: &'a Stream,
    layers: Vec<Box<dyn Live + 'a>>,
    /// The name of each entry, and the layer that it belongs to.
    entries: BTreeMap<String, usize>,
}

impl<'a> LiveLayers<'a> {
    /// No layers yet. They will be read after the earlier work of `stream`.
    pub fn new(stream: &'a Stream) -> Self {
        Self { stream, layers: Vec::new(), entries: BTreeMap::new() }
    }

    pub(crate) fn push(&mut self, layer: Box<dyn Live + 'a>) -> Result<()> {
        let name = layer.name();
        if self.entries.contains_key(&format!("{name}.weight")) {
            return Err(crate::invalid(format!("two live layers are named {name:?}; give each `Layer` its own name")));
        }
        self.entries.extend(layer.outline()?.names().into_iter().map(|name| (name, self.layers.len())));
        self.layers.push(layer);
        Ok(())
    }

    /// Fills every entry that is not skipped with random values, in place, and returns the warnings. An update that
    /// then passes a comparison has rewritten all of them.
    pub fn scramble(&self, options: &Options, seed: u64) -> Result<Vec<String>> {
        let mut seeds = fastrand::Rng::with_seed(seed);
        for layer in &self.layers {
            let name = layer.name();
            layer.scramble(self.stream, &|suffix| !options.skips(&format!("{name}.{suffix}")), seeds.u64(..))?;
        }
        Ok(options.unmatched_skips(&self.names()))
    }
}

impl WeightSource for LiveLayers<'_> {
    fn names(&self) -> Vec<String> {
        self.entries.keys().cloned().collect()
    }

    fn entry(&self, name: &str) -> Result<Entry, Error> {
        let Some(&index) = self.entries.get(name) else {
            return Err(Error::NotFound(format!("there is no entry {name:?}")));
        };
        match self.layers[index].read(self.stream, name.ends_with(".weight")) {
            Ok(entries) => entries.entry(name),
            Err(error) => Err(Error::Invalid(format!("cannot read {name:?} from the device: {error}"))),
        }
    }
}

/// `input` with random values for those of its parts that `scheme` has and `chosen` picks.
pub(crate) fn scrambled_input(
    scheme: InputScheme,
    mut input: StaticInput,
    chosen: &dyn Fn(&str) -> bool,
    rng: &mut fastrand::Rng,
) -> StaticInput {
    let global_name = if scheme.rounding == Rounding::Nvfp4 { "input_global_scale" } else { "input_scale" };
    if !scheme.dynamic && chosen("input_scale") {
        input.scale = 0.5 + rng.f32();
    }
    if !scheme.dynamic && !scheme.symmetric && chosen("input_zero_point") {
        input.zero = (input.zero + rng.i32(1..8)).rem_euclid(8);
    }
    if scheme.rounding.has_global_scale() && chosen(global_name) {
        input.global = 0.5 + rng.f32();
    }
    input
}

pub(crate) fn entries_of(layer: &Layer) -> Snapshot {
    let mut entries = Snapshot::default();
    entries.insert_layer(layer);
    entries
}
