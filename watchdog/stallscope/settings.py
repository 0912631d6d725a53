"""The sidecar's settings: flags over environment variables over defaults."""

import contextlib
import difflib
import os
import secrets
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

import platformdirs
from pydantic import Field, ValidationError, ValidationInfo, field_validator, model_validator
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict

from stallscope.incidents import archive
from stallscope.model.errors import InputError
from stallscope.model.snapshot import Deployment
from stallscope.peers import discovery
from stallscope.rules import Limits
from stallscope_probe.journal import folder, layout

Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Secret = Annotated[str | None, Field(repr=False)]

SECRETS = ("token", "canary_token", "webhook_url")
_OF_THE_PROBE = ("PROBE", "AUTOSTART", "DEPLOYMENT", "PATCHES", "DEVICE_MARKS")


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="STALLSCOPE_", env_ignore_empty=True)

    dir: Path = Path(layout.DEFAULT_FOLDER)
    state_dir: Path = Field(default_factory=lambda: platformdirs.user_state_path("stallscope"))
    stall_seconds: Seconds = Limits.stall_seconds
    hang_seconds: Seconds = Limits.hang_seconds
    token: Secret = None
    make_token: bool = False
    """After `load`, this is true only if `token` is the one that stallscope made."""
    on_hang: Literal["report", "terminate", "terminate-confirmed", "rescue"] = "report"
    kills_per_hour: Annotated[int, Field(ge=1, le=100)] = 3
    peers: str = ""
    canary_url: Secret = None
    canary_token: Secret = None
    webhook_url: Secret = None
    page_url: str | None = None
    bundle_url: Secret = None
    host: str = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65535)] = discovery.DEFAULT_PORT

    @field_validator("port", mode="before")
    @classmethod
    def _is_no_service_link(cls, port: object) -> object:
        """Kubernetes gives every pod STALLSCOPE_PORT=tcp://… if its namespace has a Service called stallscope."""
        return discovery.DEFAULT_PORT if str(port).startswith("tcp://") else port

    @field_validator("canary_url", "webhook_url", "page_url")
    @classmethod
    def _is_a_web_address(cls, url: str | None, field: ValidationInfo) -> str | None:
        url = (url or "").strip()
        try:
            parts = urlsplit(url)
            is_one = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and url.isprintable()
        except ValueError:  # its message would quote a part of the address
            is_one = False
        if url and (not is_one or " " in url):
            raise ValueError("give an address that starts with http:// or https://")
        # People paste the address that their OpenAI client has.
        return (url.rstrip("/").removesuffix("/v1") if field.field_name == "canary_url" else url) or None

    @field_validator("bundle_url")
    @classmethod
    def _is_a_destination(cls, url: str | None) -> str | None:
        if url := (url or "").strip():
            archive.check_url(url)
        return url or None

    @field_validator("peers")
    @classmethod
    def _are_addresses(cls, peers: str) -> str:
        discovery.parse(peers)
        return peers

    @field_validator("token", "canary_token")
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


SettingsOf = Callable[[Deployment], Settings]
"""Each deployment of an autostarted sidecar has settings of its own."""


class _WithoutEnvironment(Settings):
    @classmethod
    def settings_customise_sources(cls, *_: Any, **sources: Any) -> tuple[PydanticBaseSettingsSource, ...]:
        return (sources["init_settings"],)


def check_for_a_sidecar(settings: Settings) -> None:
    if settings.on_hang in ("terminate-confirmed", "rescue") and not settings.canary_url:
        raise InputError(f"{settings.on_hang} needs a canary request. Set STALLSCOPE_CANARY_URL to vLLM's address.")


def load(**flags: Any) -> Settings:
    try:
        settings = Settings(**{name: value for name, value in flags.items() if value is not None})
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(_explained(first, has_flag=first["loc"][0] in flags)) from None
    _add_made_token(settings)
    return settings


def of_variables(variables: Mapping[str, str]) -> tuple[Settings, list[str]]:
    """Settings for autostart, where nobody is there to correct a mistake, and a sentence about each mistake.

    A value that cannot be used gives way to its default, and then nothing is killed.
    """
    given: dict[str, Any] = {name: variables.get(f"STALLSCOPE_{name.upper()}") for name in Settings.model_fields}
    given, mistakes = {name: value for name, value in given.items() if value}, []
    try:
        settings = _WithoutEnvironment(**given)
    except ValidationError as error:
        mistakes = [_explained(details) for details in error.errors()]
        unusable = {details["loc"][0] for details in error.errors()}
        settings = _WithoutEnvironment(**{name: value for name, value in given.items() if name not in unusable})
        if "token" in unusable:  # the user wanted the private routes closed
            settings.token = secrets.token_hex()
    try:
        _add_made_token(settings)
        check_for_a_sidecar(settings)
    except InputError as error:
        mistakes.append(str(error))
    if mistakes:
        settings.on_hang = "report"
        mistakes.append("Until you fix that, stallscope uses the default value and never kills this vLLM.")
    return settings, [*mistakes, *misspelled(variables)]


def misspelled(variables: Mapping[str, str]) -> Iterator[str]:
    """A sentence about each variable whose name is nearly that of a setting."""
    known = [*(name.upper() for name in Settings.model_fields), *_OF_THE_PROBE]
    for name in (variable.removeprefix("STALLSCOPE_") for variable in variables if variable.startswith("STALLSCOPE_")):
        if name not in known and (meant := difflib.get_close_matches(name.upper(), known, 1, 0.8)):
            yield f"STALLSCOPE_{name} is not a setting, and has no effect. Did you mean STALLSCOPE_{meant[0]}?"


def _explained(error: Mapping[str, Any], *, has_flag: bool = False) -> str:
    name = str(error["loc"][0])
    where = f"STALLSCOPE_{name.upper()}" + f" (or --{name.replace('_', '-')})" * has_flag
    given = "not usable" if name in SECRETS else repr(error["input"])
    return f"{where} is {given}. {error['msg'].removeprefix('Value error, ')}."


def _add_made_token(settings: Settings) -> None:
    is_wanted, settings.make_token = settings.make_token and not settings.token, False
    if is_wanted:
        settings.token, settings.make_token = _stored_token(settings.state_dir / "token"), True


def _stored_token(file: Path) -> str:
    """Reads the token in this file, and makes the file first if there is none."""
    try:
        if not file.exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", dir=file.parent) as draft, contextlib.suppress(FileExistsError):
                print(secrets.token_hex(16), file=draft, flush=True)
                os.fsync(draft.fileno())
                os.link(draft.name, file)  # of two commands that start at once, the first one's token holds
        token = file.read_text("ascii", "replace").strip()
    except OSError as error:
        advice = "Set STALLSCOPE_STATE_DIR to a writable folder, or set STALLSCOPE_TOKEN"
        raise InputError(f"cannot keep a token in {file} ({error.strerror}). {advice}.") from None
    if not (token.isascii() and token.isalnum()):
        raise InputError(f"{file} contains no usable token. Delete it, and stallscope will make a new one.")
    return token
