"""Carries out the sidecar's orders under STALLSCOPE_ON_HANG=rescue. With any other setting, this is never imported."""

from typing import Any

from stallscope_probe.hooks.vllm import outcomes, releases
from stallscope_probe.imports import when_imported
from stallscope_probe.recording.recorder import Recorder
from stallscope_probe.recording.state import RESCUE, log
from stallscope_probe.rescue import replicas, requests, survival
from stallscope_probe.rescue.follower import Follower
from stallscope_probe.wrapping import before, wrap

_FALLS_BACK = "stallscope: STALLSCOPE_ON_HANG=rescue falls back to terminate-confirmed, since %s."


def install() -> None:
    """Call this after the outcomes' hooks are in place, so that our ASGI wrapper comes to lie inside theirs."""
    for module, hook in (
        (releases.OUTPUT_PROCESSOR_MODULE, requests.watch_output_processor),
        (releases.CLIENT_MODULE, requests.watch_client),
        (releases.CLIENT_MODULE, replicas.watch_client),
        (releases.ENGINE_MANAGER_MODULE, survival.watch_engine_manager),
        (releases.HTTP_SERVER_MODULE, _watch_http_server),
        (releases.RUST_FRONT_END_MODULE, _watch_rust_front_end),
    ):
        when_imported(module, RESCUE.guard()(hook))


def _watch_http_server(module: Any) -> None:
    wrap(module.Server, "startup", before(RESCUE, _serve), purpose="rescue")


def _watch_rust_front_end(module: Any) -> None:
    def warn(*args: Any, **kwargs: Any) -> None:
        log.warning(_FALLS_BACK, "the Rust front end loads no probe")

    wrap(getattr(module, "RustFrontendProcessManager", None), "__init__", before(RESCUE, warn), purpose="rescue")


def _serve(recorder: Recorder, server: Any, *args: Any, **kwargs: Any) -> None:
    if not (outcomes.can_count() and requests.can_track()):
        log.warning(_FALLS_BACK, "the code of this API server does not fit its hooks")
        return
    router, obstacle = replicas.router()
    follower = Follower(recorder, server, router)
    server.config.loaded_app = follower.answers.around(server.config.loaded_app)
    follower.look()
    log.info("stallscope: rescue is on. This API server takes orders from a sidecar with STALLSCOPE_ON_HANG=rescue.")
    if obstacle:
        log.warning("stallscope: rescue cannot keep single replicas, since %s. A hang kills all of them.", obstacle)
