"""The generator G as a pretrained language model, over its subwords."""

from pathlib import Path
from typing import override

import torch
from torch import Tensor

from tavae_dist.models.ctermgan.config import CtermganConfig
from tavae_dist.models.ctermgan.generator import Generator
from tavae_dist.nn.decoding import DecoderState, DecoderStep, append_output_layer
from tavae_dist.nn.gumbel_softmax import GumbelSoftmaxSample
from tavae_dist.nn.output import OutputLayer
from tavae_dist.nn.pretrained_decoder import PretrainedDecoder
from tavae_dist.nn.rng import BatchRng
from tavae_dist.nn.sampled_softmax import StratifiedCandidateSampler
from tavae_dist.nn.token_batch import TokenBatch
from tavae_dist.topics.conditions import Conditions

_SOFTMAX_CANDIDATE_COUNT = 3000  # of the sampled softmax in likelihood training


class PretrainedGenerator(Generator):
    def __init__(self, config: CtermganConfig, conditions: Conditions, directory: Path) -> None:
        super().__init__(config, conditions)
        self.decoder = PretrainedDecoder(directory, config, 0, self.topic_count)
        self.candidate_sampler = None
        if self.output.out_features > _SOFTMAX_CANDIDATE_COUNT:
            self.candidate_sampler = StratifiedCandidateSampler(
                self.output.out_features, _SOFTMAX_CANDIDATE_COUNT
            )

    @property
    def output(self) -> OutputLayer:  # type: ignore[override]
        return self.decoder.output

    @property
    def max_sequence_length(self) -> int:  # type: ignore[override]
        return self.decoder.max_sequence_length

    @override
    def compute_nll(
        self, batch: TokenBatch, mixtures: Tensor, training_rng: BatchRng | None = None
    ) -> Tensor:
        candidates = None
        if training_rng and self.candidate_sampler:
            candidates = self.candidate_sampler.sample_candidates(training_rng)
        features = self._compute_features(batch, mixtures)
        return batch.mask_padding(self.output.compute_nll(features, batch.targets, candidates))

    @override
    def start_decoding(self, mixtures: Tensor, /) -> tuple[DecoderStep, DecoderState]:
        return self.decoder.start_decoding(mixtures[:, : self.topic_count])

    @override
    def sample_gumbel_softmax(
        self, mixtures: Tensor, rng: BatchRng, inverse_temperature: float | Tensor
    ) -> tuple[TokenBatch, GumbelSoftmaxSample]:
        """The gradient comes from a second, teacher-forced pass, which needs no attention cache."""
        if not torch.is_grad_enabled():
            return super().sample_gumbel_softmax(mixtures, rng, inverse_temperature)
        with torch.no_grad():
            compute_features, initial_state = self.start_decoding(mixtures)
            decode_step = append_output_layer(compute_features, self.output)
            batch, _ = self._decode_sequences(decode_step, initial_state, rng)
        batch = batch.trim_padding()
        features = self._compute_features(batch, mixtures)
        _, soft_tokens = self.output.sample_gumbel_softmax(
            features, batch, 1 / inverse_temperature, rng, condition_on_argmax=True
        )
        return batch, soft_tokens

    def _compute_features(self, batch: TokenBatch, mixtures: Tensor) -> Tensor:
        z = mixtures[:, : self.topic_count]  # empty with model.condition=none
        hidden = self.decoder(self.decoder.embedding(batch.tokens[:, :-1]), z)
        return self.decoder.compute_output_features(
            batch.remove_padding(hidden), batch.repeat_per_token(z)
        )
