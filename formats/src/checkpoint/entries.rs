//! A checkpoint as the weight checker sees it: one entry for each quantized weight, and one for each other tensor.

use std::collections::HashSet;

use super::layers::{is_weight_part, natural_order};
use super::{Checkpoint, Format};
use crate::check::{Entry, Snapshot, WeightSource};
use crate::tensor_file::RawTensor;
use crate::{DType, Error, HostTensor, Layer, Result};

/// Suffixes of some formats, and those under which a loaded layer has the same values.
const RENAMED: [(&str, &str); 4] = [
    ("_weight_act_pre_scale", Layer::FACTORS),
    ("_weight_act_quant_scale", "input_scale"),
    ("_weight_act_quant_zero_point", "input_zero_point"),
    ("input_scale_2", "input_scale"),
];

impl WeightSource for Checkpoint {
    fn names(&self) -> Vec<String> {
        let (mut names, mut taken) = (Vec::new(), HashSet::new());
        let is_own = |suffix: &&str| !suffix.contains('.') || is_weight_part(suffix);
        for (layer, place) in &self.layers.places {
            names.push(format!("{layer}.weight"));
            // Tied matrices are stored once, so a rotation is an entry of each layer that has it.
            let rotated = self.transforms().filter(|all| all.has_online()).and_then(|_| self.layer(layer).ok());
            names.extend(rotated.iter().flat_map(Layer::rotations).map(|(suffix, _)| format!("{layer}.{suffix}")));
            for member in place.members(&self.store) {
                if rotated.is_some() && self.transforms().is_some_and(|all| all.owner(member).is_some()) {
                    taken.insert(member);
                }
                let Some(suffix) = place.suffix(member).filter(is_own) else { continue };
                taken.insert(member);
                let is_free = |(own, usual): &&(&str, &str)| *own == suffix && !self.store.has(&place.tensor(usual));
                let suffix = RENAMED.iter().find(is_free).map_or(suffix, |(_, usual)| usual);
                names.extend((!is_weight_part(suffix)).then(|| format!("{layer}.{suffix}")));
            }
        }
        names.extend(self.store.names("").filter(|name| !taken.contains(name)).map(str::to_owned));
        names.sort_by_cached_key(|name| natural_order(name));
        names
    }

    fn entry(&self, name: &str) -> Result<Entry> {
        match name.rsplit_once('.').filter(|(layer, _)| self.layers.contains(layer)) {
            Some((layer, "weight")) => Ok(Entry::Quantized(self.layer(layer)?.weights)),
            Some((layer, suffix)) if Layer::ROTATIONS.contains(&suffix) || self.format() == Format::BitNet => {
                let mut entries = Snapshot::default();
                entries.insert_layer(&self.layer(layer)?);
                entries.entry(name)
            }
            Some((layer, suffix)) => self.with_module(layer, |module, _| {
                let others = RENAMED.iter().filter(|(_, usual)| *usual == suffix).map(|(own, _)| *own);
                plain(module.required(module.spelling(&Vec::from_iter([suffix].into_iter().chain(others))))?)
            }),
            None => match self.store.file(name).and_then(|file| file.raw(name)) {
                Some(tensor) => plain(tensor),
                None => Err(Error::NotFound(format!("there is no tensor {name:?}")).in_file(&self.folder)),
            },
        }
    }
}

/// A tensor of a type that bittile lacks is checked byte by byte, so that nothing is rounded away.
fn plain(tensor: RawTensor) -> Result<Entry> {
    Ok(Entry::Plain(match tensor.known_dtype() {
        Some(_) => tensor.to_host()?,
        None => HostTensor::from_shared(DType::U8, &[tensor.data.len()], tensor.data)?,
    }))
}
