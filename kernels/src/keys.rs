//! The shipped kernels' and layers' part of stored keys. Users' bundles and tuning results hold this text, so it never
//! changes: a field that is added later is written only where it does not have its default.
//!
//! The patterns name every field, so that a new one does not compile until it has been dealt with here.

use bittile::expansion::{Spelled, spell_fields};
use bittile::lang::{MatrixSpec, WeightsSpec};
use bittile_formats::{DType, RouterKind, Scheme};

use crate::InputPlan;
use crate::device::experts::{Copies, Duties, Extras, Few, Rows, Rule, Slots};
use crate::product::{Fused, Up};
use crate::weights::{RotationPlan, StackPlan, TransformPlan};

impl Spelled for InputPlan {
    fn spelled(&self) -> String {
        let Self { scheme, values, group, layout, packs_e4m3 } = self;
        let fields: [(_, &dyn Spelled); _] =
            [("scheme", scheme), ("values", values), ("group", group), ("layout", layout), ("packs_e4m3", packs_e4m3)];
        spell_fields("", &fields[..fields.len() - usize::from(!packs_e4m3)])
    }
}

impl Spelled for Rows {
    fn spelled(&self) -> String {
        let Self { gather, scatter, by_token, copies } = self;
        let fields: [(_, &dyn Spelled); _] =
            [("gather", gather), ("scatter", scatter), ("by_token", by_token), ("copies", copies)];
        spell_fields("", &fields[..if copies.is_some() { 4 } else { 2 + usize::from(*by_token) }])
    }
}

impl Spelled for Slots {
    fn spelled(&self) -> String {
        let Self { experts, held, shared } = self;
        spell_fields("", &[("experts", experts), ("held", held), ("shared", shared)])
    }
}

impl Spelled for Few {
    fn spelled(&self) -> String {
        let Self { tokens, height, stacks, merges } = self;
        let fields: [(_, &dyn Spelled); _] =
            [("tokens", tokens), ("height", height), ("stacks", stacks), ("merges", merges)];
        spell_fields("", &fields[..3 + usize::from(*merges)])
    }
}

impl Spelled for Rule {
    fn spelled(&self) -> String {
        let Self { kind, scale, terms, extras } = self;
        let fields: [(_, &dyn Spelled); _] = [("kind", kind), ("scale", scale), ("terms", terms), ("extras", extras)];
        spell_fields("", &fields[..3 + usize::from(*extras != Extras::default())])
    }
}

impl Spelled for Extras {
    fn spelled(&self) -> String {
        let Self { logit_scale, jitter, choice_bias, expert_scales } = self;
        let fields: [(_, &dyn Spelled); _] = [
            ("logit_scale", logit_scale),
            ("jitter", jitter),
            ("choice_bias", choice_bias),
            ("expert_scales", expert_scales),
        ];
        spell_fields("", &fields)
    }
}

impl Spelled for Duties {
    fn spelled(&self) -> String {
        let Self { input_norm, router_norm, quantize, copies, second } = self;
        let copies = copies.map(|Copies { count, each }| [count, each]);
        let fields: [(_, &dyn Spelled); _] = [
            ("input_norm", input_norm),
            ("router_norm", router_norm),
            ("quantize", quantize),
            ("copies", &copies),
            ("second", second),
        ];
        spell_fields("", &fields[..if second.is_some() { 5 } else { 3 + usize::from(copies.is_some()) }])
    }
}

/// The name of a layer's [`Plan`](crate::Plan) in a bundle.
pub(crate) fn layer_plan(scheme: Scheme, [n, k]: [usize; 2]) -> String {
    format!("{scheme:#} {n}x{k}")
}

/// The name of the rules for numbers of tokens, of experts whose first projection is such a layer.
pub(crate) fn token_rules(scheme: Scheme, shape: [usize; 2]) -> String {
    format!("experts {}", layer_plan(scheme, shape))
}

/// The name of their rule for f16 results.
pub(crate) fn f16_rule(scheme: Scheme, shape: [usize; 2]) -> String {
    format!("f16 results of {}", token_rules(scheme, shape))
}

fn order(batch_invariant: bool) -> &'static str {
    if batch_invariant { " batch-invariant" } else { "" }
}

/// The mode of a dense layer's problem. The GEMM's specs do not always tell which kernels come before it, and a bundle
/// has to hold those too. `gathered` is K, if the columns are reordered.
pub(crate) fn dense_mode(scheme: Scheme, gathered: Option<usize>, batch_invariant: bool) -> String {
    let input = scheme.input.map(|input| format!("{input} from {}", scheme.dtype)).unwrap_or_default();
    let gathered = gathered.map(|k| format!(" gathered from {k}")).unwrap_or_default();
    format!("{input}{gathered}{}", order(batch_invariant))
}

/// What follows that mode for a product with steps around it.
pub(crate) fn steps_mode(TransformPlan { factors, rotations }: TransformPlan, fused: Option<Fused>) -> String {
    let transforms = |factors: bool, rotations: &[Option<RotationPlan>]| {
        let text = |(side, rotation): (usize, &Option<RotationPlan>)| {
            let RotationPlan { sides, types, signs, places } = rotation.as_ref()?;
            let fields: [(_, &dyn Spelled); _] =
                [("sides", sides), ("types", types), ("signs", signs), ("places", places)];
            Some(spell_fields(&format!(" rotation{side}"), &fields))
        };
        let factors = factors.then(|| " factors".to_owned());
        factors.into_iter().chain(rotations.iter().enumerate().filter_map(text)).collect::<String>()
    };
    let own = transforms(factors, &rotations);
    let Some(Fused { norm, before, after, up, next }) = fused else { return own };
    let input = |stack: StackPlan| {
        let TransformPlan { factors, rotations } = stack.transforms;
        dense_mode(stack.plan.scheme, stack.reorders.then_some(stack.inputs), false)
            + &transforms(factors, &rotations[..1])
    };
    let up =
        up.map(|Up { stack, apart, activation: _ }| format!(" up({}) apart={apart}", input(stack))).unwrap_or_default();
    let next = next.map(|next| format!(" next({})", input(next))).unwrap_or_default();
    format!("{own} fused norm={norm} before={} after={}{up}{next}", before.is_some(), after.is_some())
}

/// The mode of a problem of experts that take `k` columns. `up` is the scheme of the up projection, if they are gates.
pub(crate) fn experts_mode(
    scheme: Scheme,
    (WeightsSpec { experts, n, .. }, k): (WeightsSpec, usize),
    up: Option<Scheme>,
    batch_invariant: bool,
    context: &str,
) -> String {
    let role = if up.is_some() { "gate+up" } else { "experts" };
    let up = up.map(|up| format!(" up {up:#}")).unwrap_or_default();
    format!("{scheme:#} {role} {experts}x{n}x{k}{}{up} {context}", order(batch_invariant))
}

/// The mode of a problem of experts that are not quantized.
pub(crate) fn plain_experts_mode(batch_invariant: bool, context: &str) -> String {
    format!("unquantized experts{} {context}", order(batch_invariant))
}

/// The type that the problem of a block's down projection names as its output.
pub(crate) fn slot_output_type(tokens: usize, result: DType, batch_invariant: bool) -> DType {
    const MOST_TOKENS_IN_F32: usize = 256;
    if tokens <= MOST_TOKENS_IN_F32 || batch_invariant { DType::F32 } else { result }
}

/// What the other kernels of a call to an MoE block depend on.
pub(crate) struct BlockContext {
    pub x: MatrixSpec,
    pub out: MatrixSpec,
    pub top_k: usize,
    pub slots: Slots,
    /// Where each pool's positions end.
    pub pools: Vec<usize>,
    /// The inner width of a shared expert that is not quantized.
    pub plain: Option<usize>,
    pub mapped: bool,
    pub router: Option<Rule>,
    /// Whatever else its kernels depend on, which is nothing for most blocks.
    pub others: Vec<String>,
}

impl BlockContext {
    pub fn text(&self) -> String {
        let Self { x, out, top_k, slots: Slots { experts, held, shared }, pools, plain, mapped, router, others } = self;
        let ends = format!("x={}/{} out={}/{}", x.dtype, x.align, out.dtype, out.align);
        let pools = pools.iter().map(usize::to_string).collect::<Vec<_>>().join(", ");
        let shared = format!("{}/{}", shared.unwrap_or(-1), plain.unwrap_or(0));
        let router = router.map(router_text).unwrap_or_default();
        format!("{ends} top={top_k}/{experts} held={held} banks=[{pools}] shared={shared} map={mapped} {router}")
            + &others.concat()
    }
}

fn router_text(Rule { kind, scale, terms, extras }: Rule) -> String {
    let kind = match kind {
        RouterKind::SoftmaxThenTopK { renormalize } => format!("SoftmaxThenTopK {{ renormalize: {renormalize} }}"),
        RouterKind::TopKThenSoftmax => "TopKThenSoftmax".into(),
        RouterKind::GroupedSigmoid { groups, kept_groups, renormalize } => {
            format!("GroupedSigmoid {{ groups: {groups}, kept_groups: {kept_groups}, renormalize: {renormalize} }}")
        }
        other => other.spelled(),
    };
    let extras = if extras == Extras::default() { String::new() } else { format!(" extras={}", extras.spelled()) };
    format!("router={kind} scale={scale} terms={terms}{extras}")
}

/// How the rows of a grouped GEMM belong to experts.
pub(crate) enum GroupingKey {
    Indexed { slots_per_input: usize },
    Contiguous,
    Masked { rows: usize },
}

/// What the other kernels of a grouped GEMM depend on.
pub(crate) fn grouped_context(grouping: GroupingKey, top_k: usize, x: MatrixSpec, quantized: bool) -> String {
    let grouping = match grouping {
        GroupingKey::Indexed { slots_per_input } => format!("indexed/{slots_per_input}"),
        GroupingKey::Contiguous => "contiguous".into(),
        GroupingKey::Masked { rows } => format!("masked/{rows}"),
    };
    format!("{grouping} top={top_k} x={}/{} quantized={quantized}", x.dtype, x.align)
}
