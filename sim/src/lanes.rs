//! One value for each lane of a warp, and lane masks.

/// A 32-bit value in each lane. A predicate is all ones or all zeros.
pub type Lanes = [u32; 32];

/// The mask of every lane.
pub const ALL: u32 = u32::MAX;

/// Some lanes of a warp, at an instruction.
#[derive(Clone, Copy, Default)]
pub struct At {
    pub warp: usize,
    pub pc: u32,
    pub lanes: u32,
}

impl At {
    pub fn only(self, lanes: u32) -> At {
        At { lanes, ..self }
    }

    pub fn lane(self, lane: usize) -> At {
        self.only(1 << lane)
    }

    /// The first of its threads.
    pub fn thread(self) -> u32 {
        (32 * self.warp + first(self.lanes)) as u32
    }
}

/// The lanes of a mask, in rising order.
#[inline]
pub fn each(mut mask: u32) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then(|| first(mask));
        mask &= mask.wrapping_sub(1);
        lane
    })
}

/// The lowest lane of a mask, or 0 for an empty one.
#[inline]
pub fn first(mask: u32) -> usize {
    mask.trailing_zeros() as usize % 32
}

/// The value of a predicate.
#[inline(always)]
pub fn truth(holds: bool) -> u32 {
    u32::from(holds).wrapping_neg()
}

/// Fills an array in a plain loop, which vectorises where `array::from_fn` may not be inlined.
#[inline(always)]
pub fn tabulate<T: Copy + Default, const N: usize>(value: impl Fn(usize) -> T) -> [T; N] {
    let mut values = [T::default(); N];
    for (i, slot) in values.iter_mut().enumerate() {
        *slot = value(i);
    }
    values
}

/// The mask of the lanes for which `holds` is true.
#[inline(always)]
pub fn select(holds: impl Fn(usize) -> bool) -> u32 {
    let mut mask = 0;
    for lane in 0..32 {
        mask |= truth(holds(lane)) & (1 << lane);
    }
    mask
}

/// Copies the lanes of `mask`.
#[inline]
pub fn blend(to: &mut Lanes, from: &Lanes, mask: u32) {
    if mask == ALL {
        *to = *from;
    } else {
        *to = tabulate(|lane| if mask & (1 << lane) != 0 { from[lane] } else { to[lane] });
    }
}

/// Splits `mask` into groups of lanes with equal keys.
pub fn groups<K: PartialEq>(mut mask: u32, key: impl Fn(usize) -> K) -> impl Iterator<Item = (K, u32)> {
    std::iter::from_fn(move || {
        let leader = (mask != 0).then(|| key(first(mask)))?;
        let group = select(|lane| key(lane) == leader) & mask;
        mask &= !group;
        Some((leader, group))
    })
}

/// Whether the host has AVX2 and fused multiply-add.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub fn has_avx2() -> bool {
    is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma")
}

/// Runs `work` compiled for the host's wide vectors. Mark the closure, and what it calls, `#[inline(always)]`.
#[inline(always)]
pub fn vectorized<R>(work: impl FnOnce() -> R) -> R {
    #[cfg(target_arch = "x86_64")]
    if has_avx2() {
        #[target_feature(enable = "avx2,fma")]
        fn with_avx2<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: the processor was just seen to have both features.
        return unsafe { with_avx2(work) };
    }
    work()
}
