"""Programs for two real gloo ranks under the probe: `python ranks.py PROGRAM RANK STORE`."""

import contextlib
import gc
import os
import sys
import threading
import time
import weakref
from datetime import timedelta
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.distributed import all_reduce as imported_before_the_probe

from stallscope.demo import parallel
from stallscope.demo.worker import ModelRunner, Worker
from stallscope_probe import register
from stallscope_probe.hooks.vllm import communicators, groups, roles, stops


def every_collective(rank, tp):
    group, x, pair = tp.device_group, torch.full((4,), rank + 1.0), [torch.empty(4), torch.empty(4)]
    imported_before_the_probe(x, group=group)
    dist.all_reduce(x, dist.ReduceOp.MAX, group=tp.cpu_group)
    assert x.tolist() == [3.0] * 4
    group.allreduce(x, dist.ReduceOp.MIN).wait()
    dist.broadcast(x, 1, group=group)
    dist.reduce(x, 0, group=group)
    dist.all_gather(pair, x, group=group)
    dist.all_gather_into_tensor(torch.empty(8), x, group=group)
    dist.gather(x, pair if rank == 0 else None, 0, group=group)
    dist.scatter(x, pair if rank == 1 else None, 1, group=group)
    dist.reduce_scatter_tensor(torch.empty(2), x, group=group)
    dist.all_to_all_single(torch.empty(2 + 4 * rank), torch.ones(4), [1 + 2 * rank] * 2, [1, 3], group=group)
    dist.barrier(group=group)
    assert tp.broadcast_object(rank) == 0
    exchange = [dist.P2POp(dist.isend, x, 1 - rank, group), dist.P2POp(dist.irecv, pair[0], 1 - rank, group)]
    for work in dist.batch_isend_irecv(exchange):
        work.wait()


def background_thread(rank, tp):
    """The ranks' threads take turns differently."""
    thread = threading.Thread(target=dist.barrier, args=(tp.cpu_group,))
    if rank == 0:
        thread.start()
        time.sleep(0.2)
    tp.all_reduce(torch.ones(1))
    if rank == 1:
        thread.start()
    thread.join()


def two_groups_of_one_name(rank, tp):
    other = parallel.GroupCoordinator("tp")
    calls = [(tp, torch.ones(1)), (other, torch.ones(7))]
    works = [dist.all_reduce(x, group=each.device_group, async_op=True) for each, x in calls[:: 1 - 2 * rank]]
    for work in works:
        work.wait()


def both_receive_first(rank, tp):
    threading.Timer(0.1, print, ("done",), {"flush": True}).start()
    dist.recv(torch.empty(1), 1 - rank, group=tp.device_group)


def errors_and_references(rank, tp):
    try:
        tp.device_group.allreduce("no tensor")
    except TypeError as error:
        assert "incompatible function arguments" in str(error)
    else:
        raise AssertionError("torch's error was swallowed")
    assert tp.all_reduce(torch.ones(1)).item() == 2


def nothing_is_kept_alive(rank, tp):
    group = dist.new_group(backend="gloo")
    work = dist.all_reduce(torch.ones(1), group=group, async_op=True)
    work.get_future().wait()
    references = weakref.ref(work), weakref.ref(group)
    dist.destroy_process_group(group)
    del work, group
    gc.collect()
    assert [each() for each in references] == [None, None]


def groups_come_and_go(rank, tp):
    """The program holds on to each that it has destroyed."""
    kept = []
    for _ in range(150):
        kept.append(dist.new_group(backend="gloo"))
        dist.all_reduce(torch.ones(1), group=kept[-1])
        dist.destroy_process_group(kept[-1])
    for _ in range(12):
        rebuilt = parallel.GroupCoordinator("tp")
        rebuilt.all_reduce(torch.ones(1))
        for group in (rebuilt.device_group, rebuilt.cpu_group):
            dist.destroy_process_group(group)


def raises_after_a_timeout(rank, tp):
    """Both in one step, and the timeout is caught."""
    if rank == 1:
        with contextlib.suppress(RuntimeError):
            dist.irecv(torch.empty(1), 0, group=tp.cpu_group).wait(timedelta(seconds=0.1))
        with contextlib.suppress(ZeroDivisionError):
            stops.failures(lambda: 1 / 0)()


def forks(rank, tp):
    """As a compiler's helper process does. Its end must not look like the rank's."""
    if (child := os.fork()) == 0:
        time.sleep(30)
    time.sleep(0.2)
    os.kill(child, 15)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -15
    tp.all_reduce(torch.ones(1))


def compiles(rank, tp):
    from stallscope_probe.recording.operation import operation

    double = operation(lambda *_: 1 / 0)(lambda x: x * 2)
    assert torch.compile(lambda x: double(x) + 1, backend="eager", fullgraph=True)(torch.ones(1)).item() == 3


def gpu_paths(rank, tp):
    """Stand-ins with the names of vLLM's, which `tests/vllm/test_hooked_names.py` holds against the wheels."""

    class PyNcclCommunicator:
        def __init__(self, group, disabled=False):
            self.group, self.disabled = group, disabled

        def all_reduce(self, in_tensor):
            pass

        def all_gatherv(self, output_tensor, input_tensor, sizes):
            pass

    class CudaCommunicator:
        cpu_group, nccl = tp.cpu_group, PyNcclCommunicator(tp.cpu_group)

        def all_reduce(self, input_):
            self.nccl.all_reduce(input_)
            return input_ + 1

        def all_gather(self, input_, dim=-1):
            pass

        def all_gatherv(self, input_):
            self.nccl.all_gatherv(torch.empty(3), input_, sizes=[1, 2])

    class CustomAllreduce:
        group = tp.cpu_group

        def custom_all_gather(self, inp):
            return inp if len(inp) > 1 else None

    class FusedMoEKernelModularImpl:
        def __init__(self, is_dp_ep):
            self.is_dp_ep = is_dp_ep

        def _prepare(self):
            CudaCommunicator().all_gatherv(torch.ones(1 + rank))

    def module(name, **contents):
        sys.modules[name] = SimpleNamespace(__name__=name, **contents)
        return sys.modules[name]

    module("vllm.distributed.parallel_state", _TP=tp, _EP=tp)
    kinds = {"pynccl": PyNcclCommunicator, "cuda_communicator": CudaCommunicator, "custom_all_reduce": CustomAllreduce}
    for name, kind in kinds.items():
        communicators.watch(
            module(f"vllm.distributed.device_communicators.{name}", **{kind.__name__: kind}), kind.__name__
        )
    communicators.watch_experts(module("kernel", FusedMoEKernelModularImpl=FusedMoEKernelModularImpl))
    communicators.watch_fused_all_reduce(fused := module("comm", allreduce_fusion=lambda input: None))

    x, cuda = torch.ones(4), CudaCommunicator()
    (cuda.all_reduce if rank else cuda.nccl.all_reduce)(x)
    fused.allreduce_fusion(input=x)
    cuda.all_gather(input_=x)  # by a backend that the probe does not know
    CustomAllreduce().custom_all_gather(x)
    FusedMoEKernelModularImpl(is_dp_ep=True)._prepare()
    FusedMoEKernelModularImpl(is_dp_ep=False)._prepare()
    if rank:  # none of these is an operation of the group
        CustomAllreduce().custom_all_gather(x[:1])
        PyNcclCommunicator(tp.cpu_group, disabled=True).all_reduce(x)
        PyNcclCommunicator(SimpleNamespace(world_size=2)).all_reduce(x)

    # As in vLLM, a compiled model reaches its communicator through a custom op.
    op = torch.library.custom_op("vllm::all_reduce", mutates_args=(), schema="(Tensor x) -> Tensor")(cuda.all_reduce)
    op.register_fake(torch.empty_like)
    model = (lambda x: op(x) * 2) if rank else torch.compile(lambda x: op(x) * 2, backend="aot_eager", fullgraph=True)
    assert model(x).tolist() == [4] * 4


def main(program, rank, store):
    register()
    register()
    groups.watch_coordinator(parallel)
    worker = Worker(SimpleNamespace(), rank)
    roles.adopt_worker(worker)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    tp = parallel.GroupCoordinator("tp")
    worker.model_runner = ModelRunner(None, None, None)
    worker.compile_or_warm_up_model()
    globals()[program](rank, tp)
    print("done", flush=True)
    time.sleep(600)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3])
