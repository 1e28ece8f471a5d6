"""Ranks from a torch.distributed group, and from torchrun."""

import datetime
import os
import sys
from collections.abc import Callable
from concurrent.futures import Future, wait
from threading import Thread
from typing import Any, TypeVar

from kjit import _core

T = TypeVar("T")


def _sum_over(group: Any) -> Callable[[memoryview, str], None]:
    import torch
    import torch.distributed as dist

    dtypes = {"bf16": torch.bfloat16, "f32": torch.float32, "i32": torch.int32}

    def add(memory: memoryview, dtype: str) -> None:
        values = torch.frombuffer(memory, dtype=dtypes[dtype])
        # A copy, since a collective that has failed may still write to its tensor.
        total = values.to(torch.float32 if dtype == "bf16" else values.dtype, copy=True)
        dist.all_reduce(total, group=group)
        values.copy_(total)

    return add


def of_group(group: Any, device: int | None, use_nccl: bool = False) -> _core.Ranks:
    """Where the group's backend is NCCL, kjit makes a communicator of its own, which graphs can capture."""
    import torch
    import torch.distributed as dist

    if not isinstance(group, dist.ProcessGroup):
        raise _core.InvalidArgument(
            f"group: expected a torch.distributed group with this rank, got {group!r}"
        )
    rank, count = dist.get_rank(group), dist.get_world_size(group)
    backends = dict(each.split(":") for each in dist.get_backend_config(group).split(","))
    on_host = _sum_over(group) if "cpu" in backends else None
    if device is None or not (use_nccl or backends.get("cuda") == "nccl"):
        if on_host is None:
            raise _core.InvalidArgument("group: it needs a backend for the CPU, such as gloo")
        return _core.Ranks(rank, count, on_host)
    ids = [_core.nccl_id() if rank == 0 else b""]
    place = torch.device("cpu") if on_host else torch.device("cuda", device)
    dist.broadcast_object_list(ids, dist.get_global_rank(group, 0), group, place)
    return _core.Ranks.nccl(device, rank, count, ids[0], on_host)


def is_launched() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ.get("WORLD_SIZE", "1")) > 1


def join_launch(first_device: int | None) -> tuple[_core.Ranks, int]:
    """Joins torchrun's other processes, and gives this one's GPU. Only the first keeps its output."""
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=_core.rank_patience()))
    if dist.get_rank() > 0:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    gpus = 0 if first_device is None else _core.device_count() - first_device
    has_own_gpu = torch.tensor(int(gpus >= int(os.environ["LOCAL_WORLD_SIZE"])))
    dist.all_reduce(has_own_gpu, dist.ReduceOp.MIN)
    if first_device is None:
        return of_group(dist.group.WORLD, None), 0
    if dist.get_rank() == 0 and not has_own_gpu and gpus > 0:
        print("kjit: some ranks share a GPU, so their sums go through the host, slowly", file=sys.stderr)
    device = first_device + int(os.environ["LOCAL_RANK"]) % max(gpus, 1)
    return of_group(dist.group.WORLD, device, bool(has_own_gpu)), device


def leave_launch() -> None:
    dist = sys.modules.get("torch.distributed")
    if dist is not None and dist.is_available() and dist.is_initialized():
        dist.destroy_process_group()


def in_background(work: Callable[[], T]) -> Future[T]:
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(work())
        except BaseException as error:
            result.set_exception(error)

    Thread(target=run, daemon=True).start()
    return result


def on_first_rank(work: Callable[[], T]) -> T:
    """Gives every rank its result, however long that takes: the others hear from it each second."""
    import torch.distributed as dist

    running = in_background(work) if dist.get_rank() == 0 else None
    message: list[Any] = [None]
    while message[0] is None:
        if running is not None and wait([running], timeout=1).done:
            message = [(running.result(),)]
        dist.broadcast_object_list(message, 0)
    result: T = message[0][0]
    return result
