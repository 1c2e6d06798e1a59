//! Runs a few lines of PTX as the body of a kernel.

use bittile_sim::{Error, FaultKind, Gpu, HazardKind, Launch, Machine, Module, Report, Result, TensorMap};

/// Words in each of the two buffers.
pub const WORDS: usize = 8192;

/// What every body can use. `%mine` and `%slot` are the thread's own word of `smem` and of the output.
const PRELUDE: &str = "
    .reg .pred %p<8>, %leader, %first_warp, %first_lane, %first_block;
    .reg .b8 %c<4>; .reg .b16 %h<8>; .reg .b32 %r<160>, %t, %b, %lane, %warp, %s, %mine;
    .reg .b64 %d<16>, %in, %out, %slot, %map;
    .shared .align 1024 .b8 smem[16384];
    .shared .align 8 .b64 bars[4];
    ld.param.u64 %in, [input]; ld.param.u64 %out, [output];
    mov.u32 %t, %tid.x; mov.u32 %b, %ctaid.x; and.b32 %lane, %t, 31; shr.u32 %warp, %t, 5;
    mov.u32 %s, smem; mad.lo.u32 %mine, %t, 4, %s; mad.wide.u32 %slot, %t, 4, %out;
    setp.eq.u32 %leader, %t, 0; setp.eq.u32 %first_warp, %warp, 0;
    setp.eq.u32 %first_lane, %lane, 0; setp.eq.u32 %first_block, %b, 0;";

/// Makes `%map` the generic address of the tensor map.
pub const MAP: &str = "mov.u64 %map, map; cvta.param.u64 %map, %map;";

#[derive(Clone)]
pub struct Kernel {
    pub body: String,
    pub target: &'static str,
    pub version: &'static str,
    pub directives: &'static str,
    /// What stands between the header and the kernel.
    pub functions: &'static str,
    pub launch: Launch,
    /// By default word `i` is `i`. The output starts as zeros.
    pub input: Vec<u32>,
    /// Given the addresses of the input and the output.
    pub map: Option<fn(u64, u64) -> TensorMap>,
}

pub struct Run {
    pub report: Report,
    pub output: Vec<u32>,
}

pub fn kernel(threads: u32, body: &str) -> Kernel {
    let (launch, input) = (Launch::new([1; 3], [threads, 1, 1]), (0..WORDS as u32).collect());
    Kernel {
        body: body.into(),
        target: "sm_90a",
        version: "8.7",
        directives: "",
        functions: "",
        launch,
        input,
        map: None,
    }
}

pub fn upload(machine: &Machine, words: &[u32]) -> u64 {
    let address = machine.alloc(4 * words.len() as u64).unwrap();
    machine.write(address, &words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>()).unwrap();
    address
}

pub fn kinds(hazards: &[bittile_sim::Hazard]) -> Vec<HazardKind> {
    hazards.iter().map(|hazard| hazard.kind).collect()
}

impl Kernel {
    pub fn with(mut self, change: impl FnOnce(&mut Kernel)) -> Kernel {
        change(&mut self);
        self
    }

    pub fn blocks(self, blocks: u32) -> Kernel {
        self.with(|kernel| kernel.launch.grid[0] = blocks)
    }

    pub fn replace(&self, from: &str, to: &str) -> Kernel {
        assert!(self.body.contains(from), "no `{from}` in the kernel");
        Kernel { body: self.body.replacen(from, to, 1), ..self.clone() }
    }

    pub fn ptx(&self) -> String {
        let Kernel { version, target, directives, functions, body, .. } = self;
        format!(
            ".version {version}\n.target {target}\n.address_size 64\n{functions}\n\
             .visible .entry test(.param .align 64 .b8 map[128], .param .u64 input, .param .u64 output) {directives}\n\
             {{{PRELUDE}\n{body}\n}}\n"
        )
    }

    /// The line of the PTX that holds `text`.
    pub fn line_of(&self, text: &str) -> u32 {
        self.ptx().lines().position(|line| line.contains(text)).unwrap() as u32 + 1
    }

    pub fn launch_on(&self, machine: &Machine, input: u64, output: u64) -> Result<Report> {
        let map = self.map.map_or(Ok([0; 128]), |map| map(input, output).encode())?;
        let params = [&map[..], &input.to_le_bytes(), &output.to_le_bytes()].concat();
        machine.launch(&Module::parse(&self.ptx())?.entry("test")?, &self.launch, &params)
    }

    pub fn run(&self) -> Result<Run> {
        let machine = Machine::new(Gpu::for_target(self.target).unwrap());
        let (input, output) = (upload(&machine, &self.input), upload(&machine, &[0; WORDS]));
        let (report, mut bytes) = (self.launch_on(&machine, input, output)?, vec![0; 4 * WORDS]);
        machine.read(output, &mut bytes)?;
        Ok(Run { report, output: bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).collect() })
    }

    fn schedules(&self) -> impl Iterator<Item = Result<Run>> {
        (0..4).map(|seed| self.clone().with(|kernel| kernel.launch.seed = seed).run())
    }

    /// The output of a kernel that has no hazard or warning, and the same output, under several schedules.
    #[track_caller]
    pub fn output(&self) -> Vec<u32> {
        let runs: Vec<Run> = self.schedules().map(|run| run.unwrap_or_else(|e| panic!("{e}\n{}", self.body))).collect();
        for Run { report, output } in &runs {
            if let Some(hazard) = report.hazards.iter().chain(&report.warnings).next() {
                panic!("{hazard}\n{}", self.body);
            }
            assert!(*output == runs[0].output, "the output depends on the schedule\n{}", self.body);
        }
        runs[0].output.clone()
    }

    /// Asserts that the first `count` words of the output are as `expected` says.
    #[track_caller]
    pub fn gives(&self, count: u32, expected: impl Fn(u32) -> u32) {
        assert_eq!(self.output()[..count as usize], (0..count).map(expected).collect::<Vec<_>>(), "{}", self.body);
    }

    /// Asserts that every schedule finds this hazard, whether or not the kernel then gets to its end.
    #[track_caller]
    pub fn has(&self, kind: HazardKind) {
        self.has_one_of(&[kind]);
    }

    #[track_caller]
    pub fn has_one_of(&self, expected: &[HazardKind]) {
        for run in self.schedules() {
            let found = match run {
                Ok(run) => kinds(&run.report.hazards),
                Err(Error::Fault { hazards, .. }) => kinds(&hazards),
                Err(error) => panic!("{error}"),
            };
            assert!(found.iter().any(|kind| expected.contains(kind)), "{found:?}, not {expected:?}\n{}", self.body);
        }
    }

    #[track_caller]
    pub fn warns(&self, kind: HazardKind) {
        let report = self.run().unwrap().report;
        assert_eq!((kinds(&report.hazards), kinds(&report.warnings)), (vec![], vec![kind]));
    }

    /// Asserts a fault whose message holds `text`.
    #[track_caller]
    pub fn faults(&self, expected: FaultKind, text: &str) {
        match self.run() {
            Err(Error::Fault { kind, message, .. }) if kind == expected && message.contains(text) => {}
            other => panic!("expected {expected:?} with `{text}`, got {:?}\n{}", other.err(), self.body),
        }
    }
}
