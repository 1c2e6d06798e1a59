//! The three grouped GEMMs that engines call, for those that sort or activate by themselves.

use std::fmt;

use bittile::lang::{ActivationsSpec, MatrixSpec};
use bittile::tune::{Helpers, Search};
use bittile::{
    Buffer, Device, DeviceWeights, Family, QuantizedTensor, Result, RowRange, Stream, Tensor, Tiling, Variant,
};
use bittile_formats::{DType, Layer};

use super::rules::TokenRules;
use super::sorter::{Sort, Sorted, Sorter, TABLES, Table};
use super::{MAX_EXPERTS, MAX_TOKENS, MAX_TOP_K, check_ids, check_weights};
use crate::call::arena::{Arena, Region, loose};
use crate::call::{Call, PreparedCalls, check_output, check_workspace, describe_ends};
use crate::device::experts::{Rows, Slots, TILES, cut_into_tiles, routing_specs};
use crate::keys::{GroupingKey, grouped_context};
use crate::product::{
    BuiltProduct, ExpertLoad, Extent, Grouped, Load, Operands, Product, ProductSearch, realistic_routing,
};
use crate::weights::{Adjust, Allocator, Mover, Stack, kind_of};
use crate::{LinearOptions, LinearPlan, Storage, invalid};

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
struct GroupedCall {
    kind: Kind,
    tokens: usize,
    x: ActivationsSpec,
    quantized: bool,
    out: MatrixSpec,
}

impl Call for GroupedCall {
    fn ends(&mut self) -> [&mut MatrixSpec; 2] {
        [&mut self.x.values, &mut self.out]
    }
}

impl fmt::Display for GroupedCall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "this grouping of about {} tokens, {}", self.tokens, describe_ends(self.x, self.out))
    }
}

#[derive(Debug)]
enum Tiler {
    Sorts(Sorter),
    /// The kernel, and its `tables`.
    Cuts(Variant, Tensor),
}

#[derive(Debug)]
struct GroupedKernels {
    tiler: Tiler,
    table: Table,
    product: BuiltProduct,
}

/// `y = quantize(x) · W[e]ᵀ + bias[e]`, where each row has its own expert `e` of a stack.
#[derive(Debug)]
pub struct GroupedLinear {
    plan: LinearPlan,
    pub(crate) stack: Stack,
    rules: TokenRules,
    prepared: PreparedCalls<GroupedCall, GroupedKernels>,
}

impl GroupedLinear {
    /// Packs `experts`, which have one scheme and one shape, on `device`. It compiles nothing.
    pub fn new(device: &Device, experts: &[Layer]) -> Result<Self> {
        Self::with_options(device, experts, LinearOptions::default())
    }

    /// As [`GroupedLinear::new`], with options.
    pub fn with_options(device: &Device, experts: &[Layer], options: LinearOptions) -> Result<Self> {
        Self::in_storage(device, experts, options, Storage::Owned)
    }

    /// As [`GroupedLinear::with_options`], in memory that may be the caller's.
    #[doc(hidden)]
    pub fn in_storage(device: &Device, experts: &[Layer], options: LinearOptions, storage: Storage) -> Result<Self> {
        Self::adjusted(device, experts, options, storage, &mut |_, _| Ok(()))
    }

    pub(crate) fn adjusted(
        device: &Device,
        experts: &[Layer],
        options: LinearOptions,
        storage: Storage,
        adjust: Adjust,
    ) -> Result<Self> {
        if !(1..=MAX_EXPERTS).contains(&experts.len()) {
            return Err(invalid(format!("a stack has 1 to {MAX_EXPERTS} experts, not {}", experts.len())));
        }
        if let Some(index) = experts.iter().position(|layer| kind_of(layer) != kind_of(&experts[0])) {
            return Err(invalid(format!("expert {index} differs from expert 0 in its scheme, its shape or its bias")));
        }
        let layers = Vec::from_iter(experts);
        let (mut plan, arranged) = LinearPlan::with_weights(device.info(), &layers, options)?;
        adjust(vec![&mut plan.stack], Vec::new())?;
        let rules = TokenRules::new(device.info(), &plan.stack)?;
        let stack = Stack::new(&mut Allocator::new(device, storage), plan.stack, &layers, &arranged)?;
        Ok(Self { plan, rules, stack, prepared: PreparedCalls::new() })
    }

    pub(crate) fn moved(&self, mover: &mut Mover) -> Result<Self> {
        let stack = self.stack.moved(mover, "")?;
        Ok(Self { plan: self.plan, stack, rules: self.rules.clone(), prepared: self.prepared.shared() })
    }

    /// The device that holds it.
    pub fn device(&self) -> &Device {
        self.stack.device()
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
        self.prepared.prepare(self.call(&x.into(), false, grouping, out)?, |call| self.build(&call))
    }

    /// As [`prepare_for`](Self::prepare_for), for [`forward_quantized`](Self::forward_quantized).
    pub fn prepare_quantized(&self, x: &QuantizedTensor, grouping: Grouping, out: &Tensor) -> Result<()> {
        self.prepared.prepare(self.call(x, true, grouping, out)?, |call| self.build(&call))
    }

    /// The calls prepared so far, for [`Bundle::add`](bittile::Bundle::add).
    pub fn searches(&self) -> Result<Vec<Box<dyn Search>>> {
        Ok(self.prepared.all().iter().map(|(call, _)| Box::new(self.search(call)) as Box<dyn Search>).collect())
    }

    /// The workspace that every call prepared so far needs, with up to `rows` rows of output.
    pub fn workspace_bytes(&self, rows: usize) -> usize {
        self.prepared.most(|call, kernels| {
            let most = match call.kind {
                Kind::Masked { rows } => rows,
                kind => (self.rules.served(call.tokens).end() * self.top_k(kind)).min(MAX_TOKENS * MAX_TOP_K),
            };
            kernels.regions(rows.min(most), rows.min(most)).bytes
        })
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

    fn top_k(&self, kind: Kind) -> usize {
        if let Kind::Indexed { top_k, .. } = kind { top_k } else { ASSUMED_TOP_K.min(self.shape()[0]) }
    }

    /// The call that these arguments make, or `None` if they have no rows.
    fn call(
        &self,
        x: &QuantizedTensor,
        quantized: bool,
        grouping: Grouping,
        out: &Tensor,
    ) -> Result<Option<GroupedCall>> {
        let [experts, n, _] = self.shape();
        let inputs = x.values().rows();
        self.stack.plan.check_input("the experts take", x, quantized)?;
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
        check_output(out, [rows, n])?;
        if rows > MAX_TOKENS * MAX_TOP_K {
            return Err(invalid(format!("a call takes at most {} rows, not {rows}", MAX_TOKENS * MAX_TOP_K)));
        }
        let tokens = self.rules.typical(expected.div_ceil(self.top_k(kind)));
        Ok((rows > 0).then_some(GroupedCall { kind, tokens, x: x.spec()?, quantized, out: out.spec()? }))
    }

    fn sort(&self, call: &GroupedCall) -> Option<Sort> {
        let (Kind::Indexed { top_k, .. }, [experts, ..]) = (call.kind, self.shape()) else { return None };
        let slots = Slots { experts: experts as i32, held: experts as i32, shared: None };
        let (all, forced) = (0..experts, self.plan.options().tiling);
        Some(Sort::new(&self.rules, slots, [call.tokens, top_k], false, &[all], forced.as_slice()))
    }

    /// The kernels that write the table of tiles.
    fn tiler(&self, call: &GroupedCall) -> Vec<(Family, Tiling)> {
        let masked = matches!(call.kind, Kind::Masked { .. });
        let bounds = loose(DType::I32, self.shape()[0] + usize::from(!masked));
        let cut = || vec![(cut_into_tiles::family(bounds, *TABLES, *TILES, masked), Tiling::default())];
        self.sort(call).map_or_else(cut, |sort| sort.variants())
    }

    fn search(&self, call: &GroupedCall) -> ProductSearch {
        let &GroupedCall { kind, tokens, x, quantized, out } = call;
        let (stack, top_k) = (self.stack.plan, self.top_k(kind));
        let (key, grouped) = match kind {
            Kind::Indexed { slots_per_input, weighted, .. } => {
                let rows =
                    Rows { gather: Some(slots_per_input as i32), scatter: Some(top_k as i32), ..Rows::default() };
                let factors = weighted.then(|| routing_specs(top_k)[1]);
                (GroupingKey::Indexed { slots_per_input }, Grouped { rows, factors, ..Grouped::default() })
            }
            Kind::Contiguous => (GroupingKey::Contiguous, Grouped::default()),
            Kind::Masked { rows } => (GroupingKey::Masked { rows }, Grouped::default()),
        };
        let mut counts = vec![0; self.shape()[0]];
        realistic_routing(tokens, counts.len(), top_k, 0).ids.iter().for_each(|&id| counts[id as usize] += 1);
        let load = ExpertLoad {
            tokens,
            served: self.rules.served(tokens),
            counts,
            most_rows: if let Kind::Masked { rows } = kind { rows } else { tokens * top_k },
            height: self.rules.height_for_few(tokens),
            may_persist: self.sort(call).is_none_or(|sort| sort.few.is_none()),
            context: grouped_context(key, top_k, x.values, quantized),
            keyed_out: None,
        };
        let product = Product {
            stack,
            x,
            quantized,
            range: RowRange::of(tokens * top_k),
            out,
            grouped: Some(grouped),
            fused: None,
        };
        let mut search = self.plan.search_for(product, Load::Experts(load));
        search.plans.push(self.rules.record(&stack));
        search.others.extend(self.tiler(call));
        search
    }

    fn build(&self, call: &GroupedCall) -> Result<GroupedKernels> {
        let (device, search) = (self.device(), self.search(call));
        let helpers = Helpers::new(device, [&search])?;
        let product = search.build(device, &helpers)?;
        let table = Table { positions: 0..self.shape()[0], height: product.tiling().m };
        let tables = std::slice::from_ref(&table);
        let tiler = match self.sort(call) {
            Some(sort) => Tiler::Sorts(sort.build(device, &helpers, tables)?),
            None => Tiler::Cuts(helpers.build(self.tiler(call).remove(0))?, Table::upload(device, tables)?),
        };
        Ok(GroupedKernels { tiler, table, product })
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
        let (groups, factors) = match grouping {
            Grouping::Indexed { ids, weights } => (ids, weights),
            Grouping::Contiguous { offsets: bounds } | Grouping::Masked { counts: bounds, .. } => (bounds, None),
        };
        self.prepared.launch(call, |kernels| {
            let Regions { tiles, sorted, scratch, bytes } = kernels.regions(x.values().rows(), out.rows());
            check_workspace(workspace, bytes, [x.values(), out, groups, factors.unwrap_or(groups)])?;
            let tiles = tiles.view(workspace)?;
            let order = sorted.map(|sorted| sorted.order.view(workspace)).transpose()?;
            match &kernels.tiler {
                Tiler::Sorts(sorter) => {
                    sorted.iter().try_for_each(|&to| sorter.launch(stream, groups, None, to, workspace))
                }
                Tiler::Cuts(kernel, tables) => {
                    kernel.launch(stream, &[groups.into(), tables.into(), (&tiles).into(), (out.rows() as i32).into()])
                }
            }?;
            let dense = Operands::new(std::slice::from_ref(&self.stack), x, out);
            let operands = Operands { tiles: Some(&tiles), order: order.as_ref(), factors, ..dense };
            kernels.product.launch(stream, &operands, workspace, scratch)
        })
    }
}

/// The workspace of one call.
struct Regions {
    tiles: Region,
    sorted: Option<Sorted>,
    /// Where the product's scratch starts.
    scratch: Arena,
    bytes: usize,
}

impl GroupedKernels {
    fn regions(&self, inputs: usize, slots: usize) -> Regions {
        let mut arena = Arena::default();
        let most_tiles = self.table.most_tiles(slots);
        let sorted = match &self.tiler {
            Tiler::Sorts(sorter) => Some(sorter.reserve(&mut arena, slots, most_tiles)),
            Tiler::Cuts(..) => None,
        };
        let tiles = sorted.map_or_else(|| arena.matrix(*TILES, most_tiles + 1), |sorted| sorted.tiles);
        let scratch = arena;
        self.product.reserve(&mut arena, Extent { inputs, slots, tiles: Some(most_tiles) });
        Regions { tiles, sorted, scratch, bytes: arena.end }
    }
}
