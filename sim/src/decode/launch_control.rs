//! `clusterlaunchcontrol`. The simulator's own form of a response is the x, y and z of the first block of the cancelled
//! cluster, then a word that is a true predicate if there is one.

use super::operands::{Decoder, Fit, alu};
use super::types::*;
use crate::program::*;
use crate::ptx::Space;

pub fn launch_control(d: &mut Decoder) -> Result<Op, Refusal> {
    d.need("b128")?;
    if d.need("try_cancel query_cancel")? == "try_cancel" {
        d.need("async")?;
        d.need("mbarrier::complete_tx::bytes")?;
        let space = if d.has("shared::cta") { Space::Shared } else { Space::Generic };
        let multicast = d.has("multicast::cluster::all");
        return Ok(Op::TryCancel { response: d.address(space)?, mbarrier: d.address(space)?, multicast });
    }
    let query = d.need("is_canceled get_first_ctaid get_first_ctaid::x get_first_ctaid::y get_first_ctaid::z")?;
    let ty = d.ty(if query == "is_canceled" { "pred" } else { "b32" })?;
    let (first, count) = match query {
        "is_canceled" => (3, 1),
        "get_first_ctaid" => (0, d.need("v4").map(|_| 4)?),
        axis => (usize::from(axis.as_bytes()[axis.len() - 1] - b'x'), 1),
    };
    let (results, response) = (d.results(count, ty, Fit::Exact)?, d.quad(false)?);
    let copy = |(result, &word)| alu(result, &[[word, ZERO]], Spread::Bits(1), Box::new(|x, out| out[0] = *x[0]));
    Ok(Op::Sequence(results.into_iter().zip(&response.as_flattened()[first..]).map(copy).collect()))
}
