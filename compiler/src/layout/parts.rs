//! A product whose sums leave no room for a second set is multiplied and promoted one part at a time.

use std::ops::Range;

use super::{Layout, MMA_ROWS, MmaPlan};

/// Each panel is a part, or is cut into parts along M. Parts are counted along M first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Parts {
    pub panels: u32,
    pub along_m: u32,
}

impl Parts {
    pub fn count(&self) -> u32 {
        self.panels * self.along_m
    }
}

/// Some of a warp's panels, and of its blocks of tokens.
#[derive(Clone, Debug)]
pub(crate) struct Part {
    pub panels: Range<usize>,
    pub blocks: Range<usize>,
    /// How many there are in all.
    of: [usize; 2],
}

impl MmaPlan {
    /// The part of that number, which is the whole product if it has no others.
    pub fn part(&self, index: u32) -> Part {
        let of @ [panels, blocks] = [self.panels().len(), self.token_blocks().len()];
        let Some(Parts { along_m, .. }) = self.parts else { return Part { panels: 0..panels, blocks: 0..blocks, of } };
        let (panel, nth) = ((index / along_m) as usize, (index % along_m) as usize);
        // Integer instructions take blocks in pairs.
        let unit = if blocks.is_multiple_of(2) { 2 } else { 1 };
        let start = |nth: usize| (blocks / unit * nth).div_ceil(along_m as usize) * unit;
        Part { panels: panel..panel + 1, blocks: start(nth)..start(nth + 1), of }
    }
}

impl Part {
    pub fn rows(&self) -> Range<u32> {
        self.blocks.start as u32 * MMA_ROWS..self.blocks.end as u32 * MMA_ROWS
    }

    /// A thread's registers for its sums.
    pub fn sum_words(&self) -> u32 {
        4 * (self.panels.len() * self.blocks.len()) as u32
    }

    /// Where the four sums of one of its instructions lie in the accumulator. Both are counted within the part.
    pub fn in_accumulator(&self, panel: usize, block: usize) -> usize {
        4 * ((self.panels.start + panel) * self.of[1] + self.blocks.start + block)
    }

    /// Its share of a layout whose registers go by panel.
    pub fn of_panels(&self, layout: &Layout) -> Layout {
        share(layout, &self.panels, self.of[0])
    }

    /// Its share of a layout whose registers go by block.
    pub fn of_blocks(&self, layout: &Layout) -> Layout {
        share(layout, &self.blocks, self.of[1])
    }
}

fn share(layout: &Layout, own: &Range<usize>, of: usize) -> Layout {
    let each = layout.registers.len() / of;
    layout.with_registers(layout.registers[own.start * each..own.end * each].to_vec())
}
