//! Building, quantizing, cutting, fusing and regrouping matrices and layers.

use bittile_formats::reference::{linear, relative_l2};
use bittile_formats::*;

use crate::support::{act_order, assert_refused, noise, random, scheme, weights};

#[test]
fn regularize_repeats_scales_where_it_can_and_sorts_where_it_must() {
    let outline = |matrix: QuantizedMatrix, minimum| {
        let Regularized { matrix, columns, .. } = matrix.regularize(minimum).unwrap();
        (matrix.scheme().granularity.cols(), matrix.cols(), columns.is_some())
    };
    let groups = random("int4:g128:zp", 8, 384, 1);
    assert_eq!(outline(groups.clone(), 64), (Some(128), 384, false));
    assert_eq!(outline(groups.slice_cols(192..384).unwrap(), 16), (Some(64), 192, false));
    assert_eq!(outline(groups.slice_cols(130..384).unwrap(), 16), (Some(128), 256, true));
    assert_eq!(outline(random("int4:g96", 8, 288, 1), 16), (Some(32), 288, false));
    assert_eq!(outline(random("int4:g96", 8, 288, 1), 64), (Some(128), 384, true));
    assert_eq!(outline(random("int4:g16", 8, 64, 1), 32), (Some(32), 128, true));
    assert_eq!(outline(random("int4:channel", 8, 77, 1), 64), (None, 77, false));
    assert_eq!(outline(act_order("int4:g64", 8, 256, 1), 16), (Some(64), 256, true));
}

#[test]
fn experts_with_their_own_act_order_get_one_shape_and_zero_padding() {
    let experts: Vec<_> =
        (0..5).map(|seed| act_order("int3:g64:zp", 9, 256, seed).slice_cols(0..128).unwrap()).collect();
    let regular = QuantizedMatrix::regularize_alike(&experts, 16).unwrap();
    for (expert, Regularized { matrix, columns, .. }) in experts.iter().zip(&regular) {
        assert_eq!((matrix.scheme(), matrix.cols()), (regular[0].matrix.scheme(), regular[0].matrix.cols()));
        let (original, columns) = (expert.dequantize().unwrap(), columns.as_ref().unwrap());
        let gather = |row: &[f32]| -> Vec<f32> {
            columns.iter().map(|&col| row.get(col as usize).copied().unwrap_or(0.0)).collect()
        };
        assert_eq!(matrix.dequantize().unwrap(), original.chunks(128).flat_map(gather).collect::<Vec<_>>());
    }
}

#[test]
fn views_of_views_select_the_right_weights() {
    let mut rng = fastrand::Rng::with_seed(3);
    for seed in 0..100 {
        let text = rng.choice(["int3:g32:zp", "e4m3:b16x24:f32", "e2m1:g16:e4m3:global"]).unwrap();
        let mut matrix = random(text, 90, 150, seed);
        let mut rows: Vec<Vec<f32>> = matrix.dequantize().unwrap().chunks(150).map(<[f32]>::to_vec).collect();
        for _ in 0..4 {
            let (row, col, step) = (rng.usize(..=rows.len() / 3), rng.usize(..20), rng.usize(1..4));
            let cut = matrix.step_rows(row..rows.len(), step).unwrap();
            matrix = QuantizedMatrix::fuse(&[matrix.clone(), cut]).unwrap().slice_cols(col..matrix.cols() - 3).unwrap();
            rows.extend(rows.clone().into_iter().skip(row).step_by(step));
            rows.iter_mut().for_each(|values| *values = values[col..values.len() - 3].to_vec());
        }
        assert!(matrix.dequantize().unwrap() == rows.concat(), "{text} seed {seed}");
    }
}

fn nvfp4(scale: f32, global: GlobalScale) -> Layer {
    let scheme = scheme("NVFP4A16,a=f16");
    let builder = QuantizedMatrix::builder(scheme.weights, 1, 256).codes(vec![7; 256]).scales(vec![scale; 16]);
    Layer::new(scheme, builder.global_scales(vec![global]).build().unwrap()).unwrap()
}

#[test]
fn fused_parts_keep_their_own_global_scales_and_biases() {
    let gate = nvfp4(448.0, GlobalScale::Multiply(1.0 / 1024.0));
    let up = nvfp4(1.0, GlobalScale::Divide(16.0)).with_bias(vec![0.5]).unwrap();
    assert_eq!(linear(&Layer::fuse(&[gate, up]).unwrap(), &[1.0; 256]).unwrap(), [672.0, 96.5]);
}

#[test]
fn layers_that_would_not_equal_their_parts_are_not_fused() {
    let fixed = |scale| {
        let layer = Layer::new(scheme("FP8"), QuantizedMatrix::random(scheme("FP8").weights, 4, 32, 0).unwrap());
        layer.unwrap().with_input(StaticInput { scale, ..StaticInput::default() }).unwrap()
    };
    assert_refused(Layer::fuse(&[fixed(1.0), fixed(2.0)]), &["input scales"]);
    assert_refused(Layer::fuse(&[]), &["no matrices"]);
    assert_refused(
        QuantizedMatrix::fuse(&[act_order("int4:g16", 2, 64, 0), act_order("int4:g16", 2, 64, 1)]),
        &["g_idx"],
    );
    assert_refused(fixed(1.0).shard(Split::N, Rank { index: 0, count: 5 }), &["1 to 4 ranks"]);
}

#[test]
fn quantizing_moves_no_weight_by_more_than_half_a_step() {
    let (n, k) = (37, 150);
    let mut values = noise(n * k, 5);
    values[..k].fill(0.0);
    for code in ["int1", "int2:zp", "int4", "int7:zp", "int8", "e1m1", "e2m1", "e3m0", "e4m3", "e5m2", "nf4"] {
        for scales in ["tensor:f32", "channel:bf16", "g32:e8m0", "g16:e4m3:global", "b16x64:f16", "g50:e4m3"] {
            let scheme = weights(&format!("{code}:{scales}"));
            let matrix = QuantizedMatrix::quantize(scheme, n, k, &values).unwrap();
            let mut grid: Vec<f32> = (0..=255).map(|code| scheme.code.value(code)).filter(|x| x.is_finite()).collect();
            grid.sort_by(f32::total_cmp);
            let gap = grid.windows(2).map(|pair| pair[1] - pair[0]).fold(0.0, f32::max);
            let (scales, global) =
                (matrix.scales(0..n).unwrap(), matrix.global_scales().map_or(1.0, |all| all[0].multiplier()));
            for (at, (actual, wanted)) in matrix.dequantize().unwrap().into_iter().zip(&values).enumerate() {
                let step = gap * global * scales[at / k * matrix.group_count() + matrix.column_groups().of(at % k)];
                assert!((actual - wanted).abs() <= 0.5001 * step && (at >= k || actual == 0.0), "{scheme} at {at}");
            }
        }
    }
    let fine = QuantizedMatrix::quantize(weights("int8:g32:zp"), n, k, &values).unwrap();
    assert!(relative_l2(&fine.dequantize().unwrap(), &values) < 5e-3);
}

#[test]
fn tensors_that_do_not_fit_the_scheme_are_refused() {
    let builder = || QuantizedMatrix::builder(weights("int3:g2"), 1, 4).codes(vec![0, 1, 2, 7]).scales(vec![1.0, 2.0]);
    assert_eq!(builder().build().unwrap().dequantize().unwrap(), [-4.0, -3.0, -4.0, 6.0]);
    assert_eq!(builder().group_index(vec![1, 0, 0, 1]).build().unwrap().dequantize().unwrap(), [-8.0, -3.0, -2.0, 6.0]);
    assert_refused(builder().codes(vec![8; 4]).build(), &["8", "3 bits"]);
    assert_refused(builder().scales(vec![0.1, 1.0]).build(), &["0.1", "f16"]);
    assert_refused(builder().scales(vec![1.0]).build(), &["1 x 2 scales"]);
    assert_refused(builder().zeros(vec![1, 1]).build(), &["no zero points"]);
    assert_refused(builder().group_index(vec![0, 0, 2, 1]).build(), &["g_idx[2] = 2"]);
    assert_refused(QuantizedMatrix::placeholder(weights("int4:g32"), 1 << 30, 64), &["limit"]);
    assert_refused(QuantizedMatrix::quantize(weights("int4:g2"), 1, 2, &[0.0, f32::NAN]), &["column 1", "NaN"]);
    assert_refused(QuantizedMatrix::quantize(weights("int4:g2"), 1, 2, &[0.0, 1e9]), &["f16 cannot hold"]);
}
