//! Which files a path means.

use std::fs;
use std::path::Path;

use bittile_formats::*;
use serde_json::json;

use crate::support::{Draft, assert_refused, case};

const CASE: &str = "ct-w4-sym-g128";

fn layer_count(path: impl AsRef<Path>) -> usize {
    Checkpoint::open(path).unwrap().layer_names().len()
}

/// Writes the tensors of the layer `part` to `file`, and gives their entries for an index.
fn write_part(draft: &Draft, part: &str, file: &str) -> Vec<(String, serde_json::Value)> {
    let own = draft.tensors.iter().filter(|(name, _)| name.contains(part));
    let tensors: Vec<_> = own.map(|(name, tensor)| (name.as_str(), tensor)).collect();
    TensorFile::write(draft.path(file), &tensors).unwrap();
    tensors.iter().map(|(name, _)| (name.to_string(), json!(file))).collect()
}

fn write_shards(draft: &Draft, [first, second]: [&str; 2], index: &str) {
    let entries = [write_part(draft, "q_proj", first), write_part(draft, "down_proj", second)].concat();
    fs::write(draft.path(index), json!({"weight_map": serde_json::Map::from_iter(entries)}).to_string()).unwrap();
}

#[test]
fn a_weight_file_that_is_named_is_read_and_never_overwritten() {
    let draft = Draft::of(CASE);
    let folder = draft.save();
    for file in ["model-step200.safetensors", "model.safetensors.bak"] {
        write_part(&draft, "q_proj", file);
        assert_eq!((layer_count(draft.path(file)), layer_count(folder)), (1, 2));
        for output in [file, "model.safetensors", "config.json"] {
            let written = Checkpoint::open(draft.path(file)).unwrap().dequantize_to(draft.path(output));
            assert_refused(written, &["part of the checkpoint"]);
        }
    }
    fs::write(draft.path("model.onnx"), "").unwrap();
    assert_refused(Checkpoint::open(draft.path("model.onnx")), &["model.onnx", "not supported"]);
}

#[test]
fn a_shard_or_an_index_means_its_own_checkpoint() {
    let draft = Draft::of(CASE);
    draft.save();
    write_part(&draft, "q_proj", "model.safetensors");
    write_shards(&draft, ["a.safetensors", "b.safetensors"], "step200.safetensors.index.json");
    for file in ["b.safetensors", "step200.safetensors.index.json"] {
        assert_eq!(layer_count(draft.path(file)), 2);
        assert!(Checkpoint::open(draft.path(file)).unwrap().owns_file(draft.path("step200.safetensors.index.json")));
    }
    write_part(&draft, "q_proj", "old-00001-of-00002.safetensors");
    assert_refused(Checkpoint::open(draft.path("old-00001-of-00002.safetensors")), &["is a shard"]);
}

#[test]
fn the_usual_file_may_be_one_shard_of_several() {
    let draft = Draft::of(CASE);
    let folder = draft.save();
    write_shards(&draft, ["model.safetensors", "model_extra.safetensors"], "model.safetensors.index.json");
    assert_eq!(layer_count(folder), 2);

    let index = draft.path("model.safetensors.index.json");
    let whole = fs::read_to_string(&index).unwrap();
    fs::write(&index, &whole[..40]).unwrap();
    assert_refused(Checkpoint::open(folder), &["index.json"]);

    fs::write(&index, &whole).unwrap();
    fs::remove_file(draft.path("model_extra.safetensors")).unwrap();
    assert!(Checkpoint::open(folder).unwrap().warnings()[0].contains("model_extra.safetensors is missing"));
    fs::write(&index, whole.replace("mlp.down_proj.weight_scale", "self_attn.q_proj.bias")).unwrap();
    assert_refused(Checkpoint::open(folder), &["model_extra.safetensors"]);
}

#[test]
fn a_named_file_is_never_passed_over_in_silence() {
    let draft = Draft::of(CASE);
    draft.save();
    for file in ["step200.safetensors.gz", "step200.tmp", "config-new.json"] {
        fs::write(draft.path(file), "something else").unwrap();
        let said =
            Checkpoint::open(draft.path(file)).map_or_else(|error| error.to_string(), |open| open.warnings().concat());
        assert!(said.contains(file), "{said}");
    }
    assert_eq!(Checkpoint::open(draft.path("config.json")).unwrap().warnings(), [""; 0]);
}

#[test]
fn an_output_may_not_take_the_place_of_the_shards() {
    let draft = Draft::of(CASE);
    let folder = draft.save();
    write_shards(&draft, ["a.safetensors", "b.safetensors"], "model.safetensors.index.json");
    fs::remove_file(draft.path("model.safetensors")).unwrap();
    for output in ["model.safetensors", "quantize_config.json"] {
        assert_refused(
            Checkpoint::open(folder).unwrap().dequantize_to(draft.path(output)),
            &["part of the checkpoint"],
        );
    }
}

#[test]
fn a_cache_entry_without_a_ref_means_its_only_snapshot() {
    let root = tempfile::tempdir().unwrap();
    let snapshot = root.path().join("snapshots/abc");
    fs::create_dir_all(&snapshot).unwrap();
    for file in ["config.json", "model.safetensors"] {
        fs::copy(case(CASE).join(file), snapshot.join(file)).unwrap();
    }
    assert_eq!(layer_count(root.path()), 2);
    fs::create_dir(root.path().join("snapshots/def")).unwrap();
    assert_refused(Checkpoint::open(root.path()), &["refs/main", "abc, def"]);
}

/// So nothing is left if the process is killed meanwhile, whatever the signal and whoever handles it.
#[cfg(target_os = "linux")]
#[test]
fn an_output_has_no_name_until_it_is_whole() {
    let folder = tempfile::tempdir().unwrap();
    let count = || folder.path().read_dir().unwrap().count();
    std::os::unix::fs::symlink("target", folder.path().join("link")).unwrap();
    for name in ["out", "link"] {
        let before = count();
        let fill = |file: &fs::File| file.set_len(1 << 20).map(|()| assert_eq!(count(), before));
        replace_file(&folder.path().join(name), fill).unwrap();
        assert_eq!(count(), before + 1);
    }
}
