//! One GGUF file: its keys, and where its tensors lie. Nothing is allocated on the word of a count in the file.
//!
//! The crates that parse GGUF refuse ordinary files: those of version 2, with a key such as `gpt-oss.block_count`, or
//! with one tensor of a type newer than they are.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use memmap2::Mmap;
use safetensors::Dtype;
use safetensors::tensor::TensorInfo;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::error::ensure;
use crate::ggml::{Kind, TYPES};
use crate::tensor_file::map_file;
use crate::{Error, Result, TensorFile};

pub(super) const MAGIC: &[u8; 4] = b"GGUF";
const MOST_ENTRIES: u64 = 1 << 20;
/// Of an array that is asked for. Vocabularies and their merges have up to half a million.
const MOST_ELEMENTS: u64 = 1 << 22;
const MOST_NESTING: u32 = 8;
const MOST_AXES: u32 = 4;
const STRING: u32 = 8;
const ARRAY: u32 = 9;

/// A file's keys. A value is parsed when it is asked for, since most of a header is the tokenizer.
#[derive(Debug)]
pub(super) struct Keys {
    map: Arc<Mmap>,
    /// The type of each value, and its position.
    places: BTreeMap<String, (u32, usize)>,
}

impl Keys {
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let Some(&(kind, at)) = self.places.get(key) else { return Ok(None) };
        let parse = || serde_json::from_value(Cursor { file: &self.map, at }.value(kind)?).map_err(invalid);
        parse().map(Some).map_err(|error| Error::Invalid(format!("the key {key:?}: {error}")))
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.places.keys().map(String::as_str)
    }

    pub fn require<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| Error::Invalid(format!("the key {key:?} is missing")))
    }
}

/// An open file. A quantized tensor is one of bytes, with a row of blocks on its last axis.
pub(super) struct Container {
    pub keys: Keys,
    pub tensors: TensorFile,
    /// The type of each quantized tensor, by its number.
    pub quantized: BTreeMap<String, u32>,
}

/// The name and the meaning of a type, if it is known.
pub(super) fn type_of(number: u32) -> Option<(&'static str, Kind)> {
    TYPES.iter().find(|known| known.0 == number).map(|&(_, name, kind)| (name, kind))
}

impl Container {
    pub fn open(path: &Path) -> Result<Self> {
        Self::read(path).map_err(|error| error.in_file(path))
    }

    fn read(path: &Path) -> Result<Self> {
        let map = Arc::new(map_file(path)?);
        ensure!(map.starts_with(MAGIC), "this is not a GGUF file: it does not start with \"GGUF\"");
        let mut cursor = Cursor { file: &map, at: MAGIC.len() };
        match cursor.u32()? {
            2 | 3 => {}
            other if matches!(other.swap_bytes(), 1..=3) => return Err(Error::Unsupported("big-endian GGUF".into())),
            other => return Err(Error::Unsupported(format!("GGUF of version {other}, and not 2 or 3,"))),
        }
        let [tensor_count, key_count] = [cursor.count("tensors", MOST_ENTRIES)?, cursor.count("keys", MOST_ENTRIES)?];
        let mut places = BTreeMap::new();
        for _ in 0..key_count {
            let (key, kind) = (cursor.text()?, cursor.u32()?);
            ensure!(places.insert(key.clone(), (kind, cursor.at)).is_none(), "the key {key:?} is there twice");
            cursor.skip(kind, MOST_NESTING)?;
        }
        let keys = Keys { map: map.clone(), places };
        let mut entries = (0..tensor_count).map(|_| cursor.entry()).collect::<Result<Vec<_>>>()?;

        let alignment: u32 = keys.get("general.alignment")?.unwrap_or(32);
        ensure!(alignment.is_power_of_two(), "the alignment {alignment} is no power of two");
        let start = cursor.at.next_multiple_of(alignment as usize);
        let (mut infos, mut quantized) = (BTreeMap::new(), BTreeMap::new());
        let len = map.len().saturating_sub(start) as u64;
        // An empty tensor shares its offset with the next.
        entries.sort_by_key(|entry| (entry.offset, !entry.shape.contains(&0)));
        for (index, entry) in entries.iter().enumerate() {
            let name = &entry.name;
            let info = entry.info(entries.get(index + 1), len, alignment);
            let info = info.map_err(|error| Error::Invalid(format!("the tensor {name}: {error}")))?;
            if !matches!(type_of(entry.kind), Some((_, Kind::Plain(_)))) {
                quantized.insert(name.clone(), entry.kind);
            }
            ensure!(infos.insert(name.clone(), info).is_none(), "the tensor {name} is there twice");
        }
        let start = start.min(map.len());
        Ok(Container { keys, tensors: TensorFile::from_parts(path, map, start, infos), quantized })
    }
}

/// A tensor as the header lists it.
struct Entry {
    name: String,
    /// The innermost axis comes last.
    shape: Vec<u64>,
    kind: u32,
    offset: u64,
}

impl Entry {
    /// `next` follows it among the `len` bytes of all tensors. One of an unknown type has the bytes up to there.
    fn info(&self, next: Option<&Entry>, len: u64, alignment: u32) -> Result<TensorInfo> {
        let (start, limit) = (self.offset, next.map_or(len, |next| next.offset));
        ensure!(start.is_multiple_of(alignment.into()), "its offset {start} is no multiple of {alignment}");
        let (dtype, shape) = match (type_of(self.kind), &self.shape[..]) {
            (Some((_, Kind::Plain(dtype))), shape) => (dtype, shape.to_vec()),
            (Some((name, kind)), [outer @ .., cols]) => {
                let [values, bytes] = kind.block();
                ensure!(cols.is_multiple_of(values), "its rows of {cols} are not whole {name} blocks of {values}");
                (Dtype::U8, [outer, &[(cols / values).saturating_mul(bytes)]].concat())
            }
            _ => (Dtype::U8, vec![limit.saturating_sub(start)]),
        };
        let size = shape.iter().try_fold(dtype.bitsize() as u64 / 8, |size, &side| size.checked_mul(side.max(1)));
        let size = size.ok_or_else(|| invalid(format_args!("its shape {:?} is too large", self.shape)))?;
        let end = start.saturating_add(if shape.contains(&0) { 0 } else { size });
        ensure!(end <= len, "the file is truncated: it ends {} bytes before this does", end - len);
        ensure!(end <= limit, "it overlaps {}", next.map_or("", |next| &next.name));
        let shape = shape.into_iter().map(|side| side as usize).collect();
        Ok(TensorInfo { dtype, shape, data_offsets: (start as usize, end as usize) })
    }
}

fn invalid(what: impl ToString) -> Error {
    Error::Invalid(what.to_string())
}

/// The size of a value that is neither a string nor an array.
fn size_of(kind: u32) -> Result<u64> {
    match kind {
        0 | 1 | 7 => Ok(1),
        2 | 3 => Ok(2),
        4..=6 => Ok(4),
        10..=12 => Ok(8),
        _ => Err(invalid(format_args!("the header is damaged: a value has the type {kind}"))),
    }
}

/// A position in a file's header.
struct Cursor<'a> {
    file: &'a [u8],
    at: usize,
}

impl<'a> Cursor<'a> {
    fn take(&mut self, len: u64) -> Result<&'a [u8]> {
        let (end, limit) = (len.saturating_add(self.at as u64), TensorFile::MAX_HEADER_BYTES);
        let total = self.file.len();
        ensure!(end <= total as u64, "the file is truncated or damaged: its header runs past its {total} bytes");
        if end > limit {
            return Err(Error::Limit(format!("the header is past the limit of {limit} bytes")));
        }
        Ok(&self.file[std::mem::replace(&mut self.at, end as usize)..end as usize])
    }

    /// An unsigned integer of up to 8 bytes.
    fn unsigned(&mut self, len: u64) -> Result<u64> {
        Ok(self.take(len)?.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte)))
    }

    fn u32(&mut self) -> Result<u32> {
        Ok(self.unsigned(4)? as u32)
    }

    fn count(&mut self, what: &str, most: u64) -> Result<u64> {
        match self.unsigned(8)? {
            count if count <= most => Ok(count),
            count => Err(Error::Limit(format!("{count} {what} are past the limit of {most}"))),
        }
    }

    /// Some vocabularies hold single bytes of a character.
    fn text(&mut self) -> Result<String> {
        let len = self.unsigned(8)?;
        Ok(String::from_utf8_lossy(self.take(len)?).into_owned())
    }

    fn skip(&mut self, kind: u32, nesting: u32) -> Result<()> {
        let len = match kind {
            STRING => self.unsigned(8)?,
            ARRAY => match (self.u32()?, self.unsigned(8)?) {
                (inner @ (STRING | ARRAY), count) => {
                    ensure!(nesting > 0, "arrays are nested more than {MOST_NESTING} deep");
                    return (0..count).try_for_each(|_| self.skip(inner, nesting - 1));
                }
                (inner, count) => size_of(inner)?.saturating_mul(count),
            },
            _ => size_of(kind)?,
        };
        self.take(len).map(drop)
    }

    /// A value that has been skipped once, and so is whole.
    fn value(&mut self, kind: u32) -> Result<Value> {
        let (bits, spare) = match kind {
            STRING => return self.text().map(Value::from),
            ARRAY => {
                let inner = self.u32()?;
                return (0..self.count("elements", MOST_ELEMENTS)?).map(|_| self.value(inner)).collect();
            }
            _ => (self.unsigned(size_of(kind)?)?, 64 - 8 * size_of(kind)?),
        };
        Ok(match kind {
            1 | 3 | 5 | 11 => ((bits << spare) as i64 >> spare).into(),
            6 => f32::from_bits(bits as u32).into(),
            7 => (bits != 0).into(),
            12 => f64::from_bits(bits).into(),
            _ => bits.into(),
        })
    }

    fn entry(&mut self) -> Result<Entry> {
        let (name, axes) = (self.text()?, self.u32()?);
        ensure!(axes <= MOST_AXES, "the tensor {name:.80} has {axes} axes, and the most is {MOST_AXES}");
        let mut shape = (0..axes).map(|_| self.unsigned(8)).collect::<Result<Vec<_>>>()?;
        shape.reverse();
        Ok(Entry { name, shape, kind: self.u32()?, offset: self.unsigned(8)? })
    }
}
