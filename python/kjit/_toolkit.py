"""Lets kjit find NVRTC, nvdisasm, cuBLAS, cuSOLVER and NCCL in NVIDIA's wheels, where there is no toolkit."""

from importlib.util import find_spec
from pathlib import Path

from kjit import _core


def add_nvidia_wheels() -> None:
    nvidia = find_spec("nvidia")
    for folder in (nvidia.submodule_search_locations or []) if nvidia else []:
        for package in ("cu13", "cuda_nvrtc", "cublas", "cusolver", "nccl"):  # the layouts of CUDA 13 and 12
            _core.add_toolkit(Path(folder, package))
