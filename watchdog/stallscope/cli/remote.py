"""`--url`."""

from stallscope.cli.errors import as_usage_error
from stallscope.client import Client
from stallscope.model.diagnosis import Diagnosis


def diagnosis(address: str, token: str | None) -> Diagnosis:
    with as_usage_error():
        return Client(address, token or "").diagnose()
