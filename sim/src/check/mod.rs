//! Finds hazards from the order that a kernel establishes, never from the order in which it happened to run.

mod findings;
mod peers;
mod tensor_memory;
mod tensor_shadow;

pub use findings::Findings;
use rustc_hash::FxHashMap;
pub use tensor_shadow::{Progress, Region, Usage};

use crate::HazardKind;
use crate::context::Context;
use crate::lanes::{At, first};
use crate::memory::{Piece, lock};
use crate::order::{Agent, Cell, Event, Fence, LINE, Line, Order, Probe, Record, Span};
use crate::program::Scope;
use crate::ptx::Space;

/// How an instruction accesses memory.
#[derive(Clone, Copy)]
pub struct Access {
    pub at: At,
    pub agent: Agent,
    pub write: bool,
    pub scope: Scope,
    pub non_coherent: bool,
    /// Whether it goes through the async proxy.
    pub async_proxy: bool,
    /// Whether it is one half of an atomic.
    pub atomic: bool,
    /// Whether it is an mbarrier operation, which alone may touch an mbarrier.
    pub on_mbarrier: bool,
}

impl Access {
    pub fn read(at: At, agent: Agent) -> Access {
        let async_proxy = !matches!(agent, Agent::Thread | Agent::CpAsync);
        Access {
            at,
            agent,
            write: false,
            scope: Scope::Weak,
            non_coherent: false,
            async_proxy,
            atomic: false,
            on_mbarrier: false,
        }
    }

    pub fn write(at: At, agent: Agent) -> Access {
        Access { write: true, ..Access::read(at, agent) }
    }
}

/// The accesses to a cluster's shared memory. The next cluster on the same host thread reuses its allocations.
#[derive(Default)]
pub struct SharedShadow(Vec<Line>);

/// The hazard checks of one cluster.
pub struct Checker<'a> {
    cx: &'a Context<'a>,
    pub order: Order,
    pub findings: Findings,
    /// Empty when hazards are not looked for.
    pub shared: SharedShadow,
    /// What each block, by rank, must know of before it exits: the value that an event must have reached, and for whom.
    visits: FxHashMap<(usize, Event), (u32, At)>,
    tensor: tensor_shadow::TensorShadow,
}

impl<'a> Checker<'a> {
    pub fn new(cx: &'a Context<'a>, cluster: u32, mut shared: SharedShadow) -> Self {
        let lines = if cx.launch.hazards { cx.shape.all_shared_bytes() / LINE } else { 0 };
        shared.0.iter_mut().for_each(Line::clear);
        shared.0.resize(lines, Line::default());
        Checker {
            cx,
            order: Order::new(cluster, cx.shape),
            findings: Findings::default(),
            shared,
            visits: Default::default(),
            tensor: Default::default(),
        }
    }

    #[cold]
    fn add(&mut self, warning: bool, kind: HazardKind, at: At, other: Option<At>, detail: &str) {
        if self.cx.launch.hazards {
            let site = |at: At| self.cx.site(at.pc, self.order.cluster, at.thread());
            self.findings.add(warning, kind, site(at), other.map(site), || detail.into());
        }
    }

    pub fn report(&mut self, kind: HazardKind, at: At, other: Option<At>, detail: &str) {
        self.add(false, kind, at, other, detail);
    }

    pub fn warn(&mut self, kind: HazardKind, at: At, detail: &str) {
        self.add(true, kind, at, None, detail);
    }

    /// Checks an access to shared memory, which is in bounds. `unchanged` tells whether a store leaves a part of the
    /// span, given by offset and length, as it was.
    pub fn shared(&mut self, access: &Access, span: Span, unchanged: impl Fn(usize, usize) -> bool) {
        let cells = span.cells(self.cx.shape.shared_index(span.address as u32));
        self.shared_cells(access, cells.map(|(offset, cell)| (unchanged(offset, cell.len), cell)));
    }

    /// Checks an access by all of `access.at.lanes` to the 16 bytes at each address.
    pub fn shared_lines(&mut self, access: &Access, addresses: &[u32]) {
        let shape = self.cx.shape;
        let line = |address| shape.shared_index(address) / LINE;
        let cell = |&address| Cell { line: line(address), len: LINE, bytes: u16::MAX, lanes: access.at.lanes };
        self.shared_cells(access, addresses.iter().map(|address| (false, cell(address))));
    }

    fn shared_cells(&mut self, access: &Access, cells: impl Iterator<Item = (bool, Cell)>) {
        if self.cx.launch.hazards {
            // All strong accesses to shared memory are strong enough for each other.
            let scope = if access.scope == Scope::Weak { Scope::Weak } else { Scope::Gpu };
            let lines = Lines { lines: &mut self.shared.0, space: Space::Shared, start: 0 };
            lines.access(self.cx, &self.order, &mut self.findings, &Access { scope, ..*access }, cells);
        }
    }

    /// Marks the 8 bytes at a shared address as a live mbarrier, or as free again.
    pub fn mark_mbarrier(&mut self, address: u32, live: bool) {
        if let Some(line) = self.shared.0.get_mut(self.cx.shape.shared_index(address) / LINE) {
            let bytes = 0xff << (address as usize % LINE);
            line.mbarrier = if live { line.mbarrier | bytes } else { line.mbarrier & !bytes };
            line.used_mbarrier &= !bytes;
        }
    }

    /// Notes that the mbarrier at a shared address has completed a phase.
    pub fn mark_mbarrier_used(&mut self, address: u32) {
        if let Some(line) = self.shared.0.get_mut(self.cx.shape.shared_index(address) / LINE) {
            line.used_mbarrier |= 0xff << (address as usize % LINE);
        }
    }

    /// Whether data has taken the place of the mbarrier that was initialised at a shared address.
    pub fn is_overwritten(&self, address: u32) -> bool {
        let line = self.shared.0.get(self.cx.shape.shared_index(address) / LINE);
        line.is_some_and(|line| line.mbarrier >> (address as usize % LINE) & 0xff != 0xff)
    }

    /// Checks an access to one page of global memory. `stored` is what a plain store is about to write.
    pub fn global(&mut self, access: &Access, piece: &mut Piece, span: Span, stored: Option<&[u8]>) {
        let (cx, offset, page) = (self.cx, piece.offset, &mut *piece.page);
        if !cx.launch.hazards {
            return;
        }
        if cx.launch.dependent && (access.write || page.awaits_earlier_launch(offset, span.len, cx.launches)) {
            self.check_grid_wait(access, span);
        }
        let shadow = page.shadow.get_or_insert_with(|| {
            lock(&cx.shadowed_pages).push(span.address);
            Box::default()
        });
        if !access.write && !shadow.is_written() {
            return shadow.list_read(record(&self.order, access), offset, span);
        }
        let unchanged = |at, len| stored.is_some_and(|data| page.bytes.holds(offset + at, &data[at..at + len]));
        let cells = span.cells(offset).map(|(at, cell)| (unchanged(at, cell.len), cell));
        let start = span.address - offset as u64;
        let lines = Lines { lines: shadow.lines(page.bytes.size()), space: Space::Global, start };
        lines.access(cx, &self.order, &mut self.findings, access, cells);
    }

    fn check_grid_wait(&mut self, access: &Access, span: Span) {
        let (low, high) = (span.lanes_at(0), span.lanes_at(span.len - 1));
        let lanes = if span.stride == 0 { span.lanes } else { (high - low) | high };
        let views = self.order.views[access.at.warp].iter();
        let early = views.filter(|view| !view.clock.local.waited).fold(0, |all, view| all | view.lanes) & lanes;
        let (lanes, detail) = match (early, access.write) {
            (0, _) if !access.non_coherent => return,
            (0, _) => (lanes, "this non-coherent load of an earlier kernel's result may be moved above the wait"),
            (_, true) => (early, "global memory is written before griddepcontrol.wait"),
            (_, false) => (early, "an earlier kernel's result is read before griddepcontrol.wait"),
        };
        self.report(HazardKind::AccessBeforeGriddepWait, access.at.only(lanes), None, detail);
    }
}

fn record(order: &Order, access: &Access) -> Record {
    let Access { at, agent, write, scope, atomic, .. } = *access;
    let (group, warp) = (order.group(agent, at.warp) as u16, at.warp as u8);
    let (cluster, time) = (order.cluster, order.now);
    Record { cluster, pc: at.pc, time, lanes: at.lanes, bytes: 0, group, warp, scope, write, atomic }
}

/// The shadow of a stretch of memory that starts at the global address `start`, or of a cluster's shared memory.
struct Lines<'a> {
    lines: &'a mut [Line],
    space: Space,
    start: u64,
}

impl Lines<'_> {
    #[inline]
    fn access(
        self,
        cx: &Context,
        order: &Order,
        findings: &mut Findings,
        access: &Access,
        cells: impl Iterator<Item = (bool, Cell)>,
    ) {
        let views = &order.views[access.at.warp];
        let fence = if self.space == Space::Shared { Fence::SharedProxy } else { Fence::GlobalProxy };
        let mut probe = Probe {
            record: record(order, access),
            clock: &views[0].clock,
            own: &order.own,
            loads: &order.loads,
            warps: order.views.len() as u16,
            block: cx.shape.warps_of(cx.shape.rank(access.at.warp)),
            proxy: access.async_proxy.then_some(fence),
            non_coherent: access.non_coherent,
            unchanged: false,
        };
        for (unchanged, cell) in cells {
            let line = &mut self.lines[cell.line];
            let index = cell.line * LINE + cell.bytes.trailing_zeros() as usize;
            let address = || match self.space {
                Space::Shared => cx.shape.shared_address(index),
                _ => self.start + index as u64,
            };
            if line.mbarrier & cell.bytes != 0 && !access.on_mbarrier {
                let site = cx.site(access.at.pc, order.cluster, (32 * access.at.warp + first(cell.lanes)) as u32);
                let detail =
                    || format!("the mbarrier at shared address {:#x} is accessed as data before its inval", address());
                // Gluon kernels reuse the memory of mbarriers that they are done with. A further use is a hazard.
                let retires = access.write && line.mbarrier & cell.bytes & !line.used_mbarrier == 0;
                findings.add(retires, HazardKind::MbarrierMisuse, site, None, detail);
                line.mbarrier &= if retires { !cell.bytes } else { u16::MAX };
            }
            for view in views.iter().filter(|view| view.lanes & cell.lanes != 0) {
                (probe.clock, probe.unchanged) = (&view.clock, unchanged);
                (probe.record.lanes, probe.record.bytes) = (view.lanes & cell.lanes, cell.bytes);
                line.access(&probe, |earlier, cause| {
                    findings.conflict(cx, self.space, address(), &probe.record, &earlier, cause)
                });
            }
        }
    }
}
