//! Hashes weights by value, and combines the hashes per GPU and per engine in the form of SGLang's reply.
//!
//! Version 1 of an entry's hash: its values are little-endian f64, with one zero and one NaN, in pieces of at most
//! 2¹⁷ (whole rows of a matrix, at least one). The hash is the XXH3-64 of the rank, the extents and each piece's
//! XXH3-64, all as little-endian u64.

use std::collections::BTreeMap;

use serde::Serialize;
use sha2::{Digest, Sha256};
use xxhash_rust::xxh3::xxh3_64;

use super::{Entry, Options, WeightSource};
use crate::Result;
use crate::error::ensure;

/// Where one role's weights sit in an engine. The default is the target model on a single GPU.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct ParallelismInfo {
    /// `target`, or another model on the same GPU, such as `draft`. The names of any other role get `<role>.` in front.
    pub role: String,
    /// The rank among those that split each layer.
    pub tp_rank: usize,
    /// How many split each layer.
    pub tp_size: usize,
    /// The rank among the replicas.
    pub dp_rank: usize,
    /// How many replicas there are.
    pub dp_size: usize,
    /// The pipeline stage.
    pub pp_rank: usize,
    /// How many stages there are.
    pub pp_size: usize,
    /// The rank among all processes.
    pub rank: usize,
    /// How many processes there are.
    pub size: usize,
}

impl Default for ParallelismInfo {
    fn default() -> Self {
        ParallelismInfo::tensor_parallel("target", crate::Rank { index: 0, count: 1 })
    }
}

impl ParallelismInfo {
    /// A role in an engine that has tensor parallelism only.
    pub fn tensor_parallel(role: &str, rank: crate::Rank) -> Self {
        let (role, (rank, size)) = (role.to_owned(), (rank.index, rank.count));
        ParallelismInfo {
            role,
            tp_rank: rank,
            tp_size: size,
            dp_rank: 0,
            dp_size: 1,
            pp_rank: 0,
            pp_size: 1,
            rank,
            size,
        }
    }
}

/// The checksums of one GPU.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct RankChecksums {
    /// 16 hex digits for each entry that is not skipped.
    pub checksums: BTreeMap<String, String>,
    /// The SHA-256 of each name and then its hash, in the order of the names.
    pub per_gpu_checksum: String,
    /// One item for each role.
    pub parallelism_info: Vec<ParallelismInfo>,
    /// Skips that match nothing, and entries that hold NaN.
    pub warnings: Vec<String>,
}

/// The checksums of an engine.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct ChecksumReport {
    /// The version of the entry hash. Only hashes of one version can be compared.
    pub version: u32,
    /// One item for each GPU.
    pub ranks: Vec<RankChecksums>,
    /// The SHA-256 of the ranks' `per_gpu_checksum`s, in order.
    pub per_engine_checksum: String,
}

impl ChecksumReport {
    /// Combines the ranks of one engine.
    pub fn new(ranks: Vec<RankChecksums>) -> Self {
        let per_engine_checksum = sha256(ranks.iter().map(|rank| &rank.per_gpu_checksum));
        ChecksumReport { version: 1, ranks, per_engine_checksum }
    }
}

/// Hashes the entries of each role on one GPU. Skips are matched against the names with their role in front.
pub fn checksum(roles: &[(ParallelismInfo, &dyn WeightSource)], options: &Options) -> Result<RankChecksums> {
    let (mut checksums, mut all_names, mut warnings) = (BTreeMap::new(), Vec::new(), Vec::new());
    for (ParallelismInfo { role, .. }, source) in roles {
        for name in source.names() {
            let full = if role == "target" { name.clone() } else { format!("{role}.{name}") };
            all_names.push(full.clone());
            if options.skips(&full) {
                continue;
            }
            let (hash, has_nan) = hash(&source.entry(&name)?).map_err(|error| error.in_layer(&full))?;
            warnings.extend(has_nan.then(|| format!("{full:?} holds NaN")));
            ensure!(checksums.insert(full.clone(), format!("{hash:016x}")).is_none(), "two entries are named {full:?}");
        }
    }
    warnings.extend(options.unmatched_skips(&all_names));
    let per_gpu_checksum = sha256(checksums.iter().flat_map(|(name, hash)| [name, hash]));
    let parallelism_info = roles.iter().map(|(info, _)| info.clone()).collect();
    Ok(RankChecksums { checksums, per_gpu_checksum, parallelism_info, warnings })
}

/// The entry's hash, and whether it holds NaN.
fn hash(entry: &Entry) -> Result<(u64, bool)> {
    let pieces = entry.map_pieces(|piece| {
        let values = entry.values(piece)?;
        let has_nan = values.iter().fold(false, |any, value| any | value.is_nan());
        let canonical = |value: f64| if value.is_nan() { u64::MAX } else { (value + 0.0).to_bits() };
        Ok((hash_words(values.into_iter().map(canonical)), has_nan))
    })?;
    let shape = entry.shape();
    let header = [shape.len()].into_iter().chain(shape).map(|extent| extent as u64);
    Ok((hash_words(header.chain(pieces.iter().map(|piece| piece.0))), pieces.iter().any(|piece| piece.1)))
}

fn hash_words(words: impl Iterator<Item = u64>) -> u64 {
    xxh3_64(words.map(u64::to_le_bytes).collect::<Vec<_>>().as_flattened())
}

fn sha256<'a>(texts: impl Iterator<Item = &'a String>) -> String {
    let digest = texts.fold(Sha256::new(), |hasher, text| hasher.chain_update(text)).finalize();
    digest.iter().map(|byte| format!("{byte:02x}")).collect()
}
