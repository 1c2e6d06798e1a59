//! `transform_config`: the rotations of SpinQuant and QuIP. Offline ones are already in the weights. An online one is a
//! submodule of its layer, called `<scheme>_<location>`.
//!
//! All layers of a scheme that need a matrix of one size share it, and transformers saves such tied tensors only once.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Mutex, PoisonError};

use indexmap::IndexMap;
use safetensors::Dtype;
use serde::Deserialize;

use super::targets::{Selectors, is_embedding};
use crate::checkpoint::context::Context;
use crate::checkpoint::json::Object;
use crate::checkpoint::keys::{Keys, account_for};
use crate::checkpoint::module::{Aliases, Module};
use crate::checkpoint::store::Store;
use crate::error::ensure;
use crate::tensor_file::RawTensor;
use crate::{Error, Result, Rotation};

const SCHEME_KEYS: Keys =
    Keys { read: &["type", "apply", "randomize", "requires_grad", "head_dim"], harmless: &["precision"], refused: &[] };
const APPLY_KEYS: Keys = Keys { read: &["targets", "location", "inverse", "ignore"], harmless: &[], refused: &[] };
const SIDES: [&str; 2] = ["input", "output"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Kind {
    Hadamard,
    RandomHadamard,
    RandomMatrix,
}

/// A list, or its one entry.
#[derive(Deserialize)]
#[serde(untagged)]
enum Names {
    One(String),
    Many(Vec<String>),
}

/// One use of a scheme at run time.
#[derive(Debug)]
struct Online {
    scheme: String,
    kind: Kind,
    is_permuted: bool,
    is_learned: bool,
    size: Option<usize>,
    /// The index in [`SIDES`].
    side: usize,
    inverse: bool,
    targets: Selectors,
    ignore: Selectors,
    /// The stored submodules whose matrices a layer without its own may be tied to.
    holders: Vec<String>,
}

#[derive(Debug, Default)]
pub(in crate::checkpoint) struct Transforms {
    online: Vec<Online>,
    /// The weights that are not quantized, and whose input or output is rotated.
    plain: BTreeSet<String>,
    /// The tied rotations that have been read, by their use and their size.
    tied: Mutex<HashMap<[usize; 2], Rotation>>,
}

impl Transforms {
    pub fn new(config: &Object, context: &Context) -> Result<Self> {
        let mut this = Self::default();
        let config = config.get::<Object>("transform_config")?.unwrap_or_default();
        if let Some(key) = config.keys().find(|key| *key != "config_groups") {
            return Err(Error::Unsupported(format!("the key {key:?} in transform_config")));
        }
        for (name, scheme) in config.get::<IndexMap<String, Object>>("config_groups")?.unwrap_or_default() {
            this.add_scheme(&name, &scheme, context).map_err(|error| match error {
                Error::Unsupported(what) => Error::Unsupported(format!("in transform_config's {name}, {what}")),
                other => Error::Invalid(format!("in transform_config's {name}, {other}")),
            })?;
        }
        if this.has_online() {
            this.account_for_modules(context)?;
        }
        Ok(this)
    }

    fn add_scheme(&mut self, name: &str, scheme: &Object, context: &Context) -> Result<()> {
        account_for(scheme, &[&SCHEME_KEYS], context.warnings)?;
        let first = self.online.len();
        for apply in scheme.get::<Vec<Object>>("apply")?.unwrap_or_default() {
            account_for(&apply, &[&APPLY_KEYS], context.warnings)?;
            let location: String = apply.require(&["location"])?;
            let side = match location.as_str() {
                "weight_input" | "weight_output" => continue,
                "q_attn" | "k_cache" => {
                    let warning = format!("{name} rotates queries and keys inside attention, which is left to you");
                    context.warnings.add(warning);
                    continue;
                }
                other => SIDES.iter().position(|side| *side == other),
            };
            let selectors = |names: Option<Names>| {
                let names = match names {
                    Some(Names::One(name)) => vec![name],
                    Some(Names::Many(names)) => names,
                    None => Vec::new(),
                };
                Selectors::new(names.into_iter().map(|name| (name, 0)))
            };
            let suffix = format!(".{name}_{location}.weight");
            let holders = context.store.names("").filter(|tensor| tensor.ends_with(&suffix));
            self.online.push(Online {
                scheme: name.to_owned(),
                kind: scheme.require(&["type"])?,
                is_permuted: scheme.is_set("randomize"),
                is_learned: scheme.is_set("requires_grad"),
                size: scheme.get("head_dim")?,
                side: side.ok_or_else(|| Error::Unsupported(format!("the location {location:?}")))?,
                inverse: apply.is_set("inverse"),
                targets: selectors(Some(apply.require(&["targets"])?))?,
                ignore: selectors(apply.get("ignore")?)?,
                holders: holders.filter_map(|tensor| tensor.strip_suffix(".weight")).map(str::to_owned).collect(),
            });
        }
        let uses = &mut self.online[first..];
        let shared: Vec<BTreeSet<String>> = uses.iter().map(|own| own.tied_holders(uses)).collect();
        uses.iter_mut().zip(shared).for_each(|(own, holders)| own.holders = holders.into_iter().collect());
        Ok(())
    }

    /// Finds the rotated weights that are not quantized, and refuses a stored rotation that belongs to no layer: the
    /// layers that are tied to it would silently go without.
    fn account_for_modules(&mut self, context: &Context) -> Result<()> {
        let is_rotated = |module: &str| {
            let aliases = Aliases::new(module, None, context.renames, context.store);
            self.online.iter().try_fold(false, |found, online| online.applies(&aliases).map(|applies| found || applies))
        };
        let mut plain = BTreeSet::new();
        for (tensor, info) in context.store.infos() {
            if let Some(module) = self.owner(tensor) {
                let is_layer = context.layers.contains(module) || context.store.has(&format!("{module}.weight"));
                ensure!(is_layer && is_rotated(module)?, "{tensor} rotates no layer that transform_config targets");
            } else if let Some(module) = tensor.strip_suffix(".weight")
                && info.shape.len() == 2
                && !context.layers.contains(module)
                && is_rotated(module)?
            {
                plain.insert(tensor.to_owned());
            } else if let Some((block, stack)) = tensor.rsplit_once(".experts.")
                && info.shape.len() == 3
            {
                let projection = stack.trim_end_matches(".weight");
                let parts = if projection == "gate_up_proj" { vec!["gate_proj", "up_proj"] } else { vec![projection] };
                let expert = |projection| format!("{block}.experts.0.{projection}");
                for part in parts.into_iter().filter(|part| part.ends_with("proj")) {
                    if !context.layers.contains(&expert(projection)) && is_rotated(&expert(part))? {
                        plain.insert(tensor.to_owned());
                    }
                }
            }
        }
        self.plain = plain;
        if let Some(tensor) = self.plain.first() {
            context.warnings.add(format!("{tensor} is not quantized and is rotated at run time, so it cannot be read"));
        }
        Ok(())
    }

    pub fn has_online(&self) -> bool {
        !self.online.is_empty()
    }

    /// The module whose rotation a tensor is part of, if it is.
    pub fn owner<'t>(&self, tensor: &'t str) -> Option<&'t str> {
        let holder = tensor.strip_suffix(".weight").or(tensor.strip_suffix(".perm"))?;
        let (module, last) = holder.rsplit_once('.')?;
        self.online.iter().any(|online| online.submodule() == last).then_some(module)
    }

    /// The weights that [`check_plain`](Self::check_plain) refuses.
    pub fn plain(&self) -> impl Iterator<Item = &String> {
        self.plain.iter()
    }

    /// Refuses a weight that is wrong without a rotation which only a quantized layer can carry.
    pub fn check_plain(&self, tensor: &str) -> Result<()> {
        if self.plain.contains(tensor) {
            return Err(Error::Unsupported(format!("rotating {tensor}, which is not quantized, at run time")));
        }
        Ok(())
    }

    /// The rotations of the input and the output of a layer that has so many of each.
    pub fn of_layer(&self, module: &Module, widths: [usize; 2]) -> Result<[Option<Rotation>; 2]> {
        let mut found: [Option<Rotation>; 2] = [None, None];
        for (index, online) in self.online.iter().enumerate() {
            if !online.applies(&module.aliases())? {
                continue;
            }
            let (side, name) = (online.side, &online.scheme);
            let rotation = self.rotation(index, module, online.size.unwrap_or(widths[side]), widths[side]);
            let rotation = rotation.map_err(|error| Error::Invalid(format!("the rotation {name}: {error}")))?;
            // The library's hooks on an input run from the last to the first.
            found[side] = Some(match &found[side] {
                None => rotation,
                Some(earlier) if side == 0 => rotation.then(earlier)?,
                Some(earlier) => earlier.then(&rotation)?,
            });
        }
        Ok(found)
    }

    fn rotation(&self, index: usize, module: &Module, size: usize, width: usize) -> Result<Rotation> {
        let online = &self.online[index];
        ensure!(size > 0 && width.is_multiple_of(size), "its blocks of {size} do not divide {width} columns");
        let [matrix, order] = ["weight", "perm"].map(|part| module.optional(&format!("{}.{part}", online.submodule())));
        let (matrix, order) = (matrix?, order?);
        if matrix.is_some() || order.is_some() {
            return online.read(module.store, size, matrix, order);
        }
        // The lock is not held while reading, which may run on other threads.
        let tied = || self.tied.lock().unwrap_or_else(PoisonError::into_inner);
        let known = tied().get(&[index, size]).cloned();
        let rotation = known.map_or_else(|| online.read(module.store, size, None, None), Ok)?;
        tied().insert([index, size], rotation.clone());
        Ok(rotation)
    }
}

impl Online {
    fn submodule(&self) -> String {
        format!("{}_{}", self.scheme, SIDES[self.side])
    }

    /// A Hadamard matrix is transposed when it is used. Any other is stored as its inverse, which is another tensor.
    fn tied_holders(&self, uses: &[Online]) -> BTreeSet<String> {
        let is_tied = |other: &&Online| self.kind != Kind::RandomMatrix || other.inverse == self.inverse;
        uses.iter().filter(is_tied).flat_map(|other| other.holders.clone()).collect()
    }

    fn applies(&self, aliases: &Aliases) -> Result<bool> {
        let (mut targeted, mut ignored) = (false, false);
        let is_meant = |(entry, _): (&str, usize)| entry != "Linear" || !is_embedding(aliases);
        for naming in aliases.namings() {
            targeted |= self.targets.select(aliases, naming)?.is_some_and(is_meant);
        }
        for naming in aliases.namings_for_exclusion() {
            ignored |= self.ignore.select(aliases, naming)?.is_some_and(is_meant);
        }
        Ok(targeted && !ignored)
    }

    fn read(
        &self,
        store: &Store,
        size: usize,
        matrix: Option<RawTensor>,
        order: Option<RawTensor>,
    ) -> Result<Rotation> {
        let missing = |part| Error::Invalid(format!("no layer has a {}.{part} of size {size}", self.submodule()));
        let is_hadamard = self.kind != Kind::RandomMatrix;
        let mut rotation = match self.own_or_tied(matrix, store, "weight", &[size, size])? {
            Some(matrix) => from_tensor(&matrix, if is_hadamard { (size as f64).sqrt().recip() } else { 1.0 })?,
            None if self.kind == Kind::Hadamard && !self.is_learned => Rotation::hadamard(size)?,
            None => return Err(missing("weight")),
        };
        if is_hadamard && self.is_permuted {
            let order = self.own_or_tied(order, store, "perm", &[size])?.ok_or_else(|| missing("perm"))?;
            let order: Vec<usize> = order.to_host()?.to_i32()?.into_iter().map(|at| at as usize).collect();
            rotation = rotation.permuted(&order)?;
        } else {
            ensure!(order.is_none(), "it has a perm, but is no Hadamard matrix with \"randomize\"");
        }
        Ok(if is_hadamard && self.inverse { rotation.transposed() } else { rotation })
    }

    fn own_or_tied(
        &self,
        own: Option<RawTensor>,
        store: &Store,
        part: &str,
        shape: &[usize],
    ) -> Result<Option<RawTensor>> {
        if let Some(own) = own {
            ensure!(own.shape == shape, "its {part} is {:?}, not {shape:?}", own.shape);
            return Ok(Some(own));
        }
        let names = self.holders.iter().map(|holder| format!("{holder}.{part}"));
        let mut tied = names.filter_map(|name| store.file(&name)?.raw(&name)).filter(|tensor| tensor.shape == shape);
        let Some(first) = tied.next() else { return Ok(None) };
        ensure!(tied.all(|other| other.data == first.data), "the layer lacks its {part}, and those of others differ");
        Ok(Some(first))
    }
}

/// The matrix may take gigabytes, so it is read in place.
fn from_tensor(matrix: &RawTensor, scale: f64) -> Result<Rotation> {
    let size = matrix.shape[0];
    if matrix.dtype == Dtype::F64 {
        let entries = matrix.data.as_chunks().0;
        return Rotation::from_fn(size, scale, &|row, col| f64::from_le_bytes(entries[row * size + col]) as f32);
    }
    let matrix = matrix.to_host()?;
    Rotation::from_fn(size, scale, &|row, col| matrix.value_at(row * size + col) as f32)
}
