//! The results of single instructions, from the table in `arithmetic.txt`, and how far uninitialised bits spread.

use bittile_sim::HazardKind::{UninitializedControl, UninitializedOutput};

use crate::kernel::{Kernel, kernel};

/// Each row of the table as a kernel that stores its result, with the right result.
pub fn table() -> impl Iterator<Item = (Kernel, u64)> {
    include_str!("arithmetic.txt").lines().filter(|line| !line.starts_with('#')).map(|line| {
        let (code, result) = line.split_once(" = ").unwrap();
        let stores = [
            ("%p0", "selp.u32 %r0, 1, 0, %p0; st.global.b32 [%out], %r0"),
            ("%c0", "st.global.b8 [%out], %c0"),
            ("%h0", "st.global.b16 [%out], %h0"),
            ("%r0", "st.global.b32 [%out], %r0"),
            ("%d0", "st.global.b64 [%out], %d0"),
        ];
        let (_, store) = stores.iter().find(|(register, _)| code.contains(register)).unwrap();
        let kernel = kernel(1, &format!("{code}; {store};")).with(|kernel| kernel.target = "sm_120a");
        (kernel, u64::from_str_radix(result, 16).unwrap())
    })
}

#[test]
fn instructions_give_their_results() {
    let mut wrong = Vec::new();
    for (kernel, want) in table() {
        let output = kernel.output();
        let got = u64::from(output[0]) | u64::from(output[1]) << 32;
        if got != want {
            wrong.push(format!("{} gives {got:x}, not {want:x}", kernel.body));
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

/// `%r1` has 5 in its low half and nothing in its high half.
fn with_half_a_word(code: &str) -> Kernel {
    kernel(1, &format!("st.shared.u16 [smem], 5; ld.shared.u32 %r1, [smem]; {code}; st.global.u32 [%out], %r0;"))
}

#[test]
fn uninitialised_bits_that_are_discarded_do_no_harm() {
    for code in [
        "and.b32 %r0, %r1, 0xffff",
        "lop3.b32 %r0, %r1, 0xf, 0, 0xea",
        "prmt.b32 %r0, %r1, 0, 0x4410",
        "shl.b32 %r2, %r1, 16; shr.u32 %r0, %r2, 16",
        "mov.b32 {%h0, %h1}, %r1; cvt.u32.u16 %r0, %h0",
        "add.s32 %r2, %r1, 0; bfe.u32 %r0, %r2, 0, 16",
        "mov.b32 %r2, 0; add.f16x2 %r2, %r1, %r2; and.b32 %r0, %r2, 0xffff",
        "selp.b32 %r0, 5, %r1, %leader",
        "setp.eq.u32 %p1, %r1, 0; or.pred %p1, %p1, %leader; selp.b32 %r0, 5, 6, %p1",
        "cvt.rn.f16x2.f32 %r2, %r1, 0f34a00000; and.b32 %r0, %r2, 0xffff",
        "st.shared.u32 [smem+4], %r1; ld.shared.u16 %r0, [smem+4]",
    ] {
        with_half_a_word(code).gives(1, |_| 5);
    }
}

#[test]
fn uninitialised_bits_that_matter_are_reported() {
    for code in [
        "mov.b32 %r0, %r1",
        "mov.b32 %r0, %r9",
        "and.b32 %r0, %r1, 0x1ffff",
        "mul.f32 %r0, %r1, 0f00000000",
        "shl.b32 %r0, 1, %r1",
        "setp.eq.u32 %p1, %r1, 0; selp.b32 %r0, 1, 2, %p1",
        "setp.eq.u32 %p1, %r1, 0; mov.b32 %r0, 5; @%p1 mov.b32 %r0, 6",
        "shfl.sync.idx.b32 %r0, %t, 1, 31, 1",
        ".local .b32 spill; ld.local.b32 %r0, [spill]",
    ] {
        with_half_a_word(code).has(UninitializedOutput);
    }
    with_half_a_word("setp.eq.u32 %p1, %r1, 0; @%p1 bra END; END: mov.b32 %r0, 0").has(UninitializedControl);
    with_half_a_word("shr.u32 %r2, %r1, 31; add.u32 %r2, %r2, %s; ld.shared.u8 %r0, [%r2]").has(UninitializedControl);
}
