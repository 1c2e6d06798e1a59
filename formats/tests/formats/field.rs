//! Checkpoints in the layouts of published models and tools. Each is read right, or refused by name.

use std::path::Path;

use bittile_formats::reference::{linear, moe, relative_l2, route};
use bittile_formats::*;

use crate::support::{case, expected, values};

/// How the names start of the cases that are not yet read whole.
const PENDING: [&str; 7] = ["autoround", "bitnet", "bnb", "gguf", "mlx", "quark-mxfp4", "torchao"];

/// Checks whatever can be read against the expected values, and gives the refusals.
fn refusals(folder: &Path) -> Vec<Error> {
    let checkpoint = match Checkpoint::open(folder) {
        Ok(checkpoint) => checkpoint,
        Err(error) => return vec![error],
    };
    assert_eq!(checkpoint.warnings(), [""; 0], "{folder:?}");
    let (expected, layers, mut refusals) = (expected(folder), checkpoint.layer_names(), Vec::new());
    for name in &layers {
        match checkpoint.layer(name) {
            Ok(layer) => assert_right(&layer, &expected),
            Err(error) => refusals.push(error),
        }
    }
    for weight in expected.names().into_iter().filter(|_| refusals.is_empty()) {
        let is_left_out = |layer: &str| !layers.iter().any(|own| own == layer) && checkpoint.tensor(&weight).is_err();
        assert!(!weight.strip_suffix(".weight").is_some_and(is_left_out), "{folder:?} leaves out {weight}");
    }
    assert!(refusals.is_empty() || !folder.to_str().unwrap().contains("/moe-"), "{refusals:?}");
    for name in checkpoint.moe_names() {
        match checkpoint.moe(&name) {
            Ok(block) => {
                let x = values(&expected, &name, "moe_input");
                let y = moe(&block, &x, &route(&block.router, &x).unwrap()).unwrap();
                // As in `assert_right`, DeepGEMM's rounding may settle a tie the other way.
                let mut inputs = block.layers().filter_map(|layer| layer.scheme.input);
                let has_ties = inputs.any(|input| input.rounding == Rounding::DeepGemm);
                let error = relative_l2(&y, &values(&expected, &name, "moe_output"));
                assert!(error < if has_ties { 5e-3 } else { 1e-6 }, "{folder:?}: {error}");
            }
            Err(error) => refusals.push(error),
        }
    }
    refusals
}

fn assert_right(layer: &Layer, expected: &TensorFile) {
    let wanted = |suffix| values(expected, &layer.name, suffix);
    let label = format!("{:?} {}", expected.path(), layer.name);
    assert!(layer.weights.dequantize().unwrap() == wanted("weight"), "{label}");
    let (mut x, mut plain) = (wanted("input"), layer.clone());
    if let Some(input) = plain.scheme.input.take() {
        let own = input.quantize(&x, layer.weights.cols(), &layer.input).unwrap().dequantize();
        let rounded = wanted("input_dequantized");
        // Some cases divide by a scale where DeepGEMM multiplies by its reciprocal, which may settle a tie the other way.
        let is_tie = |at: usize| (own[at] + rounded[at] - 2.0 * x[at]).abs() <= 1e-6 * x[at].abs();
        assert!((0..x.len()).all(|at| own[at] == rounded[at] || is_tie(at)), "{label}");
        x = rounded;
    }
    assert!(relative_l2(&linear(&plain, &x).unwrap(), &wanted("output")) < 1e-6, "{label}");
}

#[test]
fn every_case_is_right_or_refused_by_name() {
    let shared = std::env::var_os("BITTILE_SHARED").map(|shared| Path::new(&shared).join("field-checkpoints"));
    let root = shared.clone().unwrap_or(case("../field-checkpoints"));
    let mut cases: Vec<_> = root.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    cases.retain(|case| case.join("expected.safetensors").exists());
    assert!(cases.len() >= if shared.is_some() { 30 } else { 7 });
    for case in cases {
        let (name, refusals) = (case.file_name().unwrap().to_str().unwrap(), refusals(&case));
        refusals.iter().take(1).for_each(|error| println!("{error}"));
        assert!(refusals.is_empty() || PENDING.iter().any(|start| name.starts_with(start)), "{refusals:?}");
    }
}
