//! Which layers and which M `tune` and `cache export` work on.

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, ensure};
use bittile_formats::{Checkpoint, Layer, QuantizedMatrix, Rank, Scheme, Split};
use bittile_kernels::LinearTuning;
use bittile_runtime::tune::{Problem, Search, Tunable};
use bittile_runtime::{DeviceInfo, RowRange};

use crate::layers::{self, Arithmetic, Axis};
use crate::{moe, parse};

#[derive(clap::Args)]
pub struct Workload {
    /// A checkpoint, whose quantized layers and MoE blocks are all taken
    #[arg(required_unless_present = "scheme", conflicts_with_all = ["scheme", "shape"])]
    checkpoint: Option<PathBuf>,
    /// A preset such as W4A16, or a scheme such as w=int4:g128,a=f16
    #[arg(long, requires = "shape")]
    scheme: Option<Scheme>,
    /// The outputs and inputs of a layer; may repeat
    #[arg(long, requires = "scheme", value_name = "NxK", value_parser = parse::shape::<2>)]
    shape: Vec<[usize; 2]>,
    /// Only the ranges of M that hold these values [default: every range]
    #[arg(long, value_delimiter = ',', value_name = "M,..", value_parser = clap::value_parser!(u32).range(1..=1 << 30))]
    m: Vec<u32>,
    #[command(flatten)]
    arithmetic: Arithmetic,
    #[command(flatten)]
    described: moe::Described,
    /// Take each layer's shards for this many ranks
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    tp: u16,
    /// The axes along which layers are cut
    #[arg(long, value_name = "AXIS,..", value_delimiter = ',', default_value = "n,k", ignore_case = true)]
    split: Vec<Axis>,
    /// Take sibling layers with these names as one, as in q_proj+k_proj+v_proj; may repeat
    #[arg(long, value_name = "NAME+..", conflicts_with = "scheme")]
    fuse: Vec<String>,
}

/// The first jobs of each kind, which stand for all later ones. So memory follows the kinds, and not the layers.
struct Kinds<J> {
    first: HashMap<Problem, Vec<J>>,
    keeps_repeats: bool,
}

impl<J: Tunable + Clone + 'static> Kinds<J> {
    fn new(keeps_repeats: bool) -> Self {
        Self { first: HashMap::new(), keeps_repeats }
    }

    /// The jobs of the kind that has `problem`, which `make` gives if it is new.
    fn jobs(&mut self, problem: Problem, make: impl FnOnce() -> Result<Vec<J>>) -> Result<Vec<Box<dyn Tunable>>> {
        let jobs = match self.first.entry(problem) {
            Entry::Vacant(new) => new.insert(make()?),
            Entry::Occupied(known) if self.keeps_repeats => known.into_mut(),
            Entry::Occupied(_) => return Ok(Vec::new()),
        };
        Ok(jobs.iter().map(|job| Box::new(job.clone()) as _).collect())
    }
}

impl Workload {
    /// One job for each layer and range of M. Jobs that `will_run` leave out the experts of MoE blocks, and repeat
    /// for equal layers, which the tuner counts.
    pub fn jobs(&self, gpu: &DeviceInfo, will_run: bool) -> Result<Vec<Box<dyn Tunable>>> {
        let options = self.arithmetic.options();
        let mut jobs: Vec<Box<dyn Tunable>> = Vec::new();
        let mut layers = self.layers()?;
        let mut products = Kinds::new(will_run);
        if let Some(path) = &self.checkpoint {
            let (checkpoint, ranges) = (Checkpoint::open(path)?, Vec::from_iter(self.ranges()));
            for (name, block) in moe::selected(&checkpoint, None, self.arithmetic, &self.described) {
                let own = moe::jobs(gpu, &block?, self.arithmetic, &moe::cuts(self.tp.into(), &self.split), &ranges);
                for job in own.with_context(|| format!("block {name}"))? {
                    jobs.extend(products.jobs(job.problem()?, || Ok(vec![job]))?);
                }
                // A model runs its experts only as a block, so they are not worth timing alone.
                let prefix = format!("{name}.experts.");
                layers.retain(|layer| !will_run || !layer.name.starts_with(&prefix));
            }
        }
        let mut shards = Kinds::new(will_run);
        let fill = |job: LinearTuning| if self.checkpoint.is_none() { job.with_random_weights() } else { job };
        for parts in self.fused(layers)? {
            let mut add = || {
                for shard in self.shards(&parts)? {
                    // Layers that are alike in one range are alike in all.
                    let sample = LinearTuning::new(gpu, &shard, options, [RowRange::of(1)])?.remove(0);
                    let all =
                        || Ok(LinearTuning::new(gpu, &shard, options, self.ranges())?.into_iter().map(fill).collect());
                    jobs.extend(shards.jobs(sample.problem()?, all)?);
                }
                anyhow::Ok(())
            };
            add().with_context(|| format!("layer {}", parts[0].name))?;
        }
        Ok(jobs)
    }

    /// Whether `file` is part of the checkpoint. One that cannot be opened fails in [`jobs`](Self::jobs).
    pub fn owns_file(&self, file: &Path) -> bool {
        self.checkpoint.iter().flat_map(Checkpoint::open).any(|checkpoint| checkpoint.owns_file(file))
    }

    fn ranges(&self) -> BTreeSet<RowRange> {
        if self.m.is_empty() {
            RowRange::all().collect()
        } else {
            self.m.iter().map(|&m| RowRange::of(m as usize)).collect()
        }
    }

    fn layers(&self) -> Result<Vec<Layer>> {
        if let Some(path) = &self.checkpoint {
            let checkpoint = Checkpoint::open(path)?;
            return layers::selected(&checkpoint, None)?.iter().map(|name| Ok(checkpoint.layer(name)?)).collect();
        }
        let scheme = self.scheme.context("give a checkpoint, or --scheme and --shape")?;
        let layer = |&[n, k]: &[usize; 2]| {
            let mut layer = Layer::new(scheme, QuantizedMatrix::placeholder(scheme.weights, n, k)?)?;
            layer.name = format!("{n}x{k}");
            Ok(layer)
        };
        self.shape.iter().map(layer).collect()
    }

    /// The parts of each layer that will run: one, unless `--fuse` names it.
    fn fused(&self, mut layers: Vec<Layer>) -> Result<Vec<Vec<Layer>>> {
        let mut groups = Vec::new();
        for names in &self.fuse {
            let (first, before) = (names.split('+').next().unwrap_or_default(), groups.len());
            let parent = |layer: &Layer| layer.name.strip_suffix(&format!(".{first}")).map(str::to_owned);
            for parent in layers.iter().filter_map(parent).collect::<Vec<_>>() {
                let take = |name| {
                    let place = layers.iter().position(|layer| layer.name == format!("{parent}.{name}"));
                    Ok(layers.remove(place.with_context(|| format!("{parent} has no quantized {name:?} to fuse"))?))
                };
                groups.push(names.split('+').map(take).collect::<Result<_>>()?);
            }
            ensure!(groups.len() > before, "no quantized layer is named {first:?}, so there is nothing to fuse");
        }
        groups.extend(layers.into_iter().map(|layer| vec![layer]));
        Ok(groups)
    }

    /// What each rank runs, along each axis. Parts are cut each on its own.
    fn shards(&self, parts: &[Layer]) -> Result<Vec<Layer>> {
        let (ranks, mut shards) = (usize::from(self.tp), Vec::new());
        for axis in if ranks > 1 { &self.split[..] } else { &[Axis::N] } {
            let (dtype, out) = self.arithmetic.types(parts[0].scheme.dtype, parts[0].scheme.out);
            let (split, count, out) = match axis {
                Axis::N => (Split::N, ranks, out),
                Axis::K => (Split::K, ranks, self.arithmetic.partial_type()),
                // Such a cut leaves each matrix whole.
                Axis::Expert => (Split::N, 1, out),
            };
            for index in 0..count {
                let cut = |part: &Layer| part.shard(split, Rank { index, count })?.with_types(dtype, out);
                shards.push(Layer::fuse(&parts.iter().map(cut).collect::<Result<Vec<_>, _>>()?)?);
            }
        }
        Ok(shards)
    }
}
