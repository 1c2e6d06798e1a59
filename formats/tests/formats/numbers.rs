//! Number formats, scheme text and input rounding.

use bittile_formats::*;

use crate::support::{assert_refused, noise, scheme};

fn floats() -> impl Iterator<Item = Code> {
    let all = (1..=7).flat_map(|exponent| (0..=7 - exponent).map(move |mantissa| Code::Float { exponent, mantissa }));
    all.filter(|code| code.bits() >= 3)
}

#[test]
fn float_codes_have_their_published_values() {
    assert_eq!(
        (0..9).map(|code| Code::E2M1.value(code)).collect::<Vec<_>>(),
        [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0]
    );
    assert_eq!([Code::E4M3, Code::E5M2, Code::E2M3, Code::E3M2].map(Code::max_magnitude), [448.0, 57344.0, 7.5, 28.0]);
    assert_eq!(Code::E4M3.value(1), 1.0 / 512.0);
    assert!(Code::E4M3.value(0xFF).is_nan() && DType::E8m0.decode(255).is_nan());
    assert_eq!(f64::from(DType::E8m0.decode(0)), 2f64.powi(-127));
    for code in 0..=255 {
        let (ours, half) = (Code::E5M2.value(code), DType::F16.decode(u32::from(code) << 8));
        assert!(ours.to_bits() == half.to_bits() || (ours.is_nan() && half.is_nan()));
    }
}

#[test]
fn rounding_goes_to_the_nearest_code_with_ties_to_even() {
    for code in floats() {
        let largest = code.nearest(f32::INFINITY);
        assert_eq!(code.value(largest), code.max_magnitude());
        for low in 0..largest {
            let middle = (code.value(low) + code.value(low + 1)) / 2.0;
            let nearest =
                [code.value(low), middle.next_down(), middle, middle.next_up()].map(|value| code.nearest(value));
            assert_eq!(nearest, [low, low, low + low % 2, low + 1], "{code}");
            assert_eq!(code.value(code.nearest(-middle)), -code.value(low + low % 2));
        }
    }
    assert_eq!([1.0, 1.000_001, 3.0].map(|value| DType::E8m0.round(value)), [1.0, 2.0, 4.0]);
}

#[test]
fn every_scheme_prints_and_parses_back() {
    let table = Code::Codebook(Codebook::new(noise(16, 1).try_into().unwrap()));
    let codes: Vec<Code> =
        (1..=8).map(|bits| Code::Int { bits }).chain(floats()).chain([Code::Codebook(NF4), table]).collect();
    let groupings =
        [Granularity::Tensor, Granularity::Channel, Granularity::Group(96), Granularity::Block { rows: 1, cols: 64 }];
    let (mut rng, mut valid) = (fastrand::Rng::with_seed(1), 0);
    for _ in 0..40_000 {
        let sharing = [InputGranularity::Tensor, InputGranularity::Token, InputGranularity::Group(16)];
        let mut input = InputScheme::fixed(rng.choice(DType::ALL).unwrap());
        (input.granularity, input.dynamic, input.symmetric) = (rng.choice(sharing).unwrap(), rng.bool(), rng.bool());
        input.rounding = rng.choice(Rounding::ALL).unwrap();
        let (code, grouping) = (*rng.choice(&codes).unwrap(), rng.choice(groupings).unwrap());
        let mut weights = WeightScheme::new(code, grouping, rng.choice(DType::ALL).unwrap());
        (weights.zero_point, weights.global_scale) = (rng.bool(), rng.bool());
        let mut scheme = Scheme::weight_only(weights, DType::ALL[rng.usize(1..3)]);
        scheme.out = DType::ALL[rng.usize(..3)];
        scheme.input = (rng.u8(..8) > 0).then_some(input);
        let parsed = scheme.to_string().parse::<Scheme>().ok();
        if scheme.validate().is_ok() {
            assert_eq!(parsed, Some(scheme), "{scheme}");
            valid += 1;
        }
    }
    assert!(valid > 1000);
}

#[test]
fn schemes_parse_as_people_write_them() {
    for text in [
        "w=int4:g128,a=f16",
        "w=int3:g64:zp,a=bf16",
        "w=int8:channel,a=int8:token,out=bf16",
        "w=e2m1:g32:e8m0,a=bf16",
        "w=e4m3:b128x128:f32,a=e4m3:g128,out=bf16",
    ] {
        assert_eq!(scheme(text).to_string(), text);
        assert_eq!(scheme(&text.to_uppercase().replace(',', ", ")), scheme(text));
    }
    for (name, preset) in Scheme::presets() {
        assert_eq!(scheme(&name.to_lowercase()), preset);
    }
    assert_eq!(scheme("W4A16,a=bf16,out=f32").to_string(), "w=int4:g128,a=bf16,out=f32");
    for (text, words) in [
        ("", "no preset"),
        ("W9A16", "W4A16"),
        ("w=int9,a=f16", "1 to 8 bits"),
        ("w=e200m200,a=f16", "3 to 8 bits"),
        ("w=int4:g0,a=f16", "cannot be empty"),
        ("w=int4:g32:g64,a=f16", "twice"),
        ("w=int4:größe,a=f16", "größe"),
        ("w=e4m3:zp,a=f16", "zero points"),
        ("w=int4", "needs both"),
        ("w=int4,a=f32", "not f32"),
        ("w=int4,a=int8:token:static", "per tensor"),
        ("w=int4,a=int4:token:vllm", "int8"),
    ] {
        assert_refused(text.parse::<Scheme>(), &[words]);
    }
}

fn quantize(text: &str, x: &[f32], cols: usize) -> QuantizedInput {
    scheme(&format!("w=int8,a={text}")).input.unwrap().quantize(x, cols, &StaticInput::default()).unwrap()
}

#[test]
fn zero_rows_and_groups_stay_zero_under_every_rule() {
    let mut x = noise(4 * 256, 2);
    x[2 * 256..3 * 256 + 128].fill(0.0);
    let integers = ["int8:token", "int4:g128:zp", "int8:token:vllm", "int8:g128:zp:vllm", "int8:static", "e5m2:tensor"];
    let floats = ["e4m3:g128:deepgemm", "e4m3:g128:ue8m0", "e4m3:g32:mx", "e2m1:g16:nvfp4", "e2m1:g16:modelopt"];
    for text in integers.into_iter().chain(floats) {
        let values = quantize(text, &x, 256).dequantize();
        assert!(values.iter().all(|value| value.is_finite()), "{text}");
        assert_eq!(values[2 * 256..3 * 256 + 128], [0.0; 384], "{text}");
    }
}

#[test]
fn vllm_and_compressed_tensors_round_int8_differently() {
    assert_eq!(quantize("int8:token", &[-127.5, 63.5, 127.5], 3).codes, [128, 64, 127]);
    assert_eq!(quantize("int8:token:vllm", &[-254.0, 5.0, 254.0], 3).codes, [129, 2, 127]);
    // vLLM neither widens the range to include zero nor clamps the zero point, and adds it after rounding.
    let shifted = quantize("int8:token:zp:vllm", &[101.0, 102.5, 356.0], 3);
    assert_eq!((shifted.zeros[0], shifted.dequantize()), (-229, vec![101.0, 102.0, 356.0]));
    assert_eq!(quantize("int8:token:zp:vllm", &[255.0; 2], 2).dequantize(), [255.0; 2]);
}
