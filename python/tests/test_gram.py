import subprocess
import sys
from pathlib import Path

import kjit
import numpy
import pytest

EXAMPLE = Path(__file__).parents[2] / "examples/calibrate.py"


def error_of(got, exact):
    return numpy.linalg.norm(got - exact) / numpy.linalg.norm(exact)


def test_the_size_is_known_without_a_gpu():
    assert kjit.GramAccumulator.bytes_for(70000) == 4 * 70000 * 70001 // 2
    with pytest.raises(kjit.InvalidArgument, match="columns"):
        kjit.GramAccumulator.bytes_for(0)


def test_batches_of_any_kind_add_up(torch):
    x = torch.randn(4, 100, 72, device="cuda").bfloat16().float()
    gram = kjit.GramAccumulator(72)
    gram.add(x[0].bfloat16().requires_grad_())
    gram.add(x[1].cpu().numpy())
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        gram.add(x[2:])
    rows = x.flatten(0, 1).double()
    assert gram.rows == 400
    assert error_of(gram.read(), (rows.T @ rows).cpu().numpy()) < 2e-6
    assert numpy.array_equal(
        gram.read(torch.empty(2, 72, device="cuda"), first_row=70).cpu(), gram.read(first_row=70)
    )


def test_packed_is_shared_and_outlives_its_accumulator(torch):
    gram = kjit.GramAccumulator(2)
    gram.add(torch.tensor([[1.0, 2.0]]))
    packed = torch.as_tensor(gram.packed(), device="cuda")
    packed *= 2
    assert gram.take().tolist() == [[2, 4], [4, 8]]
    assert kjit.GramAccumulator(2).read().sum() == 0
    assert packed.tolist() == [2, 4, 8]
    with pytest.raises(kjit.InvalidArgument, match="taken or closed"):
        gram.reset()


def test_bad_arguments_are_named(torch):
    gram = kjit.GramAccumulator(72)
    with pytest.raises(kjit.InvalidArgument, match=r"expected shape \[3, 72\]"):
        gram.add(torch.ones(3, 8))
    with pytest.raises(kjit.InvalidArgument, match="expected a tensor, got list"):
        gram.add([1.0])
    with pytest.raises(kjit.InvalidArgument, match="float64"):
        gram.read(numpy.empty((72, 72), numpy.float32))
    with pytest.raises(kjit.OutOfMemory, match="does not fit"):
        kjit.GramAccumulator(10**6)
    assert gram.rows == 0


def test_files_go_to_and_from_the_safetensors_library(torch, tmp_path):
    safetensors = pytest.importorskip("safetensors.numpy")
    metadata = {"format": "kjit-gram", "version": "1", "columns": "2", "rows": "7"}
    safetensors.save_file({"packed": numpy.float32([1, 2, 5])}, tmp_path / "theirs", metadata)
    gram = kjit.GramAccumulator.load(tmp_path / "theirs")
    gram.merge(kjit.GramAccumulator.load(tmp_path / "theirs"))
    gram.save(tmp_path / "ours")
    assert gram.rows == 14
    assert safetensors.load_file(tmp_path / "ours")["packed"].tolist() == [2, 4, 10]


def test_two_ranks_give_the_h_of_one(torch, tmp_path):
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        "--master-port=29517",
    ]
    runs = [
        subprocess.Popen([sys.executable, *launcher, EXAMPLE, tmp_path / name])
        for name, launcher in (("one", []), ("two", torchrun))
    ]
    assert [run.wait(timeout=200) for run in runs] == [0, 0]
    for layer in "0.safetensors", "2.safetensors":
        one, two = (kjit.GramAccumulator.load(tmp_path / name / layer) for name in ("one", "two"))
        assert one.rows == two.rows == 32768
        error = error_of(two.read(), one.read())
        print(f"{layer}: {error:.2g}")
        assert error < 2e-6
