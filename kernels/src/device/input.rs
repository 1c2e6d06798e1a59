//! The kernels that prepare a GEMM's input.

use bittile::lang::*;
use bittile::{Tiling, device_fn, quant_kernel};
use bittile_formats::InputScheme;

use super::rounding::{Extremes, Grid, Stored, is_finite};
use crate::InputPlan;

/// The most columns that a block looks at together while it finds a row's extremes.
const WIDEST_SPAN: i32 = 8192;

/// Quantizes `x` into `out`, with the bits of the host's quantizer. `t.split` blocks share the columns of a row.
///
/// `stored` is a row of the layer's scale, zero point and global scale. `columns`, if given, is a row that names the
/// column of `x` behind each of `out`, or -1 for a zero. A dynamic scale per tensor needs the result of [`extremes`].
#[quant_kernel(id = "bittile_kernels::input::kernels::quantize", grid = [x.rows().div_ceil(t.m), t.split])]
pub(crate) fn quantize(
    x: Matrix<Any>,
    stored: Matrix<f32>,
    columns: Option<Matrix<i32>>,
    extremes: Option<Matrix<f32>>,
    out: ActivationsMut,
    plan: InputPlan,
    t: Tiling,
) {
    quantize_rows(x, [block_id(0) * t.m; 2], stored, columns, extremes, out, plan, t);
}

/// The body of [`quantize`] for `t.m` rows, which it takes at `source` and writes at `row`. Either may be a column.
#[allow(clippy::too_many_arguments)]
pub(crate) fn quantize_rows(
    x: Matrix<Any>,
    rows: [Tile<i32>; 2],
    stored: Matrix<f32>,
    columns: Option<Matrix<i32>>,
    extremes: Option<Matrix<f32>>,
    out: ActivationsMut,
    plan: InputPlan,
    t: Tiling,
) {
    quantize_share(x, rows, block_id(1), stored, columns, extremes.map(extremes_of_tensor), out, plan, t);
}

/// As [`quantize_rows`], for one of `t.split` shares of the columns.
#[device_fn]
#[allow(clippy::too_many_arguments)]
pub(crate) fn quantize_share(
    x: Matrix<Any>,
    [source, row]: [Tile<i32>; 2],
    share: Scalar<i32>,
    stored: Matrix<f32>,
    columns: Option<Matrix<i32>>,
    extremes: Option<Extremes>,
    out: ActivationsMut,
    plan: InputPlan,
    t: Tiling,
) {
    require(columns.is_none() || plan.group.is_none(), "columns cannot be reordered across input groups");
    let (scheme, stored) = (plan.scheme, Stored::load(stored, 0));
    let of_rows = plan.group.is_none().then(|| match extremes {
        _ if !scheme.dynamic => Grid::fixed(scheme, stored),
        Some(extremes) => Grid::spanning(scheme, extremes, stored),
        None => Grid::spanning(scheme, extremes_of_rows(x, source, t.m, scheme), stored),
    });

    // A scale that all rows share says nothing of one that is not finite. An fp8 code can; else the row's copy must.
    let is_shared = !scheme.dynamic || extremes.is_some();
    let codes_hold_nan = scheme.dtype.is_float() && scheme.dtype.bits() == 8;

    if when(share.eq(0)) {
        if out.spec().row_scales {
            let scales = of_rows.map_or_else(|| stored.global_factor(scheme.rounding), |grid| grid.scale);
            let scanned = (is_shared && !codes_hold_nan).then(|| extremes_of_rows(x, source, t.m, scheme));
            let scales = scales.repeat_to([t.m, 1]);
            out.store_row_scales(row, scanned.map_or(scales, |extremes| extremes.mark(scales)));
        }
        if let Some(zero) = of_rows.and_then(|grid| grid.zero).filter(|_| out.spec().zero_points) {
            out.store_zeros((row, 0), zero.cast::<i32>().repeat_to([t.m, 1]));
        }
    }

    for col in range(share * t.k, out.cols(), t.split * t.k).with_plain_loads() {
        let picked = columns.map(|columns| columns.load((0, col), [1, t.k]));
        let values = x.load([source, picked.unwrap_or(col)], [t.m, t.k]).cast::<f32>();
        let values = if is_shared && codes_hold_nan { is_finite(values).select(values, f32::NAN) } else { values };
        let grid = of_rows.unwrap_or_else(|| quantize_groups(values, [row, col], out, plan, stored));
        let mut codes = stored_form(grid.round(values), grid, plan);
        if let Some(picked) = picked.filter(|_| !scheme.symmetric && !out.spec().zero_points) {
            // Padding meets weights that may not be zero, and with a zero point 0 need not round to 0.
            codes = picked.ge(0).select(codes.cast::<f32>(), 0.0).cast_to(plan.values);
        }
        out.store_values([row, col], codes);
    }
}

/// Finds the grid of each group of `values`, which lie at `row` and `col`, and stores what the GEMM needs of it.
pub(crate) fn quantize_groups(
    values: Tile<f32>,
    [row, col]: [Tile<i32>; 2],
    out: ActivationsMut,
    plan: InputPlan,
    stored: Stored,
) -> Grid {
    let [_, width] = values.shape();
    let size = plan.group.map_or(width, |size| size as i32);
    let inside = (col + Tile::col_indices(width)).lt(out.cols());
    let grid = Grid::spanning(plan.scheme, Extremes::of_runs(values, inside, size, plan.scheme), stored);
    let at = [row, col >> size.trailing_zeros() as i32];
    if plan.layout.is_some() {
        out.store_scales(at, grid.local_scale);
    }
    if let Some(zero) = grid.zero.filter(|_| out.spec().zero_points) {
        out.store_zeros(at, zero.cast());
    }
    grid
}

/// Widens `codes` if the plan says so. Every step is exact.
pub(crate) fn stored_form(codes: Tile<Any>, grid: Grid, plan: InputPlan) -> Tile<Any> {
    if plan.values == plan.scheme.dtype {
        return codes;
    }
    let mut values = codes.cast::<f32>();
    if let Some(zero) = grid.zero {
        values -= zero.repeat_to(values.shape());
    }
    if plan.group.is_some() && plan.layout.is_none() {
        values *= grid.local_scale.repeat_to(values.shape());
    }
    values.cast_to(plan.values)
}

#[device_fn]
pub(crate) fn extremes_of_rows(x: Matrix<Any>, row: Tile<i32>, rows: i32, scheme: InputScheme) -> Extremes {
    let span = ((x.width() as u32).next_power_of_two() as i32).min(WIDEST_SPAN / rows).max(64);
    let (mut low, mut high) = (Tile::full([rows, 1], f32::INFINITY), Tile::full([rows, 1], f32::NEG_INFINITY));
    for col in range(0, x.cols(), span).with_plain_loads() {
        let inside = (col + Tile::col_indices(span)).lt(x.cols());
        let part = Extremes::of_runs(x.load([row, col], [rows, span]).cast(), inside, span, scheme);
        (low, high) = (low.min(part.low), high.max(part.high));
    }
    Extremes { low, high }
}

fn extremes_of_tensor(extremes: Matrix<f32>) -> Extremes {
    let [low, high] = [0, 1].map(|row| extremes.load([row, 0], [1, extremes.width()]));
    Extremes { low: low.min_along(1), high: high.max_along(1) }
}

/// Writes the least and the greatest value of a share of `x`'s finite rows to the two rows of `out`, one share per column.
#[quant_kernel(id = "bittile_kernels::input::kernels::extremes", grid = [out.cols()])]
pub(crate) fn extremes(x: Matrix<Any>, out: MatrixMut<f32>, scheme: InputScheme) {
    let (mut low, mut high) = (Tile::full([1, 1], f32::INFINITY), Tile::full([1, 1], f32::NEG_INFINITY));
    for row in range(block_id(0), x.rows(), out.cols()) {
        let part = extremes_of_rows(x, row, 1, scheme).of_finite_runs();
        (low, high) = (low.min(part.low), high.max(part.high));
    }
    out.store((0, block_id(0)), low);
    out.store((1, block_id(0)), high);
}

/// `out[m, k] = x[m, columns[k]]`, and zero where `columns`, a single row, holds -1.
#[quant_kernel(
    id = "bittile_kernels::input::kernels::gather_columns",
    grid = [x.rows().div_ceil(t.m), out.cols().div_ceil(t.k)],
)]
pub(crate) fn gather_columns(x: Matrix<Any>, columns: Matrix<i32>, out: MatrixMut<Any>, t: Tiling) {
    let (row, col) = (block_id(0) * t.m, block_id(1) * t.k);
    out.store([row, col], x.load([row, columns.load((0, col), [1, t.k])], [t.m, t.k]));
}
