//! Moves the 16 × 64 codes of one unit between one-per-byte rows and their packed words.
//!
//! The placement table is compiled into a list of mask-and-shift moves, each applied to all 32 lanes at once, so one
//! routine serves every width and operand type and the compiler vectorises it.

use super::{PackedLayout, Placement};

const LANES: usize = 32;
pub(super) const PANEL: usize = PackedLayout::PANEL as usize;
pub(super) const UNIT: usize = PackedLayout::UNIT as usize;

type Lanes = [u32; LANES];

/// Bits that go from a register of bare codes, each at the bottom of its slot, to a packed word.
#[derive(Debug)]
struct Move {
    register: usize,
    word: usize,
    /// The bits, before they move.
    mask: u32,
    /// At most one of the two distances is not zero.
    left: u32,
    right: u32,
}

/// A compiled placement table.
#[derive(Debug)]
pub(super) struct Shuffle {
    slot: u32,
    bits: usize,
    /// The bits of each word that are stored inverted.
    flips: [u32; 8],
    moves: Vec<Move>,
}

impl Shuffle {
    pub fn new(table: &Placement) -> Self {
        let inverted = (0..=u8::MAX >> (8 - table.bits)).find(|&code| table.field(code) == 0).unwrap_or(0);
        let mut moves: Vec<Move> = Vec::new();
        for (register, entry) in table.registers.iter().enumerate() {
            let slots = (0..u32::BITS).step_by(table.slot as usize);
            for (slot, bit) in slots.flat_map(|slot| (0..table.bits).map(move |bit| (slot, bit))) {
                let (target, bit) = (table.field(inverted ^ (1 << bit)) << (entry.offset + slot), slot + bit);
                let piece = entry.pieces.iter().find(|piece| piece.mask & target != 0).expect("every bit is placed");
                let distance = target.trailing_zeros() as i32 - piece.shift - bit as i32;
                let (word, left, right) = (piece.word as usize, distance.max(0) as u32, (-distance).max(0) as u32);
                let mask = 1 << bit;
                match moves.iter_mut().find(|m| (m.register, m.word, m.left, m.right) == (register, word, left, right))
                {
                    Some(same) => same.mask |= mask,
                    None => moves.push(Move { register, word, mask, left, right }),
                }
            }
        }
        let mut flips = [0; 8];
        moves.iter().for_each(|m| flips[m.word] |= (table.splat(inverted.into()) & m.mask) << m.left >> m.right);
        Shuffle { slot: table.slot, bits: table.bits as usize, flips, moves }
    }

    /// The size of one packed unit.
    pub fn unit_bytes(&self) -> usize {
        self.bits * LANES * 4
    }

    /// Packs the unit whose row `r` starts at `codes[r * stride]`.
    pub fn pack(&self, codes: &[u8], stride: usize, out: &mut [u8]) {
        match self.slot {
            16 => self.pack_slots::<16>(codes, stride, out),
            8 => self.pack_slots::<8>(codes, stride, out),
            _ => self.pack_slots::<4>(codes, stride, out),
        }
    }

    fn pack_slots<const SLOT: usize>(&self, codes: &[u8], stride: usize, out: &mut [u8]) {
        let mut registers = [[0; 4 * LANES]; SLOT];
        for row in 0..PANEL {
            let slots = to_slots::<SLOT>(&codes[row * stride..][..UNIT]);
            for (step, quad) in slots.as_chunks::<16>().0.iter().take(SLOT / 2).enumerate() {
                registers[2 * step + row / 8].as_chunks_mut::<16>().0[row % 8] = *quad;
            }
        }
        let mut words = [[0; LANES]; 8];
        for &Move { register, word, mask, left, right } in &self.moves {
            let pairs = words[word].iter_mut().zip(lanes(&registers[register]));
            match right {
                0 => pairs.for_each(|(word, source)| *word |= (source & mask) << left),
                _ => pairs.for_each(|(word, source)| *word |= (source & mask) >> right),
            }
        }
        for ((out, word), flip) in out.as_chunks_mut::<{ 4 * LANES }>().0.iter_mut().zip(&words).zip(self.flips) {
            out.as_chunks_mut().0.iter_mut().zip(word).for_each(|(out, word)| *out = (word ^ flip).to_le_bytes());
        }
    }

    /// The inverse of [`Shuffle::pack`].
    pub fn unpack(&self, packed: &[u8], codes: &mut [u8], stride: usize) {
        let mut registers = [[0; LANES]; 16];
        for &Move { register, word, mask, left, right } in &self.moves {
            let source = lanes(&packed.as_chunks().0[word]);
            for (register, source) in registers[register].iter_mut().zip(source) {
                *register |= (source ^ self.flips[word]) << right >> left & mask;
            }
        }
        let slots = (32 / self.slot) as usize;
        for (index, register) in registers.iter().take(self.slot as usize).enumerate() {
            for (lane, value) in register.iter().enumerate() {
                let at = (lane / 4 + 8 * (index % 2)) * stride + slots * (lane % 4 + 4 * (index / 2));
                for (slot, code) in (0..).zip(&mut codes[at..at + slots]) {
                    *code = (value >> (slot * self.slot) & ((1 << self.slot) - 1)) as u8;
                }
            }
        }
    }
}

#[inline(always)]
fn lanes(bytes: &[u8; 4 * LANES]) -> Lanes {
    std::array::from_fn(|lane| u32::from_le_bytes(bytes.as_chunks().0[lane]))
}

/// One row of a unit with a slot for each code. Each 16 bytes are what four neighbouring lanes hold in one register.
#[inline(always)]
fn to_slots<const SLOT: usize>(codes: &[u8]) -> [u8; 2 * UNIT] {
    let mut slots = [0; 2 * UNIT];
    match SLOT {
        16 => slots
            .as_chunks_mut()
            .0
            .iter_mut()
            .zip(codes)
            .for_each(|(slot, &code)| *slot = u16::from(code).to_le_bytes()),
        8 => slots[..UNIT].copy_from_slice(codes),
        _ => slots.iter_mut().zip(codes.as_chunks::<2>().0).for_each(|(slot, pair)| *slot = pair[0] | pair[1] << 4),
    }
    slots
}
