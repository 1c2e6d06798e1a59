//! The planner of release 0.1, whose bundles do not record their plans. It is frozen, and so repeats facts about GPUs
//! instead of asking [`Target`](bittile::Target), whose answers change.

use bittile_formats::{Code, DType, InputGranularity, InputScheme, Rounding, ScaleLayout, Scheme};

use super::recorded::{Decisions, InputForm};

const PACKING: u32 = 1;

/// `None` where that release refused the scheme.
pub(super) fn plan(scheme: &Scheme, sm: u32, k: usize) -> Option<Decisions> {
    if scheme.weights.is_compound() || sm < 80 && [scheme.dtype, scheme.out].contains(&DType::Bf16) {
        return None;
    }
    let decodes = |operand: &DType| multiplies(sm, *operand) && holds(scheme, *operand);
    let Some(input) = scheme.input else {
        let operand = Some(scheme.dtype).filter(decodes)?;
        return Some(Decisions {
            operand,
            packing: PACKING,
            block_scaled: false,
            input: None,
            packs_by_values: false,
            nibbles: false,
        });
    };
    let group = match input.granularity {
        InputGranularity::Group(size) if (size as usize) < k => Some(size),
        _ => None,
    };
    let (weight_group, scale_type) = (scheme.weights.granularity.cols(), input.rounding.scale_type());
    let scales_match = sm == 120 && group == weight_group && scale_type == scheme.weights.scale_type;
    let block_scaled = |operand| {
        use DType::{E2m1, E4m3, E5m2, E8m0};
        scales_match
            && matches!((operand, scale_type, group), (E4m3 | E5m2 | E2m1, E8m0, Some(32)) | (E2m1, E4m3, Some(16)))
    };
    let whole_steps = |operand: DType| {
        let step = 256 / operand.bits();
        let fits = |size: u32| size.is_multiple_of(step) || !size.is_multiple_of(16) && size > step;
        operand != DType::E2m1 && [group, weight_group].into_iter().flatten().all(fits)
    };
    let narrow: &[DType] = match input.dtype {
        DType::I4 => &[DType::I4, DType::I8],
        DType::I8 => &[DType::I8],
        DType::E4m3 | DType::E5m2 => &[DType::E4m3, DType::E5m2],
        _ => &[DType::E2m1],
    };
    let whole_bytes = narrow.iter().copied().filter(|operand| operand.bits() > 4 || k.is_multiple_of(2));
    let native = whole_bytes.filter(|&operand| block_scaled(operand) || whole_steps(operand));
    let operand = native.chain([scheme.dtype, DType::Bf16]).find(decodes)?;
    let input = Some(input_form(input, group, operand, sm)?);
    Some(Decisions {
        operand,
        packing: PACKING,
        block_scaled: block_scaled(operand),
        input,
        packs_by_values: false,
        nibbles: false,
    })
}

fn multiplies(sm: u32, operand: DType) -> bool {
    match operand {
        DType::F16 | DType::I8 => true,
        DType::Bf16 => sm >= 80,
        DType::I4 => sm < 90,
        DType::E4m3 | DType::E5m2 => matches!(sm, 89..100 | 120..),
        DType::E2m1 => sm == 120,
        _ => false,
    }
}

fn holds(scheme: &Scheme, operand: DType) -> bool {
    let (code, zero_point) = (scheme.weights.code, scheme.weights.zero_point);
    match (code, operand) {
        (Code::Codebook(_), DType::F16) => (1.0 / 1024.0..=65504.0).contains(&code.max_magnitude()),
        (Code::Int { .. }, DType::F16) | (_, DType::Bf16) => true,
        (Code::Int { bits }, DType::I8 | DType::I4) => u32::from(bits) + u32::from(zero_point) <= operand.bits(),
        (Code::Int { bits }, DType::E4m3) => bits <= 4,
        (Code::Float { exponent: 5, mantissa: 2 }, DType::F16 | DType::E5m2) => true,
        (Code::Float { exponent, .. }, DType::F16) => exponent <= 4,
        (Code::Float { exponent, mantissa }, DType::E4m3) => exponent <= 4 && mantissa <= 3,
        (Code::Float { exponent: 2, mantissa: 1 }, DType::E2m1) => true,
        _ => false,
    }
}

fn input_form(input: InputScheme, group: Option<u32>, operand: DType, sm: u32) -> Option<InputForm> {
    let values = if matches!(operand, DType::E4m3 | DType::E5m2) { input.dtype } else { operand };
    let odd_group = group.is_some_and(|size| !size.is_power_of_two() || !(16..=2048).contains(&size));
    if odd_group || values != input.dtype && input.rounding == Rounding::Vllm && !input.symmetric {
        return None;
    }
    let layout = match (input.rounding.scale_type(), values) {
        (DType::E4m3, DType::F16 | DType::Bf16) | (DType::E8m0, DType::Bf16) => None,
        (DType::E8m0, _) if sm >= 100 => Some(ScaleLayout::PackedUe8m0),
        _ => Some(ScaleLayout::ColumnMajor),
    };
    Some(InputForm { values, group, layout: group.and(layout), packs_e4m3: false })
}
