//! Adds up a tile across the blocks of a cluster. Each thread sends its registers of every other block's strip to the
//! thread of its number there, so the data lies in the order of registers and no access meets a bank conflict.
//!
//! A sum has two mbarriers. *Ready* counts the warps of all its blocks that no longer need the memory where the strips
//! land, and *full* counts their bytes. A block waits for both, and so outlives all that reaches it.

use std::ops::Range;

use super::Lowerer;
use super::fields::{whole, words};
use crate::error::Result;
use crate::ir::{Binary, Compare, Value};
use crate::layout::{LANES, SharedLayout, power_of_two_in};
use crate::plan::memory::MBARRIER_BYTES;
use crate::schedule::{RoleId, Sum};
use crate::thread::{Builder, Cluster, Memory, Op, Reg, Shared, Statement, Touch, Variable, Width};

/// The parity of a sum's next round.
pub(super) fn first_round(b: &mut Builder) -> Variable {
    let (parity, zero) = (b.variable(), b.constant(0));
    b.set(parity, zero);
    parity
}

/// Where the strips that a block is sent lie, in the order of their senders.
#[derive(Clone, Copy)]
struct Inbox {
    /// Of this thread's first vector.
    address: Reg,
    full: Reg,
    threads: u32,
    /// The words of a vector, and a thread's words of a strip.
    vector: usize,
    strip: usize,
}

impl Inbox {
    /// The place of the vector that starts at `word` of what block `from` sends to block `to`.
    fn place(self, [from, to]: [u32; 2], word: usize) -> (u32, u32) {
        let earlier_strips = from - u32::from(from > to);
        (4 * self.vector as u32, 4 * self.threads * (earlier_strips * self.strip as u32 + word as u32))
    }
}

impl Lowerer<'_> {
    fn sum_of(&self, value: Value) -> (usize, Sum) {
        let mut sums = self.schedule.sums.iter().copied().enumerate();
        sums.find(|(_, sum)| sum.value == value).expect("the schedule declares every sum across a cluster")
    }

    /// *Ready*, then *full*.
    fn mbarriers_of(&mut self, sum: Sum) -> [Reg; 2] {
        let (base, start) = (self.b.pure(Op::SharedBase, &[]), sum.mbarriers.expect("every sum has been allocated"));
        [0, MBARRIER_BYTES].map(|offset| self.b.with(Binary::Add, base, start + offset))
    }

    /// And above the word after them, which may hold the address of tensor memory.
    fn above_mbarriers(&self) -> u32 {
        (self.schedule.mbarriers_end() + 4).next_multiple_of(SharedLayout::ALIGN)
    }

    pub(super) fn init_sum(&mut self, value: Value) {
        let (_, sum) = self.sum_of(value);
        let warps = self.schedule[RoleId::COMPUTE].threads() / LANES;
        for (address, arrivals) in self.mbarriers_of(sum).into_iter().zip([sum.blocks * warps, 1]) {
            self.b.effect(Op::InitBarrier { arrivals }, &[address]);
        }
        self.scratch_start = self.scratch_start.max(self.above_mbarriers());
        self.shared_peak = self.shared_peak.max(self.scratch_start);
    }

    pub(super) fn cluster_sum(&mut self, value: Value, axis: u32, tile: Value) -> Result<()> {
        let (index, sum) = self.sum_of(value);
        let home = &self.plan.homes[&value];
        let own = words(&self.pull(tile, &self.plan.operands[&value])?);
        let (threads, strip) = (1 << self.thread_bits(), home.registers.len());
        let bytes = 4 * threads * strip as u32 * (sum.blocks - 1);
        let start = if sum.over_rings { self.above_mbarriers() } else { self.scratch_start };
        let (need, have) = (start + bytes, self.schedule.shared_limit);
        if need > have {
            let message = format!("this sum needs {need} bytes of shared memory, and a block has {have}");
            return Err(self.error(message).help("use a smaller tile or fewer stages"));
        }
        self.shared_peak = self.shared_peak.max(need.next_multiple_of(SharedLayout::ALIGN).min(have));

        self.b.touch(Touch { memory: Memory::Shared(start..need), writes: true });
        let [ready, full] = self.mbarriers_of(sum);
        let parity = self.b.get(self.sum_rounds[index]);
        let is_first = self.is_first_along(threads - 1);
        self.only_if(is_first, |this| {
            this.b.effect(Op::Arrive { bytes }, &[full]);
            Ok(())
        })?;
        self.emit(Op::SyncWarp);
        let axes = [0, 1, 2].map(|along| along == axis);
        let ranks = self.ranks_along(axes);
        self.arrive_in(ranks, ready)?;
        self.b.effect(Op::WaitBarrier, &[ready, parity]);

        let vector = power_of_two_in(strip as u32).min(4);
        let (base, thread) = (self.b.pure(Op::SharedBase, &[]), self.b.with(Binary::And, self.thread, threads - 1));
        let (base, offset) = (self.b.with(Binary::Add, base, start), self.b.with(Binary::Mul, thread, 4 * vector));
        let inbox =
            Inbox { address: self.b.integer(Binary::Add, base, offset), full, threads, vector: vector as usize, strip };
        let totals: Vec<Variable> = (0..strip).map(|_| self.b.variable()).collect();

        // Registers cannot be indexed, so each block has a branch of its own.
        let [number, first_rank] = self.place_along(axes);
        self.switch(number, 0..sum.blocks, &mut |this, block| {
            // Each starts with its neighbour, so that no block is sent to by all at once.
            for to in (block + 1..sum.blocks).chain(0..block) {
                let rank = this.b.with(Binary::Add, first_rank, to * this.rank_step(axis));
                this.send(inbox, rank, [block, to], &own[to as usize * strip..][..strip]);
            }
            this.b.effect(Op::WaitBarrier, &[full, parity]);
            let parts = (0..sum.blocks).map(|from| match from == block {
                true => whole(own[block as usize * strip..][..strip].iter().copied()),
                false => whole(this.receive(inbox, [from, block])),
            });
            let parts = parts.collect();
            let added = this.combine(Binary::Add, this.kernel[value].ty, parts);
            totals.iter().zip(words(&added)).for_each(|(&total, word)| this.b.set(total, word));
        })?;
        let next = self.b.with(Binary::Xor, parity, 1);
        self.b.set(self.sum_rounds[index], next);
        let fields = whole(totals.iter().map(|&total| self.b.get(total)));
        self.bind(value, home, &fields);
        Ok(())
    }

    /// Runs `case` for the one of `cases` that `number` is.
    fn switch(&mut self, number: Reg, cases: Range<u32>, case: &mut impl FnMut(&mut Self, u32)) -> Result<()> {
        if cases.len() == 1 {
            case(self, cases.start);
            return Ok(());
        }
        let middle = cases.start.midpoint(cases.end);
        let is_lower = self.b.compare_with(Compare::Lt, number, middle);
        let lower = self.scope(|this| this.switch(number, cases.start..middle, case))?;
        let upper = self.scope(|this| this.switch(number, middle..cases.end, case))?;
        self.b.push(Statement::If(is_lower, [lower, upper]));
        Ok(())
    }

    fn send(&mut self, inbox: Inbox, rank: Reg, blocks: [u32; 2], strip: &[Reg]) {
        let there = [inbox.address, inbox.full].map(|own| self.b.pure(Op::Cluster(Cluster::Map), &[own, rank]));
        for (word, vector) in (0..).step_by(inbox.vector).zip(strip.chunks(inbox.vector)) {
            let (_, offset) = inbox.place(blocks, word);
            self.b.effect(Op::Cluster(Cluster::Send { offset }), &[&there, vector].concat());
        }
    }

    fn receive(&mut self, inbox: Inbox, blocks: [u32; 2]) -> Vec<Reg> {
        let load = |word| {
            let (bytes, offset) = inbox.place(blocks, word);
            self.b.effect(Op::LoadShared(Shared { width: Width::Bytes(bytes), offset }), &[inbox.address])
        };
        (0..inbox.strip).step_by(inbox.vector).flat_map(load).collect()
    }
}
