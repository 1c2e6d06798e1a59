//! safetensors files: read through a memory map, and written so that a failure leaves the old file in place.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{BufWriter, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use atomic_write_file::AtomicWriteFile;
use bytes::Bytes;
use memmap2::Mmap;
use safetensors::tensor::{Metadata, TensorInfo};
use safetensors::{Dtype, SafeTensorError, SafeTensors};

use crate::error::ensure;
use crate::{DType, Error, HostTensor, Result};

const STORED_AS: [(DType, Dtype); 10] = [
    (DType::F32, Dtype::F32),
    (DType::F16, Dtype::F16),
    (DType::Bf16, Dtype::BF16),
    (DType::I32, Dtype::I32),
    (DType::I8, Dtype::I8),
    (DType::U8, Dtype::U8),
    (DType::E4m3, Dtype::F8_E4M3),
    (DType::E5m2, Dtype::F8_E5M2),
    (DType::E2m1, Dtype::F4),
    (DType::E8m0, Dtype::F8_E8M0),
];

/// A tensor of any type that safetensors has.
#[derive(Clone, Debug)]
pub(crate) struct RawTensor {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub data: Bytes,
}

impl RawTensor {
    /// The element type, if bittile has it.
    pub fn known_dtype(&self) -> Option<DType> {
        STORED_AS.iter().find(|(_, stored)| *stored == self.dtype).map(|&(dtype, _)| dtype)
    }

    /// The tensor, with `I64` narrowed to `I32` and `F64` rounded to `F32`: those are what numpy and torch default to.
    pub fn to_host(&self) -> Result<HostTensor> {
        let wide = self.data.as_chunks::<8>().0.iter();
        match (self.known_dtype(), self.dtype) {
            (Some(dtype), _) => HostTensor::from_shared(dtype, &self.shape, self.data.clone()),
            (_, Dtype::F64) => {
                HostTensor::from_bits(DType::F32, &self.shape, wide.map(|x| (f64::from_le_bytes(*x) as f32).to_bits()))
            }
            (_, Dtype::I64) => {
                let narrow = |x| i32::try_from(x).map_err(|_| Error::Invalid(format!("{x} does not fit in 32 bits")));
                let values = wide.map(|x| narrow(i64::from_le_bytes(*x))).collect::<Result<Vec<_>>>()?;
                HostTensor::from_i32(&self.shape, &values)
            }
            (_, other) => Err(Error::Unsupported(format!("the element type {other}"))),
        }
    }
}

/// Bytes of a mapped file. Dropping them gives their pages back, so that reading a model layer by layer keeps only
/// one layer resident.
struct Window {
    map: Arc<Mmap>,
    range: Range<usize>,
}

impl AsRef<[u8]> for Window {
    fn as_ref(&self) -> &[u8] {
        &self.map[self.range.clone()]
    }
}

#[cfg(unix)]
impl Drop for Window {
    fn drop(&mut self) {
        let advice = memmap2::UncheckedAdvice::DontNeed;
        // SAFETY: the mapping is a read-only view of a file, so discarded pages come back with the same contents.
        // A failure only leaves them resident.
        let _ = unsafe { self.map.unchecked_advise_range(advice, self.range.start, self.range.len()) };
    }
}

/// An open safetensors file. Only its header is read until a tensor is used.
///
/// The file must not be rewritten in place while it, or a tensor from it, is alive. Replacing it is safe.
#[derive(Debug)]
pub struct TensorFile {
    path: PathBuf,
    map: Arc<Mmap>,
    data_start: usize,
    tensors: BTreeMap<String, TensorInfo>,
    notes: HashMap<String, String>,
}

/// Opens a regular file, refusing the text stub that Git LFS leaves in place of a large one.
pub(crate) fn map_file(path: &Path) -> Result<Mmap> {
    ensure!(std::fs::metadata(path)?.is_file(), "this is not a regular file");
    // SAFETY: the mapping is only read. That no one rewrites the file meanwhile is the documented condition of use.
    let map = unsafe { Mmap::map(&File::open(path)?)? };
    ensure!(
        !map.starts_with(b"version https://git-lfs"),
        "this is a Git LFS pointer, not the file itself; fetch it with `git lfs pull`"
    );
    Ok(map)
}

impl TensorFile {
    /// The largest header that is read, in bytes.
    pub const MAX_HEADER_BYTES: u64 = 100_000_000;

    /// Maps the file and checks its header against its size.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let open = || {
            let map = map_file(path)?;
            let (header, metadata) = SafeTensors::read_metadata(&map).map_err(|error| explain(&error, &map))?;
            let tensors = metadata.tensors().into_iter().map(|(name, info)| (name, info.clone())).collect();
            let notes = metadata.metadata().clone().unwrap_or_default();
            Ok(Self { notes, ..Self::from_parts(path, Arc::new(map), 8 + header, tensors) })
        };
        open().map_err(|error: Error| error.in_file(path))
    }

    /// A file of any container, whose `tensors` the caller has found to lie in the bytes from `data_start` on.
    pub(crate) fn from_parts(
        path: &Path,
        map: Arc<Mmap>,
        data_start: usize,
        tensors: BTreeMap<String, TensorInfo>,
    ) -> Self {
        TensorFile { path: path.to_owned(), map, data_start, tensors, notes: HashMap::new() }
    }

    /// The path that was opened.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The names of the tensors, sorted.
    pub fn names(&self) -> Vec<String> {
        self.tensors.keys().cloned().collect()
    }

    /// One tensor, borrowed from the map. `I64` is narrowed to `I32`, and `F64` rounded to `F32`.
    pub fn get(&self, name: &str) -> Result<HostTensor> {
        let tensor = match self.raw(name) {
            Some(raw) => raw.to_host().map_err(|error| Error::Invalid(format!("tensor {name}: {error}"))),
            None => Err(Error::NotFound(format!("there is no tensor {name:?}; {}", some_of(&self.names())))),
        };
        tensor.map_err(|error| error.in_file(&self.path))
    }

    pub(crate) fn info(&self, name: &str) -> Option<&TensorInfo> {
        self.tensors.get(name)
    }

    /// An entry of the header's free-form metadata.
    pub(crate) fn note(&self, key: &str) -> Option<&str> {
        self.notes.get(key).map(String::as_str)
    }

    pub(crate) fn raw(&self, name: &str) -> Option<RawTensor> {
        self.window(name, None)
    }

    /// A tensor, or one index of its leading axis, which the caller has checked.
    pub(crate) fn window(&self, name: &str, index: Option<usize>) -> Option<RawTensor> {
        let TensorInfo { dtype, shape, data_offsets: (start, end) } = self.info(name)?;
        let (shape, len) =
            if index.is_some() { (&shape[1..], (end - start) / shape[0]) } else { (&shape[..], end - start) };
        let start = self.data_start + start + index.unwrap_or(0) * len;
        let data = Bytes::from_owner(Window { map: self.map.clone(), range: start..start + len });
        Some(RawTensor { dtype: *dtype, shape: shape.to_vec(), data })
    }

    /// Writes `tensors` to `path`. The file appears whole or not at all.
    pub fn write(path: impl AsRef<Path>, tensors: &[(&str, &HostTensor)]) -> Result<()> {
        // Wide types first keep every tensor aligned.
        let mut tensors = tensors.to_vec();
        tensors.sort_by_key(|(name, tensor)| (std::cmp::Reverse(tensor.dtype().bits()), *name));
        let listed = tensors.iter().map(|(name, tensor)| (name.to_string(), tensor.dtype(), tensor.shape().to_vec()));
        write_streamed(path.as_ref(), listed.collect(), |out| {
            Ok(tensors.iter().try_for_each(|(_, tensor)| out.write_all(tensor.bytes()))?)
        })
    }
}

/// "it has a, b, c and 4 more", for a message about a missing name.
pub(crate) fn some_of(names: &[String]) -> String {
    match names.len() {
        0 => "there are none".into(),
        1..=6 => format!("there are {}", names.join(", ")),
        count => format!("there are {} and {} more", names[..5].join(", "), count - 5),
    }
}

fn explain(error: &SafeTensorError, file: &[u8]) -> Error {
    let header = file.first_chunk().map_or(0, |bytes| u64::from_le_bytes(*bytes));
    let (len, limit) = (file.len(), TensorFile::MAX_HEADER_BYTES);
    match error {
        SafeTensorError::HeaderTooLarge if file.get(8) == Some(&b'{') => {
            Error::Limit(format!("the header of {header} bytes is past the limit of {limit}"))
        }
        SafeTensorError::HeaderTooLarge => Error::Invalid(format!(
            "this is not a safetensors file: it starts with a header size of {header} bytes, past the limit of {limit}"
        )),
        SafeTensorError::HeaderTooSmall | SafeTensorError::InvalidHeaderLength => {
            Error::Invalid(format!("the file is truncated: it ends inside its header, after {len} bytes"))
        }
        SafeTensorError::MetadataIncompleteBuffer => Error::Invalid(format!(
            "the file is truncated or has trailing data: its {len} bytes are not the size that its header describes"
        )),
        other => Error::Invalid(format!("this is not a valid safetensors file: {other}")),
    }
}

/// Writes a header for `tensors`, then lets `data` write their bytes in that order.
pub(crate) fn write_streamed(
    path: &Path,
    tensors: Vec<(String, DType, Vec<usize>)>,
    data: impl FnOnce(&mut dyn Write) -> Result<()>,
) -> Result<()> {
    let in_file = |error: Error| if matches!(error, Error::InFile { .. }) { error } else { error.in_file(path) };
    let header = header(tensors).map_err(in_file)?;
    let fill = |file: &File| {
        let mut out = BufWriter::new(file);
        out.write_all(&(header.len() as u64).to_le_bytes())?;
        out.write_all(&header)?;
        data(&mut out)?;
        Ok(out.flush()?)
    };
    replace_file(path, fill).map_err(in_file)
}

fn header(tensors: Vec<(String, DType, Vec<usize>)>) -> Result<Vec<u8>> {
    let (mut infos, mut offset, mut seen) = (Vec::new(), 0, std::collections::HashSet::new());
    for (name, dtype, shape) in tensors {
        ensure!(name != "__metadata__" && seen.insert(name.clone()), "the tensor name {name:?} is taken");
        let Some(&(_, stored)) = STORED_AS.iter().find(|(known, _)| *known == dtype) else {
            return Err(Error::Unsupported(format!("{dtype} in a safetensors file (tensor {name})")));
        };
        let end = offset + dtype.bytes_for(shape.iter().product());
        infos.push((name, TensorInfo { dtype: stored, shape, data_offsets: (offset, end) }));
        offset = end;
    }
    let metadata = Metadata::new(None, infos).map_err(|error| Error::Invalid(error.to_string()))?;
    let mut header = serde_json::to_vec(&metadata).map_err(std::io::Error::from)?;
    header.resize(header.len().next_multiple_of(8), b' ');
    Ok(header)
}

/// The file that a write to `path` reaches, with all links followed. It need not exist yet.
#[doc(hidden)]
pub fn destination(path: &Path) -> PathBuf {
    let path = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
    let is_missing = path.metadata().is_err_and(|error| error.kind() == std::io::ErrorKind::NotFound);
    let Some((folder, name)) = path.parent().zip(path.file_name()).filter(|_| is_missing) else {
        return path.canonicalize().unwrap_or(path);
    };
    match path.read_link() {
        Ok(target) => destination(&folder.join(target)),
        Err(_) => destination(folder).join(name),
    }
}

/// Lets `fill` write a new file, and moves it to `path` only once it is whole. After a failure the old file is intact.
/// A symbolic link stays, and what it points to is replaced.
pub fn replace_file<E: From<std::io::Error>>(path: &Path, fill: impl FnOnce(&File) -> Result<(), E>) -> Result<(), E> {
    let path = &destination(path);
    // Renaming over a device or a pipe would remove it.
    if path.symlink_metadata().is_ok_and(|found| !found.is_file()) {
        return fill(&File::create(path)?);
    }
    // On Linux the new file has no name until it is whole, so nothing stays behind if the process is killed.
    let new = AtomicWriteFile::open(path)?;
    fill(new.as_file())?;
    // `commit` syncs too, but only after it has given the file a temporary name.
    new.as_file().sync_all()?;
    Ok(new.commit()?)
}
