import os

from vllm.platforms import CpuArchEnum
from vllm.platforms.cpu import CpuPlatform


class PlainPlatform(CpuPlatform):
    """A CPU of no known kind gets the model runner that needs neither Triton nor the vendors' libraries."""

    # For vLLM's small helpers, each of which would else wait for a C++ compiler.
    simple_compile_backend = "eager"
    import_kernels = classmethod(lambda cls: None)
    get_cpu_architecture = classmethod(lambda cls: CpuArchEnum.OTHER)
    get_punica_wrapper = classmethod(lambda cls: "vllm_on_cpu.lora.WithExperts")

    @classmethod
    def check_and_update_config(cls, vllm_config):
        """Leaves the choice of how workers start to the test, as on a GPU."""
        method = os.environ.get("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
        super().check_and_update_config(vllm_config)
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = method
