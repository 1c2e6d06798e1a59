//! `u32`, `i64` indices, casts of bits, and inline PTX.

use bittile::prelude::*;

use crate::common::*;

const EDGES: [u32; 8] = [1, 7, 65_537, 0x7fff_ffff, 0x8000_0000, 0x8000_0081, 0xdead_beef, u32::MAX];

#[quant_kernel(grid = [1])]
fn unsigned(x: Matrix<u32>, out: MatrixMut<u32>) {
    let (a, b) = (x.load([0, 0], [1, 64]), x.load([1, 0], [1, 64]));
    let results = [
        a * 0x9e37_79b9 + b,
        a / b,
        a % b,
        a % 10,
        a >> b,
        a.min(b),
        a.max(0x8000_0001),
        a.lt(b).select(a, 5),
        a.ge(b).cast(),
        a.cast::<f32>().bitcast(),
        (a.cast::<f32>() * 1.5 - 9.0).cast(),
        a.cast::<u8>().cast(),
        (a.cast::<i32>() >> 4).cast(),
        a.max_along(1) - a.min_along(1) + b,
        a.sort(1),
        inline_ptx("mul.hi.u32 $0, $1, $2;", &[a, b]),
        inline_ptx("lop3.b32 $0, $1, $2, 255, 0x96", &[a, x.get([0, 1])]),
        (-a.bitcast::<f16>().to_bits().bitcast::<f16>().bitcast::<bf16>().bitcast::<i32>()).cast(),
    ];
    (0..).zip(results).for_each(|(row, result)| out.store([row, 0], result));
    out.atomic_max([18, 0], a);
}

#[test]
fn u32_agrees_with_rust() {
    let gpu = Gpu::open("sim:a100");
    let x = gpu.words([2, 64], (0..64).map(|i| EDGES[i % 8]).chain((0..64).map(|i| EDGES[i / 8])));
    let mut out = gpu.words([19, 64], [1 << 20; 19 * 64]);
    let kernel = unsigned::prepare(&gpu.device, &x, &out).unwrap();
    kernel.launch(&gpu.stream, &x, &mut out).unwrap();
    assembles(&kernel);
    let found = gpu.read_words(&out);
    for (col, a, b) in (0..64).map(|i| (i, EDGES[i % 8], EDGES[i / 8])) {
        let expected = [
            a.wrapping_mul(0x9e37_79b9).wrapping_add(b),
            a / b,
            a % b,
            a % 10,
            a.wrapping_shr(b),
            a.min(b),
            a.max(0x8000_0001),
            if a < b { a } else { 5 },
            (a >= b).into(),
            (a as f32).to_bits(),
            (a as f32 * 1.5 - 9.0).round_ties_even() as u32,
            a.min(255),
            (a as i32 >> 4) as u32,
            b.wrapping_sub(2),
            b,
            ((u64::from(a) * u64::from(b)) >> 32) as u32,
            a ^ 7 ^ 255,
            (a & 0xffff).wrapping_neg(),
            a.max(1 << 20),
        ];
        assert_eq!(Vec::from_iter(found.iter().copied().skip(col).step_by(64)), expected, "{a:#x} and {b:#x}");
    }
}

#[quant_kernel(grid = [1])]
fn magnitudes(x: Matrix<f16>, out: MatrixMut<f16>) {
    out.store([0, 0], (x.load([0, 0], [8, 128]).to_bits() & 0x7fff).bitcast());
}

#[test]
fn packed_halves_keep_their_own_bits() {
    on_each_gpu(|gpu| {
        let (x, mut out) = (gpu.tensor(DType::F16, [8, 128], small(1)), gpu.poisoned(DType::F16, [8, 128]));
        magnitudes::prepare(&gpu.device, &x, &out).unwrap().launch(&gpu.stream, &x, &mut out).unwrap();
        gpu.expect(&out, |row, col| small(1)(row, col).abs());
    });
}

#[quant_kernel(grid = [1])]
fn narrowed(ids: Matrix<i64>, out: MatrixMut<i32>, as_float: bool) {
    out.store([0, 0], ids.load([0, 0], [2, 8]).cast());
    out.store(
        [2, 0],
        ids.gather((1, 7 - Tile::col_indices(8))).cast::<i32>() + ids.cols() + ids.get([0, i32::MIN]).cast::<i32>(),
    );
    if as_float {
        ids.get([0, 0]).cast::<f32>();
    }
}

#[test]
fn i64_indices_saturate() {
    let gpu = Gpu::open("sim:h100");
    let ids = [[1 << 31, 1 << 32, i64::MAX, -1 - (1 << 31), i64::MIN, (1 << 31) - 1], [0, 5, -1, -100, 128_255, 7]];
    let x = gpu.words([2, 12], ids.as_flattened().iter().flat_map(|&id| [id as u32, (id >> 32) as u32]));
    let mut out = gpu.poisoned(DType::I32, [3, 8]);
    narrowed::prepare(&gpu.device, &x, &out, false).unwrap().launch(&gpu.stream, &x, &mut out).unwrap();
    let id = |row: usize, col: usize| ids[row].get(col).map_or(0, |&id| id.clamp(i32::MIN.into(), i32::MAX.into()));
    let expected = (0..24).map(|at| if at < 16 { id(at / 8, at % 8) } else { id(1, 23 - at) + 6 } as u32);
    assert_eq!(gpu.read_words(&out), Vec::from_iter(expected));
    refused_here(narrowed::prepare(&gpu.device, &x, &out, true), &["i64", "cast to i32"]);
    refused(narrowed::prepare(&gpu.device, &gpu.poisoned(DType::I32, [1, 3]), &out, false), &["`ids`", "takes two"]);
}

const REFUSED: [(&str, &str); 6] = [
    ("ld.global.u32 $0, [$1];", "no instruction of arithmetic"),
    ("not.b32 $0, $1; exit;", "not one instruction"),
    ("add.s32 $0, $1, $2;", "\"$2\""),
    ("mov.u32 $0, %laneid;", "%laneid"),
    ("not.b32 $1, $0;", "`$0`"),
    ("", "no instruction"),
];

#[quant_kernel(grid = [1])]
fn pasted(out: MatrixMut<i32>, nth: usize) {
    out.store([0, 0], inline_ptx(REFUSED[nth].0, &[block_id(0)]));
}

#[test]
fn inline_ptx_is_one_pure_instruction() {
    let gpu = Gpu::open("sim:a100");
    let out = gpu.poisoned(DType::I32, [1, 1]);
    for (nth, (_, cause)) in REFUSED.into_iter().enumerate() {
        refused_here(pasted::prepare(&gpu.device, &out, nth), &[cause]);
    }
}
