"""The JSON in a journal, validated. Unknown facts and fields are a newer probe's, and are skipped."""

import json
import zlib
from dataclasses import replace
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, BeforeValidator, Field, TypeAdapter

from stallscope.model.outcomes import BlockedPool, UnansweredRequest
from stallscope.model.snapshot import Call, Frame, Identity, PatchState
from stallscope_probe.journal import layout

Lane = Annotated[int, Field(ge=0, lt=layout.MAX_LANES)]
Count = Annotated[int, Field(ge=0, lt=1 << 63)]
Site = tuple[Annotated[Frame, BeforeValidator(lambda row: Frame(*_FRAME.validate_python(row)))], ...]
_FRAME = TypeAdapter(tuple[str, str, int])

_IDENTITY = TypeAdapter(Identity)
_PATCH = TypeAdapter(PatchState)
_LANE = TypeAdapter[int](Lane)
_TEXT = TypeAdapter(str)


class DamagedJournal(Exception):
    pass


class GroupFact(BaseModel):
    lane: Lane
    name: str
    size: Annotated[int, Field(ge=1, le=1 << 20)]
    index: Count
    required: bool
    ring: Annotated[int, Field(ge=layout.STEPS_END, lt=layout.SIZE)]
    capacity: Annotated[int, Field(ge=1, le=layout.LARGE_RING)]
    generation: Count = 0


class ChannelFact(BaseModel):
    lane: Lane
    key: str
    writes: bool
    group: Lane | None
    peer: int


class _CallFact(BaseModel):
    id: Count
    signature: Count
    kind: str
    transport: str
    dtype: str | None
    reduce_op: str | None
    root: int | None
    site: Site


class _GraphFact(BaseModel):
    id: Count
    operations: Annotated[list[tuple[Count, Count]], Field(min_length=1)]


class MarkNote(BaseModel):
    at: Count
    alive: list[str] | None = None
    dead: list[str] | None = None
    error: str | None = None
    site: Site = ()
    in_wait: bool = False
    marks_signals: bool = False


class StackNote(BaseModel):
    at: Count
    frames: Site


class _NotedStack(BaseModel):
    name: str
    count: Count
    frames: Site


class StacksNote(BaseModel):
    at: Count
    stacks: list[_NotedStack]


class OutcomesNote(BaseModel, allow_inf_nan=False):
    unanswered: tuple[UnansweredRequest, ...] = ()
    blocked_pool: BlockedPool | None = None


class SignedCall(NamedTuple):
    call: Call
    signature: int


def unframe(data: bytes | memoryview) -> tuple[Any, int] | None:
    """The JSON at the start of `data` and the bytes that it takes, or None if it is not whole."""
    if len(data) < layout.FRAME.size:
        return None
    length, checksum = layout.FRAME.unpack_from(data)
    body = bytes(data[layout.FRAME.size : layout.FRAME.size + length])
    if not length or len(body) != length or zlib.crc32(body) != checksum:
        return None
    content = json.loads(body)
    # Python holds the bytes of a name that is not UTF-8 as lone surrogates, which no report can carry.
    if b"\\ud" in body:
        content = json.loads(json.dumps(content, ensure_ascii=False).encode(errors="replace"))
    return content, layout.FRAME.size + length


class Facts:
    def __init__(self, key: str, uid: int | None = None, edition: int = 0) -> None:
        self.identity = Identity(key, uid=uid)
        self.edition = edition
        self.name: str | None = None
        """The name that the journal was made under. Older probes do not give it."""
        self.has_stop_file = False
        self.ended: set[int] = set()
        self.forgotten = 0
        self.groups: dict[int, GroupFact] = {}
        self.group_ids: dict[int, str] = {}
        self.channels: dict[int, ChannelFact] = {}
        self.calls: dict[int, SignedCall] = {}
        self.graphs: dict[int, list[tuple[SignedCall, int]]] = {}
        self.rpcs: dict[int, str] = {}
        self.consumed = 0
        self.lanes = 0
        self.wall_offset = 0.0

    def extend(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            if (found := unframe(rest)) is None:
                raise DamagedJournal(f"the fact at byte {self.consumed} fails its checksum")
            self._add(found[0])
            self.consumed += found[1]
            rest = rest[found[1] :]

    def channel_id(self, lane: int) -> str | None:
        channel = self.channels.get(lane)
        if channel is None or channel.group is None:
            return channel.key if channel else None
        if lane in self.ended and channel.group not in self.ended:  # its group's lane has gone to another
            return None
        return f"{self.group_ids[channel.group]}/{channel.key}" if channel.group in self.group_ids else None

    def _add(self, fact: dict[str, Any]) -> None:
        match fact["fact"]:
            case "identity":
                self.wall_offset = fact["wall_offset"] / 1e9 if "wall_offset" in fact else self.wall_offset
                changes = {**fact, "started": fact["started"] / 1e9} if "started" in fact else fact
                ours = {"key": self.identity.key, "uid": self.identity.uid}
                self.identity = _IDENTITY.validate_python({**vars(self.identity), **changes, **ours})
            case "journal":
                self.name = str(fact["name"])
            case "stop_file":
                self.has_stop_file = True
            case "ended" | "forgotten":
                self._end(_LANE.validate_python(fact["lane"]), forget=fact["fact"] == "forgotten")
            case "blind_spot" if fact["text"] not in self.identity.blind_spots:
                text = str(fact["text"])
                codes = {**self.identity.blind_spot_codes, text: str(fact.get("code", "other"))}
                spots = (*self.identity.blind_spots, text)
                self.identity = replace(self.identity, blind_spots=spots, blind_spot_codes=codes)
            case "patch":
                patch = _PATCH.validate_python(fact)
                others = tuple(each for each in self.identity.patches if each.id != patch.id)
                self.identity = replace(self.identity, patches=(*others, patch))
            case "group":
                group = GroupFact.model_validate(fact)
                self.groups[group.lane] = group
                self.lanes = max(self.lanes, group.lane + 1)
            case "group_id":
                self.group_ids[_LANE.validate_python(fact["lane"])] = _TEXT.validate_python(fact["id"])
            case "channel":
                channel = ChannelFact.model_validate(fact)
                self.channels[channel.lane] = channel
                self.lanes = max(self.lanes, channel.lane + 1)
            case "call":
                new = _CallFact.model_validate(fact)
                call = Call(new.kind, new.transport, new.dtype, new.reduce_op, new.root, new.site)
                self.calls[new.id] = SignedCall(call, new.signature)
            case "rpc":
                self.rpcs[int(fact["id"])] = _TEXT.validate_python(fact["name"])
            case "graph":
                graph = _GraphFact.model_validate(fact)
                self.graphs[graph.id] = [(self.calls[call], size) for call, size in graph.operations]

    def _end(self, lane: int, *, forget: bool) -> None:
        self.ended.add(lane)
        if forget:
            self.forgotten += 1
            self.ended.remove(lane)
            for table in (self.groups, self.group_ids, self.channels):
                table.pop(lane, None)
        ids = frozenset(self.group_ids[each] for each in self.ended if each in self.group_ids)
        self.identity = replace(self.identity, ended_groups=ids)
