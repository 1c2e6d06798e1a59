"""What a checkpoint holds and bittile cannot account for reaches Python too."""

import json
import shutil

import pytest
from support import CHECKPOINTS

import bittile


def test_an_unknown_key_gets_a_warning(tmp_path, capfd):
    shutil.copyfile(CHECKPOINTS / "awq-w4-g64/model.safetensors", tmp_path / "model.safetensors")
    config = json.loads((CHECKPOINTS / "awq-w4-g64/config.json").read_text())
    config["quantization_config"]["twist"] = 1
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert bittile.Checkpoint(tmp_path).layer_names()
    assert 'unknown key "twist"' in capfd.readouterr().err


def test_tensors_in_an_unknown_layout_are_listed_and_refused(tmp_path):
    case = CHECKPOINTS.parent / "field-checkpoints/moe-qwen3.6-packed-suffixes"
    (tmp_path / "config.json").write_bytes((case / "config.json").read_bytes())
    weights = (case / "model.safetensors").read_bytes()
    (tmp_path / "model.safetensors").write_bytes(weights.replace(b"down_proj_packed", b"down_proj_pocket"))
    checkpoint = bittile.Checkpoint(tmp_path)
    with pytest.raises(bittile.Error, match="down_proj_pocket"):
        for name in checkpoint.layer_names():
            checkpoint.layer(name)
