//! What ping-pong changes in the model. A tile's epilogue runs beside the next one's loop, but one warpgroup has the
//! tensor cores to itself, and they stand still between its trips.

use bittile_compiler::Tiling;

use super::constants::*;
use super::{CostModel, Share};

/// Guesses at the cycles from the end of a trip's MMAs to the start of the next one's: in one team, and in the other.
const BETWEEN_TRIPS: f64 = 100.0;
const BETWEEN_TEAMS: f64 = 200.0;

impl CostModel {
    /// The cycles that a block saves, whose loops take `main_loop` in all. They may be negative.
    pub(super) fn ping_pong_gain(&self, t: Tiling, share: &Share, main_loop: f64) -> f64 {
        if !t.ping_pong {
            return 0.0;
        }
        let storing = f64::from(t.m) * f64::from(t.n) * OUTPUT_BYTES / self.constants.l2_rate;
        let epilogue = storing + REPEATED_OUTSIDE_LOOP * f64::from(t.warps) * self.constants.outside_loop / SCHEDULERS;
        (share.pieces - 1.0) * (epilogue.min(main_loop / share.pieces) - BETWEEN_TEAMS) - share.trips * BETWEEN_TRIPS
    }
}
