import importlib.util
import os
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import models
import pytest

_cache = tempfile.TemporaryDirectory()
os.environ["KJIT_CACHE_DIR"] = os.environ.get("KJIT_TEST_CACHE", _cache.name)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers(config):
    cores = len(os.sched_getaffinity(0))
    return cores // 5 if config.option.markexpr == "quiet_host" else min(cores, 12)


def _is_set(variable):
    return os.environ.get(variable, "0").lower() in ("1", "true", "yes", "on")


def _lacks(what):
    """A machine that vouches for a release may skip no comparison."""
    if _is_set("KJIT_REQUIRE_GPU") or _is_set("KJIT_REQUIRE_ORACLE"):
        pytest.fail(what)
    pytest.skip(what)


@pytest.fixture(scope="session")
def transformers():
    try:
        importlib.import_module("torch")
        return importlib.import_module("transformers")
    except ImportError as error:
        _lacks(str(error))


@pytest.fixture(scope="session")
def format_packages(transformers):
    for name in ("compressed_tensors", "gptqmodel", "awq", "auto_round", "modelopt", "peft"):
        if name not in sys.modules and importlib.util.find_spec(name) is None:
            _lacks(f"{name} is not installed")


@pytest.fixture(scope="session")
def drafter_packages(transformers):
    for name in ("dflash", "speculators", "loguru", "openai"):
        if importlib.util.find_spec(name) is None:
            _lacks(f"{name} is not installed")


@pytest.fixture(scope="session")
def openai():
    for name in ("aiohttp", "llguidance", "prometheus_client", "openai", "anthropic", "jsonschema"):
        if importlib.util.find_spec(name) is None:
            _lacks(f"{name} is not installed")
    return importlib.import_module("openai")


@pytest.fixture(scope="session")
def cutlass():
    """The folder of its headers."""
    if (package := importlib.util.find_spec("cutlass_library")) is None:
        _lacks("nvidia-cutlass is not installed")
    return Path(package.origin).parent / "source/include"


@pytest.fixture(scope="session")
def real_model(transformers):
    import kjit

    try:
        return Path(os.environ.get("KJIT_TEST_MODEL") or kjit._hub.download(models.MODEL))
    except kjit.InvalidArgument as error:
        _lacks(str(error))


@pytest.fixture
def gpu_library():
    """Imports a library for a test that needs it on a GPU, or skips the test."""

    def load(name):
        import kjit

        if kjit._core.device_count() == 0:
            assert not _is_set("KJIT_REQUIRE_GPU"), "there is no GPU"
            pytest.skip("there is no GPU")
        if name == "torch" and _is_set("KJIT_REQUIRE_GPU"):
            return importlib.import_module(name)
        return pytest.importorskip(name)

    return load


@pytest.fixture
def torch(gpu_library):
    torch = gpu_library("torch")
    torch.manual_seed(0)
    return torch


@pytest.fixture
def hopper(torch):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("it needs sm_90a")


@pytest.fixture(scope="session")
def small_model(transformers, tmp_path_factory):
    return models.save_random("llama", tmp_path_factory.mktemp("llama"))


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
