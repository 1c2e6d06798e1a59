//! Strong accesses: atomics, and loads and stores that are relaxed, acquiring, releasing or volatile. These carry order
//! between threads, and are what a thread spins on.

use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;

use super::Step;
use super::cluster::Cluster;
use super::staging::{Addresses, Staging};
use super::state::warp::Flow;
use super::transfer::{pack, unpack};
use crate::bytes::{any_set, from_le};
use crate::check::Access;
use crate::lanes::{At, each};
use crate::memory::lock;
use crate::order::{Agent, Released, Span};
use crate::program::{Atomic, Op, Transfer, space_of};
use crate::ptx::Space;

/// Turns a lane's operand into what it writes, given the lane and what it read.
type Modify<'m> = &'m dyn Fn(usize, &Staging, &mut Staging);

impl Cluster<'_> {
    /// One lane after another reads into `old`, writes from `new`, or does both at once.
    pub fn strong(
        &mut self,
        at: At,
        transfer: &Transfer,
        addresses: &Addresses,
        mut old: Option<&mut Staging>,
        mut new: Option<(&mut Staging, Modify)>,
    ) -> Step {
        let (size, ordering) = (transfer.width * transfer.values.len(), transfer.ordering);
        let reduces = matches!(&self.instr(at.pc).op, Op::Atomic(atomic) if atomic.results.is_empty());
        let mut global = lock(&self.cx.released);
        if let (Space::Shared, Some(counters)) = (transfer.address.space, &mut self.counters) {
            counters.count_banks(at, addresses, size);
        }
        for lane in each(at.lanes) {
            let space = if transfer.address.space == Space::Generic {
                space_of(addresses[lane])
            } else {
                transfer.address.space
            };
            let address = if space == Space::Global { addresses[lane] } else { addresses[lane] & 0xffff_ffff };
            let (at, range) = (at.lane(lane), lane * size..(lane + 1) * size);
            let (access, span) = (
                Access {
                    scope: ordering.scope,
                    atomic: old.is_some() && new.is_some(),
                    ..Access::read(at, Agent::Thread)
                },
                Span::joint(address, size, at.lanes),
            );
            self.check_aligned(at, space, address, size)?;
            if let Some(old) = &mut old {
                self.access_span(&access, space, span, old.io(false, range.clone()))?;
            }
            if let Some((new, modify)) = &mut new {
                old.iter().for_each(|old| modify(lane, old, new));
                self.access_span(&Access { write: true, ..access }, space, span, new.io(true, range))?;
            }
            let table = match space {
                Space::Global if self.cx.launch.hazards => &mut *global,
                Space::Shared if self.cx.launch.hazards => &mut self.released,
                _ => continue,
            };
            let released = table.entry(address).or_default();
            match old {
                // `red` reads, but never acquires.
                Some(_) if reduces => {}
                Some(_) => self.check.order.strong_read(at, ordering, released),
                // A store starts afresh, while an atomic passes on what earlier ones released.
                None => *released = Released::default(),
            }
            if new.is_some() {
                self.check.order.strong_write(at, ordering, released);
            }
        }
        if new.is_some() {
            // The reads that see these writes get a later time.
            self.check.order.tick();
        }
        Ok(())
    }

    /// Lets others run if this instruction read just what it read last time.
    pub fn poll(&mut self, at: At, addresses: &Addresses, data: &[u8]) -> Flow {
        let seen = FxBuildHasher.hash_one((addresses, data));
        if self.warps[at.warp].polls.insert((at.pc, at.lanes), seen) == Some(seen) {
            self.spinning = Some(at);
            return Flow::Yield;
        }
        self.progress += 1;
        Flow::Next
    }

    pub fn atomic(&mut self, at: At, atomic: &Atomic) -> Step<Flow> {
        let Transfer { ref address, ref values, width, .. } = atomic.transfer;
        let addresses = self.addresses(at, address);
        let registers = &self.warps[at.warp].registers;
        let (mut old, mut new) = (Staging::new(), pack(registers, values, width));
        let (second, second_undefined) = (registers.get_wide(atomic.second), registers.any_undefined(&[atomic.second]));
        let modify = |lane: usize, old: &Staging, new: &mut Staging| {
            for element in lane * values.len()..(lane + 1) * values.len() {
                let range = element * width..(element + 1) * width;
                let value = (atomic.combine)(
                    from_le(&old.data[range.clone()]),
                    from_le(&new.data[range.clone()]),
                    second[lane],
                );
                new.data[range.clone()].copy_from_slice(&value.to_le_bytes()[..width]);
                let inputs_undefined = any_set(&old.undefined[range.clone()]) || any_set(&new.undefined[range.clone()]);
                if !atomic.exchange && (inputs_undefined || second_undefined >> lane & 1 != 0) {
                    new.undefined[range].fill(0xff);
                }
            }
        };
        self.strong(at, &atomic.transfer, &addresses, Some(&mut old), Some((&mut new, &modify)))?;
        if atomic.results.is_empty() {
            return Ok(Flow::Next);
        }
        unpack(&mut self.warps[at.warp].registers, at.lanes, &atomic.results, width, false, &old);
        Ok(self.poll(at, &addresses, &old.data[..32 * width * values.len()]))
    }
}
