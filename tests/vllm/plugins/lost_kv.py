"""The decode side of a KV transfer. A request with `"kv_transfer_params": {"lost": true}` waits for it for ever."""

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorMetadata


class Empty(KVConnectorMetadata):
    pass


class LostKV(KVConnectorBase_V1):
    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        is_lost = bool((request.kv_transfer_params or {}).get("lost"))
        return is_lost * (request.num_prompt_tokens - num_computed_tokens - 1), is_lost

    def build_connector_meta(self, scheduler_output):
        return Empty()


for _name in ("update_state_after_alloc", "start_load_kv", "wait_for_layer_load", "save_kv_layer", "wait_for_save"):
    setattr(LostKV, _name, lambda *args, **kwargs: None)
LostKV.__abstractmethods__ = frozenset()
