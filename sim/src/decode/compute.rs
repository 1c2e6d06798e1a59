//! Turns a function of one lane's operands into a loop over the warp. Bits above an operand's type are unspecified,
//! so a function that would be affected by them masks them off.

use crate::lanes::{tabulate, vectorized};
use crate::program::Compute;

/// For 32-bit operations that are common enough to be worth vector code. Use it through [`words!`].
pub fn vector_loop<const N: usize>(lane: impl Fn([u32; N]) -> u32 + Copy + Send + Sync + 'static) -> Compute {
    Box::new(move |inputs, result| {
        result[0] = vectorized(
            #[inline(always)]
            || {
                tabulate(
                    #[inline(always)]
                    |i| lane(tabulate(|operand| inputs[operand][i])),
                )
            },
        );
    })
}

/// A vectorised function of 32-bit words.
macro_rules! words {
    (|$operands:pat_param| $body:expr) => {
        $crate::decode::compute::vector_loop(
            #[inline(always)]
            move |$operands| $body,
        )
    };
}
pub(super) use words;

/// Any function of values of up to 64 bits.
pub fn values<const N: usize>(lane: impl Fn([u64; N]) -> u64 + Send + Sync + 'static) -> Compute {
    Box::new(move |inputs, result| {
        let results: [u64; 32] =
            tabulate(|i| lane(tabulate(|n| u64::from(inputs[n][i]) | u64::from(inputs[n + 4][i]) << 32)));
        *result = [tabulate(|i| results[i] as u32), tabulate(|i| (results[i] >> 32) as u32)];
    })
}
