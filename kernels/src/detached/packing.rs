//! Says how to read the arrays of a layer. With them, it is all that a saved layer consists of.

use bittile::Result;
use bittile_formats::GateUp;
use serde::{Deserialize, Serialize};

use super::Host;
use super::outline::Outline;
use crate::invalid;
use crate::moe::Projection;
use crate::weights::StackForm;

/// What a layer or a block is, and how its weights are packed. It has no values and no names, so layers of one shape
/// mostly have the same.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Packing {
    pub(super) version: u32,
    pub(super) outline: Outline,
    pub(super) stacks: Vec<StackForm>,
    /// For each pair of gate and up, whether they take their inputs apart.
    pub(super) apart: Vec<bool>,
}

impl Packing {
    /// The version of its own fields, of the arrays' names, and of what each array holds.
    pub const VERSION: u32 = 1;

    /// Weights of its kind, schemes and shapes, with no particular values.
    pub fn placeholders(&self) -> Result<Host> {
        self.outline.placeholders()
    }

    /// Whether the arrays of one mean the same under the other.
    pub fn is_like(&self, other: &Self) -> bool {
        let unmapped = |packing: &Self| {
            let mut packing = packing.clone();
            if let Outline::Moe(block) = &mut packing.outline {
                block.expert_map.iter_mut().for_each(|map| map.fill(0));
            }
            packing
        };
        unmapped(self) == unmapped(other)
    }

    /// Of one projection of a block's experts, as a grouped GEMM.
    pub fn projection(&self, projection: Projection) -> Result<Self> {
        let Outline::Moe(block) = &self.outline else { return Err(invalid("only a block has projections")) };
        let (expert, routed) = match block.experts[..] {
            [(expert, count)] if expert.layers.iter().all(|layer| layer.quantized) => (expert, count),
            _ => return Err(invalid("the block's experts are not all quantized alike, so they are not one stack")),
        };
        let at = (projection as usize).checked_sub(usize::from(expert.stored_as == GateUp::Ungated));
        let stack = self.stacks[at.ok_or_else(|| invalid("the block's experts have no gate"))?];
        let experts = routed + usize::from(block.shared.is_some() && self.apart.len() == 1);
        let outline = Outline::Grouped { layer: expert.layers[projection as usize], experts };
        Ok(Self { version: self.version, outline, stacks: vec![stack], apart: Vec::new() })
    }
}

// Saved states hold packed weights, so a new layout needs a new version here, and a way to read the old one.
const _: () = assert!(bittile_formats::PackedLayout::VERSION == 1);
