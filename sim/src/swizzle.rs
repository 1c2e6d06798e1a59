//! The permutations of shared memory that TMA and the tensor cores apply to addresses.

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Swizzle {
    /// The bytes within which units change places.
    pub width: u32,
    /// The bytes that stay together.
    pub unit: u32,
}

impl Swizzle {
    pub const NONE: Swizzle = Swizzle::of_width(16);
    /// 128 bytes in units of 32.
    pub const WIDE_UNITS: Swizzle = Swizzle { width: 128, unit: 32 };

    pub const fn of_width(width: u32) -> Swizzle {
        Swizzle { width, unit: 16 }
    }

    /// The bytes after which the pattern repeats.
    pub fn period(self) -> u32 {
        128 * self.width / self.unit
    }

    #[inline]
    pub fn apply(self, address: u32) -> u32 {
        address ^ ((address >> 7) * self.unit) & (self.width - 1)
    }
}
