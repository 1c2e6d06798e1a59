"""Lets vLLM's CUDA wheel run on a CPU, for tests. Its scheduler, loaders, layers and ranks are all the real ones."""


def platform():
    return "vllm_on_cpu.plain.PlainPlatform"
