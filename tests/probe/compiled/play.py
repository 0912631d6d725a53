"""`python play.py compiled|python` runs a script of calls from each line of its input, and prints the journal."""

import contextlib
import json
import sys
import threading

import hooked
import torch
import torch.distributed as dist

from stallscope.sources.facts import unframe
from stallscope_probe.journal import layout
from stallscope_probe.recording.stepping import counting_passes

TIMES = (layout.WAIT_SINCE, layout.BROKEN_WAIT_SINCE, layout.PROGRESS, layout.LEFT_REAL_STEP, layout.TASK_SINCE)
OF_THE_HELPER_THREAD = (layout.HEARTBEAT, layout.WALL_OFFSET, layout.COMPUTED_AT, layout.NOTE_SERIAL, layout.FACT_BYTES)
DTYPES = (torch.float32, torch.bfloat16, torch.int32)
OPS = (dist.ReduceOp.SUM, dist.ReduceOp.MAX, dist.ReduceOp.PRODUCT)
# Two layers in a file of their own, with a line for each of several calls.
LAYERS = {}
exec(compile("def a(f): return f()\ndef b(f):\n if f.odd: return f()\n return f()", "/model/layers.py", "exec"), LAYERS)


def plumbing(function):
    function.__code__ = function.__code__.replace(co_filename="/vllm/distributed/plumbing.py")
    return function


@plumbing
def collective(name, number, then):
    tensor, nccl, custom = (
        torch.ones(number % 7, dtype=DTYPES[number % 3]),
        hooked.PyNcclCommunicator(),
        hooked.CustomAllreduce(),
    )
    nccl.disabled = number % 11 == 10
    match name:
        case "pynccl":
            return nccl.all_reduce(tensor, then) if number % 5 else nccl.all_reduce(in_tensor=tensor, then=then)
        case "gather":
            return nccl.all_gather(tensor, then)
        case "uneven":
            return nccl.all_gatherv(tensor, then, [number, 1])
        case "send":
            return nccl.send(then, 1)
        case "custom":
            return custom.custom_all_reduce(tensor, then)
        case "may_decline":
            return custom.custom_all_gather(tensor, then)
        case "chooser":
            return hooked.CudaCommunicator().all_reduce(tensor, then)
        case "no_tensor":
            return nccl.all_reduce(None, then)
    work = dist.all_reduce(tensor, OPS[number % 4 % 3], async_op=number % 2 == 1)
    return work and work.wait()


class Player:
    def __init__(self):
        DRIVER.stand_in_refuse_marks(0)
        hooked.CUDAGraph.is_capturing = False
        (self.worker, self.recorder), self.seen = hooked.start(), []
        self.graphs, self.queues = [hooked.CUDAGraph() for _ in range(2)], [hooked.MessageQueue(each) for each in "ab"]

    def play(self, script):
        """Notes the words at every turn, so that what holds only during a call is compared too."""
        result = None
        for name, number, inner in script:
            self.seen.append(self.words())
            result = getattr(self, name, self.collective)(name, number, lambda inner=inner: self.play(inner))
            self.seen.append([repr(result), self.words()])
        return result

    def words(self):
        words = self.recorder.words[: layout.lane_word(6)].tolist()
        return [bool(word) if at in TIMES else word for at, word in enumerate(words) if at not in OF_THE_HELPER_THREAD]

    def collective(self, name, number, then):
        call = plumbing(lambda: collective(name, number, then))
        call.odd = number % 4 > 1
        return LAYERS["ab"[number % 2]](call)

    def step(self, name, number, then):
        return self.worker.execute_model(hooked.output_of(number % 5), then)

    def sample(self, name, number, then):
        return self.worker.sample_tokens(then=then)

    def dummy(self, name, number, then):
        return self.worker.model_runner._dummy_run(number, then)

    def forward(self, name, number, then):
        with (hooked.set_forward_context, DRAFTING)[number % 2]() as context:
            return context, then()

    def capture(self, name, number, then):
        self.graphs[number % 2].capture_begin()
        then()
        self.graphs[number % 2].capture_end()

    def replay(self, name, number, then):
        return self.graphs[number % 2].replay(then)

    def write(self, name, number, then):
        return self.queues[0].enqueue(number, then)

    def read(self, name, number, then):
        message = (("execute_model", "sleep", b"pickled")[number % 3], (), {}, None)
        return self.queues[1].dequeue(number if number % 2 else None, then, message=message)

    def refuse_marks(self, name, number, then):
        DRIVER.stand_in_refuse_marks(1)

    def value(self, name, number, then):
        return number

    def error(self, name, number, then):
        raise (ValueError, KeyboardInterrupt)[number % 4 == 0](number)

    def caught(self, name, number, then):
        try:
            return then()
        except (ValueError, KeyboardInterrupt) as error:
            return error

    def thread(self, name, number, then):
        thread = threading.Thread(target=self.caught, args=(name, number, then))
        thread.start()
        thread.join()

    def journal(self):
        memory, facts, offset = self.recorder.journal.memory, [], layout.FACTS_OFFSET
        while offset < layout.FACTS_OFFSET + self.recorder.words[layout.FACT_BYTES]:
            fact, length = unframe(memory[offset : offset + 4096])
            offset += length
            if fact["fact"] in ("call", "graph", "group", "channel", "rpc"):
                facts.append(fact)
        rings = []
        for shape, start in ((layout.OPERATION, layout.RINGS_OFFSET), (layout.STEP, layout.STEPS_OFFSET)):
            records = [each for each in shape.iter_unpack(memory[start : start + 200 * shape.size]) if any(each)]
            rings.append([[*each[:5], *each[6:-1], each[-1] ^ each[5]] for each in records])
        note, _ = unframe(memory[slice(at := layout.NOTES["raise"][0], at + 8192)]) or ({}, 0)
        return {"facts": facts, "rings": rings, "seen": self.seen, "raised": [note.get("error"), note.get("in_wait")]}


DRIVER = hooked.install(sys.argv[1])
DRAFTING = counting_passes(draft=True)(contextlib.nullcontext)
for line in sys.stdin:
    player = Player()
    with contextlib.suppress(ValueError, KeyboardInterrupt):
        player.play(json.loads(line))
    print(json.dumps(player.journal()), flush=True)
