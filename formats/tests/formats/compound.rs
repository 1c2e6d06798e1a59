//! Offsets and two levels of scale on the host: their text, their arithmetic, their cuts and their packed form.

use bittile_formats::*;

use crate::packing::round_trip;
use crate::support::{assert_refused, noise, random, scheme, weights};

const KINDS: [&str; 8] = [
    "int4:g64:offset:bf16",
    "int8:g32:offset",
    "int3:g48:offset:f32",
    "int2:g16:offset:u4x256",
    "int4:g32:offset:u6x256",
    "int6:g16:i8x256",
    "iq4_nl:g32:i6x256",
    "int5:g16:offset:i3x64",
];

#[test]
fn their_text_and_json_round_trip_and_leave_other_schemes_alone() {
    for kind in KINDS.into_iter().chain(["bnb_fp4:g64:f32"]) {
        let text = format!("w={kind},a=f16");
        assert_eq!(scheme(&text).to_string(), text);
        assert_eq!(serde_json::from_value::<Scheme>(serde_json::json!(scheme(&text))).unwrap(), scheme(&text));
    }
    assert_eq!(scheme("q4_k,a=bf16").to_string(), "w=int4:g32:offset:u6x256:f16,a=bf16");
    assert_eq!(serde_json::json!(weights("int4:g32")).as_object().unwrap().len(), 5);
    assert!(format!("{:#}", scheme("IQ4_NL")).starts_with("w=lut[-127/-104/"), "stored keys spell new tables out");
    assert_eq!(format!("{:#}", scheme("NF4")), "w=nf4:g64,a=bf16");
    let refusals = [
        ("int4:channel:offset", "groups along K"),
        ("int4:g32:zp:offset", "zero points"),
        ("nf4:g32:offset", "integer"),
        ("int4:g32:offset:e4m3", "16 bits"),
        ("int4:g32:u6x256:bf16", "f16 scales"),
        ("int4:g32:u9x256", "2 to 8 bits"),
        ("int4:g32:u0x256", "2 to 8 bits"),
        ("int4:g32:u6x16", "power of two"),
        ("int4:g24:u6x256", "power of two"),
        ("int4:g32:u6x256:i6x256", "twice"),
    ];
    for (text, words) in refusals {
        assert_refused(format!("w={text},a=f16").parse::<Scheme>(), &[words]);
    }
}

#[test]
fn a_weight_is_its_code_times_its_scale_plus_its_offset() {
    let one_level = QuantizedMatrix::builder(weights("int4:g2:offset"), 1, 3).codes(vec![0, 15, 2]);
    let one_level = one_level.scales(vec![0.5, 4.0]);
    assert_eq!(one_level.clone().offsets(vec![-1.0, 3.0]).build().unwrap().dequantize().unwrap(), [-1.0, 6.5, 11.0]);
    assert_refused(one_level.build(), &["1 x 2 offsets"]);

    let builder = QuantizedMatrix::builder(weights("int2:g16:offset:i4x32"), 1, 48).codes(vec![3; 48]);
    let builder = builder.scales(vec![0.5, 2.0]).offsets(vec![-1.0, 0.25]);
    let matrix = builder.clone().multipliers(vec![1, -8, 7], vec![2, 0, -4]).build().unwrap();
    assert_eq!(matrix.scales(0..1).unwrap(), [0.5, -4.0, 14.0]);
    assert_eq!(matrix.dequantize().unwrap(), [[-0.5; 16], [-12.0; 16], [41.0; 16]].concat());
    assert_refused(builder.multipliers(vec![1, 8, 7], vec![0; 3]).build(), &["multiplier 8", "-8..=7"]);
}

#[test]
fn any_cut_keeps_every_weight_through_the_packed_form() {
    let mut rng = fastrand::Rng::with_seed(1);
    for (seed, kind) in (0..).zip(KINDS) {
        let (n, k) = (37, 700);
        let whole = QuantizedMatrix::fuse(&[random(kind, 20, k, seed), random(kind, n - 20, k, seed + 9)]).unwrap();
        let values = whole.dequantize().unwrap();
        for cols in [0..k, 256..512, 192..640, 48..k, rng.usize(1..300)..rng.usize(400..k)] {
            let rows = rng.usize(..18)..rng.usize(22..=n);
            let cut = whole.slice_rows(rows.clone()).unwrap().slice_cols(cols.clone()).unwrap();
            let expected: Vec<f32> = rows.flat_map(|row| values[row * k..][cols.clone()].to_vec()).collect();
            assert_eq!(cut.dequantize().unwrap(), expected, "{kind} {cols:?}");
            assert_eq!(round_trip(&cut, DType::Bf16, 16).dequantize().unwrap(), expected, "{kind} {cols:?}");
            assert_ne!(cut.scrambled(1).unwrap().dequantize().unwrap(), expected);
        }
    }
}

#[test]
fn a_shard_that_starts_inside_a_span_stores_its_scales_more_often() {
    let span = |cols| {
        let shard = random(KINDS[4], 16, 1024, 0).slice_cols(cols).unwrap().regularize(16).unwrap().matrix;
        PackedLayout::for_matrix(&shard, DType::F16).unwrap().multipliers.unwrap().span
    };
    assert_eq!([0..1024, 512..1024, 128..1024, 192..1024, 192..256].map(span), [256, 256, 128, 64, 256]);
}

#[test]
fn quantizing_stays_within_a_step() {
    for kind in KINDS {
        let values = noise(4 * 300, 3);
        let matrix = QuantizedMatrix::quantize(weights(kind), 4, 300, &values).unwrap();
        let step = if kind.starts_with("iq4") { 0.25 } else { 2.6 / ((1 << matrix.scheme().code.bits()) - 1) as f32 };
        let worst = values.iter().zip(matrix.dequantize().unwrap()).fold(0.0, |worst, (a, b)| (a - b).abs().max(worst));
        assert!(worst <= 0.55 * step, "{kind}: {worst} with steps of {step}");
    }
    assert_refused(QuantizedMatrix::quantize(weights(KINDS[1]), 1, 2, &[-1e6, 0.0]), &["f16 cannot hold"]);
}

#[test]
fn weights_that_the_operand_cannot_hold_are_refused() {
    let pack = |scale: f32, offset: f32, operand| {
        let builder = QuantizedMatrix::builder(weights("int4:g16:offset"), 1, 16).codes(vec![0; 16]);
        let matrix = builder.scales(vec![scale]).offsets(vec![offset]).build()?;
        PackedLayout::for_matrix(&matrix, operand)?.pack_to_vecs(&matrix)
    };
    assert_refused(pack(8192.0, 0.0, DType::F16), &["row 0, group 0", "8192", "use bf16"]);
    pack(8192.0, 0.0, DType::Bf16).unwrap();
    assert_refused(pack(1.0, f32::NAN, DType::Bf16), &["offset NaN"]);
    assert_refused(pack(1.0, 0.0, DType::I8), &["i8 operands"]);
}

/// Kernels in users' bundles read these bytes, so they change only with `PackedLayout::VERSION`.
#[test]
fn the_packed_form_is_frozen() {
    let arrays = |kind: &str, scales: &[f32], offsets: &[f32], multipliers: [Vec<i16>; 2]| {
        let [of_scales, of_offsets] = multipliers;
        let builder = QuantizedMatrix::builder(weights(kind), 9, 16).codes(vec![0; 9 * 16]);
        let builder = builder.scales(scales.to_vec()).offsets(offsets.to_vec()).multipliers(of_scales, of_offsets);
        let matrix = builder.build().unwrap();
        let [_, second, third, _] =
            PackedLayout::for_matrix(&matrix, DType::F16).unwrap().pack_to_vecs(&matrix).unwrap();
        [second[..8].to_vec(), third[..6].to_vec()]
    };
    // Rows 0, 8 and 1 come first. 1, 2 and 9 are 0x3c00, 0x4000 and 0x4880 in f16.
    let (scales, offsets) = ([1, 2, 3, 4, 5, 6, 7, 8, 9].map(|x| x as f32), [-2.0; 9]);
    let (rising, falling): (Vec<i16>, Vec<i16>) = ((1..10).collect(), (1..10).rev().collect());
    let (alone, paired) = (vec![0, 0x3c, 0x80, 0x48, 0, 0x40, 0, 0], vec![0, 0x3c, 0, 0xc0, 0x80, 0x48, 0, 0xc0]);
    assert_eq!(PackedLayout::VERSION, 1);
    let one_level = arrays("int4:g16:offset", &scales, &offsets, Default::default());
    assert_eq!(one_level, [alone.clone(), vec![0, 0xc0, 0, 0xc0, 0, 0xc0]]);
    assert_eq!(arrays("int4:g16:i6x256", &scales, &[], [rising.clone(), vec![]]), [alone, vec![33, 41, 34, 0, 35, 0]]);
    let both = |kind| arrays(kind, &scales, &offsets, [rising.clone(), falling.clone()]);
    assert_eq!(both("int4:g16:offset:u6x256"), [paired.clone(), vec![1, 9, 9, 1, 2, 8]]);
    assert_eq!(both("int4:g16:offset:u4x256"), [paired, vec![0x91, 0x19, 0x82, 0, 0x73, 0]]);
}
