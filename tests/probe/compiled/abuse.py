"""`python abuse.py NAME [CALLS]` runs one of these on the compiled path. Each raises if something is wrong."""

import contextlib
import gc
import os
import pickle
import sys
import threading
import weakref

import cloudpickle
import hooked
import torch
import torch.distributed as dist

from stallscope_probe.hooks.torch import membership
from stallscope_probe.hooks.vllm import process
from stallscope_probe.journal import layout
from stallscope_probe.recording import call_sites
from stallscope_probe.recording.state import OPERATIONS, SWITCHES, threads

hooked.install("compiled")
worker, recorder = hooked.start()
group, tensor, nccl = membership.members[id(dist.group.WORLD)][0], torch.ones(3), hooked.PyNcclCommunicator()


def fail():
    raise ValueError


def references(calls="1000000"):
    graph, queue, chooser, output = (
        hooked.CUDAGraph(),
        hooked.MessageQueue("a"),
        hooked.CudaCommunicator(),
        hooked.output_of(1),
    )
    graph.capture_begin()
    nccl.all_reduce(tensor)
    graph.capture_end()

    def forward():
        with hooked.set_forward_context():
            graph.replay()
            chooser.all_reduce(tensor, lambda: nccl.all_reduce(tensor))
            chooser.all_reduce(tensor)
        return tensor

    def round_of_twelve(number):
        queue.dequeue(message=("execute_model", (), {}, None))
        worker.execute_model(output, forward)
        queue.enqueue(tensor)
        with contextlib.suppress(ValueError):
            worker.sample_tokens(lambda: nccl.all_reduce(tensor, fail))
        nccl.all_reduce(in_tensor=tensor)
        if number % 10 == 0:
            dist.all_reduce(tensor)

    def counts(rounds):
        for number in range(rounds):
            round_of_twelve(number)
        while len(recorder.outputs) > 4:  # up to 1,024 are kept, depending on when the helper thread last looked
            recorder.outputs.popleft()
        gc.collect()
        watched = (None, True, False, 0, tensor, tensor.dtype, nccl, group, group.latest, recorder, threads.current)
        return [*map(sys.getrefcount, (*watched, graph, queue, output, forward.__code__)), sys.getallocatedblocks()]

    before, after = counts(500), counts(rounds := int(calls) // 12)
    assert group.count > 5 * rounds
    # The helper thread holds a few references now and then. A leak would be one for each round, or for every tenth.
    assert all(abs(old - new) < min(rounds / 20, 500) for old, new in zip(before, after, strict=True)), (before, after)


def collected():
    global recorder, group  # noqa: PLW0603
    for _ in range(3):
        nccl.all_reduce(tensor)
    kept = [weakref.ref(each) for each in (recorder, group, group.latest, recorder.journal.memory)]
    recorder = group = None
    hooked.start()
    for thread in threading.enumerate()[1:-1]:
        thread.join(5)
    gc.collect()
    assert [each() for each in kept] == [None] * 4


def forks():
    nccl.all_reduce(tensor)
    if (child := os.fork()) == 0:
        worker.execute_model(hooked.output_of(1), lambda: nccl.all_reduce(tensor))
        os._exit(process.current() is not None)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0
    assert (recorder.words[group.word], recorder.words[layout.REAL_STEPS]) == (1, 0)


def many_threads():
    """Each takes itself for the one that runs the steps, and the interpreter switches among them all the time."""
    sys.setswitchinterval(1e-6)
    queue = hooked.MessageQueue("a")
    queue.enqueue(0)

    def run():
        for _ in range(3000):
            worker.sample_tokens(lambda: (nccl.all_reduce(tensor), nccl.all_gather(tensor), queue.enqueue(0)))

    others = [threading.Thread(target=run) for _ in range(4)]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in others:
            action(thread)
    assert (recorder.words[group.word], recorder.sent > 11000) == (24000, True)


def exceptions():
    error = ValueError("vLLM's")

    def throw():
        raise error

    try:
        worker.sample_tokens(lambda: nccl.all_reduce(tensor, throw))
    except ValueError as caught:
        assert (caught is error, caught.__context__, call_sites.raise_site(caught)[0][0]) == (True, None, "throw")
        assert call_sites.came_from_a_wait(caught)
    assert (recorder.words[layout.WAIT], recorder.has_broken_wait, threads.current.in_operation) == (0, True, False)


def bad_fields():
    """Whatever Python puts in its fields, it writes nowhere but in the journal, and the call goes through."""
    for name, value in (("ring", 1 << 60), ("ring", layout.SIZE - 8), ("capacity", 0), ("word", 1 << 40)):
        usual, OPERATIONS.failure, OPERATIONS.recorder = getattr(group, name), None, recorder
        setattr(group, name, value)
        assert (nccl.all_reduce(tensor, lambda: 7), bool(OPERATIONS.failure)) == (7, True)
        setattr(group, name, usual)
    OPERATIONS.failure, OPERATIONS.recorder, group.latest = None, recorder, "no place"
    nccl.all_reduce(tensor)


def dynamo():
    chooser = hooked.CudaCommunicator()

    def model(x):
        with hooked.set_forward_context():
            return chooser.all_reduce(x, lambda: nccl.all_reduce(x, lambda: x * 2)) + 1

    def layer(x):
        return chooser.all_reduce(x, lambda: nccl.all_reduce(x, lambda: x * 2)) + 1

    torch.cuda.is_initialized = lambda: False
    assert torch.compile(layer, backend="eager", fullgraph=True)(tensor).tolist() == [3] * 3
    assert group.count == 0
    assert torch.compile(model, backend="eager")(tensor).tolist() == [3] * 3


def pickles():
    """By name, and by value as Ray's cloudpickle does for a class that cannot be imported."""
    assert pickle.loads(pickle.dumps(hooked.Worker.execute_model)) is hooked.Worker.execute_model
    cloudpickle.register_pickle_by_value(hooked)
    copy = pickle.loads(cloudpickle.dumps(hooked.Worker.sample_tokens))
    assert copy is not hooked.Worker.sample_tokens
    assert copy(worker, lambda: recorder.is_busy) is True


globals()[sys.argv[1]](*sys.argv[2:])
assert not any(switch.failure for switch in SWITCHES)
sys.stdout.flush()
os._exit(0)  # gloo's threads may abort an ordinary exit
