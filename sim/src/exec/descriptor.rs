//! Where the 16-byte lines of a matrix lie in shared memory, as the descriptors of `wgmma` and `tcgen05` give it.

use crate::swizzle::Swizzle;

/// Offsets are in bytes.
pub struct Descriptor {
    start: u32,
    leading: u32,
    stride: u32,
    /// What the pattern's start is offset by.
    base: u32,
    pub swizzle: Swizzle,
    /// Whether `leading` is the address at which a row goes on after the end of the swizzle's width.
    pub leading_is_address: bool,
}

impl Descriptor {
    fn new(bits: u64, swizzle: Swizzle) -> Descriptor {
        let [start, leading, stride] = [0, 16, 32].map(|shift| ((bits >> shift) as u32 & 0x3fff) << 4);
        Descriptor { start, leading, stride, base: ((bits >> 49) as u32 & 7) << 7, swizzle, leading_is_address: false }
    }

    pub fn of_wgmma(bits: u64) -> Descriptor {
        Descriptor::new(bits, Swizzle::of_width([16, 128, 64, 32][(bits >> 62) as usize]))
    }

    pub fn of_tcgen05(bits: u64) -> Result<Descriptor, String> {
        const RESERVED: u64 = 3 << 14 | 3 << 30 | 0xff << 53;
        let swizzle = match bits >> 61 {
            1 => Swizzle::WIDE_UNITS,
            mode @ (0 | 2 | 4 | 6) => Swizzle::of_width([16, 128, 64, 32][mode as usize / 2]),
            mode => return Err(format!("there is no swizzle mode {mode}")),
        };
        if bits >> 46 & 7 != 1 {
            Err("bits 46 to 48 must hold 1".into())
        } else if bits & RESERVED != 0 {
            Err(format!("the reserved bits {:#x} are set", bits & RESERVED))
        } else {
            Ok(Descriptor { leading_is_address: bits >> 52 & 1 != 0, ..Descriptor::new(bits, swizzle) })
        }
    }

    /// Line `line` along k of a row of a K-major matrix.
    #[inline]
    pub fn k_major(&self, row: u32, line: u32) -> u32 {
        let (width, in_row) = (self.swizzle.width, self.start % 128 + 16 * line);
        let first = match width {
            16 => self.start + line * self.leading,
            _ if self.leading_is_address && in_row >= 128 => self.leading + in_row - 128,
            _ => self.start + 16 * line,
        };
        self.swizzled(first + row / 8 * self.stride + row % 8 * width)
    }

    /// Line `line` along the rows of an MN-major matrix, at one k.
    #[inline]
    pub fn mn_major(&self, line: u32, k: u32) -> u32 {
        let (width, together) = (self.swizzle.width, if self.swizzle == Swizzle::WIDE_UNITS { 4 } else { 8 });
        let offset = match width {
            16 => line * self.stride + k % 8 * 16 + k / 8 * self.leading,
            _ => {
                16 * line / width * self.leading + 16 * line % width + k % together * width + k / together * self.stride
            }
        };
        self.swizzled(self.start + offset)
    }

    #[inline]
    fn swizzled(&self, address: u32) -> u32 {
        self.swizzle.apply(address.wrapping_sub(self.base)).wrapping_add(self.base)
    }
}
