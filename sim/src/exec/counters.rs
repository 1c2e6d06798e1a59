//! The counts behind a [`Profile`].

use std::collections::BTreeMap;

use super::staging::Addresses;
use crate::lanes::{ALL, At, each};
use crate::order::Span;
use crate::program::Program;
use crate::{AllocationTraffic, LineProfile, Profile};

const SECTOR: u64 = 32;
const BANKS: u64 = 32;

#[derive(Clone, Copy, Default)]
struct PerInstruction {
    executions: u64,
    bank_conflicts: u64,
    global_bytes: u64,
    global_sectors: u64,
}

#[derive(Default)]
pub struct Counters {
    pub tcgen05_mmas: u64,
    instructions: Vec<PerInstruction>,
    /// Bytes read and written, by the start of the allocation.
    allocations: BTreeMap<u64, [u64; 2]>,
    /// What the running instruction has touched: whether it writes, the first byte, the end, and the allocation.
    touched: Vec<(bool, u64, u64, u64)>,
}

impl Counters {
    pub fn new(instructions: usize) -> Counters {
        Counters { instructions: vec![PerInstruction::default(); instructions], ..Counters::default() }
    }

    pub fn touch_global(&mut self, allocation: u64, write: bool, span: Span) {
        self.touched.push((write, span.address, span.address + span.len as u64, allocation));
    }

    pub fn finish_instruction(&mut self, pc: u32) {
        let counts = &mut self.instructions[pc as usize];
        counts.executions += 1;
        self.touched.sort_unstable();
        // How far reads, and writes, are counted already.
        let mut counted = [0u64; 2];
        for (write, start, end, allocation) in self.touched.drain(..) {
            let counted = &mut counted[usize::from(write)];
            let bytes = end.saturating_sub(start.max(*counted));
            counts.global_bytes += bytes;
            counts.global_sectors +=
                end.div_ceil(SECTOR).saturating_sub((start / SECTOR).max(counted.div_ceil(SECTOR)));
            self.allocations.entry(allocation).or_default()[usize::from(write)] += bytes;
            *counted = end.max(*counted);
        }
    }

    /// Shared memory serves 128 bytes in a pass: a warp of accesses up to 4 bytes, half a warp of 8, a quarter of 16.
    /// Different words in one bank need a pass each.
    pub fn count_banks(&mut self, at: At, addresses: &Addresses, size: usize) {
        let words = size.div_ceil(4) as u64;
        let together = 32 / words as u32;
        for start in (0..32).step_by(together as usize) {
            let lanes = at.lanes & ALL >> (32 - together) << start;
            let mut units: Vec<u64> = each(lanes).map(|lane| addresses[lane] / (4 * words)).collect();
            units.sort_unstable();
            units.dedup();
            let mut passes = [0u64; BANKS as usize];
            units.iter().for_each(|unit| passes[(unit * words % BANKS) as usize] += 1);
            self.instructions[at.pc as usize].bank_conflicts += passes.into_iter().max().unwrap_or(0).saturating_sub(1);
        }
    }

    pub fn add(&mut self, other: &Counters) {
        self.tcgen05_mmas += other.tcgen05_mmas;
        self.instructions.resize(other.instructions.len(), PerInstruction::default());
        for (ours, theirs) in self.instructions.iter_mut().zip(&other.instructions) {
            ours.executions += theirs.executions;
            ours.bank_conflicts += theirs.bank_conflicts;
            ours.global_bytes += theirs.global_bytes;
            ours.global_sectors += theirs.global_sectors;
        }
        for (&allocation, [read, written]) in &other.allocations {
            let ours = self.allocations.entry(allocation).or_default();
            *ours = [ours[0] + read, ours[1] + written];
        }
    }

    pub fn into_profile(self, program: &Program) -> Profile {
        let mut profile = Profile { tcgen05_mmas: self.tcgen05_mmas, ..Profile::default() };
        for (instr, counts) in program.code.iter().zip(self.instructions).filter(|(_, counts)| counts.executions > 0) {
            let PerInstruction { executions, bank_conflicts, global_bytes, global_sectors } = counts;
            profile.warp_instructions += executions;
            *profile.instructions.entry(instr.class).or_default() += executions;
            profile.bank_conflicts += bank_conflicts;
            profile.global_sectors += global_sectors;
            let (line, mnemonic) = (instr.line, instr.mnemonic.clone());
            profile.lines.push(LineProfile {
                line,
                mnemonic,
                executions,
                bank_conflicts,
                global_bytes,
                global_sectors,
            });
        }
        for (address, [bytes_read, bytes_written]) in self.allocations {
            profile.global_bytes_read += bytes_read;
            profile.global_bytes_written += bytes_written;
            profile.allocations.push(AllocationTraffic { address, bytes_read, bytes_written });
        }
        profile
    }
}
