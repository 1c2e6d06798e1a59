//! Which passes get their inputs quantized by a kernel that runs anyway, and need no input stage of their own.

use super::MoePlan;
use super::plan::BlockCall;
use super::pools::{Pass, Place};
use crate::InputPlan;
use crate::device::experts::{Copies, WIDEST_TOKEN};

/// About how many blocks share the copies of a call's tokens.
const COPYING_BLOCKS: usize = 128;

/// Rows as such a kernel quantizes them.
#[derive(Clone, Copy, Debug)]
pub(super) struct Staged {
    pub plan: InputPlan,
    /// The stack whose stored scales it uses.
    pub stack: usize,
    /// Set if there is a row for each of that stack's experts, and then one for the only expert of any `last` stack.
    pub copies: Option<Copies>,
    pub last: Option<usize>,
}

impl Staged {
    pub fn rows_per_token(&self) -> usize {
        self.copies.map_or(1, |copies| copies.count as usize)
    }

    /// The [`copies`](crate::device::experts::Rows::copies) that `pass` reads.
    pub fn copies_of(&self, pass: &Pass) -> Option<[i32; 2]> {
        self.copies.map(|Copies { count, .. }| [count, if pass.stacks.start == self.stack { 0 } else { count - 1 }])
    }
}

impl MoePlan {
    /// The quantizer of a pass that reads `from`, if a block that holds one row can be it.
    fn row_quantizer(&self, pass: &Pass, from: Place, call: &BlockCall) -> Option<Staged> {
        let product = self.bare_product(pass, call).filter(|_| self.rules.fused_quantizers && pass.from == from)?;
        let plan = product.lone_quantizer().filter(|plan| plan.fits_tiles(WIDEST_TOKEN, product.x.values.cols))?;
        Some(Staged { plan, stack: pass.stacks.start, copies: None, last: None })
    }

    /// The same for the tokens, if all of the pass's experts take them alike.
    fn common_quantizer(&self, pass: &Pass, call: &BlockCall) -> Option<Staged> {
        self.row_quantizer(pass, Place::Tokens, call)
            .filter(|_| self.bare_product(pass, call).is_some_and(|own| own.gathers()))
    }

    /// The tokens for each expert of a pass, if those have stored scales and all that is little.
    fn copied_tokens(&self, pass: &Pass, call: &BlockCall) -> Option<Staged> {
        let staged = self.row_quantizer(pass, Place::Tokens, call)?;
        let is_alike = |other: &&Pass| {
            other.positions.len() == 1
                && self.row_quantizer(other, Place::Tokens, call).is_some_and(|own| own.plan == staged.plan)
        };
        let last = self.passes.iter().find(is_alike).map(|other| other.stacks.start);
        let count = pass.positions.len() + usize::from(last.is_some());
        let copies = Copies { count: count as i32, each: (call.tokens * count).div_ceil(COPYING_BLOCKS) as i32 };
        let bytes = call.tokens * count * staged.plan.values.bytes_for(self.hidden());
        let is_little = bytes <= self.rules.copied_bytes? && self.rules.height_for_few(call.tokens).is_some();
        let differs = pass.positions.len() > 1 && staged.plan.reads_stored_scales();
        (differs && is_little).then_some(Staged { copies: Some(copies), last, ..staged })
    }

    /// The forms to which the router's launch quantizes the tokens, or the one that takes its place. Only the first may
    /// have copies.
    pub(super) fn staged_tokens(&self, call: &BlockCall) -> [Option<Staged>; 2] {
        let copied = self.passes.iter().find_map(|pass| self.copied_tokens(pass, call));
        let first = copied.or_else(|| self.passes.iter().find_map(|pass| self.common_quantizer(pass, call)));
        let mut others = self.passes.iter().filter(|pass| first.is_some_and(|first| !self.serves(first, pass, call)));
        [first, others.find_map(|pass| self.common_quantizer(pass, call))]
    }

    /// What the kernel that weighs the inputs quantizes, if one pass alone reads those.
    pub(super) fn staged_slots(&self, call: &BlockCall) -> Option<Staged> {
        let readers: Vec<_> = self.passes.iter().filter(|pass| pass.from == Place::Weighed).collect();
        let [pass] = readers[..] else { return None };
        self.row_quantizer(pass, Place::Weighed, call)
    }

    fn serves(&self, staged: Staged, pass: &Pass, call: &BlockCall) -> bool {
        let is_alike = || self.common_quantizer(pass, call).is_some_and(|own| own.plan == staged.plan);
        let is_own = [Some(staged.stack), staged.last].contains(&Some(pass.stacks.start));
        is_own || !staged.plan.reads_stored_scales() && is_alike()
    }

    /// Whichever of those `pass` reads, with its index among the forms of the tokens.
    pub(super) fn staged_for(&self, pass: &Pass, call: &BlockCall) -> Option<(usize, Staged)> {
        let forms =
            if pass.from == Place::Weighed { [self.staged_slots(call), None] } else { self.staged_tokens(call) };
        forms.into_iter().flatten().enumerate().find(|&(_, staged)| self.serves(staged, pass, call))
    }
}
