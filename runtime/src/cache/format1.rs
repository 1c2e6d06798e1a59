//! Reads the bundles and tuning results of release 0.1, and gives them today's keys.
//!
//! A key there is the kernel's path, the JSON of its parameters, and then either an architecture and nine numbers of a
//! tiling, or a mode and a range of M.

use std::collections::BTreeMap;
use std::sync::Arc;

use bittile_compiler::Tiling;
use bittile_compiler::lang::{ActivationsSpec, MatrixSpec, WeightsSpec};
use serde::Deserialize;

use super::contents::{Bundled, Choice, Contents};
use super::{Compiled, key, slot_release};
use crate::kernel::Spec;
use crate::tune::{Record, Span};

/// The kernels whose problems name their number of tokens in the mode, where it is at most 8.
const MOE_GEMMS: &str = "bittile_kernels::moe::kernels::gemm::";
const EXACT_TOKENS: &str = " at M=";

#[derive(Deserialize)]
pub(super) struct File {
    pub compiler: String,
    pub weight_layout: u32,
    pub bundle: Entries,
}

#[derive(Deserialize)]
pub(super) struct Entries {
    variants: BTreeMap<String, Entry>,
    choices: BTreeMap<String, Vec<Choice>>,
}

#[derive(Deserialize)]
struct Entry {
    ir: String,
    compiled: Compiled,
}

#[derive(Deserialize)]
struct Parameter {
    spec: StoredSpec,
    writable: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum StoredSpec {
    Absent,
    Matrix(MatrixSpec),
    Weights(WeightsSpec),
    Activations(ActivationsSpec),
    Integer,
    Float,
    Counters(bool),
    Value(Result<String, String>),
}

impl From<StoredSpec> for Spec {
    fn from(stored: StoredSpec) -> Self {
        match stored {
            StoredSpec::Absent => Self::Absent,
            StoredSpec::Matrix(spec) => Self::Matrix(spec),
            StoredSpec::Weights(spec) => Self::Weights(spec),
            StoredSpec::Activations(spec) => Self::Activations(spec),
            StoredSpec::Integer => Self::Integer,
            StoredSpec::Float => Self::Float,
            StoredSpec::Counters(present) => Self::Counters(present),
            StoredSpec::Value(text) => Self::Value(text),
        }
    }
}

/// The start of a key, in today's text, and what follows it.
struct Parsed<'a> {
    family: String,
    specs: Vec<Spec>,
    rest: &'a str,
}

fn parse(old: &str) -> Option<Parsed<'_>> {
    let (id, json) = old.split_at(old.find('[')?);
    let mut values = serde_json::Deserializer::from_str(json).into_iter::<Vec<Parameter>>();
    let parameters = values.next()?.ok()?.into_iter().map(|parameter| (parameter.spec.into(), parameter.writable));
    let (specs, writable): (Vec<Spec>, Vec<bool>) = parameters.unzip();
    let family = key::family(id, specs.iter().zip(writable), key::FIRST_PACKING);
    Some(Parsed { family, specs, rest: json[values.byte_offset()..].strip_prefix(' ')? })
}

/// The subject and the range of a problem.
fn problem(old: &str) -> Option<(String, Span)> {
    let Parsed { family, rest, .. } = parse(old)?;
    let (mode, rows) = rest.rsplit_once(" m=")?;
    if let Some((before, after)) = mode.split_once(EXACT_TOKENS).filter(|_| old.starts_with(MOE_GEMMS)) {
        let (tokens, after) = after.split_once(' ')?;
        let last: usize = tokens.parse().ok()?;
        return Some((key::subject(&family, &format!("{before} {after}")), Span { first: last / 2 + 1, last }));
    }
    let (first, last) = rows.split_once("..=")?;
    Some((key::subject(&family, mode), Span { first: first.parse().ok()?, last: last.parse().ok()? }))
}

/// The architecture and the tiling.
fn variant(rest: &str) -> Option<(u32, Tiling)> {
    let (sm, numbers) = rest.strip_prefix("sm_")?.split_once(' ')?;
    let [m, n, k, warps, stages, blocks, split, persistent, invariant] = serde_json::from_str(numbers).ok()?;
    let tiling = Tiling::new(m, n, k).warps(warps).stages(stages).blocks(blocks).split(split).persistent(persistent);
    Some((sm.parse().ok()?, tiling.batch_invariant(invariant != 0)))
}

/// `None` if a key cannot be read.
pub(super) fn bundle(old: Entries, compiler: &str) -> Option<Contents> {
    let mut contents = Contents::default();
    for (old, Entry { ir, mut compiled }) in old.variants {
        let Parsed { family, specs, rest } = parse(&old)?;
        let (sm, tiling) = variant(rest)?;
        for spec in specs {
            if let Spec::Weights(w) = spec {
                contents.unplanned.insert(key::unplanned(sm, w.layout.code, w.layout.operand, w.n));
            }
        }
        slot_release::repair(&mut compiled.ptx);
        let bundled = Bundled { tiling, ir, compiler: compiler.to_owned(), compiled: Arc::new(compiled) };
        contents.add_variant(key::variants(&family, sm), bundled);
    }
    for (old, choices) in old.choices {
        let (subject, rows) = problem(&old)?;
        choices.into_iter().for_each(|choice| contents.add_choice(subject.clone(), Choice { rows, ..choice }));
    }
    Some(contents)
}

pub(super) fn record(old: Record) -> Option<Record> {
    let (problem, rows) = problem(&old.problem)?;
    Some(Record { format: Record::FORMAT, problem, rows, ..old })
}
