//! Instructions that pass values between the lanes of a warp. None of them orders memory.

use super::cluster::Cluster;
use super::transfer::transpose;
use crate::lanes::{ALL, At, Lanes, each, first, groups, select, tabulate, truth};
use crate::program::{Collective, CollectiveKind, Predicate, Shuffle, Vote};

/// The outcome of a vote among `voters` threads, of which `ayes` said yes. A ballot is not a count, and is not had here.
pub fn tally(vote: Vote, ayes: u32, voters: u32) -> u32 {
    match vote {
        Vote::All => truth(ayes == voters),
        Vote::Any => truth(ayes != 0),
        Vote::Uniform => truth(ayes == 0 || ayes == voters),
        Vote::Count | Vote::Ballot => ayes,
    }
}

/// The lane that `lane` reads in a shuffle, or `None` if that is out of range.
fn shuffle_source(mode: Shuffle, lane: usize, operand: u32, clamp: u32) -> Option<usize> {
    let (lane, operand, segment) = (lane as i32, operand as i32 & 31, (clamp >> 8) as i32 & 31);
    let bound = lane & segment | clamp as i32 & 31 & !segment;
    let source = match mode {
        Shuffle::Up => return (lane - operand >= bound).then_some((lane - operand) as usize),
        Shuffle::Down => lane + operand,
        Shuffle::Butterfly => lane ^ operand,
        Shuffle::Index => lane & segment | operand & !segment,
    };
    (source <= bound).then_some(source as usize)
}

impl Cluster<'_> {
    pub fn collective(&mut self, at: At, collective: &Collective) {
        let members = self.control(at, collective.members);
        for (_, lanes) in groups(at.lanes, |lane| members[lane]) {
            let (results, undefined) = self.exchange(at.only(lanes), collective);
            let registers = &mut self.warps[at.warp].registers;
            (0..2).for_each(|i| registers.set(collective.results[i], &results[i], lanes));
            if undefined != [0; 32] {
                registers.spoil(collective.results[0], &undefined, lanes);
            }
        }
    }

    /// The two results among one group of members, and the uninitialised bits of the first.
    fn exchange(&mut self, at: At, collective: &Collective) -> ([Lanes; 2], Lanes) {
        let (lanes, slot) = (at.lanes, collective.source[0]);
        let steering = match collective.kind {
            CollectiveKind::Shuffle { lane, clamp, .. } => [lane, clamp].map(|slot| self.control(at, slot)),
            _ => [[0; 32]; 2],
        };
        let registers = &self.warps[at.warp].registers;
        let (values, undefined) = (registers.get(slot), registers.undefined_bits(slot));
        let results = match &collective.kind {
            CollectiveKind::Shuffle { mode, .. } => {
                let sources: [_; 32] =
                    tabulate(|lane| shuffle_source(*mode, lane, steering[0][lane], steering[1][lane]));
                let from = |lane: usize| sources[lane].unwrap_or(lane);
                let undefined = tabulate(|lane| if lanes >> from(lane) & 1 == 0 { ALL } else { undefined[from(lane)] });
                return (
                    [tabulate(|lane| values[from(lane)]), sources.map(|source| truth(source.is_some()))],
                    undefined,
                );
            }
            CollectiveKind::Transpose => return ([transpose(values), [0; 32]], transpose(&undefined)),
            &CollectiveKind::Vote { mode, negated } => {
                let ayes = registers.truth(Predicate { slot, negated }) & lanes;
                if mode == Vote::Ballot {
                    return ([[ayes; 32], [0; 32]], [registers.undefined(slot) & lanes; 32]);
                }
                [[tally(mode, ayes.count_ones(), lanes.count_ones()); 32], [0; 32]]
            }
            CollectiveKind::Reduce(combine) => {
                let total = each(lanes).map(|lane| u64::from(values[lane])).reduce(|a, b| combine(a, b, 0));
                [[total.unwrap_or(0) as u32; 32], [0; 32]]
            }
            CollectiveKind::Match { all } => {
                let values = registers.get_wide(collective.source);
                let peers: Lanes = tabulate(|lane| select(|other| values[other] == values[lane]) & lanes);
                let same = truth(peers[first(lanes)] == lanes);
                [if *all { [lanes & same; 32] } else { peers }, [same; 32]]
            }
            CollectiveKind::Elect => [[first(lanes) as u32; 32], tabulate(|lane| truth(lane == first(lanes)))],
            CollectiveKind::ActiveMask => [[lanes; 32], [0; 32]],
        };
        (results, [truth(registers.any_undefined(&[collective.source]) & lanes != 0); 32])
    }
}
