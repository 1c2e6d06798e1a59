//! The shapes and types of `mma` and `wgmma` that the corpus lacks, against the ISA's fragment formulas.

use bittile_sim::HazardKind::UninitializedOutput;

use crate::kernel::{Kernel, WORDS, kernel};

/// An element type: its name, its bits, and the codes of the values 0, 1, 2 and 3, or of -2 for 3 where it has one.
#[derive(Clone, Copy)]
struct Input(&'static str, usize, [u32; 4]);

const F16: Input = Input("f16", 16, [0, 0x3c00, 0x4000, 0xc000]);
const BF16: Input = Input("bf16", 16, [0, 0x3f80, 0x4000, 0xc000]);
const TF32: Input = Input("tf32", 32, [0, 0x3f80_0fff, 0x4000_0000, 0xc000_0000]);
const E4M3: Input = Input("e4m3", 8, [0, 0x38, 0x40, 0xc0]);
const E5M2: Input = Input("e5m2", 8, [0, 0x3c, 0x40, 0xc0]);
const E3M2: Input = Input("e3m2", 8, [0, 0x0c, 0x10, 0x30]);
const E2M1_IN_A_BYTE: Input = Input("e2m1", 8, [0, 2 << 2, 4 << 2, 12 << 2]);
const E2M1: Input = Input("e2m1", 4, [0, 2, 4, 12]);
const S8: Input = Input("s8", 8, [0, 1, 2, 0xfe]);
const U8: Input = Input("u8", 8, [0, 1, 2, 0xfe]);
const S4: Input = Input("s4", 4, [0, 1, 2, 0xe]);
const U4: Input = Input("u4", 4, [0, 1, 2, 0xe]);
const B1: Input = Input("b1", 1, [0, 1, 0, 1]);

impl Input {
    /// A pseudo-random choice for element `k` of row or column `x`.
    fn choice(x: usize, k: usize) -> usize {
        ((x * 257 + k + 1).pow(3) % 1009) % 4
    }

    fn value(self, x: usize, k: usize) -> f64 {
        let choice = Self::choice(x, k);
        if self.0.starts_with('u') || self.1 == 1 { self.2[choice].into() } else { [0.0, 1.0, 2.0, -2.0][choice] }
    }

    /// The `word`th 32 bits along k.
    fn word(self, x: usize, word: usize) -> u32 {
        let count = 32 / self.1;
        (0..count).map(|j| self.2[Self::choice(x, count * word + j)] << (j * self.1)).sum()
    }
}

/// Columns of B are numbered from here, so that they differ from the rows of A.
const B: usize = 100;

fn list(registers: std::ops::Range<usize>) -> String {
    format!("{{{}}}", registers.map(|r| format!("%r{r}")).collect::<Vec<_>>().join(", "))
}

/// Loads `%r0` to `%r7` from the thread's eight words of the input, runs `code`, and stores `%r10` and on.
fn with_fragments(threads: usize, word: impl Fn(usize, usize) -> u32, code: &str, results: usize) -> Kernel {
    let stores: String =
        (0..results).map(|i| format!("st.global.b32 [%slot+{}], %r{};", 4 * threads * i, 10 + i)).collect();
    let loads = format!("ld.global.v4.b32 {}, [%d1]; ld.global.v4.b32 {}, [%d1+16];", list(0..4), list(4..8));
    let body = format!("mad.wide.u32 %d1, %t, 32, %in; {loads} mov.b32 %r9, 0;\n{code}\n{stores}");
    kernel(threads as u32, &body).with(|kernel| kernel.input = (0..WORDS).map(|i| word(i / 8, i % 8)).collect())
}

/// Compares the output with `expected(m, n)`, for a product of `values` accumulator values in each thread.
fn check(kernel: &Kernel, sum: &str, values: usize, expected: impl Fn(usize, usize) -> f64) {
    let (output, threads) = (kernel.output(), kernel.launch.block[0] as usize);
    for (thread, i) in (0..threads).flat_map(|thread| (0..values).map(move |i| (thread, i))) {
        let got = match sum {
            "f16" => half::f16::from_bits((output[i / 2 * threads + thread] >> (16 * (i % 2))) as u16).into(),
            "f32" => f32::from_bits(output[i * threads + thread]).into(),
            _ => f64::from(output[i * threads + thread] as i32),
        };
        let (m, n) = (thread / 32 * 16 + thread % 32 / 4 + i / 2 % 2 * 8, i / 4 * 8 + thread % 4 * 2 + i % 2);
        assert_eq!(got, expected(m, n), "row {m}, column {n} of {}", kernel.body);
    }
}

/// `%r0` to `%r3` hold A, and `%r4` and `%r5` hold B.
fn fragment_word(a: Input, b: Input, thread: usize, r: usize) -> u32 {
    let (g, t) = (thread / 32 * 16 + thread % 32 / 4, thread % 4);
    if r < 4 { a.word(g + 8 * (r % 2), t + 4 * (r / 2)) } else { b.word(B + g, t + 4 * (r - 4)) }
}

fn dot(a: Input, b: Input, m: usize, n: usize, ks: std::ops::Range<usize>) -> f64 {
    ks.map(|k| a.value(m, k) * b.value(B + n, k)).sum()
}

#[test]
fn every_dense_mma_shape_multiplies() {
    #[rustfmt::skip]
    let shapes = [
        (16, 8, F16, F16, "f16", ""), (16, 16, F16, F16, "f16", ""), (16, 8, BF16, BF16, "f32", ""),
        (16, 4, TF32, TF32, "f32", ""), (16, 8, TF32, TF32, "f32", ""),
        (16, 16, E4M3, E5M2, "f32", ""), (16, 32, E5M2, E4M3, "f16", ""),
        (16, 32, E2M1_IN_A_BYTE, E3M2, "f32", ".kind::f8f6f4"),
        (8, 16, U8, S8, "s32", ""), (16, 16, S8, U8, "s32", ".satfinite"), (16, 32, U8, U8, "s32", ""),
        (8, 32, S4, U4, "s32", ""), (16, 32, U4, S4, "s32", ""), (16, 64, U4, U4, "s32", ""),
        (8, 128, B1, B1, "s32", ".and.popc"), (16, 256, B1, B1, "s32", ".and.popc"),
    ];
    for (m, k, a, b, sum, extra) in shapes {
        let (b_len, d_len) = (k * a.1 / 128, if sum == "f16" { 2 } else { m / 4 });
        let (d, zeros) = (list(10..10 + d_len), vec!["%r9"; d_len].join(", "));
        let mma = |c: &str| {
            let (a_regs, b_regs) = (list(0..b_len * m / 8), list(4..4 + b_len));
            format!(
                "mma.sync.aligned.m{m}n8k{k}.row.col.{sum}.{}.{}.{sum}{extra} {d}, {a_regs}, {b_regs}, {c};",
                a.0, b.0
            )
        };
        let twice = mma(&format!("{{{zeros}}}")) + &mma(&d);
        let kernel = with_fragments(32, |thread, r| fragment_word(a, b, thread, r), &twice, d_len);
        check(&kernel.with(|kernel| kernel.target = "sm_120a"), sum, m / 4, |m, n| 2.0 * dot(a, b, m, n, 0..k));
    }
}

#[test]
fn f64_products_multiply() {
    let widen: String = (0..6).map(|r| format!("cvt.f64.f32 %d{}, %r{r};", r + 2)).collect();
    let narrow: String = (0..4).map(|i| format!("cvt.rn.f32.f64 %r{}, %d{};", 10 + i, 10 + i)).collect();
    let code = format!(
        "{widen} mov.b64 %d9, 0; mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64
         {{%d10, %d11, %d12, %d13}}, {{%d2, %d3, %d4, %d5}}, {{%d6, %d7}}, {{%d9, %d9, %d9, %d9}}; {narrow}"
    );
    let exact = Input("f32", 32, [0, 1f32.to_bits(), 2f32.to_bits(), (-2f32).to_bits()]);
    let kernel = with_fragments(32, |thread, r| fragment_word(exact, exact, thread, r), &code, 4);
    check(&kernel, "f32", 4, |m, n| dot(exact, exact, m, n, 0..8));
}

#[test]
fn block_scale_selectors_pick_the_byte_and_the_thread() {
    let exponent = |lane: usize, byte: usize| ((lane * 5 + byte * 3) % 7) as i32 - 3;
    let scales = |lane| u32::from_le_bytes(std::array::from_fn(|byte| (127 + exponent(lane, byte)) as u8));
    let word = |thread, r| if r == 6 { scales(thread) } else { fragment_word(E2M1, E2M1, thread, r) };
    let code = "mma.sync.aligned.m16n8k64.row.col.kind::mxf4.block_scale.f32.e2m1.e2m1.f32.ue8m0
        {%r10, %r11, %r12, %r13}, {%r0, %r1, %r2, %r3}, {%r4, %r5}, {%r9, %r9, %r9, %r9}, %r6, {2, 1}, %r6, {0, 3};";
    check(&with_fragments(32, word, code, 4).with(|kernel| kernel.target = "sm_120a"), "f32", 4, |m, n| {
        let scale = |run| 2f64.powi(exponent(4 * (m % 8) + 2 + m / 8, 2 + run) + exponent(4 * n + 3, run));
        (0..2).map(|run| scale(run) * dot(E2M1, E2M1, m, n, 32 * run..32 * run + 32)).sum()
    });
}

#[test]
fn wgmma_takes_a_in_registers_for_every_type() {
    for (n, a, b, sum, tail, sign) in [
        (8, F16, F16, "f16", ", 1, 1, 0", 1.0),
        (40, BF16, BF16, "f32", ", -1, 1, 0", -1.0),
        (24, TF32, TF32, "f32", ", -1, -1", 1.0),
        (32, E4M3, E5M2, "f32", ", 1, 1", 1.0),
        (48, S8, S8, "s32", "", 1.0),
    ] {
        let (k, len) = (256 / a.1, if sum == "f16" { n / 4 } else { n / 2 });
        // Unswizzled and K-major: 128 bytes between the halves of a row, and 256 between groups of eight rows.
        let b_word = |i: usize| b.word(B + i / 64 * 8 + i % 32 / 4, i % 64 / 32 * 4 + i % 4);
        let word = |thread, r| if r < 4 { fragment_word(a, b, thread, r) } else { b_word(4 * thread + r - 4) };
        let code = format!(
            "mad.lo.u32 %r8, %t, 16, %s; st.shared.v4.b32 [%r8], {}; fence.proxy.async; bar.sync 0;
             mov.b64 %d2, 0x0000001000080040; wgmma.fence.sync.aligned;
             wgmma.mma_async.sync.aligned.m64n{n}k{k}.{sum}.{}.{} {}, {}, %d2, 0{tail};
             wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;",
            list(4..8),
            a.0,
            b.0,
            list(10..10 + len),
            list(0..4),
        );
        check(&with_fragments(128, word, &code, len), sum, n / 2, |m, n| sign * dot(a, b, m, n, 0..k));
    }
}

#[test]
fn an_uninitialised_column_spoils_only_its_own_results() {
    let body = "mov.b32 %r0, 0; setp.lt.u32 %p1, %t, 28; @%p1 mov.b32 %r4, 0;
        mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%r10, %r11, %r12, %r13}, {%r0, %r0}, {%r4}, {%r0, %r0, %r0, %r0};
        st.global.b32 [%slot], %r10;";
    kernel(32, body).gives(32, |_| 0);
    kernel(32, body).replace("[%slot], %r10", "[%slot], %r11").has(UninitializedOutput);
}
