//! Writes the plainest schedule of a kernel: each trip of a loop fills a slot, waits for it, uses it and releases it.

use super::{Body, Buffer, BufferId, Dot, DotId, Op, Ring, RingId, RoleId, Schedule, Source, Space, Sum};
use crate::ir::{self, Kernel, RegionId, Value};
use crate::layout::Scaling;
use crate::pins::Engine;
use crate::plan::sharing::ranks_along;
use crate::plan::{Plan, StagedLoop};

struct Builder<'k> {
    kernel: &'k Kernel,
    plan: &'k Plan,
    schedule: Schedule,
}

pub(super) fn run(kernel: &Kernel, plan: &Plan) -> Schedule {
    let schedule = Schedule {
        starts_early: kernel.target.architecture().dependent_launch,
        has_teams: kernel.tiling.ping_pong,
        spare_registers: plan.registers.for_early_loads(),
        shared_limit: kernel.target.shared_bytes_per_block(),
        roles: plan.registers.roles.clone(),
        ..Schedule::default()
    };
    let mut builder = Builder { kernel, plan, schedule };
    plan.loops.iter().for_each(|staged| builder.add_ring(staged));
    for value in kernel.pinned(Kernel::ROOT) {
        if let ir::Op::ClusterSum(axis, _) = kernel[value].op {
            let blocks = kernel.tiling.cluster[axis as usize] as u32;
            builder.schedule.sums.push(Sum { value, blocks, mbarriers: None, over_rings: false });
        }
    }
    builder.schedule.body = builder.region(Kernel::ROOT);
    if let Some(tensor) = plan.tensor.as_ref().filter(|tensor| tensor.is_paired) {
        builder.schedule.add_meeting(RoleId(tensor.issuer));
    }
    builder.schedule
}

impl Builder<'_> {
    fn add_ring(&mut self, staged: &StagedLoop) {
        let ring = RingId(self.schedule.rings.len() as u32);
        self.schedule.rings.push(Ring {
            owner: staged.owner,
            slots: self.kernel.tiling.stages as u32,
            filled_by: None,
            memory: None,
        });
        for tile in &staged.tiles {
            let view = &self.kernel[tile.access.view];
            let early = self.schedule.starts_early && !view.depends_on_previous_kernel();
            let multicast = tile.multicast.map(|shared| ranks_along(self.kernel.tiling.cluster, shared.axes));
            self.schedule.add_buffer(Buffer {
                space: if multicast.is_some() { Space::Cluster } else { Space::Shared },
                extent: tile.layout.extent(),
                ring: Some(ring),
                offset: None,
                source: Some(Source {
                    load: tile.load,
                    engine: tile.engine,
                    role: RoleId(tile.role),
                    early,
                    lead: tile.lead,
                    is_tested: tile.tested_run.is_some(),
                    multicast,
                }),
                label: format!("{} {}", view.name.escape_debug(), self.kernel[tile.load].ty),
            });
        }
    }

    /// The staged loads that `values` are made from.
    fn reads(&self, values: impl IntoIterator<Item = Value>) -> Vec<BufferId> {
        let mut cone = self.kernel.reach(values, ir::Op::is_pure);
        cone.extend(Vec::from_iter(cone.iter().filter_map(|load| Some(self.kernel.inside.get(load)?.wider))));
        let is_read = |buffer: &BufferId| {
            self.schedule[*buffer].source.is_some_and(|from| from.lead == 0 && cone.contains(&from.load))
        };
        self.schedule.buffer_ids().filter(is_read).collect()
    }

    fn region(&mut self, region: RegionId) -> Body {
        let kernel = self.kernel;
        let mut body = Vec::new();
        for &value in &kernel[region].body {
            match kernel[value].op {
                ir::Op::Dot(dot) => body.push(Op::Multiply(self.dot(value, &dot))),
                ir::Op::For { body: inner, .. } | ir::Op::While { body: inner, .. } => {
                    body.extend(self.for_loop(value, inner))
                }
                ir::Op::If(condition, sides) => {
                    let branches = [0, 1].map(|side| self.yielding(value, side, sides[side]));
                    body.push(Op::If { of: value, reads: self.reads([condition]), branches });
                }
                ref op => body.push(Op::Run { name: op.name(), value, reads: self.reads(op.operands()) }),
            }
        }
        body
    }

    fn yielding(&mut self, of: Value, side: usize, region: RegionId) -> Body {
        let yields = &self.kernel[region].yields;
        let mut body = self.region(region);
        body.extend((!yields.is_empty()).then(|| Op::Yield { of, side, reads: self.reads(yields.iter().copied()) }));
        body
    }

    fn for_loop(&mut self, of: Value, region: RegionId) -> [Op; 2] {
        let carry = Op::Carry { of, reads: self.reads(self.kernel[of].op.operands()) };
        let work = self.yielding(of, 0, region);
        let Some(ring) = self.schedule.ring_ids().find(|&ring| self.schedule[ring].owner == of) else {
            return [carry, Op::For { of, entry: Vec::new(), body: work }];
        };
        // TMA goes first: it takes the longest, and one instruction starts it.
        let mut buffers: Vec<BufferId> = self.schedule.buffers_of(ring).collect();
        buffers.sort_by_key(|&buffer| self.schedule[buffer].source.is_none_or(|source| source.engine != Engine::Tma));

        let mut body = vec![Op::Acquire(ring, None)];
        body.extend(buffers.into_iter().map(Op::Copy));
        body.extend([Op::Commit(ring), Op::Wait(ring), Op::Open(ring)]);
        body.extend(work);
        body.push(Op::Release(ring));
        [carry, Op::Using(ring, vec![Op::For { of, entry: Vec::new(), body }])]
    }

    fn dot(&mut self, value: Value, dot: &ir::Dot) -> DotId {
        let plan = &self.plan.dots[&value];
        let is_direct = plan.kind.is_asynchronous();
        let direct = self.schedule.buffer_of(self.kernel.untransposed(dot.a).0).filter(|_| is_direct);
        let run = if let Scaling::PerRun(run) = plan.scaling { Some(run) } else { None };
        let scales = [dot.a_scales, dot.a_zeros, dot.b_scales].into_iter().flatten();
        let (of_runs, of_steps): (Vec<Value>, Vec<Value>) = scales.partition(|_| run.is_some());
        let computed = [dot.a, dot.b].into_iter().filter(|operand| self.plan.homes.contains_key(operand));
        let fetched = [dot.b].into_iter().chain((!is_direct).then_some(dot.a)).chain(of_steps);

        let is_sibling =
            |own: &Value| self.plan.dots.contains_key(own) && self.kernel[*own].region == self.kernel[value].region;
        let follows = plan.is_sequel || self.kernel.reach([dot.a, dot.b], ir::Op::is_pure).iter().any(is_sibling);
        // Steps whose right side is in registers anyway need not wait for each other.
        let is_in_registers = self.plan.homes.contains_key(&dot.b) || self.reads([dot.b]).is_empty();
        let in_flight = self.plan.registers.steps_in_flight(plan);
        let in_flight =
            if is_direct && is_in_registers { in_flight.max(plan.depth() / plan.step() + 1) } else { in_flight };

        let label = format!("accumulator {}", self.kernel[value].ty);
        let (mut run, mut operands, mut scales) = (run, self.reads(fetched), self.reads(of_runs));
        let (accumulator, tensor) = match self.plan.tensor.as_ref().filter(|tensor| tensor.dots.contains_key(&value)) {
            Some(tensor) => {
                // Scales have a path of their own, and sums that are not held leave in each trip at the latest.
                (operands, scales) =
                    (self.reads([dot.b]), self.reads([dot.a_scales, dot.a_zeros, dot.b_scales].into_iter().flatten()));
                let (accumulator, tensor) = self.schedule.add_tensor_dot(tensor, value, run.is_some());
                run = run.or((!tensor.held).then_some(plan.depth()));
                (accumulator, Some(tensor))
            }
            None => (self.schedule.add_buffer(Buffer::registers(plan.sum_words(), label)), None),
        };
        let dot = Dot {
            value,
            kind: plan.kind,
            step: plan.step(),
            depth: plan.depth(),
            run,
            parts: plan.parts,
            in_flight,
            follows,
            zero_points: dot.sums_weights(),
            direct,
            inputs: self.reads(computed.chain([dot.acc]).chain(self.plan.settled.get(&value).copied())),
            operands,
            scales,
            accumulator,
            tensor,
        };
        self.schedule.dots.push(dot);
        DotId(self.schedule.dots.len() as u32 - 1)
    }
}
