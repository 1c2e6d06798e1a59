//! `check checksum` and `check compare`.

use bittile_formats::{Checkpoint, HostTensor, TensorFile};

use crate::common::{Scratch, bittile, data};

const DENSE: &str = "checkpoints/ct-w3-asym-g32";

/// A copy of the checkpoint with one bit flipped in the tensor whose name ends with `suffix`.
fn flipped(suffix: &str) -> Scratch {
    let scratch = Scratch::copy_of(data(DENSE));
    let mut bytes = std::fs::read(scratch.path("model.safetensors")).unwrap();
    let (header, metadata) = safetensors::SafeTensors::read_metadata(&bytes).unwrap();
    let start = metadata.tensors().into_iter().find(|(name, _)| name.ends_with(suffix)).unwrap().1.data_offsets.0;
    bytes[8 + header + start] ^= 1;
    std::fs::write(scratch.path("model.safetensors"), bytes).unwrap();
    scratch
}

fn checksums(checkpoint: &str, more: &[&str]) -> serde_json::Value {
    bittile(&[&["check", "checksum", checkpoint, "--json"], more].concat()).succeeds().json()
}

#[test]
fn two_packings_of_the_same_weights_are_equal_and_hash_alike() {
    let (dense, padded) = (data(DENSE), data("checkpoints/ct-padded-w3-asym-g32"));
    assert!(bittile(&["check", "compare", &dense, &padded]).succeeds().stdout.contains("are equal"));
    let report = checksums(&dense, &[]);
    assert_eq!(report, checksums(&padded, &[]));
    let (rank, layer) = (&report["ranks"][0], Checkpoint::open(&dense).unwrap().layer_names().remove(0));
    assert_eq!(rank["checksums"][format!("{layer}.weight")].as_str().unwrap().len(), 16);
    assert_eq!(rank["parallelism_info"][0]["role"], "target");
}

#[test]
fn one_flipped_bit_is_found_and_named_unless_its_layer_is_skipped() {
    let (original, layer) = (data(DENSE), Checkpoint::open(data(DENSE)).unwrap().layer_names().remove(0));
    for suffix in ["weight_packed", "weight_scale", "weight_zero_point"] {
        let copy = flipped(suffix);
        let done = bittile(&["check", "compare", &original, &copy.path("")]).fails(1, &layer);
        assert!(done.stdout.contains(&format!("{layer}.weight: ")) && done.stdout.contains("max error"), "{done:?}");
        assert_ne!(checksums(&original, &[]), checksums(&copy.path(""), &[]));

        let skips = ["--skip", &layer, "--skip", "nowhere"];
        let done = bittile(&[&["check", "compare", &original, &copy.path("")], &skips[..]].concat()).succeeds();
        assert!(done.stderr.contains("\"nowhere\" matches no entry"), "{done:?}");
        assert_eq!(checksums(&original, &skips), checksums(&copy.path(""), &skips));
    }
}

#[test]
fn one_step_of_a_code_is_within_the_quantization_error() {
    let copy = flipped("weight_packed");
    bittile(&["check", "compare", &data(DENSE), &copy.path(""), "--allow-quant-error"]).succeeds();
}

#[test]
fn nan_never_passes() {
    let scratch = Scratch::new();
    let nan = HostTensor::from_f32(bittile_formats::DType::F32, &[2], &[1.0, f32::NAN]).unwrap();
    TensorFile::write(scratch.path("model.safetensors"), &[("norm.weight", &nan)]).unwrap();
    std::fs::write(scratch.path("config.json"), "{}").unwrap();
    bittile(&["check", "compare", &scratch.path(""), &scratch.path(""), "--allow-quant-error"]).fails(1, "norm.weight");
}
