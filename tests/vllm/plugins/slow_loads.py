"""A KV connector whose every load takes two seconds, and brings nothing."""

import time
from dataclasses import dataclass

from lost_kv import LostKV
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorMetadata


@dataclass
class Begun(KVConnectorMetadata):
    requests: list


class SlowOffloading(LostKV):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self._begun, self._due = [], {}

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        tokens = request.num_prompt_tokens - num_computed_tokens - 1
        return (tokens, True) if tokens > 0 and not request.num_preemptions else (0, False)

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        if num_external_tokens:
            self._begun.append(request.request_id)

    def build_connector_meta(self, scheduler_output):
        begun, self._begun = self._begun, []
        return Begun(begun)

    def start_load_kv(self, *args, **kwargs):
        self._due |= dict.fromkeys(self._connector_metadata.requests, time.monotonic() + 2)

    def get_finished(self, finished_req_ids):
        loaded = {request for request, due in self._due.items() if due < time.monotonic()}
        self._due = {request: due for request, due in self._due.items() if request not in loaded}
        return None, loaded
