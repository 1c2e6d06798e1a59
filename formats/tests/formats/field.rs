//! Checkpoints in the layouts of published models and tools, against the values that their own libraries compute.

use std::path::{Path, PathBuf};

use bittile_formats::reference::{linear, moe, relative_l2, route};
use bittile_formats::*;

use crate::support::{case, expected, values};

/// The cases in the repository, and the full set if `BITTILE_SHARED` names it.
pub fn field_cases() -> Vec<PathBuf> {
    let shared = std::env::var_os("BITTILE_SHARED").map(|shared| Path::new(&shared).join("field-checkpoints"));
    let listing = |(root, least): (PathBuf, usize)| {
        let mut cases: Vec<_> = root.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
        cases.retain(|case| case.join("expected.safetensors").exists());
        assert!(cases.len() >= least, "only {} cases in {root:?}", cases.len());
        cases
    };
    let roots = [(case("../field-checkpoints"), 18)].into_iter().chain(shared.map(|root| (root, 30)));
    let mut cases: Vec<_> = roots.flat_map(listing).collect();
    cases.sort_by(|a, b| a.file_name().cmp(&b.file_name()));
    cases.dedup_by(|a, b| a.file_name() == b.file_name());
    cases
}

type Outcome = std::result::Result<(), Box<dyn std::error::Error>>;

fn require(holds: bool, fault: impl FnOnce() -> String) -> Outcome {
    if holds { Ok(()) } else { Err(fault().into()) }
}

fn check_case(folder: &Path) -> Outcome {
    let (checkpoint, expected) = (Checkpoint::open(folder)?, expected(folder));
    require(checkpoint.warnings().is_empty(), || checkpoint.warnings().join("; "))?;
    let layers = checkpoint.layer_names();
    for weight in expected.names() {
        let is_left_out = |layer: &str| !layers.iter().any(|own| own == layer) && checkpoint.tensor(&weight).is_err();
        require(!weight.strip_suffix(".weight").is_some_and(is_left_out), || format!("{weight} is left out"))?;
    }
    for name in &layers {
        check_layer(&checkpoint.layer(name)?, &expected).map_err(|error| format!("{name}: {error}"))?;
    }
    let blocks =
        Vec::from_iter(expected.names().iter().filter_map(|name| name.strip_suffix(".moe_input")).map(String::from));
    require(checkpoint.moe_names() == blocks, || format!("the blocks are {:?}", checkpoint.moe_names()))?;
    for name in blocks {
        let (block, x) = (checkpoint.moe(&name)?, values(&expected, &name, "moe_input"));
        let y = moe(&block, &x, &route(&block.router, &x)?)?;
        let error = relative_l2(&y, &values(&expected, &name, "moe_output"));
        require(error < 1e-6, || format!("{name} is off by {error}"))?;
    }
    Ok(())
}

fn check_layer(layer: &Layer, expected: &TensorFile) -> Outcome {
    let wanted = |suffix| values(expected, &layer.name, suffix);
    let (weights, scheme) = (layer.weights.dequantize()?, layer.weights.scheme());
    // A second level of scale or an offset leaves the order of operations open.
    let largest = weights.iter().fold(0.0f32, |most, weight| most.max(weight.abs()));
    let slack = if scheme.global_scale || scheme.is_compound() { 2.0 * f32::EPSILON * largest } else { 0.0 };
    let agrees = weights.iter().zip(wanted("weight")).all(|(own, wanted)| (own - wanted).abs() <= slack);
    require(agrees, || format!("its weights are off by {}", relative_l2(&weights, &wanted("weight"))))?;

    let (mut x, mut plain) = (wanted("input"), layer.clone());
    let is_quantized = expected.get(&format!("{}.input_dequantized", layer.name)).is_ok();
    require(layer.scheme.input.is_some() == is_quantized, || format!("its scheme is {}", layer.scheme))?;
    if let Some(input) = plain.scheme.input.take() {
        x.iter_mut().zip(plain.input_factors.take().iter().flatten().cycle()).for_each(|(x, factor)| *x *= factor);
        let own = input.quantize(&x, layer.weights.cols(), &layer.input)?.dequantize();
        let rounded = wanted("input_dequantized");
        // Where one divides by a scale and the other multiplies by its reciprocal, a tie may go the other way.
        let is_near = |a: f32, b: f32| (a - b).abs() <= 1e-6 * b.abs();
        let agrees = |at: usize| is_near(own[at], rounded[at]) || is_near(own[at] + rounded[at], 2.0 * x[at]);
        require((0..x.len()).all(agrees), || format!("its input is off by {}", relative_l2(&own, &rounded)))?;
        x = rounded;
    }
    let error = relative_l2(&linear(&plain, &x)?, &wanted("output"));
    require(error < 1e-6, || format!("its output is off by {error}"))
}

#[test]
fn every_case_decodes_as_its_library_does() {
    let fault = |case: &PathBuf| check_case(case).err().map(|error| format!("{}: {error}", case.display()));
    let faults: Vec<String> = field_cases().iter().filter_map(fault).collect();
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}
