//! The three grouped GEMMs that engines call, for those that sort or activate by themselves.

use std::sync::{PoisonError, RwLock, RwLockReadGuard};

use bittile::lang::{ActivationsSpec, MatrixSpec};
use bittile::tune::{Helpers, Search};
use bittile::{Buffer, CostModel, Device, DeviceWeights, Error, Family, QuantizedTensor, Result, RowRange};
use bittile::{Stream, Tensor, Tiling, Variant};
use bittile_formats::{DType, Layer};

use super::arena::{Arena, Region, loose};
use super::kernels::{Rows, Slots, cut_into_tiles};
use super::load::{ProductSearch, realistic_routing};
use super::product::{BuiltProduct, Extent, Operands, Product, routing_specs};
use super::rules::TokenRules;
use super::sorter::{Sort, Sorted, Sorter, TABLES, TILES, Table};
use super::stack::{Stack, StackPlan, kind_of};
use super::{MAX_EXPERTS, MAX_TOKENS, MAX_TOP_K, check_ids, check_output_type, check_weights, serves};
use crate::keys::{GroupingKey, grouped_context};
use crate::linear::check_workspace;
use crate::{LinearOptions, LinearPlan, invalid};

/// Rows that are sorted already get the tilings of tokens with this many experts each.
const ASSUMED_TOP_K: usize = 8;

/// Which rows belong to which expert. It is read on the device, and no value in it leads outside a tensor.
///
/// Rows of the output that belong to no expert are left as they were.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Grouping<'a> {
    /// Row `m * k + j` of the output goes to expert `ids[m, j]`. The input has M rows, or M x k like the output.
    Indexed {
        /// M x k of i32. An id that is out of range, such as -1, names no expert.
        ids: &'a Tensor,
        /// M x k of f32: factors on the rows of the output.
        weights: Option<&'a Tensor>,
    },
    /// Expert `e` has the rows from `offsets[e]` up to `offsets[e + 1]` of the input and the output.
    Contiguous {
        /// One row of E + 1 i32 values that never fall.
        offsets: &'a Tensor,
    },
    /// The input and the output have the same room for each expert, of which it uses the first `counts[e]` rows.
    Masked {
        /// One row of E i32 values.
        counts: &'a Tensor,
        /// About what they add up to. It only chooses the tiling.
        expected_rows: usize,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Indexed { top_k: usize, slots_per_input: usize, weighted: bool },
    Contiguous,
    Masked { rows: usize },
}

/// What one call's kernels are specialised on, besides the weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Call {
    kind: Kind,
    tokens: usize,
    x: ActivationsSpec,
    quantized: bool,
    out: MatrixSpec,
}

#[derive(Debug)]
enum Tiler {
    Sorts(Sorter),
    /// The kernel, and its `tables`.
    Cuts(Variant, Tensor),
}

#[derive(Debug)]
struct Prepared {
    call: Call,
    tiler: Tiler,
    table: Table,
    product: BuiltProduct,
}

/// `y = quantize(x) · W[e]ᵀ + bias[e]`, where each row has its own expert `e` of a stack.
#[derive(Debug)]
pub struct GroupedLinear {
    /// The plan of one expert alone.
    dense: LinearPlan,
    stack: Stack,
    rules: TokenRules,
    prepared: RwLock<Vec<Prepared>>,
}

impl GroupedLinear {
    /// Packs `experts`, which have one scheme and one shape, on `device`. It compiles nothing.
    pub fn new(device: &Device, experts: &[Layer]) -> Result<Self> {
        Self::with_options(device, experts, LinearOptions::default())
    }

    /// As [`GroupedLinear::new`], with options.
    pub fn with_options(device: &Device, experts: &[Layer], options: LinearOptions) -> Result<Self> {
        if !(1..=MAX_EXPERTS).contains(&experts.len()) {
            return Err(invalid(format!("a stack has 1 to {MAX_EXPERTS} experts, not {}", experts.len())));
        }
        experts.iter().try_for_each(Layer::validate)?;
        if let Some(index) = experts.iter().position(|layer| kind_of(layer) != kind_of(&experts[0])) {
            return Err(invalid(format!("expert {index} differs from expert 0 in its scheme, its shape or its bias")));
        }
        let (dense, layers) = (LinearPlan::new(device.info(), &experts[0], options)?, Vec::from_iter(experts));
        let (plan, arranged) = StackPlan::new(device.info(), &layers, dense.options().batch_invariant)?;
        let rules = TokenRules::new(device.info(), &plan)?;
        Ok(Self { dense, rules, stack: Stack::new(device, plan, &layers, &arranged)?, prepared: RwLock::default() })
    }

    /// The device that holds it.
    pub fn device(&self) -> &Device {
        self.stack.weights.device()
    }

    /// E, N and K.
    pub fn shape(&self) -> [usize; 3] {
        [self.stack.names.len(), self.stack.plan.outputs(), self.stack.plan.inputs]
    }

    /// Its packed weights.
    pub fn weights(&self) -> &DeviceWeights {
        &self.stack.weights
    }

    /// Compiles what calls like this one need, with any number of rows that rounds up to the same power of two.
    pub fn prepare_for(&self, x: &Tensor, grouping: Grouping, out: &Tensor) -> Result<()> {
        self.call(&x.into(), false, grouping, out)?.map_or(Ok(()), |call| self.compile(call))
    }

    /// As [`prepare_for`](Self::prepare_for), for [`forward_quantized`](Self::forward_quantized).
    pub fn prepare_quantized(&self, x: &QuantizedTensor, grouping: Grouping, out: &Tensor) -> Result<()> {
        self.call(x, true, grouping, out)?.map_or(Ok(()), |call| self.compile(call))
    }

    /// The calls prepared so far, for [`Bundle::add`](bittile::Bundle::add).
    pub fn searches(&self) -> Result<Vec<Box<dyn Search>>> {
        self.prepared().iter().map(|prepared| Ok(Box::new(self.search(&prepared.call)?) as Box<dyn Search>)).collect()
    }

    /// The workspace that every call prepared so far needs, with up to `rows` rows of output.
    pub fn workspace_bytes(&self, rows: usize) -> usize {
        let need = |prepared: &Prepared| {
            let most = match prepared.call.kind {
                Kind::Masked { rows } => rows,
                kind => (self.rules.served(prepared.call.tokens).end() * self.top_k(kind)).min(MAX_TOKENS * MAX_TOP_K),
            };
            prepared.layout(rows.min(most), rows.min(most)).2
        };
        self.prepared().iter().map(need).max().unwrap_or(0)
    }

    /// Queues the GEMM on `stream`. It does not allocate, compile, wait or read `grouping` back.
    pub fn forward(
        &self,
        stream: &Stream,
        x: &Tensor,
        grouping: Grouping,
        out: &mut Tensor,
        workspace: &Buffer,
    ) -> Result<()> {
        self.launch(stream, &x.into(), false, grouping, out, workspace)
    }

    /// As [`forward`](Self::forward), for an input that is already quantized as the scheme says.
    pub fn forward_quantized(
        &self,
        stream: &Stream,
        x: &QuantizedTensor,
        grouping: Grouping,
        out: &mut Tensor,
        workspace: &Buffer,
    ) -> Result<()> {
        self.launch(stream, x, true, grouping, out, workspace)
    }

    /// Replaces one expert at its old addresses, as [`Linear::reload`](crate::Linear::reload) does.
    pub fn reload_expert(&self, stream: &Stream, expert: usize, layer: &Layer) -> Result<()> {
        let [experts, ..] = self.shape();
        if expert >= experts {
            return Err(invalid(format!("there is no expert {expert} in a stack of {experts}")));
        }
        self.stack.reload(stream, expert, &self.stack.accept(layer)?)
    }

    fn prepared(&self) -> RwLockReadGuard<'_, Vec<Prepared>> {
        self.prepared.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn top_k(&self, kind: Kind) -> usize {
        if let Kind::Indexed { top_k, .. } = kind { top_k } else { ASSUMED_TOP_K.min(self.shape()[0]) }
    }

    /// The call that these arguments make, or `None` if they have no rows.
    fn call(&self, x: &QuantizedTensor, quantized: bool, grouping: Grouping, out: &Tensor) -> Result<Option<Call>> {
        let ([experts, n, k], [inputs, cols], plan) = (self.shape(), x.values().shape(), self.stack.plan);
        if cols != k {
            return Err(invalid(format!("the input has {cols} columns, but the experts take {k}")));
        }
        if quantized && plan.reorders {
            return Err(invalid(
                "these experts reorder their input's columns, so they must quantize it; use `forward`",
            ));
        } else if quantized {
            self.dense.check_quantized(x.spec()?)?;
        } else if x.values().dtype() != plan.plan.scheme.dtype {
            let (given, dtype) = (x.values().dtype(), plan.plan.scheme.dtype);
            return Err(invalid(format!("the input is {given}, but the model's type is {dtype}")));
        }
        let expect_row = |what: &str, row: &Tensor, cols: usize| match (row.dtype(), row.shape()) {
            (DType::I32, shape) if shape == [1, cols] => Ok(()),
            (dtype, [r, c]) => Err(invalid(format!("the {what} must be 1 x {cols} of i32, not {r} x {c} of {dtype}"))),
        };
        let (kind, rows, expected) = match grouping {
            Grouping::Indexed { ids, weights } => {
                check_ids(ids)?;
                weights.into_iter().try_for_each(|weights| check_weights(weights, ids))?;
                let [tokens, top_k] = ids.shape();
                let (slots_per_input, rows) = (if inputs == tokens { top_k } else { 1 }, tokens.saturating_mul(top_k));
                if inputs != tokens && inputs != rows {
                    return Err(invalid(format!("the input must have {tokens} or {rows} rows, not {inputs}")));
                }
                (Kind::Indexed { top_k, slots_per_input, weighted: weights.is_some() }, rows, rows)
            }
            Grouping::Contiguous { offsets } => {
                expect_row("offsets", offsets, experts + 1).map(|()| (Kind::Contiguous, inputs, inputs))?
            }
            Grouping::Masked { counts, expected_rows } => {
                if !inputs.is_multiple_of(experts) {
                    return Err(invalid(format!(
                        "{inputs} rows are not the same number for each of {experts} experts"
                    )));
                }
                expect_row("counts", counts, experts)?;
                (Kind::Masked { rows: inputs }, inputs, expected_rows.min(inputs))
            }
        };
        if out.shape() != [rows, n] {
            return Err(invalid(format!("the output must be {rows} x {n}, not {} x {}", out.rows(), out.cols())));
        }
        check_output_type(out)?;
        if rows > MAX_TOKENS * MAX_TOP_K {
            return Err(invalid(format!("a call takes at most {} rows, not {rows}", MAX_TOKENS * MAX_TOP_K)));
        }
        let tokens = self.rules.typical(expected.div_ceil(self.top_k(kind)));
        Ok((rows > 0).then_some(Call { kind, tokens, x: x.spec()?, quantized, out: out.spec()? }))
    }

    fn sort(&self, call: &Call) -> Option<Sort> {
        let (Kind::Indexed { top_k, .. }, [experts, ..]) = (call.kind, self.shape()) else { return None };
        let slots = Slots { experts: experts as i32, held: experts as i32, shared: None };
        let (all, forced) = (0..experts, self.dense.options().tiling);
        Some(Sort::new(&self.rules, slots, [call.tokens, top_k], false, &[all], forced.as_slice()))
    }

    /// The kernel that writes the table of tiles.
    fn tiler(&self, call: &Call) -> (Family, Tiling) {
        let masked = matches!(call.kind, Kind::Masked { .. });
        let bounds = loose(DType::I32, self.shape()[0] + usize::from(!masked));
        let cut = || (cut_into_tiles::family(bounds, *TABLES, *TILES, masked), Tiling::default());
        self.sort(call).map_or_else(cut, |sort| sort.variant())
    }

    fn search(&self, call: &Call) -> Result<ProductSearch> {
        let (gpu, [experts, ..], top_k) = (self.device().info(), self.shape(), self.top_k(call.kind));
        let (rows, factors) = match call.kind {
            Kind::Indexed { slots_per_input, weighted, .. } => (
                Rows { gather: Some(slots_per_input as i32), scatter: Some(top_k as i32) },
                weighted.then(|| routing_specs(top_k)[1]),
            ),
            _ => (Rows::default(), None),
        };
        let kind = match call.kind {
            Kind::Indexed { slots_per_input, .. } => GroupingKey::Indexed { slots_per_input },
            Kind::Contiguous => GroupingKey::Contiguous,
            Kind::Masked { rows } => GroupingKey::Masked { rows },
        };
        let mut counts = vec![0; experts];
        realistic_routing(call.tokens, experts, top_k, 0).ids.iter().for_each(|&id| counts[id as usize] += 1);
        let (&Call { x, quantized, out, tokens, .. }, range) = (call, RowRange::of(call.tokens * top_k));
        let stack = self.stack.plan;
        Ok(ProductSearch {
            product: Product { stack, gated: None, x, quantized, range, rows, factors, out, total: None, gains: None },
            model: CostModel::new(gpu, gpu.target()?),
            batch_invariant: self.dense.options().batch_invariant,
            context: grouped_context(kind, top_k, x.values, quantized),
            rules: self.rules.clone(),
            plans: vec![stack.plan.record(stack.shape()), self.rules.record(&stack)],
            most_rows: if let Kind::Masked { rows } = call.kind { rows } else { tokens * top_k },
            may_persist: self.sort(call).is_none_or(|sort| sort.few.is_none()),
            others: vec![self.tiler(call)],
            keyed_out: None,
            tokens,
            counts,
        })
    }

    fn compile(&self, call: Call) -> Result<()> {
        if self.prepared().iter().any(|prepared| prepared.call == call) {
            return Ok(());
        }
        let (device, search) = (self.device(), self.search(&call)?);
        let helpers = Helpers::new(device, [&search])?;
        let product =
            search.product.build(&helpers, &self.stack, search.choose(device, self.dense.options().tiling)?)?;
        let tables = [Table { positions: 0..self.shape()[0], height: product.tiling().m }];
        let tiler = match (self.sort(&call), self.tiler(&call)) {
            (Some(sort), _) => Tiler::Sorts(sort.build(device, &helpers, &tables)?),
            (None, cut) => Tiler::Cuts(helpers.build(cut)?, Table::upload(device, &tables)?),
        };
        let [table] = tables;
        self.prepared.write().unwrap_or_else(PoisonError::into_inner).push(Prepared { call, tiler, table, product });
        Ok(())
    }

    fn launch(
        &self,
        stream: &Stream,
        x: &QuantizedTensor,
        quantized: bool,
        grouping: Grouping,
        out: &Tensor,
        workspace: &Buffer,
    ) -> Result<()> {
        let Some(call) = self.call(x, quantized, grouping, out)? else { return Ok(()) };
        let suits = |prepared: &&Prepared| {
            let mut own = prepared.call;
            let aligned = serves(own.x.values, call.x.values) && serves(own.out, call.out);
            (own.x.values, own.out) = (call.x.values, call.out);
            aligned && own == call
        };
        let all = self.prepared();
        let best =
            all.iter().filter(suits).max_by_key(|prepared| (prepared.call.x.values.align, prepared.call.out.align));
        let unprepared = || format!("this grouping with {} rows, and these types and alignments", out.rows());
        let prepared = best.ok_or_else(|| Error::NotPrepared { call: unprepared() })?;

        let (groups, factors) = match grouping {
            Grouping::Indexed { ids, weights } => (ids, weights),
            Grouping::Contiguous { offsets: bounds } | Grouping::Masked { counts: bounds, .. } => (bounds, None),
        };
        let ((tiles, sorted), scratch, bytes) = prepared.layout(x.values().rows(), out.rows());
        check_workspace(workspace, bytes, [x.values(), out, groups, factors.unwrap_or(groups)])?;
        let (tiles, order) = (tiles.view(workspace)?, sorted.map(|sorted| sorted.order.view(workspace)).transpose()?);
        match &prepared.tiler {
            Tiler::Sorts(sorter) => {
                sorted.iter().try_for_each(|&to| sorter.launch(stream, groups, None, to, workspace))?
            }
            Tiler::Cuts(kernel, tables) => {
                kernel.launch(stream, &[groups.into(), tables.into(), (&tiles).into(), (out.rows() as i32).into()])?;
            }
        }
        let stacks = std::slice::from_ref(&self.stack);
        let operands =
            Operands { stacks, x, tiles: &tiles, order: order.as_ref(), factors, out, total: [None; 3], gains: None };
        prepared.product.launch(stream, &operands, workspace, scratch)
    }
}

impl Prepared {
    /// Where the tiles and any sort's results lie, where the product's scratch starts, and the size of it all.
    fn layout(&self, inputs: usize, slots: usize) -> ((Region, Option<Sorted>), Arena, usize) {
        let (mut arena, tiles) = (Arena::default(), self.table.most_tiles(slots));
        let results = match &self.tiler {
            Tiler::Sorts(sorter) => {
                let sorted = sorter.reserve(&mut arena, slots, tiles);
                (sorted.tiles, Some(sorted))
            }
            Tiler::Cuts(..) => (arena.matrix(*TILES, tiles + 1), None),
        };
        let scratch = arena;
        self.product.reserve(&mut arena, Extent { inputs, slots, tiles });
        (results, scratch, arena.end)
    }
}
