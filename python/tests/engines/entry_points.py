"""Writes into a folder the entry points that the wheel declares, and those that let vLLM run on a CPU."""

import sys
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
on_cpu = {
    "vllm.platform_plugins": {"on_cpu": "vllm_on_cpu:platform"},
    "vllm.general_plugins": {"on_cpu": "vllm_on_cpu.ops:install"},
}
for name, groups in {"bittile": project["entry-points"], "vllm_on_cpu": on_cpu}.items():
    folder = Path(sys.argv[1]) / f"{name}-0.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 0\n")
    lines = [f"[{group}]\n{key} = {target}\n" for group, entries in groups.items() for key, target in entries.items()]
    (folder / "entry_points.txt").write_text("".join(lines))
