"""Merging statistics across `torch.distributed` ranks."""

import copy
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from anypca._stats.moments import MomentStatistics
from anypca._streaming.moments import Moments, get_accumulator

T = TypeVar("T")
RankAndSize: TypeAlias = tuple[int, int]


def all_reduce(moments: Moments, group: "dist.ProcessGroup | None" = None) -> Moments:
    """Make each rank's `moments` those of all ranks' rows, in place, and return it.

    Every rank of `group` must call it, even one with no rows. They end with identical values,
    and so fit the same model. Calling it twice would count every row once for each rank.
    """
    if not isinstance(moments, Moments):
        raise TypeError(f"moments must be an anypca.Moments, not {type(moments).__name__}.")
    if not dist.is_initialized():
        raise RuntimeError("all_reduce needs torch.distributed.init_process_group first.")
    if dist.get_rank(group) < 0:  # as in torch's collectives, a rank outside the group returns
        return moments

    feature_counts = gather_from_ranks(moments.n_features, group)
    if len(set(feature_counts) - {None}) > 1:  # raised on every rank, so that none is left waiting
        raise ValueError(
            f"The ranks' moments have {feature_counts} features. Give every rank the same columns."
        )

    host_copy = copy.copy(moments)
    get_accumulator(host_copy).result_template = np.empty(0)  # so that its pickle names no GPU
    total = _reduce_by_tree(host_copy, Moments.merge, group)
    default_template = torch.empty(0, device="cuda" if dist.get_backend(group) == "nccl" else "cpu")
    get_accumulator(moments).copy_state_from(get_accumulator(total), default_template)
    return moments


def get_rank_and_size() -> RankAndSize:
    """Return this process's rank and the world size, which are (0, 1) with no process group."""
    is_distributed = dist.is_available() and dist.is_initialized()
    return (dist.get_rank(), dist.get_world_size()) if is_distributed else (0, 1)


def has_other_ranks() -> bool:
    return get_rank_and_size()[1] > 1


def gather_from_ranks(value: T, group: "dist.ProcessGroup | None" = None) -> list[T]:
    if not has_other_ranks():
        return [value]
    values: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values


def has_checkpoint_from_every_rank(origins: list[RankAndSize]) -> bool:
    """Return whether checkpoints that were saved on `origins` include every rank of their run."""
    return set(origins) == {(rank, size) for _, size in origins for rank in range(size)}


def merge_across_ranks(local: MomentStatistics | None) -> MomentStatistics | None:
    if not has_other_ranks():
        return local
    on_host = local and local.to_device(np.empty(0))
    return _reduce_by_tree(on_host, lambda *pair: MomentStatistics.merge_all(pair), None)


def _reduce_by_tree(value: T, merge: Callable[[T, T], T], group: "dist.ProcessGroup | None") -> T:
    """Reduce over a binary tree and broadcast, so that no rank holds more than two values."""
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    distance = 1
    while distance < size and rank % distance == 0:
        if rank % (2 * distance):
            dist.send_object_list([value], group=group, group_dst=rank - distance)
        elif rank + distance < size:
            received: list[Any] = [None]
            dist.recv_object_list(received, group=group, group_src=rank + distance)
            value = merge(value, received[0])
        distance *= 2
    result = [value]
    dist.broadcast_object_list(result, group=group, group_src=0)
    return result[0]
