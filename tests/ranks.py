"""Real gloo ranks on loopback."""

import datetime
import multiprocessing
import os
import pickle
import sys

import torch
import torch.distributed as dist


def run_on_ranks(function, world_size, directory):
    """Call function(rank) in each of `world_size` processes, and return the list of results."""
    # A fork server imports these once, which takes longer than the ranks' own work.
    multiprocessing.set_forkserver_preload(["anypca.torch", "benchmarks.datasets"])
    arguments = function, world_size, directory
    torch.multiprocessing.start_processes(
        _run_rank, arguments, world_size, start_method="forkserver"
    )
    return [pickle.loads((directory / str(rank)).read_bytes()) for rank in range(world_size)]


def _run_rank(rank, function, world_size, directory):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", f"file://{directory}/store", timeout, world_size, rank)
    try:
        (directory / str(rank)).write_bytes(pickle.dumps(function(rank)))
        dist.barrier()
    finally:
        dist.destroy_process_group()
