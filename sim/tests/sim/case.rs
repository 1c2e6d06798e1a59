//! Loads and runs a case of the PTX corpus.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use bittile_sim::{Gpu, Launch, Machine, Module, Report, TensorMap};
use safetensors::SafeTensors;
use serde_json::Value;

pub struct Case {
    pub name: String,
    pub ptx: String,
    pub spec: Value,
    data: Vec<u8>,
}

/// The report of a run, and the first value that was wrong.
pub struct Outcome {
    pub report: Report,
    pub mismatch: Option<String>,
}

fn bundled() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/data/ptx-corpus")
}

fn numbers<T: TryFrom<u64, Error: std::fmt::Debug>>(list: &Value) -> Vec<T> {
    list.as_array().unwrap().iter().map(|item| item.as_u64().unwrap().try_into().unwrap()).collect()
}

impl Case {
    fn load(folder: &Path) -> Case {
        let read = |file| std::fs::read(folder.join(file)).unwrap();
        Case {
            name: folder.file_name().unwrap().to_str().unwrap().into(),
            ptx: String::from_utf8(read("kernel.ptx")).unwrap(),
            spec: serde_json::from_slice(&read("launch.json")).unwrap(),
            data: read("data.safetensors"),
        }
    }

    pub fn bundled(name: &str) -> Case {
        Case::load(&bundled().join(name))
    }

    /// Both whole corpora if `BITTILE_SHARED` is set, else the bundled cases.
    pub fn all() -> Vec<Case> {
        let roots = match std::env::var_os("BITTILE_SHARED") {
            Some(root) => ["ptx-corpus", "cluster-corpus"].map(|name| Path::new(&root).join(name)).to_vec(),
            None => vec![bundled()],
        };
        let entries = roots.iter().flat_map(|root| root.read_dir().unwrap());
        let mut folders: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
        folders.sort();
        folders.iter().filter(|folder| folder.is_dir()).map(|folder| Case::load(folder)).collect()
    }

    pub fn run(&self, ptx: &str, adjust: impl FnOnce(&mut Launch)) -> bittile_sim::Result<Outcome> {
        let (spec, tensors) = (&self.spec, SafeTensors::deserialize(&self.data).unwrap());
        let entry = Module::parse(ptx)?.entry(spec["entry"].as_str().unwrap())?;
        let machine = Machine::new(Gpu::for_target(spec["target"].as_str().unwrap()).unwrap());
        let mut buffers = BTreeMap::new();
        for name in spec["buffers"].as_object().unwrap().keys() {
            let bytes = tensors.tensor(name).unwrap().data();
            buffers.insert(name.as_str(), machine.alloc(bytes.len() as u64)?);
            machine.write(buffers[name.as_str()], bytes)?;
        }
        let mut params = vec![0; entry.param_bytes()];
        for (param, given) in entry.params().iter().zip(spec["params"].as_array().unwrap()) {
            let address = given["buffer"].as_str().map(|name| buffers[name]);
            let bytes = match given["kind"].as_str().unwrap() {
                "tensor_map" => tensor_map(address.unwrap(), &given["encode_tiled"]).encode()?.to_vec(),
                _ => address.unwrap_or(given["value"].as_i64().unwrap_or(0) as u64).to_le_bytes().to_vec(),
            };
            params.iter_mut().skip(param.offset).take(param.size).zip(bytes).for_each(|(to, byte)| *to = byte);
        }
        let [grid, block] = ["grid", "block"].map(|key| numbers(&spec[key]).try_into().unwrap());
        let mut launch = Launch::new(grid, block);
        launch.dynamic_shared_bytes = spec["dynamic_shared_bytes"].as_u64().unwrap_or(0) as u32;
        launch.cluster = spec.get("cluster").map(|cluster| numbers(cluster).try_into().unwrap());
        adjust(&mut launch);
        let report = machine.launch(&entry, &launch, &params)?;
        let mismatch = spec["checks"].as_array().unwrap().iter().find_map(|check| {
            let name = check["buffer"].as_str().unwrap();
            let want = tensors.tensor(check["expected"].as_str().unwrap()).unwrap().data();
            let mut got = vec![0; want.len()];
            machine.read(buffers[name], &mut got).unwrap();
            let [got, want] =
                [&got, want].map(|bytes| decode(spec["buffers"][name]["element"].as_str().unwrap(), bytes));
            let [atol, rtol] = ["atol", "rtol"].map(|key| check[key].as_f64().unwrap());
            let close = |i: usize| (got[i] - want[i]).abs() <= atol + rtol * want[i].abs();
            (0..want.len()).find(|&i| !close(i)).map(|i| format!("{name}[{i}] is {}, not {}", got[i], want[i]))
        });
        Ok(Outcome { report, mismatch })
    }
}

fn tensor_map(address: u64, arguments: &Value) -> TensorMap {
    let number = |key: &str| arguments[key].as_u64().unwrap() as u32;
    TensorMap {
        data_type: number("tensorDataType"),
        address,
        dims: numbers(&arguments["globalDim"]),
        strides: numbers(&arguments["globalStrides"]),
        box_dims: numbers(&arguments["boxDim"]),
        element_strides: numbers(&arguments["elementStrides"]),
        interleave: number("interleave"),
        swizzle: number("swizzle"),
        l2_promotion: number("l2Promotion"),
        oob_fill: number("oobFill"),
    }
}

/// Numbers that are equal when the elements are. 8-bit floats are compared as sign and magnitude.
fn decode(element: &str, bytes: &[u8]) -> Vec<f64> {
    match element {
        "f32" => bytes.as_chunks().0.iter().map(|&word| f32::from_le_bytes(word).into()).collect(),
        "i32" => bytes.as_chunks().0.iter().map(|&word| i32::from_le_bytes(word).into()).collect(),
        "f16" => bytes.as_chunks().0.iter().map(|&pair| half::f16::from_le_bytes(pair).into()).collect(),
        "bf16" => bytes.as_chunks().0.iter().map(|&pair| half::bf16::from_le_bytes(pair).into()).collect(),
        "e4m3" | "e5m2" => bytes.iter().map(|&code| f64::from(code & 0x7f).copysign((code as i8).into())).collect(),
        _ => bytes.iter().map(|&byte| byte.into()).collect(),
    }
}
