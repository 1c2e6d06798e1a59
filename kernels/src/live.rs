//! Live layers as the weight checker sees them: read back from the device, and unpacked.

use bittile::{Result, Stream};
use bittile_formats::check::{Entry, Options, Snapshot, WeightSource};
use bittile_formats::{Error, Layer};

use crate::Linear;

/// One quantized matrix on a device, with its bias and its stored input scales.
pub(crate) trait Live: Sync {
    /// The name that its entries start with.
    fn name(&self) -> String;

    /// A layer with the same parts and no values.
    fn outline(&self) -> Result<Layer>;

    /// The layer as the device holds it. Unless `with_weights`, its weights may be a placeholder.
    fn read(&self, stream: &Stream, with_weights: bool) -> Result<Layer>;

    /// Overwrites the parts that `chosen` picks by their suffix (`weight`, `bias`, `input_scale`, ...) with random values.
    fn scramble(&self, stream: &Stream, chosen: &dyn Fn(&str) -> bool, seed: u64) -> Result<()>;
}

/// Layers on one device, for `check::compare`, `check::checksum` and `Snapshot::of`. Entries have the names that a
/// checkpoint gives them, and only one layer at a time is on the host.
pub struct LiveLayers<'a> {
    stream: &'a Stream,
    layers: Vec<Box<dyn Live + 'a>>,
    /// The name of each entry, and the layer that it belongs to.
    entries: Vec<(String, usize)>,
}

impl<'a> LiveLayers<'a> {
    /// No layers yet. They will be read after the earlier work of `stream`.
    pub fn new(stream: &'a Stream) -> Self {
        Self { stream, layers: Vec::new(), entries: Vec::new() }
    }

    /// Adds a layer. Its name must be its own.
    pub fn add(&mut self, linear: &'a Linear) -> Result<()> {
        self.push(Box::new(linear))
    }

    pub(crate) fn push(&mut self, layer: Box<dyn Live + 'a>) -> Result<()> {
        let name = layer.name();
        if self.layers.iter().any(|other| other.name() == name) {
            return Err(crate::invalid(format!("two live layers are named {name:?}; give each `Layer` its own name")));
        }
        self.entries.extend(entries_of(&layer.outline()?).names().into_iter().map(|name| (name, self.layers.len())));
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
        self.entries.iter().map(|(name, _)| name.clone()).collect()
    }

    fn entry(&self, name: &str) -> Result<Entry, Error> {
        let Some(&(_, index)) = self.entries.iter().find(|(own, _)| own == name) else {
            return Err(Error::NotFound(format!("there is no entry {name:?}")));
        };
        match self.layers[index].read(self.stream, name.ends_with(".weight")) {
            Ok(layer) => entries_of(&layer).entry(name),
            Err(error) => Err(Error::Invalid(format!("cannot read {name:?} from the device: {error}"))),
        }
    }
}

fn entries_of(layer: &Layer) -> Snapshot {
    let mut entries = Snapshot::default();
    entries.insert_layer(layer);
    entries
}
