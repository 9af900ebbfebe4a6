"""The parts of a config that the shards and the router are each told."""

import sys

from plait_engine.config import KV_DTYPES, SCHEMES, EngineConfig, ModelFiles
from plait_router.loop.session import RouterSettings
from plait_server.settings import ShardSettings


def shard_settings(config: EngineConfig, files: ModelFiles) -> ShardSettings:
    scores_every_token = config.speculate_policy == "fixed"
    return ShardSettings(
        model=files.model,
        draft=files.draft,
        adapters=files.adapters,
        adapter_updates=config.allow_runtime_lora_updating,
        max_loras=config.max_loras,
        max_lora_rank=config.max_lora_rank,
        bundled_draft=config.draft_model_id != "none",
        draft_vocab_size=config.draft_vocab_size or (sys.maxsize if scores_every_token else None),
        speculate=config.speculate,
        random_weights=config.random_weights,
        shards=config.num_shard or 1,
        stages=config.pipeline_stages,
        quantize=SCHEMES[config.quantize],
        device=config.device,
        dtype=config.dtype,
        state_dtype=config.state_dtype,
        kv_dtype=KV_DTYPES[config.kv_cache_dtype],
        kernels=config.kernels,
        mamba_ssm=config.mamba_ssm,
        head_screening=config.head_screening,
        threads=config.threads,
        kernel_table=config.kernel_table,
        json_output=config.json_output,
        compiler=config.compiler,
        kernel_cache=config.kernel_cache,
    )


def router_settings(config: EngineConfig) -> RouterSettings:
    """Raises `LimitsError` if the limits contradict each other."""
    return RouterSettings(
        speculate=config.speculate,
        speculate_policy=config.speculate_policy,
        max_input_tokens=config.max_input_tokens,
        max_total_tokens=config.max_total_tokens,
        max_batch_prefill_tokens=config.max_batch_prefill_tokens,
        max_batch_total_tokens=config.max_batch_total_tokens,
        max_batch_size=config.max_batch_size,
        max_concurrent_requests=config.max_concurrent_requests,
        memory_fraction=config.cuda_memory_fraction,
        graphs=config.cuda_graphs != "0",
        run_ahead=config.run_ahead,
        prefix_cache=config.prefix_caching,
        checkpoints=config.prefix_cache_checkpoints,
    )
