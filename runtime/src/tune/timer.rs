//! Times launches with events, each from a cold L2 cache, as a layer meets it inside a model.

use super::{CacheFlush, Verdict};
use crate::{Device, Event, Result, Stream};

const FIRST_SAMPLES: usize = 3;
const MORE_SAMPLES: usize = 12;
/// A candidate whose best run takes this much longer than the leader's median is not timed further.
const CLEARLY_SLOWER: f64 = 1.25;
/// Long kernels vary little, so further samples stop at about this much time.
const ENOUGH_MICROSECONDS: f64 = 20_000.0;

pub(super) struct Timer {
    flush: CacheFlush,
}

impl Timer {
    pub fn new(device: &Device) -> Result<Self> {
        Ok(Self { flush: CacheFlush::new(device)? })
    }

    /// `leader` is the best time so far, in microseconds.
    pub fn measure(
        &self,
        stream: &Stream,
        leader: Option<f64>,
        mut launch: impl FnMut() -> Result<()>,
    ) -> Result<Verdict> {
        let mut times = self.sample(stream, FIRST_SAMPLES, &mut launch)?;
        let best = times.iter().copied().fold(f64::INFINITY, f64::min);
        if leader.is_none_or(|leader| best <= CLEARLY_SLOWER * leader) {
            let more = ((ENOUGH_MICROSECONDS / best) as usize).clamp(2, MORE_SAMPLES);
            times.extend(self.sample(stream, more, &mut launch)?);
        }
        times.sort_by(f64::total_cmp);
        Ok(Verdict::Measured { microseconds: times[times.len() / 2], samples: times.len() as u32 })
    }

    fn sample(&self, stream: &Stream, count: usize, launch: &mut dyn FnMut() -> Result<()>) -> Result<Vec<f64>> {
        time_each(stream, count, || self.flush.launch(stream), launch)
    }
}

/// Runs `before` and then `work`, `count` times, and gives the microseconds that `stream` spent on each `work`.
///
/// `before` is the place to empty L2. It also keeps the GPU busy while the host queues `work`, whose cost on the host
/// then stays out of the time.
pub fn time_each(
    stream: &Stream,
    count: usize,
    mut before: impl FnMut() -> Result<()>,
    mut work: impl FnMut() -> Result<()>,
) -> Result<Vec<f64>> {
    let pair = |_| Ok([Event::new(stream.device())?, Event::new(stream.device())?]);
    let events: Vec<_> = (0..count).map(pair).collect::<Result<_>>()?;
    for [start, end] in &events {
        before()?;
        start.record(stream)?;
        work()?;
        end.record(stream)?;
    }
    events.iter().map(|[start, end]| Ok(end.elapsed_since(start)?.as_secs_f64() * 1e6)).collect()
}
