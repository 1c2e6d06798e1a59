//! The stages from a kernel's body to its PTX.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::error::{Diagnostic, Result, Site};
use crate::ir::Kernel;
use crate::launch::Launch;
use crate::pins::MmaKind;
use crate::plan::{Plan, has_optional_copies, ways, without_room};
use crate::schedule::Schedule;
use crate::thread::Program;
use crate::{Summary, Target, Tiling, lower, passes};

/// Runs `body`, which declares the parameters, sets the grid and then does the kernel's work.
#[track_caller]
pub fn trace(name: &str, target: Target, tiling: Tiling, body: impl FnOnce()) -> Result<Traced> {
    tiling.check()?;
    if tiling.cluster_size() > 1 && !target.architecture().clusters {
        return Err(Diagnostic::new(format!("the tiling {tiling} asks for a cluster, which {target} lacks")));
    }
    let mut kernel = crate::lang::tracer::record(Kernel::new(name, target, tiling), body)?;
    if kernel.grid.is_empty() {
        return Err(Diagnostic::new(format!("kernel `{name}` has no grid")));
    }
    passes::induction::run(&mut kernel);
    kernel.verify()?;
    kernel.warnings.extend(crate::plan::unpipelined(&passes::as_copied(&kernel))?);
    Ok(Traced(kernel))
}

/// One variant of a kernel, in tile IR. Its text and [`BUILD`](crate::BUILD) decide its PTX, and so make a cache key.
#[derive(Clone, Debug)]
pub struct Traced(Kernel);

impl fmt::Display for Traced {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl Traced {
    /// Runs the passes and lowers to per-thread code. Fails if the GPU cannot hold the variant.
    pub fn schedule(&self) -> Result<Scheduled> {
        let mut scheduled = self.on_the_best_instruction()?;
        scheduled.summary.warnings = self.warnings_with(&scheduled.summary)?.iter().map(ToString::to_string).collect();
        Ok(scheduled)
    }

    /// Its [`warnings`](Self::warnings), and those that only scheduling it has shown. Fails where a loop refuses them.
    #[doc(hidden)]
    pub fn warnings_with(&self, summary: &Summary) -> Result<Vec<Diagnostic>> {
        let late = if summary.lacks_room { without_room(&self.0)? } else { Vec::new() };
        Ok([self.warnings(), &late].concat())
    }

    fn on_the_best_instruction(&self) -> Result<Scheduled> {
        let scheduled = Self::scheduled(self.0.clone());
        let Kernel { target, tiling, .. } = self.0;
        let may_choose = target.architecture().tensor_memory && tiling.pins.mma.is_none() && !tiling.batch_invariant;
        if !may_choose || !scheduled.as_ref().is_err_and(|error| !error.message.starts_with("internal compiler error"))
        {
            return scheduled;
        }
        // `tcgen05` takes more warps, registers and memory, and a product may be out of its reach.
        let mut kernel = self.0.clone();
        kernel.tiling.pins.mma = Some(MmaKind::Sync);
        Self::scheduled(kernel).or(scheduled)
    }

    /// The best way round for its dots, or slots for all its loads, may take more registers or memory than there are.
    fn scheduled(kernel: Kernel) -> Result<Scheduled> {
        let written = (ways::has_choices(&kernel) || has_optional_copies(&kernel)).then(|| kernel.clone());
        Self::lowered(kernel).or_else(|error| match written {
            Some(mut kernel) if !error.message.starts_with("internal compiler error") => {
                kernel.is_as_written = true;
                Self::lowered(kernel).map_err(|_| error)
            }
            _ => Err(error),
        })
    }

    fn lowered(mut kernel: Kernel) -> Result<Scheduled> {
        let traced = kernel.nodes.len();
        passes::run(&mut kernel)?;
        let plan = Plan::of(&kernel)?;
        let schedule = Schedule::of(&kernel, &plan)?;
        let (program, launch) = lower::lower(&kernel, &plan, &schedule)?;
        let summary = Summary { lacks_room: kernel.is_as_written, ..Summary::of(&program, &plan) };
        Ok(Scheduled { kernel, traced, schedule, program, launch, summary, registers: plan.registers.at_launch })
    }

    /// What compiles but is likely a mistake, or slow, each with its line.
    pub fn warnings(&self) -> &[Diagnostic] {
        &self.0.warnings
    }

    /// The source line of an operation that [`Ptx::operations`] names.
    pub fn location(&self, operation: u32) -> Option<Site> {
        self.0.nodes.get(operation as usize).map(|node| node.site)
    }
}

/// A variant that fits its GPU, as per-thread code. Its text is the tile IR after all passes.
#[derive(Debug)]
pub struct Scheduled {
    kernel: Kernel,
    /// How many of its nodes were there before the passes.
    #[cfg_attr(not(feature = "jit"), expect(dead_code))]
    traced: usize,
    schedule: Schedule,
    program: Program,
    registers: u32,
    launch: Launch,
    summary: Summary,
}

impl fmt::Display for Scheduled {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.kernel.fmt(f)
    }
}

impl Scheduled {
    /// How to launch it.
    pub fn launch(&self) -> &Launch {
        &self.launch
    }

    /// What it does.
    pub fn summary(&self) -> &Summary {
        &self.summary
    }

    /// The schedule IR after all passes. Its text is for reading, and may change in any release.
    pub fn schedule_ir(&self) -> String {
        self.schedule.to_string()
    }

    /// The per-thread code. Its text is for reading too.
    pub fn thread_code(&self) -> String {
        self.program.to_string()
    }

    /// The optimised LLVM IR.
    #[cfg(feature = "jit")]
    pub fn llvm_ir(&self) -> Result<String> {
        self.unit().llvm_ir()
    }

    /// The PTX, the same byte for byte on every run.
    #[cfg(feature = "jit")]
    pub fn ptx(&self) -> Result<Ptx> {
        let (mut ptx, nodes) = (self.unit().ptx()?, &self.kernel.nodes);
        // Only traced operations have a location, so one that a pass has added stands for the last of its line.
        for (_, operation) in ptx.operations.iter_mut().filter(|(_, own)| *own as usize >= self.traced) {
            let site = nodes.get(*operation as usize).map(|node| node.site);
            let traced = nodes[..self.traced].iter().rposition(|node| Some(node.site) == site);
            *operation = traced.map_or(*operation, |index| index as u32);
        }
        Ok(ptx)
    }

    #[cfg(feature = "jit")]
    fn unit(&self) -> crate::llvm::Unit<'_> {
        let Self { kernel, program, launch, registers, .. } = self;
        let blocks = kernel.tiling.blocks as u32;
        let evict_first =
            kernel.tiling.evict_first && kernel.target.architecture().best_copy > crate::pins::Engine::Plain;
        crate::llvm::Unit { program, launch, target: kernel.target, registers: *registers, blocks, evict_first }
    }
}

/// A compiled variant.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ptx {
    /// The module, which holds no path or source line but those of `print` and `assert`.
    pub text: String,
    /// Pairs of a line of `text`, counted from 1, and the operation that the code from there on belongs to.
    pub operations: Vec<(u32, u32)>,
}
