//! Reads what `print` writes, for tests. Line breaks matter only to labels, and bad text panics.

use std::collections::VecDeque;

use super::*;
use crate::thread::Section;

struct Words(VecDeque<String>);

impl Schedule {
    pub(crate) fn parse(text: &str) -> Self {
        let words = text.lines().flat_map(|line| {
            let (code, label) = line.split_once('#').map_or((line, None), |(code, label)| (code, Some(label.trim())));
            let label = label.into_iter().flat_map(|label| ["#", label]);
            code.split_whitespace().chain(label).map(String::from)
        });
        let mut words = Words(words.collect());
        let mut schedule = Self::default();
        if words.has("schedule") {
            schedule.shared_limit = words.after("shared_limit");
            schedule.spare_registers = words.after("spare_registers");
            schedule.starts_early = words.has("starts_early");
            schedule.has_teams = words.has("teams");
        }
        while let Some(name) = words.0.pop_front_if(|word| word.ends_with(':')) {
            match name.trim_end_matches(|c: char| !c.is_alphabetic()) {
                "role" => schedule.roles.push(words.role()),
                "ring" => schedule.rings.push(words.ring()),
                "buf" => schedule.buffers.push(words.buffer()),
                "dot" => schedule.dots.push(words.dot()),
                "sum" => schedule.sums.push(Sum {
                    value: Value(words.number()),
                    blocks: words.after("blocks"),
                    mbarriers: words.optional("mbarriers"),
                    over_rings: words.has("over_rings"),
                }),
                other => panic!("`{other}` declares nothing"),
            }
        }
        schedule.body = words.ops();
        assert!(words.0.is_empty(), "a brace is not open");
        schedule
    }
}

/// The number in a word such as `16`, `%7` or `ring0`.
fn number(word: &str) -> u32 {
    word.trim_start_matches(|c: char| !c.is_ascii_digit()).parse().unwrap_or_else(|_| panic!("`{word}` is no number"))
}

impl Words {
    fn word(&mut self) -> String {
        self.0.pop_front().expect("the text ends too early")
    }

    fn number(&mut self) -> u32 {
        number(&self.word())
    }

    fn has(&mut self, key: &str) -> bool {
        self.0.pop_front_if(|word| word == key).is_some()
    }

    fn expect(&mut self, key: &str) -> &mut Self {
        assert!(self.has(key), "expected `{key}`, not {:?}", self.0.front());
        self
    }

    fn after(&mut self, key: &str) -> u32 {
        self.expect(key).number()
    }

    fn optional(&mut self, key: &str) -> Option<u32> {
        self.has(key).then(|| self.number())
    }

    fn list(&mut self, key: &str) -> Vec<BufferId> {
        if self.has(key) { self.word().split(',').map(number).map(BufferId).collect() } else { Vec::new() }
    }

    fn role(&mut self) -> Role {
        let warps: Vec<u32> = self.expect("warps").word().split("..").map(number).collect();
        Role { warps: warps[0]..warps[1], registers: self.after("registers") }
    }

    fn ring(&mut self) -> Ring {
        let (owner, slots) = (Value(self.after("for")), self.after("slots"));
        let filled_by = self.optional("filled_by").map(RoleId);
        let memory = self.optional("at").map(|start| RingMemory {
            start,
            stride: self.after("stride"),
            mbarriers: self.optional("mbarriers"),
        });
        Ring { owner, slots, filled_by, memory }
    }

    fn buffer(&mut self) -> Buffer {
        let spaces = [Space::Registers, Space::Shared, Space::Cluster, Space::Tensor];
        Buffer {
            space: spaces.into_iter().find(|space| self.has(space.name())).expect("a buffer has a space"),
            extent: Extent { size: self.optional("size").unwrap_or(0), align: self.optional("align").unwrap_or(1) },
            ring: self.optional("in").map(RingId),
            offset: self.optional("at"),
            source: self.optional("from").map(|load| Source {
                load: Value(load),
                engine: self.expect("by").word().parse().unwrap(),
                role: RoleId(self.after("of")),
                early: self.has("early"),
                lead: self.optional("lead").unwrap_or(0),
                is_tested: self.has("tested"),
                multicast: self.optional("multicast"),
            }),
            label: if self.has("#") { self.word() } else { String::new() },
        }
    }

    fn dot(&mut self) -> Dot {
        Dot {
            value: Value(self.number()),
            kind: self.expect("by").word().parse().unwrap(),
            step: self.after("step"),
            depth: self.after("depth"),
            run: self.optional("run"),
            parts: self.optional("parts").map(|panels| Parts { panels, along_m: self.after("by") }),
            in_flight: self.after("in_flight"),
            follows: self.has("follows"),
            zero_points: self.has("zero_points"),
            accumulator: BufferId(self.after("into")),
            direct: self.optional("direct").map(BufferId),
            tensor: self.has("tensor").then(|| TensorDot {
                weights: BufferId(self.after("weights")),
                held: self.has("held"),
                scales_runs: self.has("scales_runs"),
                block_scales: self.list("block_scales").try_into().ok(),
            }),
            inputs: self.list("inputs"),
            operands: self.list("operands"),
            scales: self.list("scales"),
        }
    }

    fn ops(&mut self) -> Body {
        std::iter::from_fn(|| self.0.pop_front_if(|word| word != "}").map(|name| self.op(&name))).collect()
    }

    fn body(&mut self) -> Body {
        let body = self.expect("{").ops();
        self.expect("}");
        body
    }

    fn section(&mut self) -> Section {
        [Section::Rings, Section::Rest].into_iter().find(|section| self.has(section.name())).expect("a section")
    }

    fn op(&mut self, name: &str) -> Op {
        match name {
            "run" => Op::Run { name: self.word(), value: Value(self.number()), reads: self.list("reads") },
            "roles" => {
                Op::Roles((0..).map_while(|id| self.has(&RoleId(id).to_string()).then(|| self.body())).collect())
            }
            "only" if self.has("elected") => Op::Only(Threads::Elected, self.body()),
            "only" if self.has("rank") => Op::Only(Threads::OfRank(self.number()), self.body()),
            "tensor" => Op::Tensor(self.tensor_op()),
            "only" => Op::Only(Threads::Numbered(self.after("thread")), self.body()),
            "by_turn" => Op::ByTurn([self.body(), self.expect("else").body()]),
            "next_turn" => Op::NextTurn,
            "take" => Op::Take(self.section()),
            "give" => Op::Give(self.section()),
            "hoist_loads" => Op::HoistLoads,
            "prefetch_tensor_maps" => Op::PrefetchTensorMaps,
            "barrier" => Op::Barrier,
            "cluster_barrier" => Op::ClusterBarrier,
            "sync_warp" => Op::SyncWarp,
            "proxy_fence" => Op::ProxyFence,
            "drain_copies" => Op::DrainCopies,
            "wait_for_previous" => Op::WaitForPrevious,
            _ => {
                let subject = self.number();
                self.op_on(name, subject)
            }
        }
    }

    fn tensor_op(&mut self) -> TensorOp {
        use TensorOp::*;
        let name = self.word();
        let plain = [Allocate, Locate, Free, FenceBefore, FenceAfter, WaitLoads, WaitStores, MeetPeer];
        plain.into_iter().find(|op| op.to_string() == name).unwrap_or_else(|| {
            let subject = self.number();
            let (dot, ring) = (DotId(subject), RingId(subject));
            let of_dots = [StoreWeights, StoreScales, CopyScales, LoadSums].map(|op| op(dot));
            let of_rings = [Arrive, ArriveAfterMmas, ReleaseAfterMmas, Pass, Report].map(|op| op(ring));
            let found = of_dots.into_iter().chain(of_rings).find(|op| op.to_string().starts_with(&format!("{name} ")));
            found.unwrap_or_else(|| Mma(dot, self.number()))
        })
    }

    /// An operation whose name is followed by a value, a ring, a buffer or a dot.
    fn op_on(&mut self, name: &str, subject: u32) -> Op {
        let (of, ring, dot) = (Value(subject), RingId(subject), DotId(subject));
        match name {
            "carry" => Op::Carry { of, reads: self.list("reads") },
            "for" if self.has("entry") => Op::For { of, entry: self.body(), body: self.expect("each").body() },
            "for" => Op::For { of, entry: Vec::new(), body: self.body() },
            "if" => Op::If {
                of,
                reads: self.list("reads"),
                branches: [self.body(), if self.has("else") { self.body() } else { Vec::new() }],
            },
            "yield" => Op::Yield { of, side: self.has("else").into(), reads: self.list("reads") },
            "using" => Op::Using(ring, self.body()),
            "in_trip" => Op::Ahead { ring, trips: self.number(), from: Origin::First, body: self.body() },
            "ahead" => Op::Ahead { ring, trips: self.number(), from: Origin::Current, body: self.body() },
            "after_first_round" => Op::AfterFirstRound(ring, self.body()),
            "step_over" => Op::StepOver(ring),
            "rewind" => Op::Rewind(ring),
            "acquire" => Op::Acquire(ring, self.optional("slot")),
            "copy" => Op::Copy(BufferId(subject)),
            "store" => Op::Store { from: BufferId(subject), to: BufferId(self.after("to")) },
            "commit" => Op::Commit(ring),
            "wait" => Op::Wait(ring),
            "preload" => Op::Preload(ring, BufferId(self.after("to"))),
            "open" => Op::Open(ring),
            "release" => Op::Release(ring),
            "init_sum" => Op::InitSum(of),
            "drain" => Op::Drain(ring),
            "multiply" => Op::Multiply(dot),
            "begin" => Op::Begin(dot),
            "part" => Op::Part(dot, self.number()),
            "fetch" => Op::Fetch { dot, k: self.number(), preloaded: self.optional("from").map(BufferId) },
            "fetch_scales" => Op::FetchScales(dot, self.number()),
            "sum_weights" => Op::SumWeights(dot, self.number()),
            "mma" => Op::Mma(dot, self.number()),
            "commit_mmas" => Op::CommitMmas(dot, Token(self.number())),
            "wait_mmas" => Op::WaitMmas(dot, Token(self.number())),
            "promote" => Op::Promote(dot),
            "end" => Op::End(dot),
            "init_mbarriers" => Op::InitMbarriers { ring, full: self.after("full"), empty: self.after("empty") },
            "expect" => Op::Expect(ring, self.number()),
            _ => panic!("`{name}` is no operation"),
        }
    }
}
