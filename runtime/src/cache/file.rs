//! A bundle's file: the line `bittile bundle 2`, then gzipped JSON, whose checksum catches damage.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::Path;

use bittile_formats::replace_file;
use flate2::Compression;
use flate2::bufread::GzDecoder;
use flate2::write::GzEncoder;

use super::contents::Contents;
use super::{format1, key};

const MAGIC: &str = "bittile bundle ";
pub(super) const FORMAT: u32 = 2;
/// No first line is longer.
const HEADER_BYTES: u64 = 32;

pub(super) fn write(path: &Path, contents: &Contents) -> io::Result<()> {
    replace_file(path, |mut file: &File| {
        writeln!(file, "{MAGIC}{FORMAT}")?;
        let mut zipped = GzEncoder::new(file, Compression::fast());
        zipped.write_all(&serde_json::to_vec(contents)?)?;
        zipped.try_finish()
    })
}

pub(super) fn read(path: &Path) -> Result<Contents, String> {
    let mut file = BufReader::new(File::open(path).map_err(|error| error.to_string())?);
    let mut header = Vec::new();
    (&mut file).take(HEADER_BYTES).read_until(b'\n', &mut header).map_err(|error| error.to_string())?;
    let number = header.strip_prefix(MAGIC.as_bytes()).ok_or("this is not a bittile bundle")?;
    let format = str::from_utf8(number).ok().and_then(|line| line.strip_suffix('\n')?.parse().ok());
    let format: u32 = format.ok_or_else(|| match number.ends_with(b"\r\n") {
        true => damaged("its line ends were changed, as by a copy in text mode"),
        false => damaged("its first line names no format"),
    })?;
    if !(1..=FORMAT).contains(&format) {
        return Err(unknown_format(format));
    }
    let mut json = Vec::new();
    GzDecoder::new(file).read_to_end(&mut json).map_err(damaged)?;
    if format == FORMAT {
        // The checksum has passed, so the file is as it was written.
        let unknown = |error| format!("the bundle holds what this release does not know ({error}); update bittile");
        return serde_json::from_slice(&json).map_err(unknown);
    }
    let old: format1::File = serde_json::from_slice(&json).map_err(damaged)?;
    if old.weight_layout != key::FIRST_PACKING {
        return Err(format!("its kernels read weight layout {}, which is unknown; export it again", old.weight_layout));
    }
    migrate(old.bundle, &old.compiler)
}

pub(super) fn migrate(old: format1::Entries, compiler: &str) -> Result<Contents, String> {
    format1::bundle(old, compiler).ok_or_else(|| damaged("a key cannot be read"))
}

pub(super) fn unknown_format(format: u32) -> String {
    format!("the bundle has format \"{format}\", and this release reads formats 1 to {FORMAT}; update bittile")
}

fn damaged(cause: impl Display) -> String {
    format!("the bundle is damaged ({cause}); copy or export it again")
}

/// Waits for other processes that add to `path`, and keeps them waiting until the result is dropped.
///
/// The lock is on the folder, since the file may not exist yet, and is replaced by each write.
pub(super) fn lock(path: &Path) -> io::Result<File> {
    let path = path.canonicalize().or_else(|_| std::path::absolute(path))?;
    let folder = File::open(path.parent().unwrap_or(&path))?;
    folder.lock()?;
    Ok(folder)
}
