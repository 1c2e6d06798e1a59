"""What takes too long for CI: `make check-serving`. BITTILE_MODEL is the quantized SmolLM2."""

import json
import os
import socket
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import httpx
import tiny


def test_smollm2_answers_a_request(tmp_path):
    # vLLM would load the expected logits as weights.
    for file in Path(os.environ["BITTILE_MODEL"]).iterdir():
        if file.name != "expected.safetensors":
            (tmp_path / file.name).symlink_to(file)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [Path(sys.executable).with_name("vllm"), "serve", tmp_path, "--quantization", "bittile"]
    command += f"--host 127.0.0.1 --port {port} --max-model-len 64 --max-num-batched-tokens 64 --max-num-seqs 1".split()
    command += f"--enforce-eager --kv-cache-memory-bytes {16 << 20} --kernel-config.enable_jit_warmup=false".split()
    command += ["--compilation-config", json.dumps({"custom_ops": ["none"]})]
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=1200)
    with (tmp_path / "log").open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as server:
        try:
            deadline = time.monotonic() + 1200
            while "Application startup complete" not in (text := (tmp_path / "log").read_text()):
                assert server.poll() is None and time.monotonic() < deadline, text
                time.sleep(1)
            question = [{"role": "user", "content": "What is the capital of France?"}]
            reply = client.post("/v1/chat/completions", json={"messages": question, "temperature": 0, "max_tokens": 8})
        finally:
            server.terminate()
    answer = reply.json()["choices"][0]["message"]["content"]
    print(answer)
    assert "Paris" in answer and "BittileLinearMethod" in text and "bittile leaves" not in text


def test_tokens_per_second_are_rehearsed(tmp_path):
    subprocess.run([Path(__file__).parents[3] / "scripts/stage.sh", tmp_path], check=True)
    (tmp_path / "bittile").write_text(f'#!/bin/sh\nexec "{sys.executable}" -m bittile "$@"\n')
    (tmp_path / "bittile").chmod(0o755)
    # The only case for which vLLM has a kernel that runs on a CPU.
    subprocess.run([tmp_path / "serving.sh", "--steps", "dense-fp8", "sim:a100", tmp_path / "out"], check=True)
    assert (tmp_path / "out/summary.txt").read_text().count("tokens/s with bittile") == 2
    with tarfile.open(tmp_path / "out/report.tar.gz") as report:
        results = json.load(report.extractfile("./dense-fp8.json"))
    assert results["basis"] == "rehearsal" and 0 < results["logit_error"] < 0.05


def test_piecewise_graphs_from_inductor_are_saved_and_loaded_again(tmp_path, monkeypatch):
    """That is how vLLM compiles on a GPU. Its CPU platform would not."""
    from in_vllm import assert_serves, reload, serving
    from vllm.config import CompilationMode
    from vllm.platforms import current_platform

    for_cpu = current_platform.check_and_update_config

    def as_on_a_gpu(config):
        config.compilation_config.mode = CompilationMode.NONE
        for_cpu(config)
        vars(config.compilation_config).update(mode=CompilationMode.VLLM_COMPILE, backend="inductor", compile_sizes=[])

    monkeypatch.setattr(current_platform, "check_and_update_config", as_on_a_gpu)
    # It looks for vLLM's CUDA operators.
    monkeypatch.setattr(
        "vllm.compilation.passes.utility.fix_functionalization.FixFunctionalizationPass.__call__", lambda *_: None
    )
    monkeypatch.setenv("VLLM_USE_AOT_COMPILE", "1")
    first, second = (tiny.write(tmp_path / str(seed), "moe", "gptq", seed) for seed in (0, 1))
    for must_load in "01":
        monkeypatch.setenv("VLLM_FORCE_AOT_LOAD", must_load)
        with serving(first, enforce_eager=False) as llm:
            assert_serves(llm, first)
            reload(llm, second)
            assert_serves(llm, second)
