"""The known bugs, each with its releases, config, signatures and patch. The probe and the sidecar both read them."""

from stallscope_probe.bugs import data_parallel, drafting, executors, gpu_libraries, scheduler

BUGS = (*drafting.BUGS, *data_parallel.BUGS, *executors.BUGS, *scheduler.BUGS, *gpu_libraries.BUGS)
