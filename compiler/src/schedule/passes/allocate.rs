//! Gives buffers and rings their places, by how long they live.
//!
//! Shared memory is a stack. From the bottom: all mbarriers, what lives as long as the kernel, and the rings whose
//! loops are running. The lowering puts its scratch space on top. Tensor memory is a second such stack.

use crate::error::Diagnostic;
use crate::layout::{Extent, SharedLayout, TENSOR_COLUMNS, TENSOR_GRANULE};
use crate::plan::memory::{mbarrier_bytes, pack_slot};
use crate::schedule::{Body, BufferId, Op, Refusal, RingId, RingMemory, Schedule, Signal, Space};

#[derive(Clone, Copy)]
struct Stack {
    top: u32,
    granule: u32,
    limit: u32,
    unit: &'static str,
}

impl Stack {
    /// The start of `size` more, or the cause of a refusal.
    fn push(&mut self, size: u32) -> Result<u32, String> {
        let end = self.top.saturating_add(size);
        if end > self.limit {
            return Err(format!("needs {end} {}, and a block has {}", self.unit, self.limit));
        }
        Ok(std::mem::replace(&mut self.top, end.next_multiple_of(self.granule)))
    }
}

#[derive(Clone, Copy)]
struct Stacks {
    shared: Stack,
    tensor: Stack,
}

impl Stacks {
    fn of(&mut self, space: Space) -> Option<&mut Stack> {
        match space {
            Space::Registers => None,
            Space::Shared | Space::Cluster => Some(&mut self.shared),
            Space::Tensor => Some(&mut self.tensor),
        }
    }
}

pub(super) fn run(schedule: &mut Schedule) -> Result<(), Refusal> {
    let mut lasting = Vec::new();
    let mut mbarriers_end = 0;
    for ring in schedule.ring_ids().filter(|&ring| schedule.signal(ring) == Signal::Mbarriers) {
        lasting.push((ring, mbarriers_end));
        mbarriers_end += mbarrier_bytes(schedule[ring].slots);
    }
    for sum in &mut schedule.sums {
        sum.mbarriers = Some(mbarriers_end);
        mbarriers_end += mbarrier_bytes(1);
    }
    let address_bytes = 4 * u32::from(schedule.issuer().is_some());
    let lasting_end = schedule.ones(mbarriers_end).map_or(mbarriers_end + address_bytes, |ones| ones.end);
    let mut stacks = Stacks {
        shared: Stack {
            top: lasting_end.next_multiple_of(SharedLayout::ALIGN),
            granule: SharedLayout::ALIGN,
            limit: schedule.shared_limit,
            unit: "bytes of shared memory",
        },
        tensor: Stack { top: 0, granule: TENSOR_GRANULE, limit: TENSOR_COLUMNS, unit: "columns of tensor memory" },
    };
    for (ring, mbarriers) in lasting {
        place_ring(schedule, ring, Some(mbarriers), &mut stacks)?;
    }
    for buffer in schedule.buffers.iter_mut().filter(|buffer| buffer.ring.is_none()) {
        if let Some(stack) = stacks.of(buffer.space) {
            let refusal = |cause| Refusal { value: None, diagnostic: Diagnostic::new(format!("this kernel {cause}")) };
            buffer.offset = Some(stack.push(buffer.extent.size).map_err(refusal)?);
        }
    }
    let body = std::mem::take(&mut schedule.body);
    let placed = place_while_running(schedule, &body, stacks);
    schedule.body = body;
    placed
}

fn place_while_running(schedule: &mut Schedule, body: &Body, stacks: Stacks) -> Result<(), Refusal> {
    for op in body {
        let mut inside = stacks;
        if let Op::Using(ring, _) = *op
            && schedule[ring].memory.is_none()
        {
            place_ring(schedule, ring, None, &mut inside)?;
        }
        op.bodies().into_iter().try_for_each(|body| place_while_running(schedule, body, inside))?;
    }
    Ok(())
}

fn place_ring(
    schedule: &mut Schedule,
    ring: RingId,
    mbarriers: Option<u32>,
    stacks: &mut Stacks,
) -> Result<(), Refusal> {
    let buffers: Vec<BufferId> = schedule.buffers_of(ring).collect();
    if buffers.is_empty() {
        schedule[ring].memory = Some(RingMemory { start: 0, stride: 0, mbarriers });
        return Ok(());
    }
    let extents: Vec<Extent> = buffers.iter().map(|&buffer| schedule[buffer].extent).collect();
    let (offsets, stride) = pack_slot(&extents);
    buffers.iter().zip(offsets).for_each(|(&buffer, offset)| schedule[buffer].offset = Some(offset));

    let stack = stacks.of(schedule[buffers[0]].space).expect("a verified ring lies in memory");
    let ring = &mut schedule[ring];
    let help = match stack.limit.saturating_sub(stack.top) / stride {
        ..2 => "use a smaller tile".into(),
        fit => format!("use at most {fit} stages, or a smaller tile"),
    };
    let start = stack.push(ring.slots * stride).map_err(|cause| Refusal {
        value: Some(ring.owner),
        diagnostic: Diagnostic::new(format!("this loop, with {} stages, {cause}", ring.slots)).help(help),
    })?;
    ring.memory = Some(RingMemory { start, stride, mbarriers });
    Ok(())
}
