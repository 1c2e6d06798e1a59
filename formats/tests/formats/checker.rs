//! The weight checker on checkpoints and snapshots.

use bittile_formats::check::*;
use bittile_formats::*;

use crate::packing::round_trip;
use crate::support::{Draft, act_order, case, cases, noise, random, weights};

fn hashes(source: &dyn WeightSource, options: &Options) -> RankChecksums {
    checksum(&[(ParallelismInfo::default(), source)], options).unwrap()
}

fn single(entry: Entry) -> Snapshot {
    let mut snapshot = Snapshot::default();
    snapshot.insert("w", entry);
    snapshot
}

#[test]
fn two_packings_of_the_same_weights_are_equal_and_hash_alike() {
    let [dense, padded] = ["ct-w3-asym-g32", "ct-padded-w3-asym-g32"].map(|name| Checkpoint::open(case(name)).unwrap());
    let options = Options::default();
    assert_eq!(compare(&dense, &padded, &options).to_string(), "all 1 entries are equal");
    assert_eq!(hashes(&dense, &options), hashes(&padded, &options));
}

#[test]
fn layers_read_back_from_the_device_layout_hash_as_their_checkpoint_does() {
    for case in cases() {
        let (checkpoint, mut live) = (Checkpoint::open(&case).unwrap(), Snapshot::default());
        for name in checkpoint.layer_names() {
            let mut layer = checkpoint.layer(&name).unwrap();
            layer.weights = round_trip(&layer.weights, DType::F16, 64);
            live.insert_layer(&layer);
        }
        let stored = hashes(&checkpoint, &Options::default()).checksums;
        for (name, hash) in hashes(&live, &Options::default()).checksums {
            assert_eq!(stored.get(&name), Some(&hash), "{case:?} {name}");
        }
    }
}

#[test]
fn one_flipped_bit_is_named_unless_its_layer_is_skipped() {
    let original = Checkpoint::open(case("ct-w3-asym-g32")).unwrap();
    for (suffix, changed) in [("weight_packed", 1..=1), ("weight_scale", 1..=32), ("weight_zero_point", 32..=32)] {
        let draft = Draft::of("ct-w3-asym-g32").edit(suffix, |bytes| bytes[8] ^= 1);
        let (flipped, all) = (draft.open().unwrap(), Options::default());
        let report = compare(&original, &flipped, &all);
        assert!(
            !report.success
                && report.failures.len() == 1
                && report.failures[0].name == format!("{}.weight", draft.layer)
        );
        assert!(
            matches!(report.failures[0].problem, Problem::Values { over_tolerance, .. } if changed.contains(&over_tolerance))
        );
        assert_ne!(hashes(&original, &all).per_gpu_checksum, hashes(&flipped, &all).per_gpu_checksum);

        let skipping = Options::default().skip(&draft.layer).skip(".*");
        let report = compare(&original, &flipped, &skipping);
        assert!(report.success && report.skipped_differences.len() == 1);
        assert_eq!(report.warnings, ["the skip \".*\" matches no entry"]);
        assert!(hashes(&flipped, &skipping).checksums.is_empty());
    }
}

#[test]
fn quantization_error_is_allowed_only_on_request_and_nan_never() {
    let values = noise(20 * 64, 1);
    let quantized = |text, values: &[f32]| {
        single(Entry::Quantized(QuantizedMatrix::quantize(weights(text), 20, 64, values).unwrap()))
    };
    let plain = |values: &[f32]| single(Entry::Plain(HostTensor::from_f32(DType::F32, &[20, 64], values).unwrap()));
    let mut tolerant = Options::default();
    tolerant.allow_quant_error = true;
    let fp8 = quantized("e4m3:g32:f32", &values);
    for other in [quantized("int4:g16:zp", &values), plain(&values)] {
        assert!(!compare(&fp8, &other, &Options::default()).success && compare(&fp8, &other, &tolerant).success);
    }
    let scaled: Vec<f32> = values.iter().map(|value| 1.5 * value).collect();
    assert!(!compare(&fp8, &quantized("e4m3:g32:f32", &scaled), &tolerant).success);
    let nan = plain(&[f32::NAN; 20 * 64]);
    assert!(compare(&nan, &nan, &tolerant).to_string().contains("1280 of 1280 values over tolerance, max error NaN"));
    assert!(compare(&nan, &Snapshot::default(), &tolerant).to_string().contains("only in the first"));
}

#[test]
fn scrambling_changes_every_entry_that_is_not_skipped() {
    let checkpoint = Checkpoint::open(case("gptoss-mxfp4")).unwrap();
    let mut snapshot = Snapshot::of(&checkpoint).unwrap();
    snapshot.scramble(&Options::default().skip("experts.2.down").skip("router"), 1).unwrap();
    let report = compare(&checkpoint, &snapshot, &Options::default());
    assert_eq!((report.compared, report.failures.len()), (18, 14));
    assert!(report.failures.iter().all(|failure| !failure.name.contains("2.down") && !failure.name.contains("router")));
}

#[test]
fn scrambled_weights_pack_to_the_same_layout() {
    let blocks = random("e4m3:b128x128:f32", 300, 400, 1).slice_rows(48..300).unwrap().slice_cols(100..270).unwrap();
    for matrix in [blocks, act_order("int4:g32:zp", 8, 256, 1).slice_cols(0..70).unwrap()] {
        let outline = |matrix: &QuantizedMatrix| {
            let regular = matrix.regularize(16).unwrap();
            let layout = PackedLayout::for_matrix(&regular.matrix, DType::F16).unwrap();
            layout.check_values(&regular.matrix).unwrap();
            (layout, regular.columns)
        };
        assert_eq!(outline(&matrix.scrambled(2).unwrap()), outline(&matrix));
    }
}

#[test]
fn checksums_are_stable_and_combine_per_gpu_and_engine() {
    use sha2::{Digest, Sha256};
    let hash = |words: &[u64]| {
        xxhash_rust::xxh3::xxh3_64(&words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>())
    };
    let entry = format!("{:016x}", hash(&[1, 2, hash(&[0, 1.5f64.to_bits()])]));
    let source = single(Entry::Plain(HostTensor::from_f32(DType::Bf16, &[2], &[-0.0, 1.5]).unwrap()));
    let draft = ParallelismInfo::tensor_parallel("draft", Rank { index: 1, count: 2 });
    let rank = checksum(&[(ParallelismInfo::default(), &source), (draft, &source)], &Options::default()).unwrap();
    let per_gpu = format!("{:x}", Sha256::digest(format!("draft.w{entry}w{entry}")));
    let report = serde_json::to_value(ChecksumReport::new(vec![rank.clone(), rank])).unwrap();
    assert_eq!(report["ranks"][0]["checksums"]["draft.w"], entry);
    assert_eq!(report["ranks"][1]["parallelism_info"][1]["tp_rank"], 1);
    assert_eq!(report["per_engine_checksum"], format!("{:x}", Sha256::digest(per_gpu.repeat(2))));
}
