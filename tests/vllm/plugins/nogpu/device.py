"""What the stand-ins for vLLM's GPU workers share."""

import time

import torch
import torch.nn.functional as F


class Absent:
    """Takes the place of a stream, a profiler range or a device's properties."""

    multi_processor_count = 1

    def __init__(self, *args, **kwargs):
        pass

    def __getattr__(self, name):
        return lambda *args, **kwargs: 0

    def __enter__(self):
        return self

    def __exit__(self, *error):
        return False


class LateEvent(Absent):
    """A GPU finishes after the host has moved on."""

    due = 0.0

    def record(self, *args):
        self.due = time.monotonic() + 0.01

    def synchronize(self):
        time.sleep(max(0.0, self.due - time.monotonic()))


def remove_streams():
    for name in ("Stream", "Event", "stream", "current_stream", "default_stream", "synchronize"):
        setattr(torch.cuda, name, Absent)
    torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = Absent


def attend(queries, keys, values, scale):
    """Causal attention of a request's newest tokens over all of its tokens. Each is [token, head, size]."""
    visible = torch.ones(len(queries), len(keys), dtype=torch.bool).tril(len(keys) - len(queries))
    by_head = (each.transpose(0, 1) for each in (queries, keys, values))
    return F.scaled_dot_product_attention(*by_head, attn_mask=visible, scale=scale).transpose(0, 1)
