"""The one table of what differs between vLLM releases.

Hooks take whichever of these names they find, so a fork or a later release needs no entry of its own.
"""

from typing import Final, NamedTuple

from stallscope_probe.journal.layout import RequestKind

# The modules that hold GroupCoordinator, cpu_all_reduce_, the CPU build's communicator, MessageQueue, WorkerProc,
# EngineArgs and FlashInfer's fused all-reduces.
GROUPS_MODULE: Final = "vllm.distributed.parallel_state"
CPU_ALL_REDUCE_MODULE: Final = "vllm.distributed.utils"
CPU_COMMUNICATOR_MODULE: Final = "vllm.distributed.device_communicators.cpu_communicator"
QUEUE_MODULE: Final = "vllm.distributed.device_communicators.shm_broadcast"
REPLIES_MODULE: Final = "vllm.v1.executor.multiproc_executor"
FRONT_END_MODULE: Final = "vllm.engine.arg_utils"
FUSED_MODULE: Final = "flashinfer.comm"

# Files that only pass a collective on. Expert rebalancing lives among them, but is a caller in its own right.
PLUMBING: Final = ("/vllm/distributed/", "/vllm/compilation/")
CALLERS_AMONG_PLUMBING: Final = ("/eplb/",)

WORKER_WRAPPERS: Final = (
    "vllm.worker.worker_base",  # to 0.11.0
    "vllm.v1.worker.worker_base",
)

ENGINES: Final = {
    "vllm.engine.llm_engine": "LLMEngine",  # V0; later an alias of the V1 front end, which has no scheduler
    "vllm.v1.engine.core": "EngineCore",
}

# Methods and functions with which one vLLM process ends others, after a stop and after a crash alike.
TEARDOWNS: Final = {
    "vllm.executor.multiproc_worker_utils": (
        "ProcessWorkerWrapper.terminate_worker",
        "ProcessWorkerWrapper.kill_worker",
    ),
    "vllm.executor.ray_distributed_executor": ("RayDistributedExecutor.shutdown",),
    "vllm.v1.executor.ray_executor": ("RayDistributedExecutor.shutdown",),
    "vllm.v1.executor.ray_executor_v2": ("RayExecutorV2.shutdown",),
    "vllm.v1.engine.utils": ("CoreEngineActorManager.shutdown",),
    "vllm.v1.executor.multiproc_executor": ("MultiprocExecutor.shutdown",),
    "vllm.v1.utils": ("shutdown",),
}

# Loops that begin after their process has set its signal handlers anew.
LATE_LOOPS: Final = {
    "vllm.engine.multiprocessing.engine": ("MQLLMEngine", "start"),
    "uvicorn.server": ("Server", "startup"),
}

# The program that `vllm snapshot create` starts, and then dumps with CRIU.
SNAPSHOT_PROGRAM: Final = "vllm.snapshot.server"

# The worker method after which start-up is over.
READY_V1: Final = "compile_or_warm_up_model"
READY_V0: Final = "initialize_cache"

START_UP_METHODS: Final = (
    "init_device",
    "load_model",
    "determine_available_memory",
    "determine_num_available_blocks",  # V0
    "initialize_from_config",
)

STEP: Final = "execute_model"
# Where a step's work runs besides that. From 0.11.1 sampling and drafting are an RPC of their own.
STEP_METHODS: Final = ("sample_tokens", "execute_dummy_batch")
STEP_RPCS: Final = frozenset({STEP, *STEP_METHODS, "take_draft_token_ids", "start_worker_execution_loop"})

ASYNC_OUTPUT: Final = "AsyncModelRunnerOutput"

# The function that calls a worker's method for an executor without queues, and the modules that may hold it.
RUN_METHOD: Final = "run_method"
RUN_METHOD_MODULES: Final = ("vllm.utils", "vllm.v1.serial_utils")

# A worker wrapper with this method is run by Ray's compiled graph, which calls the model runner past the worker.
RAY_GRAPH_STEP: Final = "execute_model_ray"
RAY_VARIABLES_MODULE: Final = "vllm.ray.ray_env"
RAY_VARIABLES: Final = "get_env_vars_to_copy"

# How the names begin that vLLM gives to its engines and workers in `multiprocessing`.
CHILD_NAMES: Final = ("EngineCore", "VllmWorker")

# From the worker. With speculation, V0 wraps its worker, and from 0.6.5 its model runner too.
RUNNERS: Final = ("scorer_worker.model_runner.model_runner", "scorer_worker.model_runner", "model_runner")

V2_RUNNERS: Final = frozenset({"vllm.v1.worker.gpu.model_runner", "vllm.v1.worker.cpu.standalone_model_runner"})

DRAFTERS: Final = ("drafter", "speculator")  # the V1 and the V2 model runner

BUSY_LOOP: Final = "run_busy_loop"
ENGINE_LOOPS: Final = ("_initialize_kv_caches", BUSY_LOOP)  # an exception in these is the engine's failure

# A request's way around the steps.
HTTP_SERVER_MODULE: Final = "uvicorn.server"
RUST_FRONT_END_MODULE: Final = "vllm.v1.utils"
CLIENT_MODULE: Final = "vllm.v1.engine.core_client"
ASYNC_CLIENT: Final = "AsyncMPClient"
COORDINATOR_MODULE: Final = "vllm.v1.engine.coordinator"
INPUT_THREADS: Final = ("process_input_sockets", "process_input_socket")
OUTPUT_THREADS: Final = ("process_output_sockets", "process_output_socket")
WAITS_FOR_NEXT: Final = frozenset({"poll", "recv_multipart", "get"})  # what those threads call when they have no work

OUTPUT_PROCESSOR_MODULE: Final = "vllm.v1.engine.output_processor"
# The routes whose requests run the model. A path may have a prefix before these, so the longer of two comes first.
INFERENCE_ROUTES: Final = (
    *("/v1/completions", "/v1/chat/completions", "/v1/chat/completions/batch", "/v1/responses", "/v1/messages"),
    *("/v1/embeddings", "/v2/embed", "/pooling", "/classify", "/score", "/rerank", "/generative_scoring"),
    *("/v1/audio/transcriptions", "/v1/audio/translations", "/inference/v1/generate", "/cohere/v2/chat"),
    "/invocations",
)
# From 0.12 to 0.16, a paused vLLM holds new requests in the API server, and its engine knows nothing of the pause.
PAUSED_IN_APP: Final = "state.engine_client._paused"
# What tells a request's kind: its route, a key that is set anywhere in its JSON, or the value of a key `type`.
KINDS_BY_ROUTE: Final = {"/v1/audio/transcriptions": RequestKind.MEDIA, "/v1/audio/translations": RequestKind.MEDIA}
KINDS_BY_KEY: Final = {
    **dict.fromkeys(("image_url", "video_url", "audio_url", "input_audio", "file_url"), RequestKind.MEDIA),
    **dict.fromkeys(("structured_outputs", "structural_tag", "tool_choice", "strict"), RequestKind.GRAMMAR),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar"), RequestKind.GRAMMAR),
    "kv_transfer_params": RequestKind.REMOTE_KV,
}
KINDS_BY_TYPE: Final = {
    "image": RequestKind.MEDIA,
    **dict.fromkeys(("mcp", "code_interpreter", "web_search_preview", "container"), RequestKind.TOOL),
    **dict.fromkeys(("json_schema", "json_object", "structural_tag"), RequestKind.GRAMMAR),
}

# Rescue.
HEALTH_ROUTES: Final = ("/health", "/ping")
ENGINE_MANAGER_MODULE: Final = "vllm.v1.engine.utils"
BALANCING_CLIENT: Final = "DPLBAsyncMPClient"
ENGINE_IS_DEAD_IN_CLIENT: Final = "resources.engine_dead"
DP_BACKEND_IN_CLIENT: Final = "vllm_config.parallel_config.data_parallel_backend"
BALANCING_NAMES: Final = (
    "reqs_in_flight",
    "lb_engines",
    "encoder",
    "_abort_requests",
    "_call_utility_async",
    "utility_results",
)
# The fields of an EngineCoreRequest that mean the same on any replica. Media, for one, may be in a replica's cache.
PORTABLE_FIELDS: Final = frozenset(
    {
        *("request_id", "external_req_id", "prompt_token_ids", "sampling_params", "pooling_params", "arrival_time"),
        *("lora_request", "cache_salt", "data_parallel_rank", "client_index", "current_wave", "priority"),
        *("trace_headers", "session_id", "reasoning_ended", "reasoning_parser_kwargs"),
    }
)
TIED_TO_A_REPLICA: Final = ("sampling_params.extra_args", "pooling_params.late_interaction_params")
# The sampling parameters under which the next token is the same, whether the earlier ones were prompt or output.
SAMPLING_WITHOUT_HISTORY: Final = frozenset(
    {
        *("temperature", "top_p", "top_k", "min_p", "logit_bias", "allowed_token_ids", "max_tokens", "min_tokens"),
        *("stop", "stop_token_ids", "ignore_eos", "_eos_token_id", "_all_stop_token_ids", "_stop_token_ids_set"),
        *("logprobs", "logprob_token_ids", "flat_logprobs", "_detokenize_logprobs", "skip_reading_prefix_cache"),
        *("detokenize", "skip_special_tokens", "spaces_between_special_tokens", "include_stop_str_in_output"),
        *("output_kind", "stream_interval", "output_text_buffer_length", "skip_clone"),
        *("watermarking", "_watermarking_skipped"),  # these mean nothing without `watermark_config`
    }
)
CONFIG_WITH_HISTORY: Final = (
    *("model_config.logits_processors", "model_config.enable_return_routed_experts"),
    *("model_config.is_diffusion", "watermark_config"),
)

ADMISSION: Final = "add_request"
RPC_CALL: Final = "collective_rpc"
# Where an RPC's tuple has the method's name or a pickled function. From the end, since 0.36 puts an id in front.
RPC_METHOD: Final = -4

# A request's states in which the scheduler waits for something else, and those in which it waits for the client.
BLOCKED_STATES: Final = frozenset(
    {"WAITING_FOR_REMOTE_KVS", "WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR", "WAITING_FOR_FSM"}
)
ABORTED: Final = "FINISHED_ABORTED"
CLIENTS_TURN: Final = frozenset({"WAITING_FOR_STREAMING_REQ"})

Parameter = tuple[int, str]
"""Its position, counting `self`, and its name."""


class DeviceCall(NamedTuple):
    kind: str
    tensor: Parameter | None = None
    """None where sizes may differ between ranks."""
    gathers: bool = False
    """The tensor is one rank's part of the whole."""
    op: Parameter | None = None
    root: Parameter | None = None
    """For a send or a receive, the peer."""
    sizes: Parameter | None = None
    """Every rank's share of the tensor, on which all of them must agree."""
    may_decline: bool = False
    """It returns None when it leaves the work to another call."""


_COMMUNICATORS: Final = "vllm.distributed.device_communicators"
_INPUT: Final = (1, "input_")

# It launches nothing itself, and picks one of the others for each call.
CHOOSER: Final = "CudaCommunicator"

# Module, class: the attribute that holds its process group, and its methods. Sends and receives end in PyNccl or c10d.
COMMUNICATORS: Final[dict[str, dict[str, tuple[str, dict[str, DeviceCall]]]]] = {
    f"{_COMMUNICATORS}.cuda_communicator": {
        CHOOSER: (
            "cpu_group",
            {
                "all_reduce": DeviceCall("all_reduce", _INPUT),
                "all_gather": DeviceCall("all_gather", _INPUT, gathers=True),
                "reduce_scatter": DeviceCall("reduce_scatter", _INPUT),
                "all_gatherv": DeviceCall("all_gatherv"),
                "reduce_scatterv": DeviceCall("reduce_scatterv"),
                "reduce_scatterv_into_output": DeviceCall("reduce_scatterv"),
                "dispatch": DeviceCall("dispatch"),
                "dispatch_router_logits": DeviceCall("dispatch"),
                "combine": DeviceCall("combine"),
                "combine_into_output": DeviceCall("combine"),
            },
        )
    },
    f"{_COMMUNICATORS}.pynccl": {
        "PyNcclCommunicator": (
            "group",
            {
                # Its reduce op has moved between releases, and vLLM only ever sums.
                "all_reduce": DeviceCall("all_reduce", (1, "in_tensor")),
                "all_gather": DeviceCall("all_gather", (1, "output_tensor")),
                "reduce_scatter": DeviceCall("reduce_scatter", (2, "input_tensor"), op=(3, "op")),
                "reduce": DeviceCall("reduce", (2, "input_tensor"), op=(4, "op"), root=(3, "root")),
                "broadcast": DeviceCall("broadcast", (1, "tensor"), root=(2, "src")),
                "all_gatherv": DeviceCall("all_gatherv", (1, "output_tensor"), sizes=(3, "sizes")),
                "reduce_scatterv": DeviceCall("reduce_scatterv", (2, "input_tensor"), sizes=(3, "sizes")),
                "scatter": DeviceCall("scatter", root=(4, "root")),
                "all_to_all_single": DeviceCall("all_to_all"),
                "send": DeviceCall("send", root=(2, "dst")),
                "recv": DeviceCall("recv", root=(2, "src")),
            },
        )
    },
    f"{_COMMUNICATORS}.custom_all_reduce": {
        "CustomAllreduce": (
            "group",
            {
                "custom_all_reduce": DeviceCall("all_reduce", (1, "input")),
                "custom_all_gather": DeviceCall("all_gather", (1, "inp"), gathers=True, may_decline=True),
                "custom_reduce_scatter": DeviceCall("reduce_scatter", (1, "inp"), may_decline=True),
            },
        )
    },
    f"{_COMMUNICATORS}.symm_mem": {
        "SymmMemCommunicator": ("group", {"all_reduce": DeviceCall("all_reduce", (1, "inp"))})
    },
    f"{_COMMUNICATORS}.flashinfer_all_reduce": {
        "FlashInferAllReduce": ("group", {"all_reduce": DeviceCall("all_reduce", (1, "input_tensor"))})
    },
    f"{_COMMUNICATORS}.flashinfer_pcie_ipc_all_reduce": {
        "FlashInferPcieIpcAllReduce": ("group", {"all_reduce": DeviceCall("all_reduce", (1, "inp"))})
    },
    f"{_COMMUNICATORS}.quick_all_reduce": {
        "QuickAllReduce": ("group", {"quick_all_reduce": DeviceCall("all_reduce", (1, "inp"))})
    },
}

# Kernels of two backends never meet, so the backend is part of an operation's form. "device" is c10d's, or unknown.
FLASHINFER: Final = "flashinfer"
TRANSPORTS: Final = {
    CHOOSER: "device",
    "PyNcclCommunicator": "pynccl",
    "CustomAllreduce": "custom-kernel",
    "SymmMemCommunicator": "symm-mem",
    "FlashInferAllReduce": FLASHINFER,
    "FlashInferPcieIpcAllReduce": "flashinfer-pcie",
    "QuickAllReduce": "quick-reduce",
}

FUSED_ALL_REDUCES: Final = {
    "allreduce_fusion": DeviceCall("all_reduce", (0, "input")),
    "trtllm_allreduce_fusion": DeviceCall("all_reduce", (0, "allreduce_in")),  # older FlashInfer
}

MOE_MODULE: Final = "vllm.model_executor.layers.fused_moe.modular_kernel"
MOE_KERNEL: Final = "FusedMoEKernelModularImpl"
MOE_CALLS: Final = {"_prepare": DeviceCall("dispatch"), "_finalize": DeviceCall("combine")}

# A MoE kernel's `prepare_finalize`, by class, with its transport. These take uneven sizes, so only order is compared.
ALL_TO_ALL_KERNELS: Final = {
    "DeepEPHTPrepareAndFinalize": "deepep-ht",
    "DeepEPLLPrepareAndFinalize": "deepep-ll",
    "DeepEPV2PrepareAndFinalize": "deepep-v2",
    "FlashInferNVLinkOneSidedPrepareAndFinalize": "flashinfer-one-sided",
    "FlashInferNVLinkTwoSidedPrepareAndFinalize": "flashinfer-two-sided",
    "MooncakeEPPrepareAndFinalize": "mooncake",
    "MoonEPPrepareAndFinalize": "moonep",
    "MoriEPv2PrepareAndFinalize": "mori-v2",
    "MoriPrepareAndFinalize": "mori",
    "NixlEPPrepareAndFinalize": "nixl",
}
# These, and their subclasses, stay on their rank or call a communicator, which sees the sizes too.
WITHOUT_OWN_ALL_TO_ALL: Final = frozenset(
    {
        "AllToAllBatchedPrepareAndFinalize",
        "BatchedPrepareAndFinalize",
        "MoEPrepareAndFinalizeNaiveDPEPModular",
        "MoEPrepareAndFinalizeNaiveDPEPMonolithic",
        "MoEPrepareAndFinalizeNoDPEPModular",
        "MoEPrepareAndFinalizeNoDPEPMonolithic",
    }
)
# The `all2all_backend` with which the experts' own kernel does the all-to-all.
ALL_TO_ALL_IN_EXPERTS: Final = "passthrough"

# Kernels that write straight into their peers' memory pass no hook. Most get that memory from these functions.
SYMMETRIC_MEMORY_MODULE: Final = "torch.distributed._symmetric_memory"
SYMMETRIC_MEMORY_CALLS: Final = ("rendezvous", "get_symm_mem_workspace")
HOOKED_USERS_OF_PEER_MEMORY: Final = (
    *("/device_communicators/", "/flashinfer/"),
    *("/fusion/allreduce_rms_fusion.py", "/fused_allreduce_gemma_rms_norm.py", "/fused_allreduce_norm_quant.py"),
)
# The others, by the start of their modules' names. vLLM imports each only for a deployment that may use it. Where it
# imports one just to try it, the value is the worker's attribute that holds it if it works.
OWN_KERNELS: Final = {
    "vllm.distributed.pp_transport.copy_engine": "_pp_transport",
    "vllm.model_executor.layers.minimax_rms_norm.lamport_workspace": None,
    "vllm.models.beam.nvidia": None,
    "vllm.models.inkling.nvidia": None,
    "vllm.models.inkling2.nvidia": None,
    "vllm.models.minimax_m3.nvidia": None,
    "vllm.models.muse_spark.nvidia": None,
}

KV_SIZES_MODULE: Final = "vllm.v1.core.kv_cache_utils"

# What a queue's handle says that is the same at every end of that queue, and of no other.
QUEUE_KEYS: Final = (
    "local_subscribe_addr",
    "remote_subscribe_addr",
    "buffer.shared_memory.name",  # to 0.6.4
    "buffer_handle",
    "remote_subscribe_port",
)
