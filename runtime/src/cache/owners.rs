//! Notices two kernels that stored keys cannot tell apart.

use std::collections::HashMap;

use crate::kernel::Identity;
use crate::{Error, Result};

/// The kernel that first used each key.
#[derive(Clone, Debug, Default)]
pub(crate) struct Owners(HashMap<String, Identity>);

impl Owners {
    pub fn claim(&mut self, key: &str, kernel: Identity) -> Result<()> {
        let first = *self.0.entry(key.to_owned()).or_insert(kernel);
        if first.rust_type == kernel.rust_type {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "the kernels at {} and {} both have the id `{}`, so bundles and tuning results cannot tell them apart; give \
             one its own, as in `#[quant_kernel(id = \"...\", ..)]`",
            first.site,
            kernel.site,
            kernel.id(),
        )))
    }

    pub fn merge(&mut self, other: &Self) -> Result<()> {
        other.0.iter().try_for_each(|(key, &kernel)| self.claim(key, kernel))
    }
}
