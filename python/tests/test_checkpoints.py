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


def test_tensors_in_an_unknown_layout_are_listed_and_refused():
    checkpoint = bittile.Checkpoint(CHECKPOINTS.parent / "field-checkpoints/moe-qwen3.6-packed-suffixes")
    with pytest.raises(bittile.Error, match="down_proj_packed"):
        checkpoint.layer(checkpoint.layer_names()[0])
