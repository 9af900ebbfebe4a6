"""Lets a server's clients load adapters, from its folders and from the hub."""

import logging
from functools import partial
from pathlib import Path

from plait.errors import Fatal
from plait_engine.builder import RunningEngine
from plait_engine.config import EngineConfig
from plait_models.files import adapter_files
from plait_router.adapters.updates import AdapterUpdates, BadAdapter
from plait_router.validation.settings import ApiSettings

log = logging.getLogger(__name__)


def adapter_updates(config: EngineConfig, api: ApiSettings, running: RunningEngine) -> AdapterUpdates:
    info = running.info
    if not info.adapter_slots:
        raise Fatal("the shards have no room for adapters; give --allow-runtime-lora-updating to `plait shard` too")
    log.info(f"Up to {info.adapter_slots} adapters of rank up to {info.max_adapter_rank} may be loaded at once")
    if not api.api_key:
        log.warning("Anyone who reaches this server can load and unload adapters; set --api-key")
    return AdapterUpdates(running.engine, partial(_fetch, model_id=config.model_id))


def _fetch(name: str, place: str, *, model_id: str) -> list[Path]:
    from plait import hub  # the hub's library reads its variables when it is imported

    try:
        return adapter_files(hub.fetch_adapter(name, place, model_id))
    except Fatal as error:
        raise BadAdapter(str(error)) from error
    except (RecursionError, TypeError) as error:
        raise BadAdapter(f"its config cannot be read: {error}") from error
