"""Writes types.gguf and expected.safetensors into this folder, with the packages gguf, numpy and safetensors."""

from pathlib import Path

import gguf
import numpy as np
from safetensors.numpy import save_file

ROWS, COLUMNS = 2, 512
# Where a block has its f16 values. Every other byte is random, so that each bit shows in the weights.
HALVES = {
    "Q4_0": [0],
    "Q4_1": [0, 2],
    "Q5_0": [0],
    "Q5_1": [0, 2],
    "Q8_0": [0],
    "Q2_K": [80, 82],
    "Q3_K": [108],
    "Q4_K": [0, 2],
    "Q5_K": [0, 2],
    "Q6_K": [208],
    "IQ4_NL": [0],
    "IQ4_XS": [0],
    "MXFP4": [],
    "IQ2_XS": [0],
}


def main(folder: Path) -> None:
    rng, writer, expected = np.random.default_rng(0), gguf.GGUFWriter(folder / "types.gguf", "llama"), {}
    for name, halves in HALVES.items():
        kind = gguf.GGMLQuantizationType[name]
        values, size = gguf.GGML_QUANT_SIZES[kind]
        blocks = rng.integers(256, size=(ROWS * COLUMNS // values, size), dtype=np.uint8)
        for at in halves:
            blocks[:, at : at + 2] = rng.normal(0, 1e-3, (len(blocks), 1)).astype(np.float16).view(np.uint8)
        if name == "MXFP4":
            blocks[:, 0] = rng.integers(118, 124, len(blocks))
        writer.add_tensor(f"{name}.weight", blocks.reshape(ROWS, -1), raw_dtype=kind)
        expected[f"{name}.weight"] = gguf.dequantize(blocks.reshape(ROWS, -1), kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    del expected["IQ2_XS.weight"]
    save_file(expected, folder / "expected.safetensors")


if __name__ == "__main__":
    main(Path(__file__).parent)
