//! Moves elements to other places of a tile: to any, through shared memory, or to their partners in a sorting network.

use super::Lowerer;
use super::fields::{whole, words};
use super::pull::Held;
use crate::error::Result;
use crate::ir::{Binary, Value};
use crate::layout::{LANE_BITS, power_of_two_in};
use crate::thread::{Memory, Op, Reg, Shared, Touch, Width};

impl Lowerer<'_> {
    /// The tile lies row by row in the scratch space, with a word for each element.
    pub(super) fn take(&mut self, value: Value, tile: Value, places: Value) -> Result<()> {
        let (ty, from, to) = (self.kernel[tile].ty, self.plan.operands[&value].sorted(), &self.plan.homes[&value]);
        let (fields, places) = (self.pull(tile, &from)?, words(&self.pull(places, to)?));
        let elements = Vec::from_iter(fields.into_iter().map(|field| self.b.extract(field, ty.dtype.bits())));
        let (linear, bytes) = (|[row, col]: [u32; 2]| 4 * (row * ty.shape[1] + col), 4 * ty.shape[0] * ty.shape[1]);
        let run = from.run(power_of_two_in(ty.shape[1]).min(4)) as usize;
        let own = self.thread_sum(&Vec::from_iter(from.threads.iter().map(|&basis| linear(basis))));

        self.touch_scratch(bytes, true)?;
        self.once(&from, |this| {
            for (coords, elements) in from.registers.chunks(run).zip(elements.chunks(run)) {
                this.store_scratch(own, linear(coords[0]), elements);
            }
            Ok(())
        })?;
        self.touch_scratch(bytes, false)?;
        let picked = whole(places.into_iter().map(|place| {
            let address = self.b.with(Binary::Mul, place, 4);
            self.load_scratch(address, 0, 1)[0]
        }));
        self.bind(value, to, &picked);
        Ok(())
    }

    /// Gives each 32-bit element the one whose coordinate along `axis` differs in the bit `distance`.
    pub(super) fn partner(&mut self, value: Value, tile: Value, axis: usize, distance: u32) -> Result<()> {
        let layout = &self.plan.operands[&value];
        let fields = self.pull(tile, layout)?;
        let partners = match layout.threads.iter().position(|basis| basis[axis] == distance) {
            None => {
                let mut registers = layout.registers.clone();
                registers.iter_mut().for_each(|coord| coord[axis] ^= distance);
                Held::new(layout, &fields).at(&registers)
            }
            Some(bit @ ..LANE_BITS) => {
                whole(fields.iter().map(|own| self.b.pure(Op::ShuffleXor(1 << bit), &[own.word])))
            }
            Some(bit) => whole(self.swap_between_warps(&words(&fields), bit)?),
        };
        self.bind(value, layout, &partners);
        Ok(())
    }

    /// The words of the thread whose number differs in `bit`. Threads lie side by side, so no banks conflict.
    fn swap_between_warps(&mut self, own: &[Reg], bit: usize) -> Result<Vec<Reg>> {
        const MOST_BYTES: usize = 16 * 1024;
        let (threads, run) = (1usize << self.thread_bits(), 1usize << own.len().trailing_zeros().min(2));
        let (stride, thread) = (4 * run * threads, self.b.with(Binary::And, self.thread, threads as u32 - 1));
        let other = self.b.with(Binary::Xor, thread, 1 << bit);
        let [to, from] = [thread, other].map(|thread| self.b.with(Binary::Mul, thread, 4 * run as u32));
        let mut others = Vec::new();
        for round in own.chunks(MOST_BYTES / stride * run) {
            let (offsets, bytes) = ((0u32..).step_by(stride), (4 * threads * round.len()) as u32);
            self.touch_scratch(bytes, true)?;
            round.chunks(run).zip(offsets.clone()).for_each(|(words, offset)| self.store_scratch(to, offset, words));
            self.touch_scratch(bytes, false)?;
            others.extend(offsets.take(round.len() / run).flat_map(|offset| self.load_scratch(from, offset, run)));
        }
        Ok(others)
    }

    fn touch_scratch(&mut self, bytes: u32, writes: bool) -> Result<()> {
        self.reserve_scratch(bytes)?;
        self.b.touch(Touch { memory: Memory::Shared(self.scratch_start..self.scratch_start + bytes), writes });
        Ok(())
    }

    fn in_scratch(&mut self, address: Reg, offset: u32, words: usize) -> (Shared, Reg) {
        let shared = Shared { width: Width::Bytes(4 * words as u32), offset: self.scratch_start + offset };
        let base = self.b.pure(Op::SharedBase, &[]);
        (shared, self.b.integer(Binary::Add, base, address))
    }

    fn store_scratch(&mut self, address: Reg, offset: u32, words: &[Reg]) {
        let (shared, address) = self.in_scratch(address, offset, words.len());
        self.b.effect(Op::StoreShared(shared), &[&[address][..], words].concat());
    }

    fn load_scratch(&mut self, address: Reg, offset: u32, words: usize) -> Vec<Reg> {
        let (shared, address) = self.in_scratch(address, offset, words);
        self.b.effect(Op::LoadShared(shared), &[address])
    }
}
