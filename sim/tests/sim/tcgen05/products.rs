//! Every kind, shape and layout of `tcgen05.mma` against a product on the host. The values make all sums exact.

use bittile_sim::FaultKind::IllegalOperand;

use super::*;

const SHARED_WORDS: usize = 8192;
const B_START: usize = 16384;
/// Columns of tensor memory. D is at 0.
const A_COLUMN: usize = 64;
const SCALE_COLUMNS: [usize; 2] = [80, 96];

/// Its code in the instruction descriptor, and its exponent and mantissa bits. Integers have no exponent.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Type(u32, u32, u32);

const F16: Type = Type(0, 5, 10);
const BF16: Type = Type(1, 8, 7);
const TF32: Type = Type(2, 8, 23);
const E4M3: Type = Type(0, 4, 3);
const E5M2: Type = Type(1, 5, 2);
const E2M3: Type = Type(3, 2, 3);
const E3M2: Type = Type(4, 3, 2);
const PADDED_E2M1: Type = Type(5, 2, 1);
const E2M1: Type = Type(1, 2, 1);
const U8: Type = Type(0, 0, 7);
const S8: Type = Type(1, 0, 7);

impl Type {
    fn bits(self) -> usize {
        (1 + self.1 + self.2) as usize
    }

    /// The bits that a value counts for in a row.
    fn room(self) -> usize {
        if self == E2M1 { 4 } else { self.bits().max(8) }
    }

    /// A code and its value.
    fn draw(self, random: u32) -> (u32, f64) {
        let (Type(_, exponent, mantissa), [sign, power, half]) = (self, [0, 1, 2].map(|bit| random >> bit & 1));
        match self {
            U8 => (random & 0xff, f64::from(random as u8)),
            S8 => (random & 0xff, f64::from(random as i8)),
            _ => (
                (sign << exponent | ((1 << (exponent - 1)) - 1 + power)) << mantissa | half << (mantissa - 1),
                [1.0, -1.0][sign as usize] * f64::from((2 + half) << power) / 2.0,
            ),
        }
    }
}

fn random(keys: [usize; 3]) -> u32 {
    keys.into_iter().fold(1u32, |mixed, key| (mixed ^ mixed >> 15 ^ key as u32).wrapping_mul(0x9e37_79b9)) >> 12
}

#[derive(Clone, Copy, Debug)]
struct Case {
    /// With its modifiers.
    kind: &'static str,
    types: [Type; 2],
    blocks: usize,
    m: usize,
    n: usize,
    row_bytes: usize,
    swizzle: usize,
    transposed: [bool; 2],
    a_in_tensor_memory: bool,
    /// The values that share a scale, and the byte of the first.
    scales: Option<(usize, usize)>,
    half_d: bool,
    negate: bool,
    d_exponent: i32,
    disabled: u32,
    flipped_bits: u32,
}

fn case(kind: &'static str, types: [Type; 2]) -> Case {
    Case {
        kind,
        types,
        blocks: 1,
        m: 128,
        n: 48,
        row_bytes: 32,
        swizzle: 128,
        transposed: [false; 2],
        a_in_tensor_memory: false,
        scales: None,
        half_d: false,
        negate: false,
        d_exponent: 0,
        disabled: 0,
        flipped_bits: 0,
    }
}

fn scaled(kind: &'static str, types: [Type; 2], block: usize, byte: usize) -> Case {
    Case { scales: Some((block, byte)), ..case(kind, types) }
}

/// The shared and then the tensor memory of one block, as bytes.
struct Image(Vec<u8>);

impl Image {
    fn put(&mut self, bit: usize, width: usize, code: u32) {
        (0..width).for_each(|i| self.0[(bit + i) / 8] |= ((code >> i & 1) as u8) << ((bit + i) % 8));
    }

    fn put_in_lane(&mut self, lane: usize, bit: usize, width: usize, code: u32) {
        self.put(32 * (SHARED_WORDS + 128 * lane) + bit, width, code);
    }
}

impl Case {
    fn k(&self) -> usize {
        8 * self.row_bytes / self.types[0].room()
    }

    fn element(&self, operand: usize, row: usize, k: usize) -> (u32, f64) {
        self.types[operand].draw(random([operand, row, k]))
    }

    fn scale(&self, operand: usize, row: usize, run: usize) -> (u32, f64) {
        let power = random([operand + 2, row, run]) % 3;
        (if self.has_ue4m3_scales() { (6 + power) << 3 } else { 126 + power }, f64::from(1 << power) / 2.0)
    }

    fn has_ue4m3_scales(&self) -> bool {
        self.kind.ends_with("block16")
    }

    fn encode_d(&self, value: f64) -> u32 {
        match self.types[0] {
            U8 | S8 => value as i32 as u32,
            _ if self.half_d => half::f16::from_f64(value).to_bits().into(),
            _ => (value as f32).to_bits(),
        }
    }

    /// The row of D in a lane of a block, the first column of D there, and how many columns it has.
    fn in_lane(&self, block: usize, lane: usize) -> Option<(usize, usize, usize)> {
        let rows = self.m / self.blocks;
        if self.m == 64 && !self.kind.starts_with("ws") {
            return (lane % 32 < 16).then_some((lane / 32 * 16 + lane % 32, 0, self.n));
        }
        let width = self.n / (128 / rows);
        Some((block * rows + lane % rows, lane / rows * width, width))
    }

    /// The leading and the stride offset of an operand.
    fn offsets(&self, operand: usize) -> [usize; 2] {
        let (width, k) = (self.swizzle, self.k());
        match (self.transposed[operand], width) {
            (false, 16) => [128, 8 * self.row_bytes],
            (false, _) => [0, 8 * width],
            (true, 16) => [128, 16 * k],
            (true, _) => [width * k, if self.types[0] == TF32 { 4 * width } else { 8 * width }],
        }
    }

    fn put_shared(&self, image: &mut Image, operand: usize, row: usize, k: usize, code: u32) {
        let (ty, width, transposed) = (self.types[operand], self.swizzle, self.transposed[operand]);
        let (along, across) = if transposed { (row, k) } else { (k, row) };
        let (line, bit) = (along * ty.room() / 128, along % (128 / ty.room()) * ty.bits());
        let plain = match (transposed, width) {
            (false, 16) => across / 8 * 8 * self.row_bytes + line * 128 + across % 8 * 16,
            (false, _) => across * width + 16 * line,
            (true, _) => 16 * line / width * width * self.k() + across * width + 16 * line % width,
        };
        let flip = if transposed && ty == TF32 { plain / 128 % 4 * 32 } else { plain / 128 % (width / 16) * 16 };
        image.put(8 * (operand * B_START + (plain ^ flip)) + bit, ty.bits(), code);
    }

    fn image(&self, block: usize) -> Vec<u32> {
        let mut image = Image(vec![0; 4 * (SHARED_WORDS + 128 * 128)]);
        for (operand, rows) in [self.m, self.n].map(|all| all / self.blocks).into_iter().enumerate() {
            for (row, k) in (0..rows).flat_map(|row| (0..self.k()).map(move |k| (row, k))) {
                self.put_shared(&mut image, operand, row, k, self.element(operand, block * rows + row, k).0);
            }
        }
        for lane in 0..128 {
            (0..64).for_each(|column| image.put_in_lane(lane, 32 * column, 32, self.encode_d(old_d(lane, column))));
            let Some((row, first, width)) = self.in_lane(block, lane) else { continue };
            let (ty, shift) = (self.types[0], if self.types[0] == PADDED_E2M1 { 2 } else { 0 });
            for k in 0..self.k() {
                image.put_in_lane(lane, 32 * A_COLUMN + k * ty.room() + shift, ty.bits(), self.element(0, row, k).0);
            }
            let Some((size, byte)) = self.scales else { continue };
            let ranges = [(block * self.m / self.blocks, self.m / self.blocks), (first, width)];
            for (operand, (start, count)) in ranges.into_iter().enumerate() {
                for (index, run) in
                    (lane % 32..count).step_by(32).flat_map(|i| (0..self.k() / size).map(move |run| (i, run)))
                {
                    let column = SCALE_COLUMNS[operand] + (byte + run) / 4 * 4 + index / 32;
                    image.put_in_lane(
                        lane,
                        32 * column + (byte + run) % 4 * 8,
                        8,
                        self.scale(operand, start + index, run).0,
                    );
                }
            }
        }
        image.0.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).collect()
    }

    fn instruction_descriptor(&self) -> u32 {
        let [a, b] = self.types.map(|ty| ty.0);
        let d = if self.types[0].1 == 0 { 2 } else { u32::from(!self.half_d) };
        let by_kind = match self.scales {
            Some((_, byte)) => (byte as u32) << 4 | (byte as u32) << 29 | u32::from(!self.has_ue4m3_scales()) << 23,
            None => d << 4,
        };
        let flags = [(self.negate, 14), (self.transposed[0], 15), (self.transposed[1], 16), (self.row_bytes == 48, 31)];
        let flags: u32 = flags.into_iter().map(|(set, bit)| u32::from(set) << bit).sum();
        (a << 7 | b << 10 | (self.n as u32 / 8) << 17 | (self.m as u32 / 16) << 24 | by_kind | flags)
            ^ self.flipped_bits
    }

    fn kernel(&self) -> Kernel {
        let [a, b] = [0, 1].map(|operand| {
            let [leading, stride] = self.offsets(operand).map(|bytes| bytes as u64);
            let mode = [16, 0, 128, 0, 64, 0, 32].iter().position(|&width| width == self.swizzle).unwrap();
            let mode = if self.transposed[operand] && self.types[0] == TF32 { 1 } else { mode as u64 };
            descriptor((operand * B_START) as u64, leading, stride, mode)
        });
        let mut operands = vec![if self.a_in_tensor_memory { format!("[%base+{A_COLUMN}]") } else { "%d1".into() }];
        operands.extend(["%d2".into(), self.instruction_descriptor().to_string()]);
        operands.extend(self.scales.iter().flat_map(|_| SCALE_COLUMNS.map(|column| format!("[%base+{column}]"))));
        let mask = (0..4 * self.blocks).map(|word| (self.disabled << word).to_string());
        operands.extend((self.disabled != 0).then(|| format!("{{{}}}", Vec::from_iter(mask).join(", "))));
        operands.push("1".into());
        operands.extend((self.d_exponent != 0).then(|| self.d_exponent.to_string()));
        let part = SHARED_WORDS + 128 * 128;
        let loads: String =
            (0..128).map(|i| format!("ld.global.u32 %r{}, [%d0+{}];", i + 1, 4 * (SHARED_WORDS + i))).collect();
        let body = format!(
            "mov.u32 %r140, big; {} mad.wide.u32 %d0, %b, {}, %in; mad.wide.u32 %d0, %t, 512, %d0; {loads}
             tcgen05.st.sync.aligned.32x32b.x128.b32 [%tm], {}; {WAIT_ST} {BEFORE} {SYNC} {AFTER}
             bfe.u32 %r140, %r140, 4, 14; cvt.u64.u32 %d0, %r140; add.u64 %d1, %d0, {a:#x}; add.u64 %d2, %d0, {b:#x};
             @%issuer tcgen05.mma.GROUP.{} [%base], {}; {COMMIT} {WAIT} {AFTER} {}",
            fill_shared("%r140", SHARED_WORDS, part),
            4 * part,
            registers(128),
            self.kind,
            operands.join(", "),
            dump(64 / self.blocks),
        );
        with_tensor_memory(self.blocks as u32, &body).with(|kernel| {
            kernel.functions = ".extern .shared .align 1024 .b8 big[];";
            kernel.launch.dynamic_shared_bytes = 4 * SHARED_WORDS as u32;
            kernel.input = (0..self.blocks).flat_map(|block| self.image(block)).collect();
            kernel.target = if self.row_bytes == 48 { "sm_103a" } else { "sm_100a" };
        })
    }

    fn expected(&self, block: usize, lane: usize, column: usize) -> f64 {
        let is_disabled = (self.disabled << (4 * block + lane / 32)) >> (lane % 32) & 1 != 0;
        let Some((row, first, _)) = self.in_lane(block, lane).filter(|place| column < place.2 && !is_disabled) else {
            return old_d(lane, column);
        };
        let factor = |operand, row, k| {
            self.element(operand, row, k).1 * self.scales.map_or(1.0, |(size, _)| self.scale(operand, row, k / size).1)
        };
        let sum: f64 = (0..self.k()).map(|k| factor(0, row, k) * factor(1, first + column, k)).sum();
        old_d(lane, column) * 0.5f64.powi(self.d_exponent) + if self.negate { -sum } else { sum }
    }

    fn check(self) {
        let (run, columns) = (self.kernel().with(|kernel| kernel.launch.seed = 1).run(), 64 / self.blocks);
        let run = run.unwrap_or_else(|error| panic!("{self:?}: {error}"));
        assert_eq!(run.report.hazards, [], "{self:?}");
        for (i, &word) in run.output.iter().enumerate() {
            let (block, lane, column) = (i / columns / 128, i / columns % 128, i % columns);
            assert_eq!(word, self.encode_d(self.expected(block, lane, column)), "{self:?} at {block} {lane} {column}");
        }
    }
}

fn old_d(lane: usize, column: usize) -> f64 {
    (1 + (lane + 3 * column) % 7) as f64
}

#[test]
fn every_kind_multiplies_from_shared_and_from_tensor_memory() {
    for case in [
        case("kind::f16", [F16; 2]),
        case("kind::f16", [BF16; 2]),
        Case { half_d: true, ..case("kind::f16", [F16; 2]) },
        case("kind::tf32", [TF32; 2]),
        case("kind::f8f6f4", [E4M3, E5M2]),
        case("kind::f8f6f4", [E2M3, PADDED_E2M1]),
        Case { half_d: true, ..case("kind::f8f6f4", [PADDED_E2M1, E3M2]) },
        case("kind::i8", [U8, S8]),
        scaled("kind::mxf8f6f4.block_scale.scale_vec::1X", [PADDED_E2M1, E4M3], 32, 3),
        scaled("kind::mxf4.block_scale", [E2M1; 2], 32, 2),
        scaled("kind::mxf4nvf4.block_scale.block16", [E2M1; 2], 16, 0),
        scaled("kind::mxf4nvf4.block_scale.scale_vec::4X", [E2M1; 2], 16, 0),
    ] {
        case.check();
        Case { a_in_tensor_memory: true, swizzle: 16, ..case }.check();
    }
}

#[test]
fn every_swizzle_serves_both_majors() {
    for swizzle in [16, 32, 64, 128] {
        Case { swizzle, transposed: [true, false], ..case("kind::f16", [BF16; 2]) }.check();
        Case { swizzle, transposed: [false, true], ..case("kind::f8f6f4", [E4M3; 2]) }.check();
    }
    Case { transposed: [true; 2], ..case("kind::tf32", [TF32; 2]) }.check();
    Case { transposed: [true; 2], ..scaled("kind::mxf8f6f4.block_scale", [E5M2, PADDED_E2M1], 32, 1) }.check();
}

#[test]
fn every_height_has_its_layout() {
    let (plain, stationary) = (case("kind::f16", [F16; 2]), case("ws.kind::i8", [S8; 2]));
    let nvfp4 = scaled("kind::mxf4nvf4.block_scale.block16", [E2M1; 2], 16, 0);
    for case in [
        Case { m: 64, n: 8, ..plain },
        Case { blocks: 2, m: 256, n: 16, ..plain },
        Case { blocks: 2, m: 128, n: 48, ..plain },
        Case { blocks: 2, m: 256, n: 32, ..nvfp4 },
        Case { blocks: 2, m: 128, n: 64, ..nvfp4 },
        Case { m: 32, n: 64, ..stationary },
        Case { m: 64, n: 128, ..stationary },
        Case { m: 128, n: 64, ..stationary },
    ] {
        case.check();
        Case { a_in_tensor_memory: true, ..case }.check();
    }
}

#[test]
fn options_negate_scale_mask_and_lengthen() {
    let plain = case("kind::f16", [F16; 2]);
    Case { negate: true, d_exponent: 3, ..plain }.check();
    Case { disabled: 0x00f0_0051, blocks: 2, m: 256, n: 32, ..plain }.check();
    Case { row_bytes: 48, ..scaled("kind::mxf4.block_scale.block32", [E2M1; 2], 32, 3) }.check();
    Case { row_bytes: 48, ..scaled("kind::mxf4nvf4.block_scale.block16", [E2M1; 2], 16, 2) }.check();
}

#[test]
fn illegal_descriptors_are_faults_that_name_the_field() {
    let (plain, mxfp4) = (case("kind::f16", [F16; 2]), scaled("kind::mxf4.block_scale", [E2M1; 2], 32, 0));
    for (case, flipped_bits, words) in [
        (plain, 1 << 6, "reserved"),
        (plain, 1 << 2, "sparsity"),
        (plain, 1 << 7, "the other bf16"),
        (plain, 2 << 7, "no type 2 for A"),
        (plain, 3 << 4, "no D of type 2"),
        (plain, 1 << 24, "M is 144"),
        (plain, 6 << 17, "N is 0"),
        (Case { blocks: 2, ..plain }, 1 << 17, "multiple of 16"),
        (case("kind::i8", [S8; 2]), 1 << 17, "multiple of 16"),
        (Case { a_in_tensor_memory: true, ..plain }, 1 << 15, "MN-major"),
        (case("kind::tf32", [TF32; 2]), 1 << 16, "units of 32 bytes"),
        (mxfp4, 1 << 16, "reserved"),
        (mxfp4, 1 << 23, "ue8m0"),
        (mxfp4, 1 << 29, "byte 1"),
        (mxfp4, 1 << 31, "sm_103a"),
    ] {
        Case { flipped_bits, ..case }.kernel().faults(IllegalOperand, words);
    }
    for (bits, words) in [(1u64 << 46, "bits 46 to 48"), (1 << 14, "reserved"), (1 << 61, "no swizzle mode 3")] {
        let flip = format!("xor.b64 %d2, %d2, {bits:#x}; @%issuer tcgen05.mma");
        plain.kernel().replace("@%issuer tcgen05.mma", &flip).faults(IllegalOperand, words);
    }
}
