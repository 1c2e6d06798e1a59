//! The GPUs that can be simulated, and the limits that a launch on each must keep.

use std::ops::RangeInclusive;
use std::sync::LazyLock;

use crate::ptx::{REGISTERS_PER_SM, Target};

const KIB: u32 = 1024;
const GIB: u64 = 1 << 30;

/// A simulated GPU model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Gpu {
    /// The short name that [`Gpu::named`] takes, such as `a100`.
    pub id: &'static str,
    /// The product name.
    pub name: &'static str,
    /// Major and minor compute capability.
    pub compute_capability: (u32, u32),
    /// Streaming multiprocessors.
    pub sm_count: u32,
    /// Bytes of shared memory on one SM.
    pub shared_bytes_per_sm: u32,
    /// Most bytes of shared memory, static and dynamic together, that one block can opt in to.
    pub shared_bytes_per_block: u32,
    /// Most threads resident on one SM.
    pub threads_per_sm: u32,
    /// Most blocks resident on one SM.
    pub blocks_per_sm: u32,
    /// Bytes of device memory.
    pub memory_bytes: u64,
}

const fn gpu(id: &'static str, name: &'static str, sm: u32, sm_count: u32, memory_gib: u64) -> Gpu {
    let (per_sm, per_block, threads_per_sm, blocks_per_sm) = match sm {
        ..80 => (64, 64, 1024, 16),
        80..86 => (164, 163, 2048, 32),
        86 | 88 => (100, 99, 1536, 16),
        87 => (164, 163, 1536, 16),
        90..110 => (228, 227, 2048, 32),
        110..120 => (228, 227, 1536, 24),
        _ => (100, 99, 1536, 24),
    };
    Gpu {
        id,
        name,
        compute_capability: (sm / 10, sm % 10),
        sm_count,
        shared_bytes_per_sm: per_sm * KIB,
        shared_bytes_per_block: per_block * KIB,
        threads_per_sm,
        blocks_per_sm,
        memory_bytes: memory_gib * GIB,
    }
}

/// The capabilities that go by `sm_NN`.
const CAPABILITIES: RangeInclusive<u32> = 75..=121;

/// The GPU of a capability that is given by its number. It has the size of a well-known one.
fn numbered(sm: u32) -> Gpu {
    static NAMES: LazyLock<Vec<String>> = LazyLock::new(|| CAPABILITIES.map(|sm| format!("sm_{sm}")).collect());
    let (sm_count, memory_gib) = match sm {
        ..80 => (40, 16),
        80..86 => (108, 80),
        87 => (16, 64),
        86 | 88 => (72, 24),
        89 => (142, 48),
        90..100 => (132, 80),
        100..110 => (148, 180),
        110..120 => (20, 128),
        120 => (188, 96),
        _ => (48, 128),
    };
    let name = &NAMES[(sm - CAPABILITIES.start()) as usize];
    gpu(name, name, sm, sm_count, memory_gib)
}

impl Gpu {
    /// Every model that has a name.
    pub const ALL: &'static [Gpu] = &[
        gpu("t4", "Tesla T4", 75, 40, 16),
        gpu("a100", "NVIDIA A100", 80, 108, 80),
        gpu("rtx4090", "NVIDIA GeForce RTX 4090", 89, 128, 24),
        gpu("h100", "NVIDIA H100", 90, 132, 80),
        gpu("h200", "NVIDIA H200", 90, 132, 140),
        gpu("b200", "NVIDIA B200", 100, 148, 180),
        gpu("rtx5090", "NVIDIA GeForce RTX 5090", 120, 170, 32),
        gpu("a10", "NVIDIA A10", 86, 72, 24),
        gpu("rtx3090", "NVIDIA GeForce RTX 3090", 86, 82, 24),
        gpu("l4", "NVIDIA L4", 89, 58, 24),
        gpu("l40s", "NVIDIA L40S", 89, 142, 48),
        gpu("h20", "NVIDIA H20", 90, 78, 96),
        gpu("gh200", "NVIDIA GH200", 90, 132, 96),
        gpu("gb200", "NVIDIA GB200", 100, 152, 186),
        gpu("b300", "NVIDIA B300", 103, 148, 268),
        gpu("rtxpro6000", "NVIDIA RTX PRO 6000 Blackwell", 120, 188, 96),
        gpu("gb10", "NVIDIA GB10", 121, 48, 128),
    ];
    /// Most threads in a block, on every model.
    pub const MAX_THREADS_PER_BLOCK: u32 = 1024;
    /// Largest block in each dimension, on every model.
    pub const MAX_BLOCK: [u32; 3] = [1024, 1024, 64];
    /// Largest grid in each dimension, on every model.
    pub const MAX_GRID: [u32; 3] = [i32::MAX as u32, 65535, 65535];
    /// Most blocks in a cluster, from compute capability 9.0 on.
    pub const MAX_BLOCKS_PER_CLUSTER: u32 = 8;
    /// 32-bit registers on one SM, on every model.
    pub const REGISTERS_PER_SM: u32 = REGISTERS_PER_SM;

    /// The model with this [`id`](Gpu::id), or that of `sm_75` to `sm_121`, in any letter case.
    pub fn named(id: &str) -> Option<Gpu> {
        Self::ALL.iter().copied().chain(CAPABILITIES.map(numbered)).find(|gpu| gpu.id.eq_ignore_ascii_case(id))
    }

    /// The oldest model that runs PTX for `target`, such as `sm_90a`.
    pub fn for_target(target: &str) -> Option<Gpu> {
        let target = Target::parse(target)?;
        let all = Self::ALL.iter().copied().chain(CAPABILITIES.map(numbered));
        all.filter(|gpu| target.runs_on(gpu.sm())).min_by_key(Gpu::sm)
    }

    pub(crate) fn sm(&self) -> u32 {
        self.compute_capability.0 * 10 + self.compute_capability.1
    }
}
