//! Loads, stores, copies and shifts put each word where the ISA and CuTe's layouts say.

use bittile_sim::FaultKind::{Misaligned, OutOfBounds};
use bittile_sim::HazardKind::{TensorMemoryMisuse, UninitializedOutput};

use super::*;

type Places = [(u32, u32); 5];

/// Each shape with its registers for `.x2`, and the lane and column of threads 0, 1, 2, 4 and 16 in each register.
#[rustfmt::skip]
const SHAPES: [(&str, &[Places]); 5] = [
    ("32x32b", &[[(0, 0), (1, 0), (2, 0), (4, 0), (16, 0)], [(0, 1), (1, 1), (2, 1), (4, 1), (16, 1)]]),
    ("16x64b", &[[(0, 0), (8, 0), (0, 1), (1, 0), (4, 0)], [(0, 2), (8, 2), (0, 3), (1, 2), (4, 2)]]),
    ("16x32bx2", &[[(0, 0), (1, 0), (2, 0), (4, 0), (0, 8)], [(0, 1), (1, 1), (2, 1), (4, 1), (0, 9)]]),
    ("16x128b", &[
        [(0, 0), (0, 1), (0, 2), (1, 0), (4, 0)], [(8, 0), (8, 1), (8, 2), (9, 0), (12, 0)],
        [(0, 4), (0, 5), (0, 6), (1, 4), (4, 4)], [(8, 4), (8, 5), (8, 6), (9, 4), (12, 4)],
    ]),
    ("16x256b", &[
        [(0, 0), (0, 2), (0, 4), (1, 0), (4, 0)], [(0, 1), (0, 3), (0, 5), (1, 1), (4, 1)],
        [(8, 0), (8, 2), (8, 4), (9, 0), (12, 0)], [(8, 1), (8, 3), (8, 5), (9, 1), (12, 1)],
        [(0, 8), (0, 10), (0, 12), (1, 8), (4, 8)], [(0, 9), (0, 11), (0, 13), (1, 9), (4, 9)],
        [(8, 8), (8, 10), (8, 12), (9, 8), (12, 8)], [(8, 9), (8, 11), (8, 13), (9, 9), (12, 9)],
    ]),
];

#[test]
fn loads_and_stores_agree_with_each_shapes_layout() {
    for ((shape, places), packed) in SHAPES.into_iter().flat_map(|shape| [(shape, false), (shape, true)]) {
        let (count, first_lane) = (places.len(), if shape == "32x32b" { 0 } else { 16 });
        let split = if shape == "16x32bx2" { format!(", {}", 8 << u32::from(packed)) } else { String::new() };
        let (address, values) = (format!("[%tm+{}]{split}", first_lane << 16), registers(count));
        let [pack, unpack] = if packed { [".pack::16b", ".unpack::16b"] } else { [""; 2] };
        let load =
            format!("{} tcgen05.ld.sync.aligned.{shape}.x2{pack}.b32 {values}, {address}; {WAIT_LD}", number_cells(32));
        let loaded = with_tensor_memory(1, &format!("{load} {}", output(count))).output();
        let changes: String = (1..=count).map(|i| format!("not.b32 %r{i}, %r{i};")).collect();
        let store = format!("{changes} tcgen05.st.sync.aligned.{shape}.x2{unpack}.b32 {address}, {values}; {WAIT_ST}");
        let stored = with_tensor_memory(1, &format!("{load} {store} {}", dump(32))).output();
        for (register, places) in places.iter().enumerate() {
            for (thread, &(lane, column)) in [64, 65, 66, 68, 80].into_iter().zip(places) {
                let (lane, column) = (64 + first_lane + lane, column << u32::from(packed));
                let cell = 1000 * lane + column;
                let word = if packed { cell & 0xffff | (cell + 1) << 16 } else { cell };
                assert_eq!(loaded[thread * count + register], word, "{shape}{pack} {thread} {register}");
                let halves = &stored[(32 * lane + column) as usize..];
                assert_eq!(if packed { halves[0] | halves[1] << 16 } else { halves[0] }, !word, "{shape}{unpack}");
            }
        }
    }
}

#[test]
fn a_load_can_reduce_its_values() {
    let reduce = |operation: &str| {
        let load = format!("tcgen05.ld.red.sync.aligned.32x32b.x4.{operation} {{%r2, %r3, %r4, %r5}}, %r1, [%tm+2];");
        with_tensor_memory(1, &format!("{} {load} {WAIT_LD} {}", number_cells(8), output(1)))
            .with(|k| k.target = "sm_103a")
    };
    reduce("max.u32").gives(128, |lane| 1000 * lane + 5);
    reduce("min.abs.f32").gives(128, |lane| 1000 * lane + 2);
}

#[test]
fn a_warp_reaches_only_its_own_lanes_of_the_allocation() {
    let correct = with_tensor_memory(1, &format!("{} {}", number_cells(4), dump(4)));
    correct.gives(512, |i| 1000 * (i / 4) + i % 4);
    correct.replace("[%tm];", "[%tm+125];").faults(OutOfBounds, "not allocated");
    correct.replace("[%tm];", "[%tm+0x200000];").faults(OutOfBounds, "this warp reaches lanes");
    correct.replace("[%tm];", "[%tm+0x100000];").faults(Misaligned, "multiple of 32");
    correct.replace("[%tm];", "[%base];").warns(TensorMemoryMisuse);
    correct.replace("[%tm];", "[%tm+1];").has(UninitializedOutput);
    correct.replace("tcgen05.ld", "and.b32 %r0, %t, 1; add.u32 %tm, %tm, %r0; tcgen05.ld").has(TensorMemoryMisuse);
}

/// Runs `operation` on numbered cells, with word `i` of the input in `smem`, and outputs eight columns.
fn after(blocks: u32, operation: &str) -> Kernel {
    let start = format!("{} {} {BEFORE} {SYNC} {AFTER}", fill_shared("%s", 1024, 1024), number_cells(8));
    with_tensor_memory(blocks, &format!("{start} @%issuer {operation} {COMMIT} {WAIT} {AFTER} {}", dump(8)))
}

#[test]
fn copies_send_each_row_to_its_lanes() {
    type Row = fn(u32) -> Option<u32>;
    let shapes: [(&str, u32, u32, Row); 6] = [
        ("128x256b", 0, 8, Some),
        ("128x128b", 0, 4, Some),
        ("64x128b.warpx2::02_13", 0, 4, |lane| Some(lane % 64)),
        ("64x128b.warpx2::01_23", 0, 4, |lane| Some(lane / 64 * 32 + lane % 32)),
        ("32x128b.warpx4", 0, 4, |lane| Some(lane % 32)),
        ("4x256b", 31, 8, |lane| (lane % 32 == 31).then_some(lane / 32)),
    ];
    for (blocks, (shape, lane, columns, row)) in (1..=2).cycle().zip(shapes) {
        after(blocks, &format!("tcgen05.cp.GROUP.{shape} [%base+{}], %desc;", lane << 16)).gives(1024 * blocks, |i| {
            let (block, lane, column) = (i / 1024, i / 8 % 128, i % 8);
            let copied = |row| 1024 * block + row / 8 * 64 + column / 4 * 32 + row % 8 * 4 + column % 4;
            row(lane).filter(|_| column < columns).map_or(1000 * lane + column, copied)
        });
    }
}

#[test]
fn a_copy_can_widen_packed_values() {
    for (format, expected) in [("b4x16_p64", [0x0c08_0400, 0x1c18_1410]), ("b6x16_p32", [0x1503_0810, 0x0d18_1d36])] {
        let copy = after(1, &format!("tcgen05.cp.GROUP.128x128b.b8x16.{format} [%base], %desc;"));
        let copy = copy.with(|k| k.input[..2].copy_from_slice(&[0x7654_3210, 0x3587]));
        assert_eq!(copy.output()[..2], expected, "{format}");
    }
}

#[test]
fn a_shift_moves_every_row_of_a_warp_but_the_last() {
    let shift = after(1, "tcgen05.shift.GROUP.down [%base];");
    shift.gives(1024, |i| 1000 * (i / 8 + u32::from(i / 8 % 32 != 31)) + i % 8);
}
