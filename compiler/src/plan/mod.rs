//! Every decision about a variant, made before any code is ordered. It needs no LLVM.
//!
//! | File | Decides |
//! |---|---|
//! | `loops`, `staging`, `spans` | Which loads pass through a ring in shared memory, and which share one copy |
//! | `choices` | The MMA instruction, the copy engine and the number of loader roles, each by itself |
//! | `copies` | Each of those loads' layout, engine and role |
//! | `sharing` | Which of them the blocks of a cluster load only once |
//! | `ways`, `links` | Which way round each dot goes, so that one's sums are the next one's operand as they lie |
//! | `dots`, `scales` | How a dot is spread over the warps, and where its scales are applied |
//! | `orders` | In which order its instructions take rows and columns, for operands of under 16 bits |
//! | `chains` | Which dots share one accumulator |
//! | `parts` | Whether one set of scratch sums serves several parts of a dot |
//! | `tensor`, `pairs` | What a dot on `tcgen05` keeps in tensor memory, and whether two blocks issue it together |
//! | `registers`, `tensor_roles`, `memory` | What that takes of a multiprocessor |
//! | `strips` | How a sum across a cluster cuts its tile |
//! | `layouts` | Which thread holds which element of each value |
//! | `stores` | Which stores TMA makes |
//!
//! `outline` puts the same rules to a GEMM that has not been traced, for the cost model.

mod chains;
mod choices;
mod copies;
mod dots;
mod layouts;
mod links;
mod loops;
pub(crate) mod memory;
mod orders;
mod outline;
mod pairs;
mod parts;
mod registers;
pub(crate) mod scales;
pub(crate) mod sharing;
pub(crate) mod spans;
mod staging;
mod stores;
mod strips;
pub(crate) mod tensor;
mod tensor_roles;
pub(crate) mod ways;

use rustc_hash::{FxHashMap, FxHashSet};

pub(crate) use self::copies::{StagedLoop, StagedTile};
pub(crate) use self::layouts::LONGEST_LINE;
pub(crate) use self::loops::{has_optional_copies, spans_of, unpipelined, without_room};
pub use self::outline::{Gemm, Outline, TensorOutline, WeightsForm};
pub(crate) use self::registers::{Registers, Role};
use crate::error::Result;
use crate::ir::{Kernel, Value};
use crate::layout::{Layout, MmaPlan};

/// What has been decided for one variant.
#[derive(Debug)]
pub(crate) struct Plan {
    pub loops: Vec<StagedLoop>,
    pub dots: FxHashMap<Value, MmaPlan>,
    /// The sum that is computed before a dot starts, so that the sums of earlier dots are done with.
    pub settled: FxHashMap<Value, Value>,
    pub tensor: Option<tensor::TensorPlan>,
    pub registers: Registers,
    /// The layout in which a value comes to exist. One that has none can be made in whichever is asked for.
    pub homes: FxHashMap<Value, Layout>,
    /// The layout in which a store, a reduction or a scan takes its operand.
    pub operands: FxHashMap<Value, Layout>,
    pub tma_stores: FxHashSet<Value>,
}

impl Plan {
    /// Fails if the GPU lacks a pinned instruction, or the registers for the accumulators.
    pub fn of(kernel: &Kernel) -> Result<Self> {
        strips::check(kernel)?;
        let (found, others) = loops::find_all(kernel);
        let choices = choices::make(kernel, &found)?;
        let mut loops = copies::plan(kernel, &found, &others, &choices)?;
        let (mut dots, settled) = dots::plan(kernel, &found)?;
        let tensor = tensor::plan(kernel, &mut loops, &dots, &choices)?;
        let registers = registers::plan(kernel, &loops, &mut dots, choices.loaders, tensor.as_ref())?;
        let (homes, operands, tma_stores) = Default::default();
        let mut plan = Self { loops, dots, settled, tensor, registers, homes, operands, tma_stores };
        layouts::assign(kernel, &mut plan)?;
        plan.tma_stores = stores::by_tma(kernel, &plan)?;
        Ok(plan)
    }

    /// Every load that passes through a ring.
    pub fn staged_tiles(&self) -> impl Iterator<Item = &StagedTile> {
        self.loops.iter().flat_map(|staged| &staged.tiles)
    }

    /// How `load` passes through a ring, if it does.
    pub fn staged(&self, load: Value) -> Option<&StagedTile> {
        self.staged_with_lead(load, 0)
    }

    /// The same for the copy of it that runs ahead of the others by that `lead`.
    pub fn staged_with_lead(&self, load: Value, lead: u32) -> Option<&StagedTile> {
        self.staged_tiles().find(|tile| (tile.load, tile.lead) == (load, lead))
    }
}
