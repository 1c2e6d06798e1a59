//! The packer against the placement table, read bit by bit as a kernel reads it, and against its own inverse.

use bittile_formats::*;

use crate::support::{Draft, act_order, assert_refused, noise, random, weights};

/// Every code type with every operand that it can be packed for.
fn pairs() -> Vec<(WeightScheme, DType)> {
    let ints = (1..=8).flat_map(|bits| [format!("int{bits}:g32"), format!("int{bits}:g32:zp")]);
    let floats =
        (1..=7).flat_map(|e| (0..=7 - e).filter(move |m| e + m >= 2).map(move |m| format!("e{e}m{m}:g32:f32")));
    let schemes = ints.chain(floats).chain(["nf4:g32".into()]).map(|text| weights(&text));
    let packs = |&(scheme, operand): &(WeightScheme, DType)| {
        PackedLayout::for_matrix(&QuantizedMatrix::placeholder(scheme, 16, 64).unwrap(), operand).is_ok()
    };
    let pairs: Vec<_> = schemes.flat_map(|scheme| DType::ALL.map(|operand| (scheme, operand))).filter(packs).collect();
    assert!(pairs.len() > 150, "{}", pairs.len());
    pairs
}

pub fn round_trip(matrix: &QuantizedMatrix, operand: DType, minimum: u32) -> QuantizedMatrix {
    let Regularized { matrix, columns, .. } = matrix.regularize(minimum).unwrap();
    let layout = PackedLayout::for_matrix(&matrix, operand).unwrap();
    assert!(layout.groups.is_none_or(|groups| groups.size >= minimum));
    let arrays = layout.pack_to_vecs(&matrix).unwrap();
    let globals = matrix.global_scales().unwrap_or_default();
    let unpacked = layout.unpack(matrix.rows(), matrix.cols(), arrays.each_ref().map(Vec::as_slice), &globals).unwrap();
    columns.map_or(unpacked.clone(), |columns| unpacked.restore_columns(&columns).unwrap())
}

fn shifted(bits: u32, left: i32) -> u32 {
    if left >= 0 { bits << left } else { bits >> -left }
}

#[test]
fn every_bit_of_every_placement_is_used_once() {
    for (scheme, operand) in pairs() {
        let table = Placement::new(scheme.code, operand, scheme.zero_point);
        assert_eq!(table.registers.len(), table.slot as usize, "{scheme} {operand}");
        let mut used = vec![0u32; table.bits as usize];
        for piece in table.registers.iter().flat_map(|register| &register.pieces) {
            let source = shifted(piece.mask, -piece.shift);
            assert_eq!(source.count_ones(), piece.mask.count_ones(), "{scheme} {operand}");
            assert_eq!(used[piece.word as usize] & source, 0, "{scheme} {operand}");
            used[piece.word as usize] |= source;
        }
        assert!(used.iter().all(|&word| word == u32::MAX), "{scheme} {operand}");
    }
}

#[test]
fn registers_decoded_by_the_table_hold_the_codes_and_padding_is_zero() {
    let (n, k) = (21, 100);
    for (seed, (scheme, operand)) in (0..).zip(pairs()) {
        let matrix = QuantizedMatrix::random(scheme, n, k, seed).unwrap();
        let layout = PackedLayout::for_matrix(&matrix, operand).unwrap();
        let (table, codes, zeros) = (layout.placement(), matrix.codes(0..n).unwrap(), matrix.zeros(0..n).unwrap());
        let wanted = |row: usize, col: usize| match &zeros {
            _ if row < n && col < k => codes[row * k + col],
            Some(zeros) => zeros.get(row * 4 + 3).copied().unwrap_or(0),
            None => scheme.code.zero_code().unwrap(),
        };
        let [packed, ..] = layout.pack_to_vecs(&matrix).unwrap();
        let words: Vec<u32> = packed.as_chunks().0.iter().map(|word| u32::from_le_bytes(*word)).collect();
        for (at, unit) in words.chunks(32 * table.bits as usize).enumerate() {
            for (lane, (index, register)) in
                (0..32).flat_map(|lane| (0..).zip(&table.registers).map(move |r| (lane, r)))
            {
                let piece = |piece: &Piece| shifted(unit[(piece.word * 32 + lane) as usize], piece.shift) & piece.mask;
                let slot = |slot| {
                    let (row, col) = table.position(lane, index, slot);
                    let code = wanted(at % 2 * 16 + row as usize, at / 2 * 64 + col as usize);
                    table.field(code) << register.offset << (slot * table.slot)
                };
                let actual: u32 = register.pieces.iter().map(piece).sum();
                assert_eq!(
                    actual,
                    (0..table.slots()).map(slot).sum::<u32>(),
                    "{scheme} {operand} unit {at} lane {lane}"
                );
            }
        }
        assert_eq!(round_trip(&matrix, operand, 32).codes(0..n).unwrap(), codes, "{scheme} {operand}");
    }
}

#[test]
fn scales_and_zero_points_lie_where_the_layout_says() {
    let (n, k) = (150, 96);
    let matrix = random("int4:g32:zp:bf16:global", n, k, 1);
    let [_, scales, zeros, row_scales] =
        PackedLayout::for_matrix(&matrix, DType::F16).unwrap().pack_to_vecs(&matrix).unwrap();
    let scales = HostTensor::new(DType::Bf16, &[3, 160], scales).unwrap().to_f32();
    let (own_scales, own_zeros) = (matrix.scales(0..n).unwrap(), matrix.zeros(0..n).unwrap().unwrap());
    for (row, group) in (0..160).flat_map(|row| (0..3).map(move |group| (row, group))) {
        assert_eq!(scales[group * 160 + paired(row)], own_scales.get(row * 3 + group).copied().unwrap_or(0.0));
        assert_eq!(zeros[group * 160 + paired(row)], own_zeros.get(row * 3 + group).copied().unwrap_or(0));
    }
    let mut globals: Vec<f32> = matrix.global_scales().unwrap().iter().map(|global| global.multiplier()).collect();
    globals.resize(160, 0.0);
    assert_eq!(HostTensor::new(DType::F32, &[160], row_scales).unwrap().to_f32(), globals);
}

#[test]
fn block_scales_are_stored_per_panel_only_while_panels_stay_inside_blocks() {
    let matrix = random("e4m3:b128x128:f32", 300, 200, 2);
    let per_panel =
        |matrix: &QuantizedMatrix| PackedLayout::for_matrix(matrix, DType::E4m3).unwrap().groups.unwrap().per_panel;
    let cuts = [(0..300, true), (48..300, true), (40..300, false), (40..100, true)];
    for (rows, shared) in cuts {
        let cut = matrix.slice_rows(rows).unwrap();
        assert_eq!(per_panel(&cut), shared);
        assert_eq!(round_trip(&cut, DType::E4m3, 32).dequantize().unwrap(), cut.dequantize().unwrap());
    }
    assert!(!per_panel(&QuantizedMatrix::fuse(&[matrix.clone(), matrix]).unwrap()));
}

#[test]
fn any_view_of_any_scheme_survives_packing() {
    let mut rng = fastrand::Rng::with_seed(7);
    for seed in 0..300 {
        let code =
            rng.choice(["int1", "int3:zp", "int4", "int5:zp", "int8:zp", "e2m1", "e3m2", "e5m2", "nf4"]).unwrap();
        let grouping = rng.choice(["tensor", "channel", "g8", "g16", "g96", "g128", "g50", "b32x64", "b5x7"]).unwrap();
        let scales = rng.choice(["f32", "f16", "bf16", "e8m0", "e4m3:global"]).unwrap();
        let (text, n, k) = (format!("{code}:{grouping}:{scales}"), rng.usize(2..200), rng.usize(1..1300));
        let shuffled = grouping.starts_with('g') && rng.bool();
        let whole = if shuffled { act_order(&text, n, k, seed) } else { random(&text, n, k, seed) };
        let cut = whole.step_rows(rng.usize(..n)..n, rng.usize(1..3)).unwrap();
        let view =
            QuantizedMatrix::fuse(&[cut, whole]).unwrap().slice_cols(rng.usize(..k) * rng.usize(..2)..k).unwrap();
        let view = if rng.bool() { view.with_f32_scales() } else { view };
        let restored = round_trip(&view, DType::F16, 16 << rng.u32(..3));
        assert!(restored.dequantize().unwrap() == view.dequantize().unwrap(), "{text} {n}x{k} seed {seed}");
    }
}

#[test]
fn shards_of_gptq_act_order_layers_round_trip() {
    let (n, k, mut rng) = (1056, 160, fastrand::Rng::with_seed(5));
    for bits in [2, 3, 4, 8] {
        let config = serde_json::json!({"quant_method": "gptq", "bits": bits, "group_size": 32, "sym": false});
        let mut draft = Draft::new(serde_json::json!({"quantization_config": config}), "layer");
        for (name, shape) in [("layer.qweight", [k * bits / 32, n]), ("layer.qzeros", [k / 32, n * bits / 32])] {
            let words: Vec<i32> = (0..shape[0] * shape[1]).map(|_| rng.i32(..)).collect();
            draft.tensors.insert(name.into(), HostTensor::from_i32(&shape, &words).unwrap());
        }
        let g_idx: Vec<i32> = (0..k).map(|_| rng.i32(0..5)).collect();
        draft.tensors.insert("layer.g_idx".into(), HostTensor::from_i32(&[k], &g_idx).unwrap());
        let draft = draft.put("scales", DType::F16, &[k / 32, n], &noise(k / 32 * n, 1));
        let whole = draft.open().unwrap().layer("layer").unwrap().weights;
        for (rows, step, cols) in [(0..n, 1, 0..k), (7..n - 2, 1, 3..131), (n - 5..n, 1, 0..k), (1..n, 2, 9..k)] {
            let shard = whole.step_rows(rows, step).unwrap().slice_cols(cols).unwrap();
            let restored = round_trip(&shard, DType::F16, 16);
            assert!(restored.dequantize().unwrap() == shard.dequantize().unwrap(), "{bits} bits, step {step}");
        }
    }
}

#[test]
fn a_large_matrix_streams_in_bounded_ordered_chunks() {
    let matrix = random("int8:g128", 4100, 4500, 3);
    let layout = PackedLayout::for_matrix(&matrix, DType::I8).unwrap();
    let (mut arrays, mut chunks) = (<[Vec<u8>; 4]>::default(), 0);
    let sink = |chunk: PackedChunk| {
        assert!(chunk.bytes.len() <= PackedLayout::STAGING_BYTES && chunk.offset == arrays[chunk.array].len());
        arrays[chunk.array].extend_from_slice(chunk.bytes);
        chunks += 1;
        Ok::<_, Error>(())
    };
    layout.pack(&matrix, sink).unwrap();
    assert_eq!(chunks, 3);
    let unpacked = layout.unpack(4100, 4500, arrays.each_ref().map(Vec::as_slice), &[]).unwrap();
    assert!(unpacked.codes(0..4100).unwrap() == matrix.codes(0..4100).unwrap());
}

#[test]
fn values_that_are_not_finite_are_refused_by_position() {
    let pack = |text: &str, code: u8, scale: f32, operand| {
        let (mut codes, scheme) = (vec![0; 2 * 32], weights(text));
        codes[32 + 5] = code;
        let mut scales = vec![1.0; scheme.granularity.scale_shape(2, 32).iter().product()];
        *scales.last_mut().unwrap() = scale;
        let matrix = QuantizedMatrix::builder(scheme, 2, 32).codes(codes).scales(scales).build()?;
        PackedLayout::for_matrix(&matrix, operand)?.check_values(&matrix)
    };
    assert_refused(pack("e4m3:channel", 0xFF, 1.0, DType::F16), &["row 1, column 5", "NaN"]);
    assert_refused(pack("e5m2:channel", 0xFC, 1.0, DType::F16), &["row 1, column 5", "-inf"]);
    assert_refused(pack("int4:channel", 0, f32::INFINITY, DType::F16), &["row 1", "inf"]);
    for scale_type in ["f32", "f16", "bf16", "e4m3", "e8m0"] {
        assert_refused(pack(&format!("int4:g16:{scale_type}"), 0, f32::NAN, DType::F16), &["row 1, group 1", "NaN"]);
    }
    assert_refused(pack("e2m1:g16:e4m3", 0, -1.0, DType::E2m1), &["negative"]);
    pack("e2m1:g16:e4m3", 0, -448.0, DType::F16).unwrap();
    assert_refused(pack("int8:g16", 0, 1.0, DType::I4), &["int8", "i4", "not supported"]);
    assert_refused(pack("int4:g24", 0, 1.0, DType::F16), &["regularized"]);
}
