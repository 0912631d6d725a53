"""Both ends of a weight sync. `--worker-extension-cls training.Extension` gives vLLM's workers theirs.

As a program, it is a trainer for two workers. Each line of its input is an order: `meet PORT`, `join PORT` or `send`.
"""

import sys
import time
import zlib

import torch
from faults import _is_due, stuck_in_user_code
from vllm.distributed.utils import StatelessProcessGroup, stateless_init_torch_distributed_process_group

MEMBERS, WEIGHTS = 3, 4096


def _meet(port, rank):
    return StatelessProcessGroup.create("127.0.0.1", int(port), rank, MEMBERS).broadcast_obj("hello", src=0)


def _join(port, rank):
    return stateless_init_torch_distributed_process_group("127.0.0.1", int(port), rank, MEMBERS, "gloo")


def _transfer(group, weights):
    group.broadcast(weights, 0).wait()
    return int(weights.sum())


class Extension:
    def checksum_weights(self, seconds):
        end = time.monotonic() + float(seconds)
        while time.monotonic() < end:
            for parameter in self.get_model().parameters():
                zlib.crc32(parameter.detach().float().numpy().tobytes())

    def meet_trainer(self, port):
        return _meet(port, self.rank + 1)

    def join_trainer(self, port):
        self.with_trainer = _join(port, self.rank + 1)

    def receive_weights(self):
        if _is_due("stuck_in_sync"):
            stuck_in_user_code()
        return _transfer(self.with_trainer, torch.zeros(WEIGHTS))


if __name__ == "__main__":
    print("trainer is up", flush=True)
    for order, *port in map(str.split, sys.stdin):
        if order == "meet":
            store = StatelessProcessGroup.create("127.0.0.1", int(port[0]), 0, MEMBERS)
            store.broadcast_obj("hello", src=0)
        elif order == "join":
            workers = _join(*port, 0)
        else:
            _transfer(workers, torch.ones(WEIGHTS))
