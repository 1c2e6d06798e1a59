//! Dense layers with the steps around them, in as few launches as those allow.

mod norm;
mod plan;
mod reload;
mod tuning;

use std::ops::RangeInclusive;

use bittile::tune::Helpers;
use bittile::{Buffer, Device, DeviceWeights, Result, Stream, Tensor};
use bittile_formats::{FusedLayer, in_pool};
use norm::DeviceNorm;
pub use plan::FusedPlan;
use rayon::prelude::*;
pub use tuning::FusedTuning;

use super::plan::DenseCall;
use crate::call::arena::Arena;
use crate::call::{PreparedCalls, check_workspace};
use crate::product::{BuiltProduct, Extent, FusedOperands, Operands, ProductSearch};
use crate::weights::{Adjust, Allocator, Mover, Stack};
use crate::{LinearOptions, RowRange, Storage, invalid};

/// A [`FusedLayer`] on one device: a linear layer, a gated one or an MLP, with its norm and residual.
///
/// It is used as a [`Linear`](crate::Linear) is, with one more argument: the residual, if the layer has one.
#[derive(Debug)]
pub struct FusedLinear {
    plan: FusedPlan,
    /// The first projection, then up and down where there are such.
    pub(crate) stacks: Vec<Stack>,
    norm: Option<DeviceNorm>,
    /// The lines of the weights that each product may prefetch.
    pub(crate) lines: Vec<Tensor>,
    prepared: PreparedCalls<DenseCall, Vec<BuiltProduct>>,
}

impl FusedLinear {
    /// Plans `fused` for `device`, and packs its weights there. It compiles nothing.
    pub fn new(device: &Device, fused: &FusedLayer) -> Result<Self> {
        Self::with_options(device, fused, LinearOptions::default())
    }

    /// As [`FusedLinear::new`], with options. A tiling is that of every product; a gated one takes `n` columns of both
    /// gate and up.
    pub fn with_options(device: &Device, fused: &FusedLayer, options: LinearOptions) -> Result<Self> {
        Self::adjusted(device, fused, options, Storage::Owned, &mut |_, _| Ok(()))
    }

    pub(crate) fn adjusted(
        device: &Device,
        fused: &FusedLayer,
        options: LinearOptions,
        storage: Storage,
        adjust: Adjust,
    ) -> Result<Self> {
        let (mut plan, arranged) = FusedPlan::with_weights(device.info(), fused, options)?;
        plan.adjust(adjust)?;
        let allocator = &mut Allocator::new(device, storage);
        let parts = plan.stacks().zip(fused.layers()).zip(arranged);
        let stacks = parts.map(|((plan, layer), arranged)| Stack::new(allocator, plan, &[layer], &[arranged]));
        let stacks: Vec<Stack> = stacks.collect::<Result<_>>()?;
        let norm = fused.norm.as_ref().map(|norm| DeviceNorm::new(device, fused.norm_name(), norm)).transpose()?;
        Ok(Self { plan, lines: own_lines(&stacks)?, stacks, norm, prepared: PreparedCalls::new() })
    }

    /// It prefetches nothing of another layer.
    pub(crate) fn moved(&self, mover: &mut Mover) -> Result<Self> {
        let prefixes = if self.stacks.len() == 1 { [""; 3] } else { ["gate_", "up_", "down_"] };
        let stacks = self.stacks.iter().zip(prefixes).map(|(stack, prefix)| stack.moved(mover, prefix));
        let stacks: Vec<Stack> = stacks.collect::<Result<_>>()?;
        let norm = self.norm.as_ref().map(|norm| norm.moved(mover)).transpose()?;
        Ok(Self { plan: self.plan, lines: own_lines(&stacks)?, stacks, norm, prepared: self.prepared.shared() })
    }

    pub(crate) fn names_mut(&mut self) -> Vec<&mut String> {
        let layers = self.stacks.iter_mut().flat_map(|stack| &mut stack.names);
        layers.chain(self.norm.as_mut().map(|norm| &mut norm.name)).collect()
    }

    /// The device that holds it.
    pub fn device(&self) -> &Device {
        self.stacks[0].device()
    }

    /// The packed weights of its first projection.
    pub fn weights(&self) -> &DeviceWeights {
        &self.stacks[0].weights
    }

    /// Names the weights that are read next after this layer's, and keeps them alive. Where tuning has found that it
    /// pays, the last GEMM asks L2 for their start as it ends.
    pub fn prefetch_next(&mut self, next: &DeviceWeights) -> Result<()> {
        if next.device() != self.device() {
            return Err(invalid(format!("the next weights are on {}, not on {}", next.device(), self.device())));
        }
        *self.lines.last_mut().expect("a layer has a product") = next.lines()?;
        Ok(())
    }

    /// Compiles, on all cores, what contiguous tensors of these numbers of rows need, with output in the scheme's type.
    pub fn prepare(&self, rows: RangeInclusive<usize>) -> Result<()> {
        let wanted = |range: &RowRange| range.rows().start() <= rows.end() && range.rows().end() >= rows.start();
        let ranges: Vec<RowRange> = RowRange::all().filter(wanted).collect();
        in_pool(|| ranges.into_par_iter().try_for_each(|range| self.compile(Some(self.plan.dense_call(range)))))
    }

    /// Compiles what views like these need: their range of M, their alignment, and the type of `out`.
    pub fn prepare_for(&self, x: &Tensor, residual: Option<&Tensor>, out: &Tensor) -> Result<()> {
        self.compile(self.plan.call(x, residual, out)?)
    }

    /// Prepares calls of `rows` rows with these hints to L2 added to each product's tiling, as the tuner would add them.
    #[doc(hidden)]
    pub fn prepare_hinted(&self, rows: usize, evict_first: bool, prefetch: bool) -> Result<()> {
        self.prepared.prepare(Some(self.plan.dense_call(RowRange::of(rows))), |call| {
            let mut searches = self.plan.searches(call);
            let usual = self.build(&searches)?;
            for (search, t) in searches.iter_mut().zip(usual.iter().map(BuiltProduct::tiling)) {
                let mut offered = search.refinements(t).into_iter().chain([t]);
                let hinted = offered.find(|t| (t.evict_first, t.prefetch > 0) == (evict_first, prefetch));
                search.forced = Some(hinted.ok_or_else(|| invalid(format!("{t} takes no hints for {rows} rows")))?);
            }
            self.build(&searches)
        })
    }

    /// The workspace that every call prepared so far needs, with up to `rows` rows. It may be 0.
    pub fn workspace_bytes(&self, rows: usize) -> usize {
        self.prepared.most(|call, products| {
            let range = call.rows.coarse().rows();
            if rows < *range.start() { 0 } else { workspace_bytes(products, rows.min(*range.end())) }
        })
    }

    /// Queues the layer on `stream`. It does not allocate, compile or wait, so a graph can capture it.
    ///
    /// `x` and `residual` are in the model's type. A residual that comes before the layer gets the sum of the two, and
    /// one that only comes after it may be `x` itself. `out` overlaps neither.
    pub fn forward(
        &self,
        stream: &Stream,
        x: &Tensor,
        residual: Option<&mut Tensor>,
        out: &mut Tensor,
        workspace: &Buffer,
    ) -> Result<()> {
        let residual = residual.as_deref();
        let Some(call) = self.plan.call(x, residual, out)? else { return Ok(()) };
        let fits = |products: &Vec<BuiltProduct>| workspace_bytes(products, x.rows()) <= workspace.len();
        let call = call.nearest(&self.prepared.all(), fits);
        self.prepared.launch(call, |products| self.launch(stream, products, (x, residual), out, workspace))
    }

    /// Prepares, allocates, runs and waits, for when those costs do not matter.
    pub fn run(&self, stream: &Stream, x: &Tensor, residual: Option<&mut Tensor>) -> Result<Tensor> {
        let mut out = Tensor::new(self.device(), self.plan.last().plan.scheme.out, [x.rows(), self.plan.shape()[0]])?;
        self.prepare_for(x, residual.as_deref(), &out)?;
        let workspace = Buffer::new(self.device(), self.workspace_bytes(x.rows()))?;
        self.forward(stream, x, residual, &mut out, &workspace)?;
        stream.synchronize()?;
        Ok(out)
    }

    fn compile(&self, call: Option<DenseCall>) -> Result<()> {
        self.prepared.prepare(call, |call| self.build(&self.plan.searches(call)))
    }

    fn build(&self, searches: &[ProductSearch]) -> Result<Vec<BuiltProduct>> {
        let helpers = Helpers::new(self.device(), searches)?;
        in_pool(|| searches.par_iter().map(|search| search.build(self.device(), &helpers)).collect())
    }

    fn launch(
        &self,
        stream: &Stream,
        products: &[BuiltProduct],
        (x, residual): (&Tensor, Option<&Tensor>),
        out: &Tensor,
        workspace: &Buffer,
    ) -> Result<()> {
        // The first kernel may change the residual, so nothing that a later one refuses is left to it.
        check_workspace(workspace, workspace_bytes(products, x.rows()), [x, residual.unwrap_or(x), out])?;
        if [x].into_iter().chain(residual).any(|input| input.overlaps(out)) {
            return Err(invalid("the output overlaps the input or the residual"));
        }
        let devices = [out.device()].into_iter().chain((!workspace.is_empty()).then(|| workspace.device()));
        if let Some(other) = devices.into_iter().find(|&device| device != self.device()) {
            return Err(invalid(format!(
                "the output or the workspace is on {other}, and the layer on {}",
                self.device()
            )));
        }

        let (first, down) = self.stacks.split_at(self.stacks.len().min(2));
        let (mut x, arena, mut norm) = (x.into(), &mut Arena::default(), self.norm.as_ref().map(|norm| &norm.tables));
        for ((product, stacks), lines) in products.iter().zip([first, down]).zip(&self.lines) {
            let given = FusedOperands { norm: norm.take(), residual, next: down.first(), lines: Some(lines) };
            x = product.launch_steps(stream, &Operands::new(stacks, &x, out), given, workspace, arena)?;
        }
        Ok(())
    }
}

/// Down's lines if there is a down projection, and then none.
fn own_lines(stacks: &[Stack]) -> Result<Vec<Tensor>> {
    let nothing = stacks[0].weights.lines()?.slice_rows(0..0);
    stacks.get(2).map(|down| down.weights.lines()).into_iter().chain([nothing]).collect()
}

fn workspace_bytes(products: &[BuiltProduct], rows: usize) -> usize {
    let mut arena = Arena::default();
    for product in products {
        product.reserve(&mut arena, Extent { inputs: rows, slots: rows, tiles: None });
    }
    arena.end
}
