//! Which layers and which M `tune` and `cache export` work on.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Context as _, Result, ensure};
use bittile_formats::{Checkpoint, Layer, QuantizedMatrix, Rank, Scheme, Split};
use bittile_kernels::LinearTuning;
use bittile_runtime::tune::Tunable;
use bittile_runtime::{DeviceInfo, RowRange};

use crate::layers::{self, Arithmetic, Axis};
use crate::parse;

#[derive(clap::Args)]
pub struct Workload {
    /// A checkpoint, whose quantized layers are all taken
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
    /// Take each layer's shards for this many ranks
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    tp: u16,
    /// The axes along which layers are cut
    #[arg(long, value_name = "AXIS,..", value_delimiter = ',', default_value = "n,k", ignore_case = true)]
    split: Vec<Axis>,
}

impl Workload {
    /// One job for each layer and range of M. Layers given by a shape get random weights if the jobs `will_run`.
    pub fn jobs(&self, gpu: &DeviceInfo, will_run: bool) -> Result<Vec<Box<dyn Tunable>>> {
        let options = self.arithmetic.options();
        let mut jobs: Vec<Box<dyn Tunable>> = Vec::new();
        for layer in self.layers(will_run)? {
            let mut add = |layer: Layer| {
                for shard in self.shards(self.with_types(layer)?)? {
                    for job in LinearTuning::new(gpu, &shard, options, self.ranges())? {
                        jobs.push(Box::new(job));
                    }
                }
                anyhow::Ok(())
            };
            let name = layer.name.clone();
            add(layer).with_context(|| format!("layer {name}"))?;
        }
        Ok(jobs)
    }

    fn ranges(&self) -> BTreeSet<RowRange> {
        if self.m.is_empty() {
            RowRange::all().collect()
        } else {
            self.m.iter().map(|&m| RowRange::of(m as usize)).collect()
        }
    }

    fn layers(&self, will_run: bool) -> Result<Vec<Layer>> {
        if let Some(path) = &self.checkpoint {
            let checkpoint = Checkpoint::open(path)?;
            return layers::selected(&checkpoint, None)?.iter().map(|name| Ok(checkpoint.layer(name)?)).collect();
        }
        let scheme = self.scheme.context("give a checkpoint, or --scheme and --shape")?;
        let layer = |&[n, k]: &[usize; 2]| {
            let placeholder = QuantizedMatrix::placeholder(scheme.weights, n, k)?;
            ensure!(!will_run || n * k <= 1 << 33, "{n}x{k} is too large to tune: the limit is 2^33 weights");
            let mut layer = Layer::new(
                scheme,
                if will_run { QuantizedMatrix::random(scheme.weights, n, k, 0)? } else { placeholder },
            )?;
            layer.name = format!("{n}x{k}");
            Ok(layer)
        };
        self.shape.iter().map(layer).collect()
    }

    fn with_types(&self, layer: Layer) -> Result<Layer> {
        let (dtype, out) = self.arithmetic.types(layer.scheme.dtype, layer.scheme.out);
        Ok(layer.with_types(dtype, out)?)
    }

    fn shards(&self, layer: Layer) -> Result<Vec<Layer>> {
        let count @ 2.. = usize::from(self.tp) else { return Ok(vec![layer]) };
        let mut shards = Vec::new();
        for axis in &self.split {
            match axis {
                // Such a cut leaves each matrix whole.
                Axis::Expert => shards.push(layer.clone()),
                Axis::N => {
                    for index in 0..count {
                        shards.push(layer.shard(Split::N, Rank { index, count })?);
                    }
                }
                // Partial results are summed in f32, unless `--out-type` says that the engine does otherwise.
                Axis::K => {
                    let partial = layer.clone().with_types(layer.scheme.dtype, self.arithmetic.partial_type())?;
                    for index in 0..count {
                        shards.push(partial.shard(Split::K, Rank { index, count })?);
                    }
                }
            }
        }
        Ok(shards)
    }
}
