//! Whatever is changed in a checkpoint of any format, reading it gives weights or an error, and never a panic.

use std::fs;
use std::path::Path;

use bittile_formats::check::WeightSource;
use bittile_formats::*;
use serde_json::{Value, json};

use crate::field::field_cases;
use crate::support::assert_refused;

/// Types of safetensors, with their widths.
const TYPES: [(&str, usize); 9] =
    [("U8", 8), ("I8", 8), ("F8_E4M3", 8), ("F4", 4), ("BF16", 16), ("F32", 32), ("I32", 32), ("U32", 32), ("I64", 64)];

/// Replaces one value of a JSON document by an odd one.
fn spoil(value: &mut Value, rng: &mut fastrand::Rng) {
    let children: Vec<&mut Value> = match value {
        Value::Object(object) if rng.u8(..8) > 0 => object.values_mut().collect(),
        Value::Array(array) if rng.u8(..4) > 0 => array.iter_mut().collect(),
        _ => {
            let odd = json!([0, -1, 1, 3, 7, 64, u32::MAX, u64::MAX, 1e30, "x", [0, 1], [1, 1], true, false, null, {}]);
            *value = rng.choice(odd.as_array().unwrap()).unwrap().clone();
            return;
        }
    };
    if let Some(child) = rng.choice(children) {
        spoil(child, rng);
    }
}

/// The same for a document in text, if it is one.
fn spoiled_text(text: &[u8], rng: &mut fastrand::Rng) -> Option<String> {
    let mut value = serde_json::from_slice(text).ok().filter(Value::is_object)?;
    spoil(&mut value, rng);
    Some(value.to_string())
}

/// A safetensors file with one tensor of another type or shape, or with one description in it spoiled.
fn spoiled_file(file: &[u8], rng: &mut fastrand::Rng) -> Vec<u8> {
    let (header, data) = file[8..].split_at(u64::from_le_bytes(*file.first_chunk().unwrap()) as usize);
    let mut header: serde_json::Map<String, Value> = serde_json::from_slice(header).unwrap();
    let (victim, mut out) = (rng.usize(..header.len()), Vec::new());
    for (at, (name, entry)) in header.iter_mut().enumerate() {
        if name == "__metadata__" {
            for note in entry.as_object_mut().into_iter().flat_map(|notes| notes.values_mut()).filter(|_| at == victim)
            {
                *note = spoiled_text(note.as_str().unwrap().as_bytes(), rng).map_or(note.clone(), Value::from);
            }
            continue;
        }
        let [start, end]: [usize; 2] = serde_json::from_value(entry["data_offsets"].clone()).unwrap();
        let mut bytes = data[start..end].to_vec();
        if let Some(text) = spoiled_text(&bytes, rng).filter(|_| at == victim) {
            (entry["shape"], bytes) = (json!([text.len()]), text.into_bytes());
        } else if at == victim {
            let own = TYPES.into_iter().find(|(dtype, _)| entry["dtype"] == *dtype).filter(|_| rng.u8(..3) > 0);
            let (dtype, bits) = own.unwrap_or(rng.choice(TYPES).unwrap());
            let mut shape: Vec<usize> = serde_json::from_value(entry["shape"].clone()).unwrap();
            shape.resize(rng.choice([shape.len(), shape.len(), shape.len(), 0, 1, 3]).unwrap(), 1);
            shape.iter_mut().for_each(|n| *n = rng.choice([*n, *n, *n, *n / 2, *n + 1, 1, 0]).unwrap());
            bytes.resize((shape.iter().product::<usize>() * bits).div_ceil(8), 1);
            (entry["dtype"], entry["shape"]) = (json!(dtype), json!(shape));
        }
        entry["data_offsets"] = json!([out.len(), out.len() + bytes.len()]);
        out.extend(bytes);
    }
    let header = Value::from(header).to_string();
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &out].concat()
}

fn read_whole(folder: &Path) -> Result<()> {
    let checkpoint = Checkpoint::open(folder)?;
    let names = checkpoint.layer_names();
    let layers: Vec<_> = names.iter().map(|name| checkpoint.layer(name)).collect();
    checkpoint.names().iter().filter(|name| !name.ends_with(".weight")).for_each(|name| _ = checkpoint.entry(name));
    // The last row reads the last bytes of each tensor.
    for layer in layers.iter().flatten() {
        layer.weights.dequantize_rows(layer.weights.rows() - 1..layer.weights.rows())?;
    }
    checkpoint.moe_names().iter().try_for_each(|name| checkpoint.moe(name).map(drop))?;
    layers.into_iter().try_for_each(|layer| layer.map(drop))
}

#[test]
fn no_edit_of_any_format_panics() {
    let rounds = if std::env::var_os("BITTILE_EXHAUSTIVE").is_some() { 1000 } else { 25 };
    let (mut rng, mut outcomes) = (fastrand::Rng::with_seed(4), [0, 0]);
    for case in field_cases().into_iter().filter(|case| case.join("config.json").exists()) {
        let folder = tempfile::tempdir().unwrap();
        let names = ["config.json", "hf_quant_config.json", "model.safetensors"];
        let files = Vec::from_iter(names.iter().filter_map(|name| Some((*name, fs::read(case.join(name)).ok()?))));
        for _ in 0..rounds {
            let victim = rng.usize(..files.len());
            for (at, (name, bytes)) in files.iter().enumerate() {
                let bytes = match *name {
                    _ if at != victim => bytes.clone(),
                    "model.safetensors" => spoiled_file(bytes, &mut rng),
                    _ => {
                        let mut config: Value = serde_json::from_slice(bytes).unwrap();
                        let key =
                            ["quantization", "quantization_config"].into_iter().find(|key| config.get(key).is_some());
                        let part = key.filter(|_| rng.u8(..4) > 0).map_or(String::new(), |key| format!("/{key}"));
                        spoil(config.pointer_mut(&part).unwrap(), &mut rng);
                        config.to_string().into_bytes()
                    }
                };
                fs::write(folder.path().join(name), bytes).unwrap();
            }
            outcomes[usize::from(read_whole(folder.path()).is_ok())] += 1;
        }
        let whole = &files.last().unwrap().1;
        fs::copy(case.join("config.json"), folder.path().join("config.json")).unwrap();
        fs::write(folder.path().join("model.safetensors"), &whole[..whole.len() - 1]).unwrap();
        assert_refused(read_whole(folder.path()), &["model.safetensors", "truncated"]);
    }
    assert!(outcomes[0] > 150 && outcomes[1] > 30, "{outcomes:?}");
}
