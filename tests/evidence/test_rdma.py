"""The RDMA error counters, from a folder that is laid out as /sys/class/infiniband is."""

import time

from stallscope.model.snapshot import Identity, Process, Vitals
from stallscope.sources.vitals import VitalsSampler
from stallscope.watch.gpus import GpuSampler, RdmaErrors
from tests.support.processes import until


def write(devices, counter, value):
    file = devices / counter
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(f"{value}\n")


def test_only_errors_that_rose_since_the_moment_are_given(tmp_path):
    errors = RdmaErrors(tmp_path)
    for moment, timeouts, link_downs in ((0, 7, 0), (5, 7, 1), (10, 7, 1), (15, 19, 1), (20, 44, 1)):
        write(tmp_path, "mlx5_0/ports/1/hw_counters/local_ack_timeout_err", timeouts)
        write(tmp_path, "mlx5_1/ports/1/counters/link_downed", link_downs)
        write(tmp_path, "mlx5_1/ports/1/counters/port_xmit_data", 1000 * moment)
        errors.sample(moment)

    assert errors.rises_since(12) == {"mlx5_0:1 local_ack_timeout_err": 37}
    assert errors.rises_since(3) == {"mlx5_0:1 local_ack_timeout_err": 37, "mlx5_1:1 link_downed": 1}
    assert errors.rises_since(21) == {}


def test_a_counter_that_is_unreadable_reset_or_new_is_no_rise(tmp_path):
    errors = RdmaErrors(tmp_path)
    write(tmp_path, "mlx5_0/ports/1/counters/symbol_error", "N/A (no PMA)")
    write(tmp_path, "mlx5_0/ports/1/counters/port_rcv_errors", 9)
    errors.sample(0)
    write(tmp_path, "mlx5_0/ports/1/counters/port_rcv_errors", 0)
    write(tmp_path, "mlx5_2/ports/1/counters/link_downed", 3)
    errors.sample(5)

    assert errors.rises_since(1) == {}


def test_a_node_without_rdma_has_no_errors(tmp_path):
    errors = RdmaErrors(tmp_path / "absent")
    assert errors.rises_since(0) == {}
    errors.sample(1)
    assert errors.rises_since(0) == {}


def test_a_rank_that_stands_still_has_the_rises_since_its_last_progress_in_its_vitals(tmp_path):
    write(tmp_path, "mlx5_0/ports/1/hw_counters/packet_seq_err", 100)
    gpus, rank = GpuSampler(RdmaErrors(tmp_path)), Process("rank0", Identity("key", gpu="GPU-absent"))
    gpus.sample([rank])
    rank = rank._replace(progress=time.monotonic(), vitals=Vitals("running", 0))
    write(tmp_path, "mlx5_0/ports/1/hw_counters/packet_seq_err", 112)

    def rises():
        gpus.sample([rank])
        return VitalsSampler(lambda _: None, gpus=gpus).sample([rank], ())["key"].rdma_errors

    assert until(rises) == {"mlx5_0:1 packet_seq_err": 12}
