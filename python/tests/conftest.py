import os
import subprocess
import sys
import tempfile
import textwrap

import pytest

_cache = tempfile.TemporaryDirectory()
os.environ["KJIT_CACHE_DIR"] = _cache.name


@pytest.fixture
def gpu_library():
    """Imports a library for a test that needs it on a GPU, or skips the test."""

    def load(name):
        import kjit

        if kjit._core.device_count() == 0:
            assert os.environ.get("KJIT_REQUIRE_GPU", "0") == "0", "there is no GPU"
            pytest.skip("there is no GPU")
        return pytest.importorskip(name)

    return load


@pytest.fixture
def torch(gpu_library):
    torch = gpu_library("torch")
    torch.manual_seed(0)
    return torch


@pytest.fixture
def run_python():
    def run(code, **environment):
        command = [sys.executable, "-c", textwrap.dedent(code)]
        result = subprocess.run(
            command, env=os.environ | environment, capture_output=True, text=True, timeout=300
        )
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run
