//! Every cast, on every code of the narrow types and on the rounding boundaries of the wide ones.

use bittile::prelude::*;

use crate::common::*;

#[quant_kernel(grid = [x.rows().div_ceil(t.m)])]
fn convert(x: Matrix<Any>, out: MatrixMut<Any>, t: Tiling) {
    let row = block_id(0) * t.m;
    out.store((row, 0), x.load((row, 0), [t.m, t.n]).cast_to(out.dtype()));
}

const COLS: usize = 256;

/// For 32-bit types: each value of every narrower type's grid nearby, the midpoints, and one bit to either side.
fn codes(dtype: DType) -> Vec<u32> {
    if dtype.bits() < 32 {
        return (0..COLS.max(1 << dtype.bits()) as u32).map(|code| code & ((1 << dtype.bits()) - 1)).collect();
    }
    let mut rng = fastrand::Rng::with_seed(7);
    let mut codes: Vec<u32> = if dtype == DType::I32 {
        let powers = (0..32).flat_map(|shift| (-3..=3).map(move |near| (1u32 << shift).wrapping_add_signed(near)));
        (-600..600).map(|value: i32| value as u32).chain(powers.flat_map(|code| [code, code.wrapping_neg()])).collect()
    } else {
        // Eight bits of mantissa hold every value and every tie of bf16 and the narrower types.
        let coarse = (110 << 8..145 << 8).map(|upper: u32| upper << 15);
        let ties_of_f16 = (0..2048).map(|_| rng.u32(100 << 11..144 << 11) << 12);
        let special = [1, 1 << 22, 1 << 23, 0x4F00_0000, 0x7F7F_FFFF, 0x7F80_0000, 0x7FC0_0000];
        let around = coarse.chain(ties_of_f16).chain(special).flat_map(|code| [code - 1, code, code + 1]);
        around.flat_map(|code| [code, code | 1 << 31]).collect()
    };
    codes.resize_with(codes.len().next_multiple_of(COLS) + COLS, || rng.u32(..));
    codes
}

/// What the language promises, or `None` where it promises nothing.
fn promised(from: DType, to: DType, code: u32) -> Option<f32> {
    let value = from.decode(code);
    match to {
        _ if from == to => Some(value),
        DType::E8m0 if value.is_nan() || value < 0.0 => None,
        DType::E8m0 => Some(to.decode(value.to_bits() >> 23 & 0xFF)),
        DType::E2m1 if value.is_nan() => None,
        _ if !to.is_float() && value.is_nan() => Some(0.0),
        _ if from == DType::I32 && to == DType::Bf16 => {
            Some(bf16::from_f64(f64::from(code as i32)).to_f32()).filter(|_| value.abs() < 16e6)
        }
        _ => Some(to.round(value)),
    }
}

fn check_casts_from(from: DType) {
    let codes = codes(from);
    let bytes: Vec<u8> = match from.bits() {
        4 => codes.chunks(2).map(|pair| (pair[0] | pair[1] << 4) as u8).collect(),
        bits => codes.iter().flat_map(|code| code.to_le_bytes().into_iter().take(bits as usize / 8)).collect(),
    };
    let shape = [codes.len() / COLS, COLS];
    on_each_gpu(|gpu| {
        let x = Tensor::from_bytes(&gpu.device, from, shape, &bytes).unwrap();
        let mut faults = Vec::new();
        for to in DType::ALL.into_iter().filter(|&to| gpu.has(from) && gpu.has(to)) {
            let mut out = gpu.poisoned(to, shape);
            let kernel = convert::prepare_with(&gpu.device, Tiling::new(4, COLS as i32, 1), &x, &out).unwrap();
            kernel.launch(&gpu.stream, &x, &mut out).unwrap();
            faults.extend(codes.iter().zip(gpu.read(&out)).find_map(|(&code, actual)| {
                let expected = promised(from, to, code)?;
                let same = actual.to_bits() == expected.to_bits() || actual.is_nan() && expected.is_nan();
                (!same).then(|| {
                    format!("{from} {:?} ({code:#x}) to {to} is {actual:?}, not {expected:?}", from.decode(code))
                })
            }));
        }
        assert!(faults.is_empty(), "{faults:#?}");
    });
}

#[test]
fn from_32_bits() {
    [DType::F32, DType::I32].into_iter().for_each(check_casts_from);
}

#[test]
fn from_16_bits() {
    [DType::F16, DType::Bf16].into_iter().for_each(check_casts_from);
}

#[test]
fn from_narrow_floats() {
    [DType::E4m3, DType::E5m2, DType::E2m1, DType::E8m0].into_iter().for_each(check_casts_from);
}

#[test]
fn from_narrow_integers() {
    [DType::I8, DType::U8, DType::I4].into_iter().for_each(check_casts_from);
}
