//! Bad PTX gives an error with its line, never a panic or a hang.

use bittile_sim::{Error, Module};

use crate::case::Case;
use crate::kernel::kernel;

#[test]
fn mistakes_are_named_with_their_line() {
    let (deep_operand, deep_scope) = (format!("mov.b32 %r0, {};", "(-".repeat(100_000)), "{".repeat(100_000));
    for (body, text) in [
        ("frobnicate.b32 %r0;", "`frobnicate.b32` is unknown"),
        ("add.s32.wide %r0, %r1, %r2;", "`.wide` is unknown"),
        ("add %r0, %r1, %r2;", "expected one of .u16"),
        ("add.s32 %r0, %r1;", "an operand is missing"),
        ("add.s32 %r0, %r1, %r2, %r3;", "too many operands"),
        ("add.s32 %r0, %r1, %r160;", "`%r160` is not declared"),
        ("add.s32 %r0, %r1, %d1;", "`%d1` is a .b64 register"),
        ("add.s32 %tid.x, %r1, 1;", "not a declared register"),
        ("add.s32 %r0, %r1, 1.5;", "expected a register or a .s32 number"),
        ("add.s32 %r0, %r1, 99999999999999999999;", "expected an operand"),
        ("@%r0 ret;", "where .pred is needed"),
        ("{ INNER: ret; } bra INNER;", "no label `INNER`"),
        ("TWICE: TWICE: ret;", "defined twice"),
        ("ld.global.u32 %r0, [smem];", "another state space"),
        ("ld.global.u32 %r0, [%r1];", "where .b64 is needed"),
        ("ld.global.v4.u32 {%r0, %r1}, [%in];", "expected 4 values"),
        ("cvt.f16.f32 %h0, %r0;", "expected a rounding"),
        ("cp.async.cg.shared.global [smem], [%in], 8;", "cannot have 8 bytes"),
        ("mma.sync.aligned.m16n8k12.row.col.f32.f16.f16.f32 {%r0};", "m16n8k12"),
        ("setmaxnreg.inc.sync.aligned.u32 100;", "multiple of 8"),
        ("call.uni helper;", "does not define it"),
        (".shared .b64 big[4294967295][4294967295][9];", "past its limit"),
        (".local .align 0 .b8 odd[4];", "alignment 0"),
        (".const .b8 few[1] = {1, 2};", "cannot hold"),
        ("/* open", "never closed"),
        ("mov.b32 %r0, é;", "unexpected character"),
        (&deep_operand, "nested too deeply"),
        (&deep_scope, "nested too deeply"),
    ] {
        let kernel = kernel(1, body);
        let error = Module::parse(&kernel.ptx()).unwrap_err();
        assert!(error.to_string().contains(text), "{error}");
        assert_eq!(error.line(), Some(kernel.line_of(body)), "{error}");
    }
    for (header, text) in
        [("", "`.version`"), (".version 8.0 .target sm_1", "target"), (".version 7.0 .target sm_90", "7.8")]
    {
        assert!(Module::parse(header).unwrap_err().to_string().contains(text));
    }
}

#[test]
fn files_as_editors_and_compilers_save_them_parse() {
    let body = ".loc 1 2 3, function_name $L__info, inlined_at 1 4 5\n.pragma \"nounroll\"; /* a\nb */ ret; // c";
    let ptx =
        kernel(1, body).ptx() + ".file 1 \"é.py\"\n.section .debug_info {\n.b8 1\n}\n.extern .func f(.param .b32 x);";
    assert_eq!(Module::parse(&format!("\u{feff}{}\0", ptx.replace('\n', "\r\n"))).unwrap().entries().len(), 1);
}

struct Random(u64);

impl Random {
    fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.0 >> 33) as usize % bound
    }
}

/// Drops, repeats or replaces a few words of `ptx`, with others of `donor` or with extreme ones.
fn mutate(ptx: &str, donor: &str, random: &mut Random) -> String {
    const EXTREMES: [&str; 12] =
        ["0", "-1", "1", "7", "16", "33", "4294967295", "0x7fffffffffffffff", "_", "{", "}", "é"];
    let split = |text| -> Vec<&str> { str::split_inclusive(text, [' ', '.', ',', ';', '\t', '[', ']', '+']).collect() };
    let (mut words, donor) = (split(ptx).into_iter().map(String::from).collect::<Vec<_>>(), split(donor));
    for _ in 0..=random.below(3) {
        let at = random.below(words.len());
        let end = words[at].chars().last().unwrap_or(' ');
        let stem = |word: &str| word.trim_end_matches(|c: char| !c.is_alphanumeric()).to_string();
        words[at] = match random.below(6) {
            0 => String::new(),
            1 => words[at].repeat(2),
            2 | 3 => format!("{}{end}", EXTREMES[random.below(EXTREMES.len())]),
            _ => format!("{}{end}", stem(donor[random.below(donor.len())])),
        };
    }
    words.concat()
}

/// `BITTILE_FUZZ_ROUNDS` makes this a long search.
#[test]
fn mutated_kernels_give_errors_or_run() {
    let rounds = std::env::var("BITTILE_FUZZ_ROUNDS").map_or(8, |rounds| rounds.parse().unwrap());
    let (mut random, mut refused, mut ran) = (Random(rounds), 0, 0);
    let mut note = |ptx: &str, error: Option<Error>| match error {
        Some(Error::Parse { line, .. }) => {
            assert!((1..=ptx.lines().count() as u32).contains(&line));
            refused += 1;
        }
        _ => ran += 1,
    };
    let (cases, table) = (Case::all(), Vec::from_iter(crate::arithmetic::table()));
    let donor: String = table.iter().map(|row| row.0.body.as_str()).collect();
    for _ in 0..rounds {
        for case in &cases {
            let ptx = mutate(&case.ptx, &case.ptx, &mut random);
            note(&ptx, case.run(&ptx, |launch| (launch.instruction_limit, launch.profile) = (100_000, true)).err());
        }
        for (kernel, _) in table.iter().skip(random.below(4)).step_by(4) {
            let mutant = kernel.clone().with(|kernel| kernel.body = mutate(&kernel.body, &donor, &mut random));
            note(&mutant.ptx(), mutant.run().err());
        }
    }
    assert!(refused > 0 && ran > 0);
}
