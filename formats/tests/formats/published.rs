//! Every reference case against the values that its own library decodes.

use bittile_formats::reference::{linear, relative_l2};
use bittile_formats::*;

use crate::support::{case, cases, expected, values};

fn for_each_layer(mut test: impl FnMut(&Layer, &TensorFile, &str)) {
    for case in cases() {
        let (checkpoint, expected) = (Checkpoint::open(&case).unwrap(), expected(&case));
        for name in checkpoint.layer_names() {
            test(&checkpoint.layer(&name).unwrap(), &expected, &format!("{case:?} {name}"));
        }
    }
}

#[test]
fn every_expected_weight_is_a_layer_or_a_plain_tensor() {
    for case in cases() {
        let (checkpoint, expected) = (Checkpoint::open(&case).unwrap(), expected(&case));
        let layers = checkpoint.layer_names();
        assert!(!layers.is_empty(), "{case:?}");
        for name in expected.names().iter().filter_map(|name| name.strip_suffix(".weight")) {
            let (shape, actual) = if layers.iter().any(|layer| layer == name) {
                let weights = checkpoint.layer(name).unwrap().weights;
                (vec![weights.rows(), weights.cols()], weights.dequantize().unwrap())
            } else {
                let plain = checkpoint.tensor(&format!("{name}.weight")).unwrap();
                (plain.shape().to_vec(), plain.to_f32())
            };
            let wanted = expected.get(&format!("{name}.weight")).unwrap();
            assert!(shape == wanted.shape() && actual == wanted.to_f32(), "{case:?} {name}");
        }
    }
}

#[test]
fn inputs_quantize_exactly_and_outputs_match() {
    let mut quantized = 0;
    for_each_layer(|layer, expected, label| {
        let x = values(expected, &layer.name, "input");
        let wanted = expected.get(&format!("{}.input_dequantized", layer.name)).ok().map(|tensor| tensor.to_f32());
        let actual = layer
            .scheme
            .input
            .map(|input| input.quantize(&x, layer.weights.cols(), &layer.input).unwrap().dequantize());
        assert!(actual == wanted, "{label}");
        quantized += usize::from(actual.is_some());
        assert!(relative_l2(&linear(layer, &x).unwrap(), &values(expected, &layer.name, "output")) < 1e-7, "{label}");
        assert_eq!(layer.scheme.to_string().parse::<Scheme>().unwrap(), layer.scheme);
    });
    assert!(quantized >= 5);
}

#[test]
fn shards_hold_the_same_weights_and_combine_to_the_output() {
    for_each_layer(|layer, expected, label| {
        let (n, k) = (layer.weights.rows(), layer.weights.cols());
        let (weight, x) = (values(expected, &layer.name, "weight"), values(expected, &layer.name, "input"));
        for (split, count) in [(Split::N, 2), (Split::N, 3), (Split::K, 2), (Split::K, 3), (Split::K, 4)] {
            let mut y = vec![0.0; x.len() / k * n];
            for rank in (0..count).map(|index| Rank { index, count }) {
                let (shard, range) = (layer.shard(split, rank).unwrap(), layer.shard_range(split, rank).unwrap());
                let (rows, cols) = if split == Split::N { (range, 0..k) } else { (0..n, range) };
                let cut = |matrix: &[f32]| -> Vec<f32> {
                    matrix.chunks(k).flat_map(|row| &row[cols.clone()]).copied().collect()
                };
                assert!(shard.weights.dequantize().unwrap() == cut(&weight[rows.start * k..rows.end * k]), "{label}");
                for (y, part) in y.chunks_mut(n).zip(linear(&shard, &cut(&x)).unwrap().chunks(rows.len())) {
                    y[rows.clone()].iter_mut().zip(part).for_each(|(y, part)| *y += part);
                }
            }
            let rounds_alike = layer.scheme.input.is_none_or(|input| match input.granularity {
                InputGranularity::Group(size) => k.div_ceil(size as usize) >= count,
                _ => !input.dynamic,
            });
            if split == Split::N || rounds_alike {
                assert!(relative_l2(&y, &values(expected, &layer.name, "output")) < 1e-7, "{label} {split} {count}");
            }
        }
    });
}

#[test]
fn every_layer_and_an_odd_cut_of_it_survive_packing() {
    for_each_layer(|layer, _, label| {
        let whole = &layer.weights;
        let cut = whole.slice_rows(5..whole.rows() - 2).unwrap().slice_cols(19..whole.cols() - 1).unwrap();
        for matrix in [whole, &cut] {
            let restored = crate::packing::round_trip(matrix, DType::Bf16, 16);
            assert!(restored.dequantize().unwrap() == matrix.dequantize().unwrap(), "{label}");
        }
    });
}

#[test]
fn dequantize_to_writes_every_quantized_layer() {
    let (source, folder) = (case("ct-w4-sym-g128"), tempfile::tempdir().unwrap());
    let (checkpoint, path) = (Checkpoint::open(&source).unwrap(), folder.path().join("out.safetensors"));
    checkpoint.dequantize_to(&path).unwrap();
    let written = TensorFile::open(&path).unwrap();
    assert_eq!(written.names().len(), 2);
    for name in written.names() {
        assert_eq!(written.get(&name).unwrap(), expected(&source).get(&name).unwrap());
    }
}

#[test]
fn deepgemm_vectors_match_bit_for_bit() {
    let file = expected(&case("vectors-act-fp8"));
    for name in ["m3_k320", "m5_k1024", "m7_k640"] {
        let input = file.get(&format!("{name}.input")).unwrap();
        let (m, k) = (input.shape()[0], input.shape()[1]);
        for (kind, rounding) in [("f32", Rounding::DeepGemm), ("ue8m0", Rounding::DeepGemmUe8m0)] {
            let scheme = InputScheme::dynamic(DType::E4m3, InputGranularity::Group(128), rounding);
            let quantized = scheme.quantize(&input.to_f32(), k, &StaticInput::default()).unwrap();
            assert_eq!(quantized.codes, file.get(&format!("{name}.{kind}.codes")).unwrap().bytes());
            assert_eq!(quantized.scales, values(&file, name, &format!("{kind}.scales")));
        }
        let packed = ScaleLayout::PackedUe8m0.store(&file.get(&format!("{name}.ue8m0.scales")).unwrap()).unwrap();
        let (words, stride) = (packed.to_i32().unwrap(), packed.shape()[1]);
        let row_major: Vec<i32> = (0..m).flat_map(|row| words.chunks(stride).map(move |line| line[row])).collect();
        assert_eq!(row_major, file.get(&format!("{name}.ue8m0.packed")).unwrap().to_i32().unwrap());
    }
}
