//! Parsed and decoded PTX, ready to launch on any [`Machine`](crate::Machine) whose GPU runs its target.

use std::sync::Arc;

use crate::decode::decode;
use crate::program::{Param, Program};
use crate::ptx::{self, Target};
use crate::{Error, Gpu, Result};

/// A PTX module.
#[derive(Clone, Debug)]
pub struct Module {
    version: (u32, u32),
    target: Target,
    entries: Vec<Entry>,
}

/// A kernel of a [`Module`]. Cloning it is cheap.
#[derive(Clone)]
pub struct Entry(Arc<Kernel>);

struct Kernel {
    name: String,
    target: Target,
    params: Vec<Param>,
    program: Program,
}

impl Module {
    /// Parses and decodes every kernel. An instruction that is unknown, or that the module's target or version lacks,
    /// is an [`Error::Parse`] even if it would never run.
    pub fn parse(ptx: &str) -> Result<Module> {
        let source = ptx::parse(ptx)?;
        let mut entries = Vec::<Entry>::new();
        for kernel in &source.kernels {
            if entries.iter().any(|entry| entry.name() == kernel.name) {
                return Err(Error::Parse { line: kernel.line, message: format!("`{}` is defined twice", kernel.name) });
            }
            let (program, params) = decode(&source, kernel)?;
            entries.push(Entry(Arc::new(Kernel { name: kernel.name.into(), target: source.target, params, program })));
        }
        Ok(Module { version: source.version, target: source.target, entries })
    }

    /// The major and minor `.version`.
    pub fn version(&self) -> (u32, u32) {
        self.version
    }

    /// The `.target`, such as `sm_90a`.
    pub fn target(&self) -> &str {
        self.target.name
    }

    /// The kernels, in the order of the text.
    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    /// The kernel of this name.
    pub fn entry(&self, name: &str) -> Result<Entry> {
        self.entries.iter().find(|entry| entry.name() == name).cloned().ok_or_else(|| Error::NoSuchEntry {
            name: name.into(),
            available: self.entries.iter().map(|entry| entry.name().into()).collect(),
        })
    }

    /// Checks that `gpu` runs the module's target. Every launch checks this too.
    pub fn check(&self, gpu: Gpu) -> Result<()> {
        check_target(self.target, gpu)
    }
}

fn check_target(target: Target, gpu: Gpu) -> Result<()> {
    if target.runs_on(gpu.sm()) {
        Ok(())
    } else {
        Err(Error::WrongTarget { target: target.name.into(), gpu: gpu.name })
    }
}

impl Entry {
    /// The kernel's name.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The parameters, in order.
    pub fn params(&self) -> &[Param] {
        &self.0.params
    }

    /// The size of all parameters, with the padding between them.
    pub fn param_bytes(&self) -> usize {
        self.0.params.last().map_or(0, |last| last.offset + last.size)
    }

    /// The size of the shared variables that have one.
    pub fn static_shared_bytes(&self) -> u32 {
        self.0.program.static_shared_bytes
    }

    /// The most threads in a block that `.reqntid` and `.maxntid` allow.
    pub fn max_threads(&self) -> u32 {
        self.0.program.bounds.threads().unwrap_or(u32::MAX).min(Gpu::MAX_THREADS_PER_BLOCK)
    }

    pub(crate) fn program(&self) -> &Program {
        &self.0.program
    }

    pub(crate) fn check(&self, gpu: Gpu) -> Result<()> {
        check_target(self.0.target, gpu)
    }
}

impl std::fmt::Debug for Entry {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Entry").field("name", &self.0.name).field("params", &self.0.params).finish_non_exhaustive()
    }
}
