"""Multi-token prediction: the draft head in a model's own checkpoint. It shares the embedding and the output head."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from plait_kernels.batch import Batch
from plait_models.decoder import Architecture, Decoder, LayerCache, run_layers
from plait_models.drafts.eagle import Eagle
from plait_models.drafts.head import Head
from plait_models.errors import LoadError
from plait_models.layers.vocabulary import GivenEmbeddings

log = logging.getLogger(__name__)


class MTP(Eagle):
    """Drafts as `Eagle` does. It is quantized as its model is, and no adapter changes it."""

    def __init__(self, config: Architecture, target: Decoder, scored: int | None) -> None:
        loader = replace(target.loader, adapters=(), adapter_room=None) / "mtp"
        width = config.hidden_size
        self.kernels = loader.kernels
        self.ranks = loader.ranks
        self.embedding = target.embedding
        self.shares_embedding = True
        self.parts = config.load_mtp(loader)
        self.layers = self.parts.layers
        own = [self.ranks.share(width, "a hidden size")]
        self.fusion = loader.by_output({self.parts.fusion: (width, own)}, 2 * width)
        self.head = Head.whole(target.lm_head, target.logit_scale, scored)
        self.token_ids = self.head.token_ids

    def forward(
        self,
        next_tokens: Tensor,
        features: Tensor,
        batch: Batch,
        caches: Sequence[LayerCache],
        given: GivenEmbeddings | None = None,
    ) -> Tensor:
        embedded = self.kernels.norm(self.embedding.embed(next_tokens, given=given), self.parts.embedding_norm)
        both = torch.cat([embedded, self.kernels.norm(features, self.parts.state_norm)], dim=1)
        hidden = self.ranks.join(self.fusion(both), features.shape[1])
        return self.kernels.norm(run_layers(self.layers, hidden, batch, caches), self.parts.norm)


def load_mtp(target: Decoder, scored: int | None = None) -> MTP | None:
    """If the model has one. transformers drops its tensors when it saves a fine-tune, and keeps its config."""
    config = target.config
    if not isinstance(config, Architecture) or not config.has_mtp:
        return None
    weights = target.loader.weights
    if weights.shapes and not any(name.startswith("mtp.") for name in weights.shapes):
        log.warning("%s has no mtp.* tensors, though its config.json announces them; serving without", weights.folder)
        return None
    try:
        return MTP(config, target, scored)
    except LoadError as error:
        raise LoadError(f"{error}; to serve the model without its MTP head, pass --draft-model-id none") from error
