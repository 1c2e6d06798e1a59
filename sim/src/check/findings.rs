//! Collects hazards: one example and a count for each kind and pair of instructions.

use std::collections::BTreeMap;

use crate::context::Context;
use crate::order::{Cause, Record};
use crate::program::{Op, Tcgen05};
use crate::ptx::Space;
use crate::{Hazard, HazardKind, Site};

#[derive(Default)]
pub struct Findings(BTreeMap<Key, Hazard>);

/// Whether it is only a warning, the two lines, and the kind.
type Key = (bool, u32, Option<u32>, HazardKind);

impl Findings {
    pub fn add(
        &mut self,
        warning: bool,
        kind: HazardKind,
        access: Site,
        other: Option<Site>,
        detail: impl FnOnce() -> String,
    ) {
        let key = (warning, access.line, other.map(|other| other.line), kind);
        self.0.entry(key).or_insert_with(|| Hazard { kind, access, other, detail: detail(), count: 0 }).count += 1;
    }

    /// Keeps the example of the lowest thread, whichever cluster finished first.
    pub fn merge(&mut self, other: Findings) {
        for (key, hazard) in other.0 {
            let kept = self.0.entry(key).or_insert_with(|| Hazard { count: 0, ..hazard.clone() });
            let count = kept.count + hazard.count;
            if hazard.access < kept.access {
                *kept = hazard;
            }
            kept.count = count;
        }
    }

    pub fn list(&self, warnings: bool) -> Vec<Hazard> {
        self.0.iter().filter(|(key, _)| key.0 == warnings).map(|(_, hazard)| hazard.clone()).collect()
    }

    /// Names the rule that two conflicting accesses break.
    #[cold]
    pub fn conflict(
        &mut self,
        cx: &Context,
        space: Space,
        address: u64,
        this: &Record,
        earlier: &Record,
        cause: Cause,
    ) {
        use HazardKind::*;
        let [this_op, earlier_op] = [this, earlier].map(|record| &cx.program.code[record.pc as usize].op);
        let on_mbarrier = matches!(this_op, Op::Mbarrier(..)) || matches!(earlier_op, Op::Mbarrier(..));
        let (kind, problem) = match (cause, earlier_op) {
            (Cause::Unfenced, _) => {
                let kind = match earlier_op {
                    _ if on_mbarrier || this.write => ProxyFenceAdvised,
                    Op::CpAsync(_) => CpAsyncWithoutProxyFence,
                    _ => StoreWithoutProxyFence,
                };
                (kind, "has no fence.proxy.async between it and")
            }
            (Cause::LoadRunning, _) => (
                LoadWithoutProxyFence,
                "can overtake, unless the reader runs fence.proxy.async before it releases the memory,",
            ),
            (Cause::NonCoherent, _) => (GlobalRace, "goes through the non-coherent cache, which may miss"),
            _ if this.cluster != earlier.cluster => (GlobalRace, "is not ordered after"),
            _ if on_mbarrier => (MbarrierMisuse, "is not ordered after"),
            (_, Op::CpAsync(_)) => (CpAsyncNotAwaited, "is not ordered after a wait for"),
            (_, Op::Bulk(_) | Op::StoreAsync(_) | Op::TryCancel { .. }) => {
                (BulkCopyNotAwaited, "is not ordered after a wait for")
            }
            (_, Op::Wgmma(_)) => (WgmmaNotAwaited, "is not ordered after a wait for"),
            (_, Op::Tcgen05(op)) if !matches!(**op, Tcgen05::Allocate { .. }) => {
                (Tcgen05NotAwaited, "is not ordered after a wait on a tcgen05.commit that covers")
            }
            _ => (if space == Space::Shared { SharedRace } else { GlobalRace }, "is not ordered after"),
        };
        let [access, other] = [this, earlier].map(|record| cx.site(record.pc, record.cluster, record.thread()));
        self.add(kind == ProxyFenceAdvised, kind, access, Some(other), || {
            let [now, before] = [this, earlier].map(|record| {
                let verb = if record.write { "write" } else { "read" };
                format!("{verb} by `{}`", cx.program.code[record.pc as usize].mnemonic)
            });
            format!("a {now} at {space} address {address:#x} {problem} a {before}")
        });
    }
}
