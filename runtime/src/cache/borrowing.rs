//! How a bundle serves a GPU of another architecture than it was exported for.
//!
//! Where nothing may be compiled and no bundle has the GPU's own architecture, the GPU takes another's place: layers are
//! planned, and kernels are found, as they were there.

use std::borrow::Cow;
use std::collections::BTreeMap;

use super::{Cache, Compiled, key};
use crate::device::ptx_header;
use crate::{DeviceInfo, Version};

/// The members of this family have the same instructions, so code for either is also code for the family.
const UNIFORM_FAMILY: ([&str; 3], &str, Version) = (["sm_120a", "sm_121", "sm_121a"], "sm_120f", Version::new(8, 8));

/// `ptx`, relabelled if that lets `gpu` load it.
pub(super) fn labelled_for<'a>(gpu: &DeviceInfo, ptx: &'a str) -> Cow<'a, str> {
    let (members, family, since) = UNIFORM_FAMILY;
    match ptx_header::target(ptx).zip(ptx_header::version(ptx)) {
        Some((target, version)) if members.contains(&target) && !runs_on(target, gpu.sm()) => {
            let ptx = ptx.replacen(&format!(".target {target}"), &format!(".target {family}"), 1);
            ptx.replacen(&format!(".version {version}"), &format!(".version {}", version.max(since)), 1).into()
        }
        _ => ptx.into(),
    }
}

/// Whether a GPU of capability `sm` loads PTX for `target`.
fn runs_on(target: &str, sm: u32) -> bool {
    let number = target.trim_start_matches("sm_").trim_end_matches(['a', 'f']);
    number.parse().is_ok_and(|oldest: u32| match target.as_bytes() {
        [.., b'a'] => sm == oldest,
        [.., b'f'] => sm >= oldest && sm / 10 == oldest / 10,
        _ => sm >= oldest,
    })
}

impl Compiled {
    /// Whether `gpu` has the instructions and the shared memory for it.
    pub(super) fn runs_on(&self, gpu: &DeviceInfo) -> bool {
        let ptx = labelled_for(gpu, &self.ptx.text);
        ptx_header::target(&ptx).is_some_and(|target| runs_on(target, gpu.sm()))
            && self.launch.shared_bytes <= gpu.shared_bytes_per_block
    }
}

impl Cache {
    /// The newest architecture all of whose bundled kernels run on `gpu`, and else the newest with some that do.
    fn lender(&self, gpu: &DeviceInfo) -> Option<u32> {
        let (bundled, mut verdicts) = (self.0.bundled.lock(), BTreeMap::<u32, Vec<bool>>::new());
        for (key, variants) in &bundled.variants {
            let running = variants.iter().map(|variant| variant.compiled.runs_on(gpu));
            verdicts.entry(key::architecture(key)?).or_default().extend(running);
        }
        let usable = verdicts.iter().filter(|(_, runs)| runs.contains(&true) && !verdicts.contains_key(&gpu.sm()));
        usable.max_by_key(|&(sm, runs)| (!runs.contains(&false), sm)).map(|(&sm, _)| sm)
    }
}

impl DeviceInfo {
    /// The architecture whose kernels this GPU runs, as PTX writes it.
    pub(crate) fn code_sm(&self) -> u32 {
        let cache = self.cache.get();
        if cache.may_compile() {
            return self.sm();
        }
        let mut lenders = cache.0.lenders.lock();
        lenders
            .entry([self.sm(), self.shared_bytes_per_block])
            .or_insert_with(|| cache.lender(self))
            .unwrap_or(self.sm())
    }
}
