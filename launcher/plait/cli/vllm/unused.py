"""The flags and variables of vLLM 0.36 that Plait does not act on, and those of older releases that are still seen."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from plait.cli.flags import VLLM_VARIABLES
from plait.cli.vllm.syntax import Arity


class Unused(NamedTuple):
    reason: str
    arity: Arity
    refused: bool  # to go on would change the output, or leave out something that the user relies on
    harmless: tuple[str, ...]  # values that ask for what Plait does anyway


def _group(reason: str, listed: str, *, refused: bool) -> dict[str, Unused]:
    """NAME is a switch, NAME= takes a value, and NAME+ takes several. NAME=a|b is harmless with a or b."""
    group = {}
    for entry in listed.split():
        name, equals, harmless = entry.removesuffix("+").partition("=")
        arity: Arity = "many" if entry.endswith("+") else "one" if equals else "none"
        group[f"--{name}"] = Unused(reason, arity, refused, tuple(filter(None, harmless.split("|"))))
    return group


_WITHOUT_EFFECT = {
    "prompts are always split into chunks of --max-num-batched-tokens": """
        enable-chunked-prefill long-prefill-token-threshold= long-prefill-token-threshold-adaptive
        max-num-partial-prefills= max-long-partial-prefills=""",
    "it tunes vLLM's scheduler": """
        max-num-scheduled-tokens= max-num-active-seqs= pp-microbatch-min-tokens= scheduler-reserve-full-isl watermark=
        prefill-schedule-interval= enable-prefill-hold prefill-hold-ttft-weight= prefill-hold-max-wait=
        cache-aware-admission-window= cache-aware-admission-threshold= async-scheduling-depth= stream-interval=
        performance-mode= num-scheduler-steps= preemption-mode= scheduler-delay-factor=""",
    "a request's priority always orders the queue": "scheduling-policy=",
    "the queue is bounded by --max-concurrent-requests": "max-num-queued-tokens=",
    "the size of the KV cache is --max-batch-total-tokens": "kv-cache-memory-bytes= num-gpu-blocks-override=",
    "it tunes vLLM's caches": """
        block-size= enable-extensible-kv-cache prefix-caching-hash-algo= prefix-cache-retention-interval=
        kv-sharing-fast-prefill swa-bounded-replay mamba-block-size= mamba-cache-mode= prefix-match-unit=
        enable-mamba-shared-prefix-checkpoint replayssm-buffer-len= use-replayssm disable-hybrid-kv-cache-manager
        enable-mamba-cache-stochastic-rounding mamba-cache-philox-rounds= calculate-kv-scales use-v2-block-manager""",
    "weights and caches stay on their device": """
        swap-space= cpu-offload-gb= cpu-offload-params+ offload-backend= offload-group-size= offload-num-in-group=
        offload-prefetch-step= offload-params+ kv-offloading-size= kv-offloading-backend= max-num-inflight-kv-loads=
        max-async-kv-loads-per-step=""",
    "Plait has its own kernels; see --kernels": """
        attention-backend= attention-config= mamba-backend= mamba-ssu-algorithm= mamba-prefill-backend= moe-backend=
        linear-backend= sparse-indexer-topk-backend= gdn-prefill-backend= kda-prefill-backend= kda-decode-backend=
        kernel-config= ir-op-priority= enable-flashinfer-autotune monokernel use-fp64-gumbel disable-cascade-attn
        model-impl= additional-config= engram-config=""",
    "the model is not compiled, and CUDA graphs cover every batch size": """
        compilation-config= optimization-level= cudagraph-capture-sizes+ cuda-graph-sizes+ max-cudagraph-capture-size=
        max-seq-len-to-capture=""",
    "shards are child processes, which split each layer by --tensor-parallel-size": """
        distributed-executor-backend= distributed-timeout-seconds= cpu-distributed-timeout-seconds=
        decode-context-parallel-size= prefill-context-parallel-size= dcp-comm-backend= dcp-q-replicate
        dcp-kv-cache-interleave-size= cp-kv-cache-interleave-size= enable-hc-sp enable-expert-parallel
        enable-batch-sharded-sampling enable-ep-weight-filter all2all-backend= all2all-timeout-seconds= enable-dbo
        enable-shm-tensor-arena ubatch-size= dbo-decode-token-threshold= dbo-prefill-token-threshold= dbo-schedule=
        enable-eplb eplb-config= expert-placement-strategy= ray-workers-use-nsight disable-custom-all-reduce
        dp-sync-interval= disable-nccl-for-dp-synchronization worker-use-ray""",
    "bind the process with numactl": "numa-bind numa-bind-nodes+ numa-bind-cpus+",
    "shards that fail or hang are always restarted": "enable-fault-tolerance fault-tolerance-config= watchdog-config=",
    "it tunes vLLM's loading of weights": """
        safetensors-load-strategy= safetensors-prefetch-num-threads= safetensors-prefetch-block-size=
        model-loader-extra-config= ignore-patterns+ use-tqdm-on-load release-weight-page-cache pt-load-map-location=
        shuffle-safetensors-files max-parallel-loading-workers= allow-deprecated-quantization""",
    "no code from a checkpoint is ever run": "code-revision=",
    "it tunes vLLM's adapters; see --max-loras and --max-lora-rank": """
        max-cpu-loras= max-expert-lora-rank= lora-split-k-reduction= lora-dtype= fully-sharded-loras
        enable-lora-embedding-modules specialize-active-lora enable-mixed-moe-lora-format enable-moe-shared-loras
        max-lora-cls-labels= lora-extra-vocab-size=""",
    "Plait takes no images, audio or video": """
        allowed-local-media-path= allowed-media-domains+ language-model-only limit-mm-per-prompt= enable-mm-embeds
        media-io-kwargs= mm-processor-kwargs= mm-processor-cache-gb= mm-processor-cache-type= mm-hasher-algorithm=
        mm-shm-cache-max-object-size-mb= mm-shm-cache-buffer-name= mm-encoder-tp-mode= mm-encoder-attn-backend=
        mm-encoder-attn-dtype= mm-encoder-fp8-scale-path= mm-encoder-fp8-scale-save-path=
        mm-encoder-fp8-scale-save-margin= mm-encoder-fp8-scale-save-every-wrap interleave-mm-strings skip-mm-profiling
        video-pruning-rate= video-pruning-method= mm-tensor-ipc= mm-processor-device= mm-ipc-gpu-memory-gb=
        mm-device-do-normalize enable-tower-connector-lora default-mm-loras= disable-chunked-mm-input
        encoder-cache-size= ec-manager-config= trust-request-mm-kwargs disable-mm-preprocessor-cache""",
    "the log has one level and no text of a request; see --json-output": """
        disable-log-stats enable-log-requests enable-log-outputs enable-log-deltas max-log-len= log-error-stack
        log-level= logging-config= log-config-file= uvicorn-log-level= disable-uvicorn-access-log
        disable-access-log-for-endpoints= aggregate-engine-logging enable-logging-iteration-details jit-monitor-mode=
        jit-monitor-verbose""",
    "Plait's metrics and traces have no options": """
        show-hidden-metrics-for-version= collect-detailed-traces+ per-request-spec-decode-metrics= kv-cache-metrics
        kv-cache-metrics-sample= custom-histogram-buckets= cudagraph-metrics enable-layerwise-nvtx-tracing
        enable-mfu-metrics enable-per-request-metrics enable-server-load-tracking profiler-config=""",
    "no events of the cache are published": "kv-events-config= ec-events-config=",
    "there is no sleep mode": """
        enable-sleep-mode sleep-mode-backend= sleep-mode-offload-cudagraph sleep-preserve-parameter-names+
        enable-cumem-allocator enable-nccl-comm-suspend""",
    "the chat template tells the model's formats": """
        chat-template-content-format= tool-parser-plugin= reasoning-parser-plugin= reasoning-config= enable-reasoning
        cohere-is-reasoning-model cohere-format=""",
    "grammars are always llguidance's": "guided-decoding-backend=",
    "Plait always does that": """
        enable-prompt-tokens-details enable-request-id-headers enable-tokenizer-info-endpoint
        exclude-tools-when-tool-choice-none""",
    "a request's own chat template is always refused": "trust-request-chat-template",
    "the tokenizer is loaded if the model has one": "skip-tokenizer-init",
    "there is one router; see --validation-workers": """
        api-server-count= renderer-num-workers= disable-frontend-multiprocessing""",
    "it tunes vLLM's HTTP server": """
        h11-max-incomplete-event-size= h11-max-header-count= sse-keep-alive-interval= enable-offline-docs
        endpoint-plugin-stop-timeout= enable-flash-late-interaction max-tokenize-tokens= fingerprint-mode=
        fingerprint-value=""",
    "browsers send the key in a header, not in a cookie": "allow-credentials",
    "a variable without effect always gets a warning": "fail-on-environ-validation",
}

_REFUSED = {
    "Plait serves plain HTTP, so end TLS in a proxy in front of it": """
        ssl-keyfile= ssl-certfile= ssl-ca-certs= enable-ssl-refresh ssl-cert-reqs=0 ssl-ciphers=""",
    "Plait loads no middleware, so do that work in a proxy in front of it": "middleware=",
    "the origins of --allowed-origins may use any method and header": 'allowed-methods=["*"] allowed-headers=["*"]',
    "Plait serves HTTP on --host and --port": "uds= grpc grpc-port=",
    "routes are at the root, so let the proxy take the prefix off": "root-path=/",
    "Plait loads no plugins": """
        logits-processors+ logits-processor-pattern= io-processor-plugin= worker-cls=auto worker-extension-cls=
        scheduler-cls= model-class-overrides={} tool-server=""",
    "Plait only generates text, token by token": """
        runner=auto|generate convert=auto|none task=auto|generate pooler-config= override-pooler-config=
        diffusion-config= mm-encoder-only""",
    "change the model's config.json instead": "hf-overrides={} hf-config-path= rope-theta= disable-sliding-window",
    "Plait reads config.json, tokenizer.json and safetensors; leave the flag out if the model has them": """
        tokenizer-mode=auto|hf|slow config-format=auto|hf
        load-format=auto|hf|safetensors|fastsafetensors|instanttensor|runai_streamer""",
    "--quantize and --kv-cache-dtype apply to every layer": "quantization-config= kv-cache-dtype-skip-layers+",
    "an adapter always applies to all its modules": "lora-target-modules+",
    "each request must ask for it": """
        return-tokens-as-token-ids enable-force-include-usage masked-token-ids+ reasoning-effort-map={}
        anthropic-disabled-thinking-effort=auto tool-strict-level=auto""",
    "replies cannot be changed in that way": """
        response-role=assistant enable-return-routed-experts return-sampling-mask enable-trace-replay
        aux-output-config=""",
    "there is no watermarking": "watermark-config=",
    "choose the GPUs with CUDA_VISIBLE_DEVICES": "device-ids=",
    "run a server for each replica, behind a router": """
        data-parallel-size=1 data-parallel-size-local=1 data-parallel-rank=0 data-parallel-start-rank=0
        data-parallel-address= data-parallel-rpc-port= data-parallel-backend=mp data-parallel-hybrid-lb
        data-parallel-external-lb data-parallel-multi-port-external-lb data-parallel-supervisor-port=
        data-parallel-coordinator-startup-timeout-seconds= dp-supervisor-probe-interval-s=
        dp-supervisor-probe-timeout-s= dp-supervisor-probe-failure-threshold= enable-elastic-ep
        elastic-ep-max-dp-size=""",
    "for several machines, use `plait router` and `plait shard`": """
        nnodes=1 node-rank=0 headless headless-client-handshake-address=""",
    "a server shares no caches or weights with others": """
        kv-transfer-config= ec-transfer-config= weight-transfer-config= model-share-config= tokens-only enable-scale-out
        enable-prompt-token-ids mm-tensor-refs-config= checkpoint-prepare-on-startup""",
}

UNUSED_FLAGS = {
    flag: unused
    for table, refused in [(_WITHOUT_EFFECT, False), (_REFUSED, True)]
    for reason, listed in table.items()
    for flag, unused in _group(reason, listed, refused=refused).items()
}

_INSTEAD_OF_VARIABLES = {
    "VLLM_ATTENTION_BACKEND": "see --kernels",
    "VLLM_CPU_KVCACHE_SPACE": "see --max-batch-total-tokens",
    "VLLM_CPU_OMP_THREADS_BIND": "see --threads",
    "VLLM_HTTP_MAX_REQUEST_BODY_SIZE": "see --payload-limit",
    "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "see --keep-alive-timeout",
    "VLLM_MAX_N_SEQUENCES": "see --max-best-of",
    "VLLM_PORT": "see --port",
    "VLLM_USE_MODELSCOPE": "models come from a folder or from Hugging Face's hub",
}


def unused_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """The reason for each. A value is never part of it, as it may be a secret."""
    names = {name for name, value in environment.items() if name.startswith("VLLM_") and value}
    names -= {*VLLM_VARIABLES.values(), *_set_by_kubernetes(names)}
    return {name: _INSTEAD_OF_VARIABLES.get(name, "Plait does not read it") for name in sorted(names)}


def _set_by_kubernetes(names: set[str]) -> set[str]:
    """A pod gets the address of each Service in its namespace, and one of them may be named vllm or vllm-server."""
    services = [name.removesuffix("_SERVICE_HOST") for name in names if name.endswith("_SERVICE_HOST")]
    ending = r"_(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT(_\d+_\w+)?)"
    return {name for name in names for service in services if re.fullmatch(re.escape(service) + ending, name)}
