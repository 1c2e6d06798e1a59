//! How a kernel is launched, and the limits that the GPU and the kernel's own directives put on that.

use crate::program::TENSOR_COLUMNS;
use crate::{Entry, Error, Gpu, Result};

macro_rules! require {
            ($holds:expr, $($message:tt)*) => {
                if !$holds {
                    return Err(Error::InvalidLaunch(format!($($message)*)));
                }
            };
        }

/// A cluster lies within one group of SMs. Groups differ in size from chip to chip; this is the usual one.
const SMS_PER_GROUP: u32 = 16;

/// How a launch lies on the GPU.
#[derive(Clone, Copy)]
pub(crate) struct Placement {
    /// The blocks of a cluster, if the launch or the kernel asks for clusters.
    pub cluster: Option<[u32; 3]>,
    pub resident_clusters: u32,
    pub blocks_per_sm: u32,
}

/// The shape and options of one launch.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Launch {
    /// Blocks in x, y and z.
    pub grid: [u32; 3],
    /// Threads of a block in x, y and z.
    pub block: [u32; 3],
    /// Blocks of a cluster in x, y and z. By default, those of the kernel's `.reqnctapercluster`, or one.
    pub cluster: Option<[u32; 3]>,
    /// The size of the `.extern .shared` array. Default 0.
    pub dynamic_shared_bytes: u32,
    /// Whether to look for hazards. Default true.
    pub hazards: bool,
    /// Whether to fill in [`Report::profile`](crate::Report::profile). Default false.
    pub profile: bool,
    /// Whether this is a programmatic dependent launch, which may start before earlier kernels end. Default false.
    pub dependent: bool,
    /// Whether this is a cooperative launch, all of whose blocks must be resident at once. Default false.
    pub cooperative: bool,
    /// Keeps at most this many blocks resident, as when other work holds SMs. By default, all that the GPU holds.
    pub max_resident_blocks: Option<u32>,
    /// 0, the default, starts blocks and warps in rising order. Any other value shuffles both.
    pub seed: u64,
    /// Most warp instructions that one block may run, so that an endless loop ends. Default 2^26.
    pub instruction_limit: u64,
}

impl Launch {
    /// A launch with the default options.
    pub fn new(grid: [u32; 3], block: [u32; 3]) -> Launch {
        Launch {
            grid,
            block,
            cluster: None,
            dynamic_shared_bytes: 0,
            hazards: true,
            profile: false,
            dependent: false,
            cooperative: false,
            max_resident_blocks: None,
            seed: 0,
            instruction_limit: 1 << 26,
        }
    }

    /// The blocks of a cluster in this launch of `entry`, if it has clusters. Refuses a shape that the kernel, the GPU
    /// or the grid does not allow. Every launch checks this too.
    pub fn cluster_shape(&self, gpu: Gpu, entry: &Entry) -> Result<Option<[u32; 3]>> {
        let (grid, bounds) = (self.grid, entry.program().bounds);
        let Some(cluster) = self.cluster.or(bounds.required_cluster) else {
            require!(!bounds.explicit_cluster, "the kernel has .explicitcluster, but no cluster shape is given");
            return Ok(None);
        };
        let required = bounds.required_cluster.unwrap_or(cluster);
        require!(cluster == required, "the cluster is {cluster:?}, but the kernel requires {required:?}");
        let blocks = cluster.into_iter().fold(1, u32::saturating_mul);
        let most = if gpu.sm() < 90 { 1 } else { Gpu::MAX_BLOCKS_PER_CLUSTER };
        let most = most.min(bounds.max_cluster_blocks.unwrap_or(most));
        require!((1..=most).contains(&blocks), "a cluster of {cluster:?} has {blocks} blocks, not 1 to {most}");
        let divides = (0..3).all(|axis| grid[axis].is_multiple_of(cluster[axis]));
        require!(divides, "the grid {grid:?} is not made of whole clusters of {cluster:?}");
        Ok(Some(cluster))
    }

    /// Refuses what the driver would.
    pub(crate) fn place(&self, gpu: Gpu, entry: &Entry, param_bytes: usize) -> Result<Placement> {
        entry.check(gpu)?;
        let (grid, block, bounds) = (self.grid, self.block, entry.program().bounds);
        let within = |sizes: [u32; 3], limits: [u32; 3]| (0..3).all(|i| (1..=limits[i]).contains(&sizes[i]));
        require!(within(grid, Gpu::MAX_GRID), "the grid {grid:?} is not from [1, 1, 1] to {:?}", Gpu::MAX_GRID);
        require!(within(block, Gpu::MAX_BLOCK), "the block {block:?} is not from [1, 1, 1] to {:?}", Gpu::MAX_BLOCK);
        let (blocks, threads) = (grid.map(u64::from).iter().product::<u64>(), block.iter().product::<u32>());
        require!(blocks <= u32::MAX.into(), "the grid has {blocks} blocks; fewer than 2^32 can be simulated");
        require!(
            threads <= entry.max_threads(),
            "{threads} threads in a block, where the most is {}",
            entry.max_threads()
        );
        let required = bounds.required_block.unwrap_or(block);
        require!(block == required, "the block is {block:?}, but the kernel requires {required:?}");
        let wanted = entry.param_bytes();
        require!(param_bytes == wanted, "{param_bytes} bytes of parameters, but the kernel takes {wanted}");
        let shared = u64::from(entry.static_shared_bytes()) + u64::from(self.dynamic_shared_bytes);
        let limit = gpu.shared_bytes_per_block;
        require!(shared <= limit.into(), "{shared} bytes of shared memory, but {} has {limit} for a block", gpu.name);

        // `.maxnreg` is only an upper bound, unless `setmaxnreg` makes the assembler take all of it.
        let threads = threads.next_multiple_of(32);
        let registers = entry.program().launch_registers().unwrap_or(0) * threads;
        require!(registers <= Gpu::REGISTERS_PER_SM, "a block needs {registers} registers, more than an SM has");
        let reserved = gpu.shared_bytes_per_sm - limit;
        let per_sm = (gpu.blocks_per_sm.min(gpu.threads_per_sm / threads))
            .min(gpu.shared_bytes_per_sm / (shared as u32 + reserved).max(1))
            .min(Gpu::REGISTERS_PER_SM / registers.max(1))
            .min((TENSOR_COLUMNS as u32 / entry.program().tensor_columns.max(1)).max(1));
        let cluster = self.cluster_shape(gpu, entry)?;
        let size: u32 = cluster.iter().flatten().product();
        let pairs_fit = entry.program().paired != Some(true) || size.is_multiple_of(2);
        require!(pairs_fit, "the kernel has .cta_group::2, but a cluster of {size} is not made of pairs");
        let group = if size <= 2 { gpu.sm_count } else { SMS_PER_GROUP.min(gpu.sm_count) };
        let mut resident_clusters = gpu.sm_count / group * (group * per_sm / size);
        let resident = resident_clusters * size;
        require!(resident > 0, "a cluster of {size} such blocks does not fit on {}", gpu.name);
        if self.cooperative {
            require!(blocks <= resident.into(), "a cooperative grid of {blocks} blocks, where {resident} fit at once");
        } else if let Some(most) = self.max_resident_blocks {
            resident_clusters = (most / size).clamp(1, resident_clusters);
        }
        Ok(Placement { cluster, resident_clusters, blocks_per_sm: per_sm })
    }
}
