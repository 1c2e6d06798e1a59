//! Where each bit of a lane's 32 codes lies in its `b` words. The packer and the kernel's decoder both follow this
//! table, so they cannot drift apart.
//!
//! A tensor-core register holds `32 / s` operands in slots of `s` bits. Every slot of a word is filled alike, so one
//! shift and one mask move a code into each slot of a register at once.

use crate::{Code, DType};

/// Bits that reach a register by one shift and one mask: `(word << shift) & mask`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Piece {
    /// Which of the lane's words holds the bits.
    pub word: u32,
    /// Distance to the left; a negative one is a logical shift to the right.
    pub shift: i32,
    /// The bits taken, after the shift. Every slot has the same, except in the folded and the nibble layout.
    pub mask: u32,
}

/// One operand register: the OR of its pieces, holding `Placement::field(code) << offset` in each slot.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Register {
    /// Usually one piece; codes built from spare bits have more.
    pub pieces: Vec<Piece>,
    /// An integer may sit anywhere in a 16-bit float's mantissa, which saves shifts.
    pub offset: u32,
}

/// How the bits of a register become numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    /// The code as it is: an integer that still needs its zero subtracted, a codebook index, or a nibble.
    Unsigned,
    /// A two's-complement integer at the top of the slot.
    Signed,
    /// A float with its sign on top and its mantissa lined up with the operand's.
    Float {
        /// Where the lowest mantissa bit goes.
        magnitude_at: u32,
    },
}

/// The bit-placement table of one code type and one tensor-core operand type.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    /// Bits per code, and so words per lane.
    pub bits: u32,
    /// Bits per operand, and so the number of registers.
    pub slot: u32,
    /// What a slot holds.
    pub encoding: Encoding,
    /// Four registers make the A fragment of one MMA step.
    pub registers: Vec<Register>,
}

impl Placement {
    /// The table for `code` on its way to `operand`, which must hold every value exactly up to a power of two.
    pub fn new(code: Code, operand: DType, zero_points: bool) -> Self {
        let (bits, slot) = (code.bits(), operand.bits());
        let room = operand_mantissa(operand);
        let encoding = match code {
            Code::Int { .. } if !operand.is_float() && !zero_points => Encoding::Signed,
            Code::Int { .. } | Code::Codebook(_) => Encoding::Unsigned,
            Code::Float { mantissa, .. } => Encoding::Float { magnitude_at: room - u32::from(mantissa) },
        };
        let largest_offset = match code {
            Code::Int { .. } if slot == 16 => room.saturating_sub(bits),
            _ => 0,
        };
        let mut table = Self { bits, slot, encoding, registers: Vec::new() };
        let mut free = vec![(1 << slot) - 1; bits as usize];
        table.place_whole_codes(&mut free, largest_offset);
        table.place_in_spare_bits(&mut free);
        table
    }

    /// Each byte holds the two 4-bit codes of one register.
    pub(super) fn nibbles() -> Self {
        let register = |index: u32| {
            let (word, low) = (index / 4, 8 * (index % 4) as i32);
            let pieces = vec![Piece { word, shift: -low, mask: 0xf }, Piece { word, shift: 12 - low, mask: 0xf_0000 }];
            Register { pieces, offset: 0 }
        };
        Self { bits: 4, slot: 16, encoding: Encoding::Unsigned, registers: (0..16).map(register).collect() }
    }

    /// The bits of a slot that hold `code`, before a register's offset.
    pub fn field(&self, code: u8) -> u32 {
        let (code, top) = (u32::from(code), 1 << (self.bits - 1));
        match self.encoding {
            Encoding::Unsigned => code,
            Encoding::Signed => (code ^ top) << (self.slot - self.bits),
            Encoding::Float { magnitude_at } => {
                (code & top) << (self.slot - self.bits) | (code & (top - 1)) << magnitude_at
            }
        }
    }

    /// Operands in one register.
    pub fn slots(&self) -> u32 {
        32 / self.slot
    }

    /// `value` in every slot of a word.
    pub fn splat(&self, value: u32) -> u32 {
        value * (u32::MAX / ((1 << self.slot) - 1))
    }

    /// The row (of 16) and column (of 64) in its unit of what `lane` holds in `slot` of `register`.
    /// This is the A fragment of `mma.sync` and `wgmma`.
    pub fn position(&self, lane: u32, register: u32, slot: u32) -> (u32, u32) {
        (lane / 4 + 8 * (register % 2), self.slots() * (lane % 4 + 4 * (register / 2)) + slot)
    }

    fn field_mask(&self) -> u32 {
        (0..1u32 << self.bits).fold(0, |mask, code| mask | self.field(code as u8))
    }

    fn shifts(&self) -> impl Iterator<Item = i32> + use<> {
        (0..self.slot as i32).flat_map(|distance| [-distance, distance]).skip(1)
    }

    fn place_whole_codes(&mut self, free: &mut [u32], largest_offset: u32) {
        let field = self.field_mask();
        for (word, free) in (0..).zip(free) {
            // A right shift by a whole byte is tried early: it may become part of a byte permutation.
            let byte = (self.bits.is_power_of_two() && self.slot == 16 && largest_offset > 0).then_some(-8);
            for shift in [0].into_iter().chain(byte).chain(self.shifts()) {
                for offset in (0..=largest_offset).filter(|offset| byte.is_none() || offset + self.bits <= 8) {
                    let mask = field << offset;
                    if reachable(*free, shift, mask) == mask {
                        *free &= !shifted(mask, -shift);
                        let pieces = vec![Piece { word, shift, mask: self.splat(mask) }];
                        self.registers.push(Register { pieces, offset });
                    }
                }
            }
        }
    }

    fn place_in_spare_bits(&mut self, free: &mut [u32]) {
        while self.registers.len() < self.slot as usize {
            let (mut missing, mut pieces) = (self.field_mask(), Vec::new());
            while missing != 0 {
                let candidates = (0..self.bits).flat_map(|word| self.shifts().map(move |shift| (word, shift)));
                let (word, shift, mask) = candidates
                    .map(|(word, shift)| (word, shift, reachable(free[word as usize], shift, missing)))
                    .min_by_key(|(.., mask)| mask.count_zeros())
                    .expect("a code has at least one word");
                free[word as usize] &= !shifted(mask, -shift);
                missing &= !mask;
                pieces.push(Piece { word, shift, mask: self.splat(mask) });
            }
            self.registers.push(Register { pieces, offset: 0 });
        }
    }
}

/// The bits of `wanted` that one shift can fill from the `free` bits of a slot.
fn reachable(free: u32, shift: i32, wanted: u32) -> u32 {
    shifted(free, shift) & wanted
}

fn shifted(bits: u32, left: i32) -> u32 {
    if left >= 0 { bits << left } else { bits >> -left }
}

fn operand_mantissa(operand: DType) -> u32 {
    match operand {
        DType::F16 => 10,
        DType::Bf16 => 7,
        DType::E4m3 => 3,
        DType::E5m2 => 2,
        DType::E2m1 => 1,
        _ => 0,
    }
}
