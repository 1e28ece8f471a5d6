"""CuPy and JAX, on a GPU."""

import os

import kjit
import numpy as np
import pytest

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

NORM = {"op": "rms_norm", "hidden": 96, "dtype": "f32", "weight": "none", "epsilon": 0}
X = np.random.default_rng(0).standard_normal((5, 96), np.float32)
EXPECTED = X / np.sqrt(np.mean(np.square(X.astype(np.float64)), axis=1, keepdims=True))


def test_cupy_arrays_run_on_cupys_stream(gpu_library):
    cupy = gpu_library("cupy")
    norm = kjit.compile(NORM)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x, y = cupy.asarray(X), cupy.zeros((5, 200), cupy.float32)[:, 7:103]
        stream.begin_capture()
        norm(x=x, y=y)
        graph = stream.end_capture()
        assert not y.get().any()
        graph.launch(stream)
        np.testing.assert_allclose(y.get(), EXPECTED, rtol=2e-6)


def test_jax_arrays_are_inputs_only(gpu_library, torch):
    jax = gpu_library("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("this JAX has no GPU support")
    norm = kjit.compile(NORM)
    x, y = jax.numpy.asarray(X), torch.empty(5, 96, device="cuda")
    norm(x=x, y=y)
    np.testing.assert_allclose(y.cpu(), EXPECTED, rtol=2e-6)
    with pytest.raises(kjit.InvalidArgument, match="y: a JAX array is immutable"):
        norm(x=y, y=x)
