//! Which row or column of a tile an instruction sees at each place along one of its axes.
//!
//! A product does not care in which order it takes M, N or K, as long as everything that has the axis agrees. So each
//! axis can take the order in which an operand comes out of memory, or out of the product before.

/// A permutation of the low bits of a coordinate: the distance in the tile for each. The default changes nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Order(Vec<u32>);

impl Order {
    /// The instruction's `bits`, which are the low ones in any order, step by 1, 2, 4 and so on in the tile.
    pub fn of_bits(bits: impl IntoIterator<Item = u32>) -> Self {
        let mut steps: Vec<(u32, u32)> = (0..).zip(bits).map(|(power, bit)| (bit, 1 << power)).collect();
        steps.sort_unstable();
        while steps.last().is_some_and(|&(bit, step)| step == 1 << bit) {
            steps.pop();
        }
        Self(steps.into_iter().map(|(_, step)| step).collect())
    }

    /// The coordinate in the tile of the instruction's `place`.
    pub fn of(&self, place: u32) -> u32 {
        let low: u32 = self.0.iter().enumerate().map(|(bit, step)| (place >> bit & 1) * step).sum();
        (place >> self.0.len() << self.0.len()) + low
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_order_permutes_each_run_alike() {
        let order = Order::of_bits([2, 0, 1, 3]);
        assert_eq!(Vec::from_iter((8..16).map(|place| order.of(place))), [8, 10, 12, 14, 9, 11, 13, 15]);
        assert_eq!(Order::of_bits(0..5), Order::default());
    }
}
