"""The sidecar's settings: flags over environment variables over defaults."""

from pathlib import Path
from typing import Annotated, Any, Literal

import platformdirs
from pydantic import Field, ValidationError, field_validator, model_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from stallscope.model.errors import InputError
from stallscope.peers import discovery
from stallscope.rules import Limits
from stallscope_probe.journal import folder, layout

Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="STALLSCOPE_", env_ignore_empty=True)

    dir: Path = Path(layout.DEFAULT_FOLDER)
    state_dir: Path = Field(default_factory=lambda: platformdirs.user_state_path("stallscope"))
    stall_seconds: Seconds = Limits.stall_seconds
    hang_seconds: Seconds = Limits.hang_seconds
    token: str | None = None
    on_hang: Literal["report", "terminate"] = "report"
    kills_per_hour: Annotated[int, Field(ge=1, le=100)] = 3
    peers: str = ""

    @field_validator("peers")
    @classmethod
    def _are_addresses(cls, peers: str) -> str:
        discovery.parse(peers)
        return peers

    @field_validator("token")
    @classmethod
    def _fits_a_header(cls, token: str | None) -> str | None:
        """A secret made with `echo` ends in a newline."""
        if token and not ((token := token.strip()) and token.isascii() and token.isprintable()):
            raise ValueError("use printable ASCII, such as the output of `openssl rand -hex 16`")
        return token

    @model_validator(mode="after")
    def _absolute(self) -> "Settings":
        self.dir, self.state_dir = Path(folder.resolved(str(self.dir))), Path(folder.resolved(str(self.state_dir)))
        return self

    @property
    def limits(self) -> Limits:
        return Limits(self.stall_seconds, self.hang_seconds)


def load(**flags: Any) -> Settings:
    try:
        return Settings(**{name: value for name, value in flags.items() if value is not None})
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0])
        where = f"STALLSCOPE_{name.upper()} (or --{name.replace('_', '-')})"
        given = "not usable" if name == "token" else repr(first["input"])
        raise InputError(f"{where} is {given}. {first['msg'].removeprefix('Value error, ')}.") from None
