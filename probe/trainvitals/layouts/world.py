"""This process among the job's ranks. Reads only what the process already knows."""

import torch.distributed as dist


def rank_and_world_size() -> tuple[int, int]:
    """RANK alone proves nothing: launchers and data workers inherit it."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


def ranks_of(group: "dist.ProcessGroup") -> list[int]:
    return dist.get_process_group_ranks(group)
