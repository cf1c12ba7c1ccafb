"""How many cores this process may use, and how many are its own among the ranks of a node."""

import contextlib
import functools
import math
import multiprocessing
import os
from pathlib import Path

from collector import _fork

_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
#: These launchers may bind each rank to cores of its own. torchrun does not.
_BINDING_LAUNCHERS = ("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "SLURM_NTASKS_PER_NODE")
#: Where no launcher says how many ranks share the node, at most this many are taken to.
_USUAL_RANKS = 8
_is_worker = False


def usable_cores() -> int:
    """Those that this process may run on, or fewer where its container has a quota."""
    if hasattr(os, "sched_getaffinity"):
        return math.ceil(min(len(os.sched_getaffinity(0)), _quota(_CGROUPS, _MEMBERSHIP)))
    return os.cpu_count() or 1


def note_worker() -> None:
    """Say that this process is one of a pool."""
    global _is_worker
    _is_worker = True


def cores_of_rank(world_size: int = 1) -> int:
    """This process's share of `usable_cores`, beside the other training processes of its node.

    A worker of a pool gets one, and so does any child process that does not know its rank.
    """
    is_child = _fork.in_worker() and world_size == 1 and not _count("LOCAL_WORLD_SIZE")
    if _is_worker or is_child or multiprocessing.current_process().daemon:
        return 1
    cores = usable_cores()
    if ranks := _count("LOCAL_WORLD_SIZE"):
        return max(1, cores // ranks)
    if allotted := _count("SLURM_CPUS_PER_TASK"):
        return min(cores, allotted)
    if ranks := max(map(_count, _BINDING_LAUNCHERS)):
        return max(1, min(cores, (os.cpu_count() or 1) // ranks))
    return max(1, cores // min(world_size, _USUAL_RANKS))


def _count(variable: str) -> int:
    value = os.environ.get(variable, "")
    return int(value) if value.isdecimal() else 0


@functools.cache
def _quota(root: Path, membership: Path) -> float:
    """The lowest limit, in cores, of this process's control group and of those above it."""
    limits, groups = [math.inf], {Path()}
    with contextlib.suppress(OSError):
        for line in membership.read_text().splitlines():
            group = Path(line.split(":", 2)[-1].lstrip("/"))
            groups |= {group, *group.parents}
    for group in groups:
        first_version = [root / "cpu" / group / f"cpu.cfs_{n}_us" for n in ("quota", "period")]
        for files in ([root / group / "cpu.max"], first_version):
            with contextlib.suppress(OSError, ValueError):  # No limit is written as "max" or -1.
                quota, period = map(int, " ".join(file.read_text() for file in files).split())
                limits += [quota / period] * (quota > 0)
    return min(limits)
