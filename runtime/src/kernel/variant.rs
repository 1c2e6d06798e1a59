//! One compiled variant on a device, and its launch.

use std::fmt;
use std::sync::{Arc, Weak};

use bittile_compiler::launch::{self, Formula, Parameter};
use bittile_compiler::{Summary, Tiling};
use smallvec::SmallVec;

use super::{Argument, Family, Value, call};
use crate::cache::Compiled;
use crate::device::Queue;
use crate::{Buffer, Device, Error, Function, Launch, Result, Stream, TensorMap, TensorMapSpec};

/// A kernel with one tiling, loaded on a device. Clones share it.
#[derive(Clone)]
pub struct Variant(Arc<Loaded>);

struct Loaded {
    family: Family,
    tiling: Tiling,
    compiled: Arc<Compiled>,
    /// That of `compiled`, with the warnings of this source.
    summary: Summary,
    function: Function,
    /// What the tensor map of an empty matrix points at: a map cannot be empty, and reads outside give zero too.
    zeros: Option<Buffer>,
}

/// Finds a variant for as long as someone else keeps it loaded.
pub(crate) struct WeakVariant(Weak<Loaded>);

impl WeakVariant {
    pub fn upgrade(&self) -> Option<Variant> {
        self.0.upgrade().map(Variant)
    }
}

impl Variant {
    pub(crate) fn new(
        family: Family,
        tiling: Tiling,
        compiled: Arc<Compiled>,
        warnings: Vec<String>,
        function: Function,
    ) -> Result<Self> {
        let mut summary = compiled.summary.clone();
        summary.warnings = warnings;
        let has_maps = compiled.launch.parameters.iter().any(|parameter| matches!(parameter, Parameter::TensorMap(_)));
        let zeros = has_maps.then(|| Buffer::zeros(function.device(), 16)).transpose()?;
        Ok(Self(Arc::new(Loaded { family, tiling, compiled, summary, function, zeros })))
    }

    pub(crate) fn runs(&self, code: &Arc<Compiled>) -> bool {
        Arc::ptr_eq(&self.0.compiled, code)
    }

    pub(crate) fn downgrade(&self) -> WeakVariant {
        WeakVariant(Arc::downgrade(&self.0))
    }

    /// The kernel and the specs that this is a variant of.
    pub fn family(&self) -> &Family {
        &self.0.family
    }

    /// The device that it is loaded on.
    pub fn device(&self) -> &Device {
        self.0.function.device()
    }

    /// The tiling that it was compiled with.
    pub fn tiling(&self) -> Tiling {
        self.0.tiling
    }

    /// The instructions that it uses, estimates of its cost, and its warnings.
    pub fn summary(&self) -> &Summary {
        &self.0.summary
    }

    /// Its entry, grid, threads, shared memory and parameters.
    #[deprecated = "the launch's type serves bittile's own crates; `summary` and `tiling` describe a variant"]
    pub fn description(&self) -> &launch::Launch {
        self.launch_plan()
    }

    /// The same, for bittile's own crates.
    #[doc(hidden)]
    pub fn launch_plan(&self) -> &launch::Launch {
        &self.0.compiled.launch
    }

    /// Its PTX.
    pub fn ptx(&self) -> &str {
        &self.0.compiled.ptx.text
    }

    /// Checks the arguments and queues the kernel. On a GPU it does not allocate, compile or wait, except that the
    /// first use of `Counters` on a stream, or in a graph of yours, makes [`Stream::counters`].
    ///
    /// `arguments` are in the order of the parameters, without counters, the tiling and trace-time values.
    pub fn launch(&self, stream: &Stream, arguments: &[Argument]) -> Result<()> {
        let (Loaded { family, function, .. }, description) = (&*self.0, self.launch_plan());
        stream.device().expect_same(self.device(), "kernel")?;
        let queue = stream.queue()?;
        let words = call::words(family.name(), family.slots(), &queue, arguments)?;
        if words.len() != description.words as usize {
            return Err(self.refuse(format!("its code takes {} words, not {}", description.words, words.len())));
        }
        let mut grid = [0; 3];
        for (blocks, formula) in grid.iter_mut().zip(&description.grid) {
            *blocks = self.evaluate(formula, &words, "its grid")? as u32;
        }
        if grid.contains(&0) {
            return Ok(());
        }
        let grid = description.cluster.map_or(Ok(grid), |cluster| self.in_clusters(grid, cluster))?;
        let mut params = function.params();
        for parameter in &description.parameters {
            match parameter {
                Parameter::Address(word) => params.push(self.word(&words, *word)?)?,
                Parameter::Scalar(word) => params.push(self.word(&words, *word)? as u32)?,
                Parameter::TensorMap(map) => params.push(&self.tensor_map(&queue, map, &words)?)?,
            };
        }
        let shape = Launch::new(grid, [description.threads, 1, 1]).shared_bytes(description.shared_bytes);
        // An early start fetches weights before it waits for the kernel ahead, which must then not be writing them.
        let may_be_written = |argument: &Argument| matches!(argument.0, Value::Weights(w) if w.may_be_written());
        let starts_early = description.dependent_launch && !arguments.iter().any(may_be_written);
        // SAFETY: every access in the language is masked to its view, and each view was checked above against a
        // buffer. Freeing an owned buffer waits for the device, a graph holds those that it uses, and whoever adopts
        // memory vouches for its life.
        unsafe { queue.launch(function, &shape.dependent(starts_early), params.as_bytes()) }
    }

    /// The hardware's grid, in which each cluster's blocks lie side by side along x.
    fn in_clusters(&self, grid: [u32; 3], cluster: [u32; 3]) -> Result<[u32; 3]> {
        if grid.into_iter().zip(cluster).any(|(blocks, side)| !blocks.is_multiple_of(side)) {
            return Err(self.refuse(format!(
                "its grid of {grid:?} blocks is no whole number of clusters of {cluster:?}; round each side up"
            )));
        }
        let [x, y, z] = [0, 1, 2].map(|axis| grid[axis] / cluster[axis]);
        Ok([cluster.into_iter().fold(x, u32::saturating_mul), y, z])
    }

    fn tensor_map(&self, queue: &Queue, map: &launch::TensorMap, words: &[u64]) -> Result<TensorMap> {
        let [mut dims, mut strides] = [(); 2].map(|()| SmallVec::<[u64; 5]>::new());
        for (values, formulas) in [(&mut dims, &map.dims), (&mut strides, &map.strides)] {
            for formula in formulas {
                values.push(self.evaluate(formula, words, "a tensor map")?);
            }
        }
        let mut address = self.word(words, map.address)?;
        if let Some(zeros) = self.0.zeros.as_ref().filter(|_| dims.contains(&0)) {
            queue.keep_alive(zeros);
            address = zeros.address();
            dims.fill(1);
            strides.fill(16);
        }
        // The driver numbers u8, u16 and u32 from 0, and swizzles of 32, 64 and 128 bytes from 1.
        let mut spec = TensorMapSpec::new(map.element_bytes.trailing_zeros(), address, &dims, &strides, &map.tile)?;
        spec.swizzle = (map.swizzle_bytes / 16).checked_ilog2().unwrap_or(0);
        TensorMap::encode(self.device(), &spec)
    }

    #[inline]
    fn word(&self, words: &[u64], index: u32) -> Result<u64> {
        words.get(index as usize).copied().ok_or_else(|| self.refuse(format!("a call has no word {index}")))
    }

    /// The device computes the same formulas in `i32`, so a value outside it would mean something else there.
    #[inline]
    fn evaluate(&self, formula: &Formula, words: &[u64], what: &str) -> Result<u64> {
        match formula.evaluate(words) {
            Some(value @ 0..=0x7FFF_FFFF) => Ok(value as u64),
            Some(value) => Err(self.refuse(format!("{what} has a side of {value}, outside 0 to {}", i32::MAX))),
            None => Err(self.refuse(format!("{what} divides by zero or overflows for these arguments"))),
        }
    }

    #[cold]
    fn refuse(&self, reason: String) -> Error {
        Error::BadLaunch { kernel: self.family().name().to_owned(), reason }
    }
}

impl fmt::Debug for Variant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Variant({}, {}, on {})", self.family().name(), self.tiling(), self.device())
    }
}
