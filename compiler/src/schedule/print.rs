//! The schedule as text: its declarations, then its body. `%n` names a value of the tile IR, and `#` starts a label.

use std::fmt::{self, Display, Formatter};

use super::{Body, Buffer, BufferId, Dot, DotId, Op, Origin, Ring, RoleId, Schedule, Space, Threads};

impl Space {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Registers => "registers",
            Self::Shared => "shared",
            Self::Cluster => "cluster",
            Self::Tensor => "tensor",
        }
    }
}

/// ` key value`, if there is a value.
fn optional(key: &str, value: Option<impl Display>) -> String {
    value.map(|value| format!(" {key} {value}")).unwrap_or_default()
}

pub(super) fn flag(name: &str, is_set: bool) -> String {
    if is_set { format!(" {name}") } else { String::new() }
}

fn list(key: &str, buffers: &[BufferId]) -> String {
    let names: Vec<String> = buffers.iter().map(BufferId::to_string).collect();
    optional(key, (!names.is_empty()).then(|| names.join(",")))
}

impl Display for Schedule {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let early = flag("starts_early", self.starts_early) + &flag("teams", self.has_teams);
        writeln!(f, "schedule shared_limit {} spare_registers {}{early}", self.shared_limit, self.spare_registers)?;
        for (id, role) in (0..).map(RoleId).zip(&self.roles) {
            writeln!(f, "{id}: warps {:?} registers {}", role.warps, role.registers)?;
        }
        self.ring_ids().try_for_each(|id| writeln!(f, "{id}: {}", self[id]))?;
        self.buffer_ids().try_for_each(|id| writeln!(f, "{id}: {}", self[id]))?;
        (0..).map(DotId).zip(&self.dots).try_for_each(|(id, dot)| writeln!(f, "{id}: {dot}"))?;
        for sum in &self.sums {
            let (mbarriers, over_rings) = (optional("mbarriers", sum.mbarriers), flag("over_rings", sum.over_rings));
            writeln!(f, "sum: {} blocks {}{mbarriers}{over_rings}", sum.value, sum.blocks)?;
        }
        write_body(f, &self.body, 0)
    }
}

impl Display for Ring {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "for {} slots {}{}", self.owner, self.slots, optional("filled_by", self.filled_by))?;
        let Some(memory) = self.memory else { return Ok(()) };
        write!(f, " at {} stride {}{}", memory.start, memory.stride, optional("mbarriers", memory.mbarriers))
    }
}

impl Display for Buffer {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Self { space, extent, ring, offset, source, label } = self;
        write!(f, "{}{}", space.name(), optional("size", Some(extent.size).filter(|&size| size > 0)))?;
        write!(f, "{}", optional("align", Some(extent.align).filter(|&align| align > 1)))?;
        write!(f, "{}{}", optional("in", *ring), optional("at", *offset))?;
        if let Some(source) = source {
            write!(f, " from {} by {} of {}{}", source.load, source.engine, source.role, flag("early", source.early))?;
            write!(
                f,
                "{}{}",
                optional("lead", Some(source.lead).filter(|&lead| lead > 0)),
                flag("tested", source.is_tested)
            )?;
            f.write_str(&optional("multicast", source.multicast))?;
        }
        f.write_str(&optional("#", Some(label).filter(|label| !label.is_empty())))
    }
}

impl Display for Dot {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} by {} step {} depth {}{}",
            self.value,
            self.kind,
            self.step,
            self.depth,
            optional("run", self.run)
        )?;
        if let Some(parts) = self.parts {
            write!(f, " parts {} by {}", parts.panels, parts.along_m)?;
        }
        write!(f, " in_flight {}{}", self.in_flight, flag("follows", self.follows))?;
        f.write_str(&flag("zero_points", self.zero_points))?;
        write!(f, " into {}{}", self.accumulator, optional("direct", self.direct))?;
        f.write_str(&optional("tensor", self.tensor))?;
        write!(
            f,
            "{}{}{}",
            list("inputs", &self.inputs),
            list("operands", &self.operands),
            list("scales", &self.scales)
        )
    }
}

pub(super) fn write_body(f: &mut impl fmt::Write, body: &Body, depth: usize) -> fmt::Result {
    let indent = "  ".repeat(depth);
    for op in body {
        write!(f, "{indent}{}", head(op))?;
        // A loop's entry and a branch's second side are left out where they are empty.
        let bodies = match op {
            Op::For { entry, body, .. } if entry.is_empty() => vec![(String::new(), body)],
            Op::For { entry, body, .. } => vec![(" entry".into(), entry), (" each".into(), body)],
            Op::If { branches: [yes, no], .. } if !no.is_empty() => vec![(String::new(), yes), (" else".into(), no)],
            Op::ByTurn([own, other]) => vec![(String::new(), own), (" else".into(), other)],
            Op::Roles(bodies) => (0..).map(|role| format!(" {}", RoleId(role))).zip(bodies).collect(),
            _ => op.bodies().into_iter().take(1).map(|body| (String::new(), body)).collect(),
        };
        for (title, body) in bodies {
            writeln!(f, "{title} {{")?;
            write_body(f, body, depth + 1)?;
            write!(f, "{indent}}}")?;
        }
        writeln!(f)?;
    }
    Ok(())
}

/// An operation without its bodies.
fn head(op: &Op) -> String {
    match op {
        Op::Run { name, value, reads } => format!("run {name} {value}{}", list("reads", reads)),
        Op::Carry { of, reads } => format!("carry {of}{}", list("reads", reads)),
        Op::For { of, .. } => format!("for {of}"),
        Op::If { of, reads, .. } => format!("if {of}{}", list("reads", reads)),
        Op::Yield { of, side, reads } => format!("yield {of}{}{}", flag("else", *side == 1), list("reads", reads)),
        Op::HoistLoads => "hoist_loads".into(),
        Op::Roles(_) => "roles".into(),
        Op::Only(Threads::Numbered(thread), _) => format!("only thread {thread}"),
        Op::Only(Threads::Elected, _) => "only elected".into(),
        Op::Only(Threads::OfRank(rank), _) => format!("only rank {rank}"),
        Op::ByTurn(_) => "by_turn".into(),
        Op::NextTurn => "next_turn".into(),
        Op::Take(section) => format!("take {}", section.name()),
        Op::Give(section) => format!("give {}", section.name()),
        Op::StepOver(ring) => format!("step_over {ring}"),
        Op::Using(ring, _) => format!("using {ring}"),
        Op::Ahead { ring, trips, from: Origin::First, .. } => format!("in_trip {ring} {trips}"),
        Op::Ahead { ring, trips, from: Origin::Current, .. } => format!("ahead {ring} {trips}"),
        Op::AfterFirstRound(ring, _) => format!("after_first_round {ring}"),
        Op::Rewind(ring) => format!("rewind {ring}"),
        Op::Acquire(ring, slot) => format!("acquire {ring}{}", optional("slot", *slot)),
        Op::Copy(buffer) => format!("copy {buffer}"),
        Op::Store { from, to } => format!("store {from} to {to}"),
        Op::Commit(ring) => format!("commit {ring}"),
        Op::Wait(ring) => format!("wait {ring}"),
        Op::Preload(ring, buffer) => format!("preload {ring} to {buffer}"),
        Op::Open(ring) => format!("open {ring}"),
        Op::Release(ring) => format!("release {ring}"),
        Op::Multiply(dot) => format!("multiply {dot}"),
        Op::Begin(dot) => format!("begin {dot}"),
        Op::Part(dot, part) => format!("part {dot} {part}"),
        Op::Fetch { dot, k, preloaded } => format!("fetch {dot} {k}{}", optional("from", *preloaded)),
        Op::FetchScales(dot, k) => format!("fetch_scales {dot} {k}"),
        Op::SumWeights(dot, k) => format!("sum_weights {dot} {k}"),
        Op::Mma(dot, k) => format!("mma {dot} {k}"),
        Op::CommitMmas(dot, token) => format!("commit_mmas {dot} {token}"),
        Op::WaitMmas(dot, token) => format!("wait_mmas {dot} {token}"),
        Op::Promote(dot) => format!("promote {dot}"),
        Op::End(dot) => format!("end {dot}"),
        Op::Tensor(op) => format!("tensor {op}"),
        Op::InitMbarriers { ring, full, empty } => format!("init_mbarriers {ring} full {full} empty {empty}"),
        Op::InitSum(value) => format!("init_sum {value}"),
        Op::PrefetchTensorMaps => "prefetch_tensor_maps".into(),
        Op::Expect(ring, bytes) => format!("expect {ring} {bytes}"),
        Op::Barrier => "barrier".into(),
        Op::ClusterBarrier => "cluster_barrier".into(),
        Op::Drain(ring) => format!("drain {ring}"),
        Op::SyncWarp => "sync_warp".into(),
        Op::ProxyFence => "proxy_fence".into(),
        Op::DrainCopies => "drain_copies".into(),
        Op::WaitForPrevious => "wait_for_previous".into(),
    }
}
