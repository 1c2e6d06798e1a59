//! Runs one recorded launch of a PTX kernel, on the simulator or on a GPU, and checks its outputs.
//!
//! A case is a folder with `kernel.ptx`, `launch.json` (the launch, its buffers and its checks) and `data.safetensors`
//! (the buffers' initial contents and the expected results).
//!
//! ```no_run
//! # use bittile_runtime::{Device, replay::Case};
//! let case = Case::read("ptx-corpus/sm80_w4a16")?;
//! let outcome = case.run(&Device::from_spec(&case.simulated_device()?)?)?;
//! assert!(outcome.report.passed);
//! # Ok::<(), bittile_runtime::Error>(())
//! ```

mod launch_file;
mod outcome;
mod scalar;

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::{Path, PathBuf};

use bittile_formats::HostTensor;
use safetensors::SafeTensors;

use self::launch_file::{BufferSpec, Kind, LaunchFile};
use self::outcome::Stored;
pub use self::outcome::{Check, Mismatch, Outcome, Report};
use bittile::{Buffer, Device, DeviceSpec, Error, Function, Launch, Module, Params, Result, Stream, TensorMap};

const PTX: &str = "kernel.ptx";
const LAUNCH: &str = "launch.json";
const DATA: &str = "data.safetensors";

/// A kernel, its launch, its data and its expected results.
#[derive(Debug)]
pub struct Case {
    folder: PathBuf,
    ptx: String,
    launch: LaunchFile,
    data: BTreeMap<String, Stored>,
}

fn in_file(path: PathBuf, message: impl Display) -> Error {
    Error::File { path, message: message.to_string() }
}

/// Refuses a device or a pipe, which could be read for ever.
fn read_file<T>(path: PathBuf, parse: impl FnOnce(Vec<u8>) -> Result<T, String>) -> Result<T> {
    let read = || match std::fs::metadata(&path)?.is_file() {
        true => std::fs::read(&path),
        false => Err(std::io::Error::other("this is not a regular file")),
    };
    read().map_err(|error| error.to_string()).and_then(parse).map_err(|message| in_file(path, message))
}

fn read_tensors(bytes: Vec<u8>) -> Result<BTreeMap<String, Stored>, String> {
    let file = SafeTensors::deserialize(&bytes).map_err(|error| format!("not a valid safetensors file: {error}"))?;
    let stored = file.iter().map(|(name, view)| {
        (name.to_owned(), Stored { dtype: view.dtype(), shape: view.shape().to_vec(), bytes: view.data().to_vec() })
    });
    Ok(stored.collect())
}

impl Case {
    /// Reads a case's folder, and checks that its files agree with each other.
    pub fn read(folder: impl AsRef<Path>) -> Result<Self> {
        let folder = folder.as_ref().to_owned();
        let case = Self {
            launch: read_file(folder.join(LAUNCH), |bytes| LaunchFile::parse(&String::from_utf8_lossy(&bytes)))?,
            ptx: read_file(folder.join(PTX), |bytes| Ok(String::from_utf8_lossy(&bytes).into_owned()))?,
            data: read_file(folder.join(DATA), read_tensors)?,
            folder,
        };
        let LaunchFile { buffers, checks, lines, .. } = &case.launch;
        for ((name, buffer), &line) in buffers.iter().zip(&lines.buffers) {
            case.decode(name, buffer, line)?;
        }
        for (check, &line) in checks.iter().zip(&lines.checks) {
            case.decode(&check.expected, case.named(buffers, &check.buffer, line)?, line)?;
        }
        Ok(case)
    }

    /// The files that it was read from.
    pub fn files(&self) -> [PathBuf; 3] {
        [PTX, LAUNCH, DATA].map(|name| self.folder.join(name))
    }

    /// The oldest simulated GPU that runs the case's target.
    pub fn simulated_device(&self) -> Result<DeviceSpec> {
        #[cfg(feature = "sim")]
        if let Some(gpu) = bittile_sim::Gpu::for_target(&self.launch.target) {
            return Ok(DeviceSpec::Sim(gpu.id.to_owned()));
        }
        Err(self.at(self.launch.lines.target, format!("this build simulates no GPU that runs {}", self.launch.target)))
    }

    /// Launches the kernel once on fresh buffers. Wrong values and hazards are in the report; they are not errors.
    pub fn run(&self, device: &Device) -> Result<Outcome> {
        let LaunchFile { grid, block, cluster, dynamic_shared_bytes, lines, .. } = &self.launch;
        let module = Module::load(device, &self.ptx).map_err(|error| match error {
            Error::InvalidPtx { message } => in_file(self.folder.join(PTX), message),
            other => other,
        })?;
        let function = module.function(&self.launch.entry).map_err(|error| self.at(lines.entry, error))?;
        let upload = |name| Ok((String::clone(name), Buffer::from_bytes(device, &self.data[name].bytes)?));
        let buffers = self.launch.buffers.keys().map(upload).collect::<Result<BTreeMap<_, _>>>()?;
        let params = self.pack(&function, &buffers)?;

        let stream = Stream::new(device)?;
        let mut launch = Launch::new(*grid, *block).shared_bytes(*dynamic_shared_bytes);
        // GPUs before Hopper refuse even a cluster of one.
        launch.cluster = cluster.filter(|&cluster| cluster != [1; 3]);
        // SAFETY: the buffers outlive the wait below. What the kernel does with them is what the case is run to find.
        let hazards = match unsafe { stream.launch(&function, &launch, params.as_bytes()) } {
            Ok(()) => Vec::new(),
            Err(Error::Hazards { hazards, .. }) => hazards,
            Err(error @ Error::BadLaunch { .. }) => return Err(self.at(lines.grid, error)),
            Err(error) => return Err(error),
        };
        stream.synchronize()?;

        let download = |(name, buffer): (String, Buffer)| {
            let Stored { dtype, shape, .. } = &self.data[&name];
            Ok((name, Stored { dtype: *dtype, shape: shape.clone(), bytes: buffer.to_vec(&stream)? }))
        };
        let results = buffers.into_iter().map(download).collect::<Result<BTreeMap<_, _>>>()?;
        let report = Report::new(&self.launch, device, self.compare(&results)?, hazards);
        Ok(Outcome { report, buffers: results })
    }

    fn pack<'a>(&self, function: &'a Function, buffers: &BTreeMap<String, Buffer>) -> Result<Params<'a>> {
        let LaunchFile { params: listed, lines, .. } = &self.launch;
        let (given, taken) = (listed.len(), function.param_slots().len());
        if given != taken {
            return Err(
                self.at(lines.param_list, format!("{given} parameters are listed, and the kernel takes {taken}"))
            );
        }
        let mut params = function.params();
        let types = bittile::param_types(&self.ptx, &self.launch.entry);
        for (index, (param, &line)) in listed.iter().zip(&lines.params).enumerate() {
            let size = function.param_slots()[index].len();
            let scalar = |value, element| {
                let declared = types.get(index).copied().unwrap_or_default();
                scalar::bytes(value, param.size.unwrap_or(size), element, declared).map_err(|why| self.at(line, why))
            };
            let address = |name| self.named(buffers, name, line).map(Buffer::address);
            let pushed = match (param.kind, &param.buffer, &param.value, param.element, &param.encode_tiled) {
                (Kind::Buffer, Some(buffer), None, None, None) => params.push(address(buffer)?),
                (Kind::Scalar, None, Some(value), element, None) => params.push(&scalar(value, element)?[..]),
                (Kind::Null, None, None, None, None) => params.push(&vec![0; size][..]),
                (Kind::TensorMap, Some(buffer), None, None, Some(encode_tiled)) => encode_tiled
                    .at(address(buffer)?)
                    .and_then(|spec| params.push(&TensorMap::encode(function.device(), &spec)?)),
                (kind, ..) => return Err(self.at(line, kind.rule())),
            };
            pushed.map_err(|error| self.at(line, error))?;
            if let Some(stated) = param.size.filter(|&stated| stated != size) {
                return Err(self.at(line, format!("parameter {index} has {size} bytes, not {stated}")));
            }
        }
        Ok(params)
    }

    fn compare(&self, results: &BTreeMap<String, Stored>) -> Result<Vec<Check>> {
        let compare = |(check, &line): (&launch_file::CheckSpec, _)| {
            let spec = &self.launch.buffers[&check.buffer];
            let got = HostTensor::new(spec.element, &spec.shape, results[&check.buffer].bytes.clone())?;
            Ok(Check::new(check, &got.to_f64(), &self.decode(&check.expected, spec, line)?.to_f64()))
        };
        self.launch.checks.iter().zip(&self.launch.lines.checks).map(compare).collect()
    }

    /// A tensor of the data file, as the elements that `spec` says it holds.
    fn decode(&self, name: &str, spec: &BufferSpec, line: usize) -> Result<HostTensor> {
        let stored = self.data.get(name).ok_or_else(|| self.at(line, format!("{DATA} has no tensor `{name}`")))?;
        if stored.bytes.len() != spec.bytes {
            return Err(
                self.at(line, format!("`{name}` has {} bytes in {DATA}, not {}", stored.bytes.len(), spec.bytes))
            );
        }
        HostTensor::new(spec.element, &spec.shape, stored.bytes.clone()).map_err(|error| self.at(line, error))
    }

    fn named<'a, T>(&self, buffers: &'a BTreeMap<String, T>, name: &str, line: usize) -> Result<&'a T> {
        buffers.get(name).ok_or_else(|| self.at(line, format!("there is no buffer `{name}`")))
    }

    fn at(&self, line: usize, message: impl Display) -> Error {
        in_file(self.folder.join(LAUNCH), format!("{message} at line {line}"))
    }
}
