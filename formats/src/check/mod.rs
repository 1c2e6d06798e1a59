//! The weight checker: proof that an update rewrote every weight, or that two copies of a model are the same.
//!
//! A quantized weight with its scales and zero points is one entry, judged by its values, so the same weights in
//! another packing are equal and hash alike. Entries are read one at a time, a few rows at once.
//!
//! ```no_run
//! use bittile_formats::{Checkpoint, check};
//!
//! let (before, after) = (Checkpoint::open("step-100")?, Checkpoint::open("step-100-copy")?);
//! let report = check::compare(&before, &after, &check::Options::default().skip("lm_head"));
//! assert!(report.success, "{report}");
//! # Ok::<(), bittile_formats::Error>(())
//! ```

mod checksum;
mod compare;
mod entry;

use std::collections::BTreeMap;

pub use checksum::{ChecksumReport, ParallelismInfo, RankChecksums, checksum};
pub use compare::{Comparison, Difference, Problem, compare};
pub use entry::Entry;

use crate::{DType, Error, FusedLayer, HostTensor, Layer, Result, Rotation, Rounding};

/// Named weights that can be checked: a [`Checkpoint`](crate::Checkpoint), a [`Snapshot`], or live layers.
pub trait WeightSource {
    /// The name of every entry. A quantized weight is `<layer>.weight`.
    fn names(&self) -> Vec<String>;

    /// One entry. The checker drops it before it asks for the next.
    fn entry(&self, name: &str) -> Result<Entry>;
}

/// What to leave out, and how close is equal.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// An entry whose name contains one of these, as plain text, is skipped, whether it is quantized or not.
    pub skip: Vec<String>,
    /// Whether an element may differ by the sum of the two sides' quantization steps at its codes.
    pub allow_quant_error: bool,
}

impl Options {
    /// Buffers that engines recompute, which are always skipped.
    const RECOMPUTED: [&str; 3] = ["cos_sin_cache", "inv_freq", "freqs_cis"];

    /// Also skips the entries whose names contain `text`.
    #[must_use]
    pub fn skip(mut self, text: impl Into<String>) -> Self {
        self.skip.push(text.into());
        self
    }

    /// Whether comparing, hashing and scrambling all leave this entry alone. Empty text skips nothing.
    pub fn skips(&self, name: &str) -> bool {
        self.skip.iter().map(String::as_str).chain(Self::RECOMPUTED).any(|text| matches(text, name))
    }

    /// A warning for each skip that matches none of `names`.
    #[doc(hidden)]
    pub fn unmatched_skips(&self, names: &[String]) -> Vec<String> {
        let unmatched = self.skip.iter().filter(|text| !names.iter().any(|name| matches(text, name)));
        unmatched.map(|text| format!("the skip {text:?} matches no entry")).collect()
    }
}

fn matches(text: &str, name: &str) -> bool {
    !text.is_empty() && name.contains(text)
}

/// Entries held on the host.
#[derive(Clone, Debug, Default)]
pub struct Snapshot {
    entries: BTreeMap<String, Entry>,
}

impl Snapshot {
    /// Every entry of `source`. No skip list plays a part.
    pub fn of(source: &dyn WeightSource) -> Result<Self> {
        let entries = source.names().into_iter().map(|name| Ok((name.clone(), source.entry(&name)?)));
        Ok(Snapshot { entries: entries.collect::<Result<_>>()? })
    }

    /// Adds or replaces one entry.
    pub fn insert(&mut self, name: impl Into<String>, entry: Entry) {
        self.entries.insert(name.into(), entry);
    }

    /// Adds a layer's weight, bias, stored input scales and rotations, under the names that a checkpoint gives them.
    pub fn insert_layer(&mut self, layer: &Layer) {
        let (fixed, input) = (layer.input, layer.scheme.input);
        let is_static = input.is_some_and(|input| !input.dynamic);
        let rounding = input.map(|input| input.rounding);
        let plain = [
            ("bias", layer.bias.clone()),
            (Layer::FACTORS, layer.input_factors.clone()),
            (Layer::ROTATIONS[0], layer.input_rotation.as_ref().map(Rotation::flattened)),
            (Layer::ROTATIONS[1], layer.output_rotation.as_ref().map(Rotation::flattened)),
            ("input_scale", is_static.then(|| vec![fixed.scale])),
            ("input_zero_point", input.filter(|input| is_static && !input.symmetric).map(|_| vec![fixed.zero as f32])),
            ("input_global_scale", (rounding == Some(Rounding::Nvfp4)).then(|| vec![fixed.global])),
            ("input_scale", (rounding == Some(Rounding::ModelOptNvfp4)).then(|| vec![fixed.global])),
        ];
        self.insert(format!("{}.weight", layer.name), Entry::Quantized(layer.weights.clone()));
        for (suffix, values) in plain.into_iter().filter_map(|(suffix, values)| Some((suffix, values?))) {
            let tensor = HostTensor::from_f32(DType::F32, &[values.len()], &values).expect("the shape is the length");
            self.insert(format!("{}.{suffix}", layer.name), Entry::Plain(tensor));
        }
    }

    /// Adds each projection of a fused layer, and its norm's weight.
    pub fn insert_fused(&mut self, fused: &FusedLayer) {
        fused.layers().for_each(|layer| self.insert_layer(layer));
        if let Some(weight) = fused.norm.as_ref().map(|norm| &norm.weight) {
            let tensor = HostTensor::from_f32(DType::F32, &[weight.len()], weight).expect("the shape is the length");
            self.insert(format!("{}.weight", fused.norm_name()), Entry::Plain(tensor));
        }
    }

    /// Replaces every entry that is not skipped by [`Entry::scrambled`] values, and returns the warnings.
    pub fn scramble(&mut self, options: &Options, seed: u64) -> Result<Vec<String>> {
        for (name, entry) in self.entries.iter_mut().filter(|(name, _)| !options.skips(name)) {
            *entry = entry.scrambled(xxhash_rust::xxh3::xxh3_64_with_seed(name.as_bytes(), seed))?;
        }
        Ok(options.unmatched_skips(&self.names()))
    }
}

impl WeightSource for Snapshot {
    fn names(&self) -> Vec<String> {
        self.entries.keys().cloned().collect()
    }

    fn entry(&self, name: &str) -> Result<Entry> {
        self.entries.get(name).cloned().ok_or_else(|| Error::NotFound(format!("there is no entry {name:?}")))
    }
}
