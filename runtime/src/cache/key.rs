//! The text by which bundles and tuning results find a kernel. Users' files hold it, so it never changes.
//!
//! Whatever is added later, a parameter or a field, is left out of the text while it has its default. Parameters count
//! by position, so a new one goes last. Types, codes and schemes appear in their documented notation.

use bittile_compiler::lang::{ActivationsSpec, InputGroups, MatrixSpec, WeightsSpec};
use bittile_formats::{
    Activation, Code, DType, GroupScales, InputGranularity, InputScheme, PackedLayout, Rounding, RouterKind,
    ScaleLayout, Scoring,
};

use crate::kernel::{Spec, Spelled, spell_fields, spell_name, spell_wrapped};

/// The version of the weights' layout that keys do not mention.
pub(super) const FIRST_PACKING: u32 = 1;
/// The spellings of trace-time values that count as defaults.
const DEFAULT_VALUES: [&str; 2] = ["None,", "false,"];

/// A kernel and its parameters, each with whether it is written. `packing` is the version of the weights' layout.
pub(crate) fn family<'a>(id: &str, parameters: impl Iterator<Item = (&'a Spec, bool)>, packing: u32) -> String {
    let present = parameters.enumerate().filter_map(|(position, (spec, writable))| {
        Some(format!("{position}={}{}", flag(writable, "mut "), parameter(spec, packing)?))
    });
    format!("{id}({})", present.collect::<Vec<_>>().join("; "))
}

/// The variants of a family for one architecture.
pub(super) fn variants(family: &str, sm: u32) -> String {
    format!("{family} sm_{sm}")
}

/// The architecture in a key that [`variants`] made.
pub(super) fn architecture(key: &str) -> Option<u32> {
    key.rsplit_once(" sm_")?.1.parse().ok()
}

/// A problem, apart from its range of M.
pub(crate) fn subject(family: &str, mode: &str) -> String {
    format!("{family} {mode}")
}

/// A layer's plan for one architecture.
pub(super) fn plan(name: &str, sm: u32) -> String {
    format!("{name} sm_{sm}")
}

/// Weights that kernels from a file of format 1 read. That format does not say how they were planned.
pub(crate) fn unplanned(sm: u32, code: Code, operand: DType, n: u32) -> String {
    format!("{code} as {operand} n={n} sm_{sm}")
}

fn flag(is_set: bool, text: &str) -> &str {
    if is_set { text } else { "" }
}

fn parameter(spec: &Spec, packing: u32) -> Option<String> {
    match spec {
        Spec::Absent | Spec::Counters(false) => None,
        Spec::Value(Ok(text)) if DEFAULT_VALUES.contains(&text.as_str()) => None,
        Spec::Value(Ok(text) | Err(text)) => Some(format!("value {text}")),
        Spec::Matrix(spec) => Some(matrix(spec)),
        Spec::Weights(spec) => Some(weights(spec, packing)),
        Spec::Activations(spec) => Some(activations(spec)),
        Spec::Integer => Some("integer".into()),
        Spec::Float => Some("float".into()),
        Spec::Counters(true) => Some("counters".into()),
    }
}

fn matrix(MatrixSpec { dtype, cols, align, .. }: &MatrixSpec) -> String {
    format!("{dtype} cols={cols} align={align}")
}

fn activations(&ActivationsSpec { values, groups, row_scales, zero_points, .. }: &ActivationsSpec) -> String {
    let scales = |InputGroups { size, layout, dtype, packs_e4m3, .. }| {
        format!(" groups={size}/{dtype}/{}{}", layout_name(layout), flag(packs_e4m3, "/bytes"))
    };
    let groups = groups.map(scales).unwrap_or_default();
    let flags = [flag(row_scales, " row_scales"), flag(zero_points, " zero_points")].concat();
    format!("activations {}{groups}{flags}", matrix(&values))
}

fn weights(&WeightsSpec { layout, n, k, experts, .. }: &WeightsSpec, packing: u32) -> String {
    let PackedLayout { code, operand, groups, zero_points, row_scales, offsets, multipliers, folded, .. } = layout;
    let scales =
        |GroupScales { size, dtype, per_panel, .. }| format!(" groups={size}/{dtype}{}", flag(per_panel, "/panel"));
    let groups = groups.map(scales).unwrap_or_default();
    let levels = multipliers.map(|levels| format!(" multipliers={levels}")).unwrap_or_default();
    let flags =
        [flag(row_scales, " row_scales"), flag(zero_points, " zero_points"), flag(offsets, " offsets"), &levels];
    let flags = flags.concat() + flag(folded, " folded") + flag(layout.nibbles, " nibbles");
    let version = format!(" packing={packing}");
    format!(
        "weights {code:#} as {operand} {experts}x{n}x{k}{groups}{flags}{}",
        flag(packing != FIRST_PACKING, &version)
    )
}

fn layout_name(layout: ScaleLayout) -> &'static str {
    match layout {
        ScaleLayout::RowMajor => "row-major",
        ScaleLayout::ColumnMajor => "column-major",
        ScaleLayout::PackedUe8m0 => "packed-ue8m0",
    }
}

impl Spelled for ScaleLayout {
    fn spelled(&self) -> String {
        spell_name(layout_name(*self))
    }
}

impl Spelled for DType {
    fn spelled(&self) -> String {
        spell_name(self)
    }
}

impl Spelled for InputScheme {
    fn spelled(&self) -> String {
        let Self { dtype, granularity, dynamic, symmetric, rounding, .. } = self;
        let fields: [(_, &dyn Spelled); _] = [
            ("dtype", dtype),
            ("granularity", granularity),
            ("dynamic", dynamic),
            ("symmetric", symmetric),
            ("rounding", rounding),
        ];
        spell_fields("", &fields)
    }
}

// The enums below are non-exhaustive. A variant that has no arm yet gets a spelling that no other has.

impl Spelled for InputGranularity {
    fn spelled(&self) -> String {
        match self {
            Self::Tensor => spell_name("tensor"),
            Self::Token => spell_name("token"),
            Self::Group(size) => spell_wrapped("group", size),
            other => unlisted(other),
        }
    }
}

impl Spelled for Rounding {
    fn spelled(&self) -> String {
        spell_name(match self {
            Self::Standard => "standard",
            Self::Vllm => "vllm",
            Self::DeepGemm => "deepgemm",
            Self::DeepGemmUe8m0 => "deepgemmue8m0",
            Self::Mx => "mx",
            Self::Nvfp4 => "nvfp4",
            Self::ModelOptNvfp4 => "modeloptnvfp4",
            Self::MxFloor => "mxfloor",
            Self::MxEven => "mxeven",
            other => return unlisted(other),
        })
    }
}

impl Spelled for Activation {
    fn spelled(&self) -> String {
        match self {
            Self::Silu => spell_name("Silu"),
            Self::Gelu => spell_name("Gelu"),
            Self::GeluTanh => spell_name("GeluTanh"),
            Self::ClampedSwiglu { limit, alpha } => {
                spell_fields("ClampedSwiglu", &[("limit", limit), ("alpha", alpha)])
            }
            other => unlisted(other),
        }
    }
}

impl Spelled for RouterKind {
    fn spelled(&self) -> String {
        match self {
            Self::SoftmaxThenTopK { renormalize } => spell_fields("SoftmaxThenTopK", &[("renormalize", renormalize)]),
            Self::TopKThenSoftmax => spell_name("TopKThenSoftmax"),
            Self::GroupedSigmoid { groups, kept_groups, renormalize } => spell_fields(
                "GroupedSigmoid",
                &[("groups", groups), ("kept_groups", kept_groups), ("renormalize", renormalize)],
            ),
            Self::Scored(Scoring { score, groups, kept_groups, group_top, renormalize, .. }) => spell_fields(
                &format!("Scored{score:?}"),
                &[
                    ("groups", groups),
                    ("kept_groups", kept_groups),
                    ("group_top", group_top),
                    ("renormalize", renormalize),
                ],
            ),
            other => unlisted(other),
        }
    }
}

fn unlisted(variant: &impl serde::Serialize) -> String {
    crate::kernel::spell(variant).expect("variants hold only plain data")
}

#[cfg(test)]
mod tests {
    use bittile_formats::{QuantizedMatrix, Scheme};

    use super::*;
    use crate::DeviceWeights;
    use crate::kernel::spell;

    fn specs() -> (ActivationsSpec, WeightsSpec, InputScheme) {
        let scheme: Scheme = "FP8_BLOCK".parse().unwrap();
        let matrix = QuantizedMatrix::placeholder(scheme.weights, 128, 256).unwrap();
        let groups = InputGroups::new(128, ScaleLayout::ColumnMajor, DType::F32);
        let x = ActivationsSpec::new(MatrixSpec::new(DType::E4m3, 256, 16), Some(groups), true, true);
        (x, DeviceWeights::spec_of(&[matrix], DType::E4m3).unwrap(), scheme.input.unwrap())
    }

    #[test]
    fn the_text_is_fixed_and_later_parameters_at_their_defaults_leave_it_alone() {
        let (x, w, _) = specs();
        let mut specs = vec![x.into(), Spec::Absent, w.into(), Spec::Counters(true), Spec::Value(Ok("7,".into()))];
        let text = |specs: &[Spec], packing| family("id", specs.iter().map(|spec| (spec, false)), packing);
        let expected = "id(0=activations e4m3 cols=256 align=16 groups=128/f32/column-major row_scales zero_points; \
                        2=weights e4m3 as e4m3 1x128x256 groups=128/f32/panel; 3=counters; 4=value 7,)";
        assert_eq!(text(&specs, 1), expected);
        specs.extend([Spec::Absent, Spec::Counters(false), Spec::Value(Ok(false.spelled()))]);
        specs.push(Spec::Value(Ok(None::<i32>.spelled())));
        assert_eq!(text(&specs, 1), expected);
        assert_eq!(text(&specs, 2), expected.replace("/panel", "/panel packing=2"));
    }

    /// These structs are non-exhaustive, so rustc does not notice a field that the keys leave out. Two kernels would
    /// then share a key.
    #[test]
    fn every_field_is_in_the_keys() {
        let (x, w, input) = specs();
        let fields = |value: serde_json::Value| value.as_object().unwrap().len();
        let structs = serde_json::json!([x.values, x.groups, x, w.layout.groups, w.layout, w, input]);
        let counts: Vec<_> = structs.as_array().unwrap().iter().cloned().map(fields).collect();
        assert_eq!(counts, [3, 3, 4, 3, 5, 4, 5], "write the new field above, unless it has its default");
    }

    /// Files of format 1 hold what serde made of these types.
    #[test]
    fn values_are_spelled_as_format_1_has_them() {
        fn check<T: Spelled + serde::Serialize>(values: impl IntoIterator<Item = T>) {
            values.into_iter().for_each(|value| assert_eq!(value.spelled(), spell(&value).unwrap()));
        }
        use DType::*;
        check([F32, F16, Bf16, I32, I8, U8, I4, E4m3, E5m2, E2m1, E8m0]);
        check(Rounding::ALL);
        check([ScaleLayout::RowMajor, ScaleLayout::ColumnMajor, ScaleLayout::PackedUe8m0]);
        check([InputGranularity::Tensor, InputGranularity::Token]);
        check([Some((specs().2, vec![[1, -2]])), None]);
        check([Activation::Silu, Activation::Gelu, Activation::GeluTanh]);
        check([Activation::ClampedSwiglu { limit: 7.0, alpha: 1.702 }]);
        check([RouterKind::SoftmaxThenTopK { renormalize: true }, RouterKind::TopKThenSoftmax]);
        check([RouterKind::GroupedSigmoid { groups: 8, kept_groups: 4, renormalize: false }]);
    }
}
