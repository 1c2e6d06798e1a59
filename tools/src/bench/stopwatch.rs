//! The one way in which the tools time a call: replays of a graph, each from an empty L2.

use bittile::tune::{CacheFlush, time_each};
use bittile::{Result, Stream};
use serde::{Deserialize, Serialize};

/// The time of one launch over all samples, in microseconds.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Timing {
    /// The middle sample.
    pub median: f64,
    /// The fastest.
    pub min: f64,
    /// The slowest.
    pub max: f64,
    /// The distance between the quartiles, as a fraction of the median.
    pub spread: f64,
    /// How many there were.
    pub samples: usize,
}

impl Timing {
    pub(crate) fn of(mut times: Vec<f64>) -> Self {
        times.sort_by(f64::total_cmp);
        let [min, lower, median, upper, max] =
            [0, 1, 2, 3, 4].map(|quarter| times[(quarter * (times.len() - 1) + 2) / 4]);
        Self { median, min, max, spread: (upper - lower) / median, samples: times.len() }
    }
}

#[derive(Debug)]
pub(crate) struct Stopwatch {
    pub stream: Stream,
    pub flush: CacheFlush,
    samples: usize,
}

impl Stopwatch {
    pub fn new(stream: &Stream, samples: usize) -> Result<Self> {
        Ok(Self { stream: stream.clone(), flush: CacheFlush::new(stream.device())?, samples })
    }

    /// The time of one of the `launches` calls of `launch`, which gets their numbers.
    pub fn time(&self, launches: usize, launch: impl FnMut(usize) -> Result<()>) -> Result<Timing> {
        let graph = self.stream.capture(|| (0..launches).try_for_each(launch))?;
        // The first replay uploads the graph.
        graph.replay()?;
        let times = time_each(&self.stream, self.samples, || self.flush.launch(&self.stream), || graph.replay())?;
        Ok(Timing::of(times.into_iter().map(|time| time / launches as f64).collect()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_slow_sample_moves_neither_the_median_nor_the_spread() {
        let timing = Timing::of(vec![11.0, 500.0, 10.0, 8.0, 9.0]);
        assert_eq!(timing, Timing { median: 10.0, min: 8.0, max: 500.0, spread: 0.2, samples: 5 });
        assert_eq!(Timing::of(vec![3.0]), Timing { median: 3.0, min: 3.0, max: 3.0, spread: 0.0, samples: 1 });
    }
}
