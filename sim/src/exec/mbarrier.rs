//! mbarriers. Work that completes through one stays in flight until a wait cannot succeed without it.

use super::Step;
use super::cluster::Cluster;
use super::state::barriers::{InFlight, MbarrierState, Work};
use super::state::warp::Flow;
use crate::HazardKind::{MbarrierMisuse, MbarrierPhase};
use crate::check::Access;
use crate::lanes::{ALL, At, each, first, groups, truth};
use crate::order::{Agent, Clusters, Event, Fence, Phases, Span};
use crate::program::{Address, Mbarrier, Op, SINK, Scope, Slot};
use crate::ptx::Space;
use crate::shape::rank_of;

/// Every count of an mbarrier stays below this.
const COUNT_LIMIT: i64 = 1 << 20;

impl Cluster<'_> {
    pub fn mbarrier(&mut self, at: At, address: &Address, action: &Mbarrier) -> Step<Flow> {
        let (addresses, mut blocked) = (self.shared_addresses(at, address)?, 0);
        if address.reaches_peers
            && !matches!(action, Mbarrier::Arrive { state: [SINK, _], .. } | Mbarrier::Bytes { .. })
        {
            self.check_own_block(at, &addresses);
        }
        // In CUTLASS's rings across a cluster, one thread releases a stage for its whole warpgroup.
        let mut warpgroup = None;
        if self.cx.shape.blocks > 1 && address.reaches_peers && matches!(action, Mbarrier::Arrive { .. }) {
            let Some(progress) = self.warpgroup_progress(at) else { return Ok(Flow::Retry(at.lanes)) };
            warpgroup = Some(progress);
        }
        for (address, lanes) in groups(at.lanes, |lane| addresses[lane]) {
            let at = at.only(lanes);
            let index = self.find_mbarrier(at, address)?;
            self.check.visit(at, rank_of(address));
            match *action {
                Mbarrier::Init { count } => self.initialize(at.lane(first(lanes)), index, count),
                Mbarrier::Invalidate => self.set_live(at.lane(first(lanes)), index, false),
                Mbarrier::Wait { result, parity, acquire } => {
                    blocked |= self.try_wait(at, index, result, parity, acquire)
                }
                _ if !self.touch_mbarrier(at, index, Agent::Thread) => {}
                Mbarrier::Bytes { bytes, complete } => {
                    let bytes = self.total(at, bytes);
                    self.mbarriers[index].bytes += if complete { -bytes } else { bytes };
                    self.settle(at, index);
                }
                Mbarrier::ArriveAfterCopies { increment } => {
                    self.mbarriers[index].pending += if increment { lanes.count_ones().into() } else { 0 };
                    self.put_in_flight(at, index, Work::Arrival);
                }
                Mbarrier::Arrive { .. } => {
                    warpgroup.iter().for_each(|progress| self.mbarriers[index].arrived.join(progress));
                    self.arrive(at, index, action);
                }
            }
        }
        Ok(if blocked == 0 { Flow::Next } else { Flow::Retry(blocked) })
    }

    /// The number of the mbarrier at a shared address, initialised or not.
    pub fn find_mbarrier(&mut self, at: At, address: u64) -> Step<usize> {
        self.check_aligned(at, Space::Shared, address, 8)?;
        self.shared_offset(at, Span::joint(address, 8, at.lanes))?;
        Ok(self.mbarriers.iter().position(|known| known.address == address as u32).unwrap_or_else(|| {
            self.mbarriers.push(MbarrierState { address: address as u32, ..MbarrierState::default() });
            self.mbarriers.len() - 1
        }))
    }

    /// Checks a use of an mbarrier against its `init` and `inval`, and returns whether it is live.
    pub fn touch_mbarrier(&mut self, at: At, index: usize, agent: Agent) -> bool {
        self.touch_mbarrier_as(&Access::read(at, agent), index)
    }

    pub fn touch_mbarrier_as(&mut self, access: &Access, index: usize) -> bool {
        let MbarrierState { address, live, is_void, .. } = self.mbarriers[index];
        let at = access.at;
        if live && self.check.is_overwritten(address) {
            self.check.report(MbarrierMisuse, at, None, "this mbarrier has been overwritten with data");
        } else if live && is_void {
            self.check.report(MbarrierMisuse, at, None, "this mbarrier was initialised with an arrival count of 0");
        } else if live {
            let access = Access { scope: Scope::Block, on_mbarrier: true, ..*access };
            self.check.shared(&access, Span::joint(address.into(), 8, at.lanes), |_, _| false);
        } else {
            self.check.report(MbarrierMisuse, at, None, "this mbarrier is not initialised");
        }
        live
    }

    fn set_live(&mut self, at: At, index: usize, live: bool) {
        let mbarrier = &mut self.mbarriers[index];
        let was_live = std::mem::replace(&mut mbarrier.live, live) && !self.check.is_overwritten(mbarrier.address);
        if was_live == live {
            let detail = if live {
                "this mbarrier is initialised again before its inval"
            } else {
                "this mbarrier is not initialised"
            };
            self.check.report(MbarrierMisuse, at, None, detail);
        }
        let access = Access { on_mbarrier: true, ..Access::write(at, Agent::Thread) };
        self.check.shared(&access, Span::joint(mbarrier.address.into(), 8, at.lanes), |_, _| false);
        self.check.mark_mbarrier(mbarrier.address, live);
    }

    fn initialize(&mut self, at: At, index: usize, count: Slot) {
        let count = self.total(at, count);
        // Humming gives this count to the mbarriers that a kernel does not use.
        let is_void = count == 0;
        if is_void {
            self.check.warn(MbarrierMisuse, at, "the arrival count is 0, so this mbarrier must not be used");
        } else if count >= COUNT_LIMIT {
            self.check.report(MbarrierMisuse, at, None, &format!("the arrival count is {count}, not 1 to 2^20 - 1"));
        }
        self.set_live(at, index, true);
        let MbarrierState { address, phase, .. } = self.mbarriers[index];
        let (expected, pending, first_phase) = (count, count, phase);
        self.mbarriers[index] =
            MbarrierState { address, live: true, phase, first_phase, expected, pending, is_void, ..Default::default() };
        self.progress += 1;
    }

    /// The sum of an operand over the lanes.
    fn total(&mut self, at: At, slot: Slot) -> i64 {
        let values = self.control(at, slot);
        each(at.lanes).map(|lane| i64::from(values[lane])).sum()
    }

    fn arrive(&mut self, at: At, index: usize, action: &Mbarrier) {
        let Mbarrier::Arrive { state, count, bytes, drop, may_complete, release } = *action else { return };
        let (count, bytes, phases) = (self.total(at, count), self.total(at, bytes), self.check.order.phases(at));
        let mbarrier = &mut self.mbarriers[index];
        if release {
            self.check.order.release(at, &mut mbarrier.arrived);
        } else if let Some(clock) = self.check.order.fenced(at, Fence::Block) {
            mbarrier.arrived.join(&clock);
        }
        let phase = mbarrier.phase;
        let before = u64::from(phase - mbarrier.first_phase) | (mbarrier.pending as u64) << 32;
        self.warps[at.warp].registers.set_wide(state, &[before; 32], at.lanes);
        mbarrier.bytes += bytes;
        mbarrier.expected -= if drop { count } else { 0 };
        self.count_arrivals(at, index, count, &phases);
        if !may_complete && self.mbarriers[index].phase != phase {
            self.check.report(MbarrierMisuse, at, None, "an arrival with .noComplete completed the phase");
        }
    }

    /// Reports a signal whose sender, which has the `known` events behind it, could have sent it a phase too early.
    fn check_phase(&mut self, at: At, index: usize, known: &Phases, signal: &str) {
        let MbarrierState { phase, first_phase, .. } = self.mbarriers[index];
        if phase > first_phase && known.get(self.check.order.event(Event::Mbarrier(index))) < phase {
            let detail = format!("this {signal} is not ordered after a wait that saw the previous phase end");
            self.check.report(MbarrierPhase, at, None, &detail);
        }
    }

    pub fn count_arrivals(&mut self, at: At, index: usize, count: i64, known: &Phases) {
        self.check_phase(at, index, known, "arrival");
        let mbarrier = &mut self.mbarriers[index];
        mbarrier.arrived.local.phases.join(known);
        mbarrier.pending -= count;
        self.settle(at, index);
    }

    /// Checks the counts, and completes the phase if they are both zero.
    fn settle(&mut self, at: At, index: usize) {
        let mbarrier = &mut self.mbarriers[index];
        if mbarrier.pending < 0 {
            self.check.report(MbarrierMisuse, at, None, "this phase gets more arrivals than it expects");
            mbarrier.pending = 0;
        } else if mbarrier.pending.max(mbarrier.bytes.abs()) >= COUNT_LIMIT {
            self.check.report(MbarrierMisuse, at, None, "a count of this mbarrier reaches 2^20");
        }
        if mbarrier.pending != 0 || mbarrier.bytes != 0 {
            return;
        }
        for (waiter, time) in mbarrier.waiters.drain(..) {
            if mbarrier.arrived.local.phases.get(self.check.order.event(Event::Warp(waiter.warp))) < time {
                let detail = "this phase can end before a wait for the previous one has run, which would then miss it";
                self.check.report(MbarrierPhase, at, Some(waiter), detail);
            }
        }
        (mbarrier.phase, mbarrier.pending) = (mbarrier.phase + 1, mbarrier.expected);
        mbarrier.completed.join(&mbarrier.arrived);
        mbarrier.last_multicasts = std::mem::take(&mut mbarrier.multicasts);
        self.check.mark_mbarrier_used(mbarrier.address);
        self.progress += 1;
    }

    pub fn put_in_flight(&mut self, at: At, index: usize, work: Work) {
        let (time, phases) = (self.check.order.tick(), self.check.order.phases(at));
        self.mbarriers[index].in_flight.push_back(InFlight { at, time, phases, work });
    }

    /// Completes work. A copy publishes the copied bytes, and nothing else that its issuer wrote.
    fn complete(&mut self, index: usize, InFlight { at, time, mut phases, work }: InFlight) {
        let (mbarrier, shape) = (&mut self.mbarriers[index], self.cx.shape);
        let (home, issuer) = (rank_of(mbarrier.address.into()), shape.rank(at.warp));
        self.check.see_committed_reads(&phases, &mut mbarrier.arrived.local.seen);
        let bytes = match work {
            Work::Arrival => {
                let group = self.check.order.group(Agent::CpAsync, at.warp);
                mbarrier.arrived.local.seen.raise(group, at.lanes, &[time; 32]);
                self.land_copies(at, &[time; 32]);
                return self.count_arrivals(at, index, at.lanes.count_ones().into(), &phases);
            }
            Work::Commit(known, multicast) => {
                // A multicast commit is one signal: where it is known to have reached one block, it has reached all.
                let is_known = |&(entry, time): &(usize, u32)| known.local.phases.get(entry) >= time;
                if mbarrier.last_multicasts.iter().filter(|commit| is_known(commit)).count() as i64 == mbarrier.expected
                {
                    phases.raise(self.check.order.event(Event::Mbarrier(index)), mbarrier.phase);
                }
                mbarrier.multicasts.extend(multicast.map(|entry| (entry, time)));
                mbarrier.arrived.join(&known);
                return self.count_arrivals(at, index, 1, &phases);
            }
            Work::Load(tile, rank) => {
                let bytes = tile.data.len();
                self.land_load(at, tile, rank);
                // The block that waits is running. So must the others be whose memory the copy uses.
                let reads_shared = matches!(&self.instr(at.pc).op, Op::Bulk(bulk) if bulk.other.space == Space::Shared);
                for user in
                    [Some(rank), reads_shared.then_some(issuer)].into_iter().flatten().filter(|&user| user != home)
                {
                    self.check.must_outlive(at, user, Event::Mbarrier(index), self.mbarriers[index].phase + 1);
                }
                bytes
            }
            Work::Stored(bytes) => bytes,
        };
        if issuer != home {
            self.check_phase(at, index, &phases, "copy from another block");
        }
        let mbarrier = &mut self.mbarriers[index];
        mbarrier.arrived.local.seen.raise(self.check.order.group(Agent::Mbarrier(index), 0), ALL, &[time; 32]);
        mbarrier.arrived.local.phases.join(&phases);
        mbarrier.bytes -= bytes as i64;
        self.settle(at, index);
    }

    /// Returns the lanes that have to keep waiting.
    fn try_wait(&mut self, at: At, index: usize, result: Slot, parity: Slot, acquire: bool) -> u32 {
        let (parities, mut blocked) = (self.control(at, parity), 0);
        for (parity, lanes) in groups(at.lanes, |lane| parities[lane] & 1) {
            let is_over =
                |mbarrier: &MbarrierState| mbarrier.live && (mbarrier.phase - mbarrier.first_phase) & 1 != parity;
            while !is_over(&self.mbarriers[index])
                && let Some(work) = self.mbarriers[index].in_flight.pop_front()
            {
                self.complete(index, work);
            }
            let over = self.touch_mbarrier(at.only(lanes), index, Agent::Thread) && is_over(&self.mbarriers[index]);
            if over {
                self.pass(at.only(lanes), index, acquire);
            } else if !self.warps[at.warp].times_out {
                blocked |= lanes;
                continue;
            }
            self.warps[at.warp].times_out &= over;
            self.warps[at.warp].registers.set(result, &[truth(over); 32], lanes);
        }
        blocked
    }

    fn pass(&mut self, at: At, index: usize, acquire: bool) {
        let [entry, own_entry] =
            [Event::Mbarrier(index), Event::Warp(at.warp)].map(|event| self.check.order.event(event));
        let (mbarrier, cluster) = (&mut self.mbarriers[index], self.index);
        let known = self.check.order.phases(at).get(entry).max(mbarrier.first_phase);
        if known + 1 < mbarrier.phase {
            let detail =
                "this wait is not ordered after the phase before the one it saw, so it could pass two phases early";
            self.check.report(MbarrierPhase, at, None, detail);
        }
        let time = self.check.order.tick();
        self.check.order.update(at, |clock| {
            if acquire {
                clock.join(&mbarrier.completed);
            } else {
                clock.observed.join(&Clusters::of(cluster, mbarrier.completed.local.clone()));
                clock.local.phases.join(&mbarrier.completed.local.phases);
            }
            clock.local.phases.raise(own_entry, time);
            clock.local.phases.raise(entry, mbarrier.phase);
        });
        mbarrier.waiters.retain(|waiter| waiter.0.warp != at.warp);
        mbarrier.waiters.push((at, time));
    }

    /// What the mbarrier that these lanes are stuck on still lacks, if they are at one.
    pub fn describe_wait(&self, at: At) -> String {
        let Op::Mbarrier(address, _) = &self.instr(at.pc).op else { return String::new() };
        let address =
            self.warps[at.warp].registers.get(address.base[0])[first(at.lanes)].wrapping_add(address.offset as u32);
        match self.mbarriers.iter().find(|known| known.address == address && known.live) {
            Some(MbarrierState { phase, first_phase, pending, bytes, .. }) => {
                format!(", whose phase {} lacks {pending} arrivals and {bytes} bytes", phase - first_phase)
            }
            None => ", which is not initialised".into(),
        }
    }
}
