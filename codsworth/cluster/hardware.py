"""Which GPUs and cores this rank may use."""

import os
from typing import Any

import torch
from loguru import logger

from codsworth.cluster import cgroups
from codsworth.cluster.launch import Launch
from codsworth.errors import UserError


def usable_gpus(launch: Launch) -> list[str]:
    """The ids of the GPUs that this process sees."""
    if torch.cuda.is_available():
        return [str(torch.cuda.get_device_properties(index).uuid) for index in range(torch.cuda.device_count())]
    if torch.version.cuda and launch.gpus_granted:
        raise UserError(
            f"This job was granted GPUs, but torch (built for CUDA {torch.version.cuda}) cannot use them. "
            "Check the driver with nvidia-smi, and install a torch that matches it."
        )
    if launch.gpus_granted and launch.rank == 0:
        logger.warning("This job was granted GPUs, but this torch has no CUDA and uses the CPU. Install a CUDA build.")
    return []


def allowed_cpus() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))


def core_share(launch: Launch, cards: list[dict[str, Any]]) -> int:
    """The cores that this rank may use, divided among the ranks that may use them too."""
    own = cards[launch.rank]
    neighbours = [card for card in cards if card["host"] == own["host"]]
    shares = [len(own["cpus"]) // sum(bool(set(card["cpus"]) & set(own["cpus"])) for card in neighbours)]
    if launch.cpus:
        shares.append(launch.cpus // launch.cpu_sharers)
    if quota := cgroups.cpu_quota():
        shares.append(int(quota) // len(neighbours))
    return max(1, min(shares))
