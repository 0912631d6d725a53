"""The miniature's group: like vLLM's, a device group and a CPU group over the same ranks."""

from typing import Any

import torch
import torch.distributed as dist


class GroupCoordinator:
    def __init__(self, name: str, backend: str = "gloo") -> None:
        self.unique_name = name
        self.device_group = dist.new_group(backend=backend)
        self.cpu_group = dist.new_group(backend="gloo")
        self.rank, self.world_size = dist.get_rank(), dist.get_world_size()

    def all_reduce(self, tensor: Any) -> Any:
        dist.all_reduce(tensor, group=self.device_group)
        return tensor

    def all_gather(self, tensor: Any) -> Any:
        parts = [torch.empty_like(tensor) for _ in range(self.world_size)]
        dist.all_gather(parts, tensor, group=self.device_group)
        return torch.cat(parts, dim=-1)

    def broadcast_object(self, message: Any = None, src: int = 0) -> Any:
        box = [message]
        dist.broadcast_object_list(box, src, group=self.cpu_group)
        return box[0]
