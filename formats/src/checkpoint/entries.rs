//! A checkpoint as the weight checker sees it: one entry for each quantized weight, and one for each other tensor.

use std::collections::HashSet;

use super::Checkpoint;
use super::layers::{is_weight_part, natural_order};
use crate::check::{Entry, Snapshot, WeightSource};
use crate::tensor_file::RawTensor;
use crate::{DType, Error, HostTensor, Layer, Result};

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
            Some((layer, suffix)) if Layer::ROTATIONS.contains(&suffix) => {
                let mut entries = Snapshot::default();
                entries.insert_layer(&self.layer(layer)?);
                entries.entry(name)
            }
            Some((layer, suffix)) => self.with_module(layer, |module, _| plain(module.required(suffix)?)),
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
