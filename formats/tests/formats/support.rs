//! Finds the reference cases, and makes edited copies of them.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::path::{Path, PathBuf};

use bittile_formats::{Checkpoint, DType, HostTensor, QuantizedMatrix, Result, Scheme, TensorFile, WeightScheme};
use serde_json::Value;
use tempfile::TempDir;

pub fn case(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/data/checkpoints").join(name)
}

/// Every folder that holds a checkpoint with expected values.
pub fn cases() -> Vec<PathBuf> {
    let root = std::env::var_os("BITTILE_SHARED").map_or(case(""), |shared| Path::new(&shared).join("checkpoints"));
    let mut cases: Vec<PathBuf> = root.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    cases.retain(|case| case.join("config.json").exists());
    cases.sort();
    assert!(cases.len() >= 16, "only {} cases in {root:?}", cases.len());
    cases
}

pub fn expected(case: &Path) -> TensorFile {
    TensorFile::open(case.join("expected.safetensors")).unwrap()
}

pub fn values(file: &TensorFile, module: &str, suffix: &str) -> Vec<f32> {
    file.get(&format!("{module}.{suffix}")).unwrap().to_f32()
}

pub fn weights(text: &str) -> WeightScheme {
    scheme(&format!("w={text},a=f16")).weights
}

pub fn scheme(text: &str) -> Scheme {
    text.parse().unwrap()
}

pub fn random(text: &str, n: usize, k: usize, seed: u64) -> QuantizedMatrix {
    QuantizedMatrix::random(weights(text), n, k, seed).unwrap()
}

pub fn noise(len: usize, seed: u64) -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..len).map(|_| 2.0 * rng.f32() - 1.0).collect()
}

/// A random matrix whose columns belong to groups in a shuffled order.
pub fn act_order(text: &str, n: usize, k: usize, seed: u64) -> QuantizedMatrix {
    let plain = random(text, n, k, seed);
    let mut g_idx: Vec<i32> = (0..k).map(|col| plain.column_groups().of(col) as i32).collect();
    fastrand::Rng::with_seed(seed).shuffle(&mut g_idx);
    let builder = QuantizedMatrix::builder(plain.scheme(), n, k).packed_codes(&plain.packed_codes().unwrap());
    let builder = builder.scales(plain.scales(0..n).unwrap()).zeros(plain.zeros(0..n).unwrap().unwrap_or_default());
    builder.global_scales(plain.global_scales().unwrap_or_default()).group_index(g_idx).build().unwrap()
}

#[track_caller]
pub fn assert_refused<T: Debug>(result: Result<T>, words: &[&str]) {
    let message = result.expect_err("this must be refused").to_string();
    for word in words {
        assert!(message.contains(word), "{word:?} is not in: {message}");
    }
}

/// A checkpoint in memory that a test edits and saves.
pub struct Draft {
    pub config: Value,
    pub tensors: BTreeMap<String, HostTensor>,
    /// The first quantized layer.
    pub layer: String,
    folder: TempDir,
}

impl Draft {
    pub fn new(config: Value, layer: &str) -> Draft {
        Draft { config, tensors: BTreeMap::new(), layer: layer.into(), folder: TempDir::new().unwrap() }
    }

    pub fn of(name: &str) -> Draft {
        let checkpoint = Checkpoint::open(case(name)).unwrap();
        let config = serde_json::from_slice(&std::fs::read(case(name).join("config.json")).unwrap()).unwrap();
        let tensors =
            checkpoint.tensor_names().into_iter().map(|name| (name.clone(), checkpoint.tensor(&name).unwrap()));
        Draft { tensors: tensors.collect(), ..Draft::new(config, &checkpoint.layer_names()[0]) }
    }

    /// Sets the value at a dotted path under `quantization_config`.
    pub fn set(mut self, path: &str, value: Value) -> Draft {
        *path.split('.').fold(&mut self.config["quantization_config"], |object, key| &mut object[key]) = value;
        self
    }

    pub fn put(mut self, suffix: &str, dtype: DType, shape: &[usize], values: &[f32]) -> Draft {
        self.tensors.insert(format!("{}.{suffix}", self.layer), HostTensor::from_f32(dtype, shape, values).unwrap());
        self
    }

    pub fn without(mut self, suffix: &str) -> Draft {
        self.tensors.remove(&format!("{}.{suffix}", self.layer)).unwrap();
        self
    }

    pub fn edit(mut self, suffix: &str, edit: impl FnOnce(&mut [u8])) -> Draft {
        let tensor = self.tensors.get_mut(&format!("{}.{suffix}", self.layer)).unwrap();
        let mut bytes = tensor.bytes().to_vec();
        edit(&mut bytes);
        *tensor = HostTensor::new(tensor.dtype(), tensor.shape(), bytes).unwrap();
        self
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.folder.path().join(file)
    }

    pub fn save(&self) -> &Path {
        std::fs::write(self.path("config.json"), self.config.to_string()).unwrap();
        let tensors: Vec<_> = self.tensors.iter().map(|(name, tensor)| (name.as_str(), tensor)).collect();
        TensorFile::write(self.path("model.safetensors"), &tensors).unwrap();
        self.folder.path()
    }

    pub fn open(&self) -> Result<Checkpoint> {
        Checkpoint::open(self.save())
    }

    pub fn dequantize(&self) -> Result<Vec<f32>> {
        self.open()?.layer(&self.layer)?.weights.dequantize()
    }
}
