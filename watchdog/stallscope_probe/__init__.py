"""The part of stallscope that runs inside vLLM. It uses the standard library alone."""

__version__ = "0.1.0"


def register() -> None:
    """The `vllm.general_plugins` entry point. vLLM may call it more than once in a process."""
    try:
        from stallscope_probe.plugin import install

        install()
    except Exception:
        import logging

        logging.getLogger("vllm.stallscope").exception("stallscope: the probe did not load; vLLM runs unwatched")
