//! A warp's registers, and which of their bits come from memory or registers that were never written.

use crate::lanes::{ALL, Lanes, blend, each, select, tabulate};
use crate::program::{Alu, Inputs, Predicate, Reg, SINK, Slot, Spread};

#[derive(Default)]
pub struct Registers {
    values: Vec<Lanes>,
    /// For each slot, the lanes that have an uninitialised bit.
    undefined: Vec<u32>,
    /// Which bits those are, in those lanes. `None` means all.
    details: Vec<Option<Box<Lanes>>>,
}

impl Registers {
    pub fn new(slots: u32) -> Registers {
        let slots = slots as usize;
        Registers { values: vec![[0; 32]; slots], undefined: vec![ALL; slots], details: vec![None; slots] }
    }

    #[inline]
    pub fn get(&self, slot: Slot) -> &Lanes {
        &self.values[slot as usize]
    }

    pub fn get_wide(&self, reg: Reg) -> [u64; 32] {
        let [low, high] = reg.map(|slot| self.get(slot));
        tabulate(|lane| u64::from(low[lane]) | u64::from(high[lane]) << 32)
    }

    /// The lanes in which a predicate holds.
    pub fn truth(&self, predicate: Predicate) -> u32 {
        let values = self.get(predicate.slot);
        select(|lane| values[lane] != 0) ^ if predicate.negated { ALL } else { 0 }
    }

    #[inline]
    pub fn undefined(&self, slot: Slot) -> u32 {
        self.undefined[slot as usize]
    }

    /// The lanes in which any of the registers has an uninitialised bit.
    pub fn any_undefined(&self, regs: &[Reg]) -> u32 {
        regs.as_flattened().iter().fold(0, |all, &slot| all | self.undefined(slot))
    }

    pub fn undefined_bits(&self, slot: Slot) -> Lanes {
        let mut bits = [0; 32];
        blend(&mut bits, self.details[slot as usize].as_deref().unwrap_or(&[ALL; 32]), self.undefined(slot));
        bits
    }

    /// Writes initialised values.
    #[inline]
    pub fn set(&mut self, slot: Slot, values: &Lanes, lanes: u32) {
        blend(&mut self.values[slot as usize], values, lanes);
        self.undefined[slot as usize] &= !lanes;
    }

    pub fn set_wide(&mut self, reg: Reg, values: &[u64; 32], lanes: u32) {
        self.set(reg[0], &tabulate(|lane| values[lane] as u32), lanes);
        self.set(reg[1], &tabulate(|lane| (values[lane] >> 32) as u32), lanes);
    }

    /// Makes a slot uninitialised again. It then reads as a NaN.
    pub fn forget(&mut self, slot: Slot) {
        let slot = slot as usize;
        (self.values[slot], self.undefined[slot], self.details[slot]) = ([ALL; 32], ALL, None);
    }

    /// Says which bits are uninitialised in `lanes`.
    pub fn spoil(&mut self, slot: Slot, bits: &Lanes, lanes: u32) {
        let slot = slot as usize;
        self.undefined[slot] = self.undefined[slot] & !lanes | select(|lane| bits[lane] != 0) & lanes;
        blend(self.details[slot].get_or_insert_with(|| Box::new([ALL; 32])), bits, lanes);
    }

    #[inline]
    pub fn run(&mut self, alu: &Alu, lanes: u32) {
        let mut result = [[0; 32]; 2];
        (alu.compute)(&alu.sources.map(|slot| self.get(slot)), &mut result);
        if alu.sources.iter().fold(0, |all, &slot| all | self.undefined(slot)) & lanes != 0 {
            return self.finish_undefined(alu, &result, lanes);
        }
        self.set(alu.result[0], &result[0], lanes);
        if alu.result[1] != SINK {
            self.set(alu.result[1], &result[1], lanes);
        }
    }

    #[cold]
    fn finish_undefined(&mut self, alu: &Alu, result: &[Lanes; 2], lanes: u32) {
        let unknown = alu.sources.map(|slot| self.undefined_bits(slot));
        let mut spoiled = match alu.spread {
            Spread::Bits(data) => self.varying_bits(alu, &unknown, data),
            _ => [[0; 32]; 2],
        };
        for lane in each(lanes) {
            let operands = tabulate(|n| u64::from(unknown[n][lane]) | u64::from(unknown[n + 4][lane]) << 32);
            let bits = spread(alu.spread, operands);
            spoiled[0][lane] |= bits as u32;
            spoiled[1][lane] |= (bits >> 32) as u32;
        }
        for word in 0..2 {
            self.set(alu.result[word], &result[word], lanes);
            self.spoil(alu.result[word], &spoiled[word], lanes);
        }
    }

    /// The result bits that change when the unknown bits of each of the first `data` operands are all cleared or all
    /// set. That is exact when a result bit depends on one bit of each.
    fn varying_bits(&self, alu: &Alu, unknown: &[Lanes; 8], data: usize) -> [Lanes; 2] {
        let uncertain = (0..data).filter(|&n| unknown[n] != [0; 32] || unknown[n + 4] != [0; 32]);
        let uncertain: u32 = uncertain.map(|n| 1 << n).sum();
        let (mut first, mut varying) = (None, [[0; 32]; 2]);
        for set in (0..1 << data).filter(|set| set & !uncertain == 0) {
            let inputs: [Lanes; 8] = tabulate(|n| {
                let (values, filled) = (self.get(alu.sources[n]), if set >> (n % 4) & 1 != 0 { ALL } else { 0 });
                tabulate(|lane| values[lane] & !unknown[n][lane] | filled & unknown[n][lane])
            });
            let mut result = [[0; 32]; 2];
            (alu.compute)(&inputs.each_ref() as &Inputs, &mut result);
            let first = first.get_or_insert(result);
            varying = tabulate(|word| tabulate(|lane| varying[word][lane] | first[word][lane] ^ result[word][lane]));
        }
        varying
    }
}

/// The uninitialised bits of one lane's result, from those of its operands. For [`Spread::Bits`], only the part that is
/// due to the steering operands.
fn spread(rule: Spread, operands: [u64; 4]) -> u64 {
    let all_if = |bits: u64| if bits != 0 { u64::MAX } else { 0 };
    let any = |operands: &[u64]| operands.iter().fold(0, |all, bits| all | bits);
    let pair = |low, high, bits: u32| all_if(low) >> (64 - bits) | all_if(high) >> (64 - bits) << bits;
    let all = any(&operands);
    match rule {
        Spread::Whole => all_if(all),
        Spread::Halves => pair(all & 0xffff, all & 0xffff_0000, 16),
        Spread::Elements { from_bits: 32.., to_bits } => pair(operands[0], operands[1], to_bits),
        Spread::Elements { from_bits, to_bits } => {
            let mask = (1 << from_bits) - 1;
            pair(all & mask, all >> from_bits & mask, to_bits)
        }
        Spread::Upwards => all | all.wrapping_neg(),
        Spread::Bits(data) => all_if(any(&operands[data..])),
    }
}
