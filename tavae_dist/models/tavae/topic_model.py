"""The topic model (section 2.2): q(z_t | x, z_s), p(z_t | z_s) and p(bag of words | z_t).

A bag of words counts only the *topic vocabulary*: the vocabulary without stop words and without
the words that the frequency filter removes (appendix A.3.1).
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

from tavae_dist.data.corpus import FloatArray, IntArray
from tavae_dist.data.vocabulary import Vocabulary
from tavae_dist.models.tavae.config import TavaeConfig
from tavae_dist.models.tavae.dirichlet import Dirichlet
from tavae_dist.nn.batch_norm import build_batch_norm
from tavae_dist.nn.gumbel_softmax import GumbelSoftmaxSample
from tavae_dist.nn.rng import BatchRng
from tavae_dist.nn.token_batch import TokenBatch

_WORD_COUNT_SMOOTHING = 0.5


class TopicEncoder(nn.Module):
    """An MLP from a bag of words, and optionally z_s, to Dirichlet concentrations.

    The output parameterizes q(z_t | x, z_s). With `conjugate_topics`, it is instead pseudo-counts
    that are added to the prior's concentrations to give the posterior's.
    """

    def __init__(self, config: TavaeConfig, topic_vocabulary_size: int) -> None:
        super().__init__()
        hidden_size = config.topic_hidden_size
        self.uses_z_s = config.posterior_uses_z_s
        self.layers = nn.Sequential(
            nn.Linear(topic_vocabulary_size, hidden_size),
            nn.Softplus(),
            nn.Linear(hidden_size, hidden_size),
            nn.Softplus(),
        )
        feature_size = hidden_size + config.latent_size if self.uses_z_s else hidden_size
        # A bias before batch normalization has a zero gradient, whose rounding errors Adam would
        # amplify.
        self.to_alpha = nn.Linear(feature_size, config.topic_count, bias=False)
        self.norm = build_batch_norm(config.topic_count)
        if config.conjugate_topics:  # start with pseudo-counts near 0 for most topics of a sentence
            nn.init.constant_(self.norm.weight, 2.0)
            nn.init.constant_(self.norm.bias, -3.0)
            if config.pretrained:  # its few steps could not reduce the total of many topics
                self.norm.bias.data -= 2 * math.log(max(1, config.topic_count / 10))

    def forward(self, bag_of_words: Tensor, z_s: Tensor, rng: BatchRng) -> Dirichlet:
        """Return one Dirichlet distribution for each sentence.

        `bag_of_words` is (batch_size, topic_vocabulary_size), and `z_s` (batch_size, latent_size).
        """
        features = self.layers(bag_of_words)
        if self.uses_z_s:
            features = torch.cat([features, z_s], 1)
        # Normalize over the gathered global batch, because SyncBatchNorm rejects CPU tensors.
        logits = rng.gather_batch(F.linear(features.double(), self.to_alpha.weight.double()))
        if self.training:
            # Center in float64 first. The features' mean is much larger than their standard
            # deviation, so centering in float32 would cost the gradient two significant digits.
            logits = logits - logits.mean(0)
        return Dirichlet.from_logits(self.norm(logits.to(features.dtype))[rng.local_rows])


class TopicModel(nn.Module):
    topic_word_ids: Tensor  # (topic_vocabulary_size,): the token id of each bag-of-words column
    bag_columns: Tensor  # (vocabulary_size,): the bag-of-words column of each token id
    # The same for each token of a pretrained decoder, while it is trained.
    subword_bag_columns: Tensor | None

    def __init__(self, config: TavaeConfig, vocabulary: Vocabulary) -> None:
        super().__init__()
        topic_vocabulary_size = len(vocabulary.topic_word_ids)
        self.is_conjugate = config.conjugate_topics
        self.sorts_words_by_distinctiveness = config.distinctive_words
        self.posterior = TopicEncoder(config, topic_vocabulary_size)  # the topic encoder
        self.to_prior = nn.Linear(config.latent_size, config.topic_count)
        if self.is_conjugate:  # start with a sparse prior, because a sentence has few topics
            nn.init.zeros_(self.to_prior.weight)
            nn.init.constant_(self.to_prior.bias, -math.log(config.topic_count))
        self.to_words = nn.Linear(config.topic_count, topic_vocabulary_size, bias=False)
        self.word_norm = build_batch_norm(topic_vocabulary_size)

        # Tokens outside the topic vocabulary map to one extra column, which is discarded.
        topic_word_ids = torch.tensor(vocabulary.topic_word_ids)
        bag_columns = torch.full((len(vocabulary),), topic_vocabulary_size)
        bag_columns[topic_word_ids] = torch.arange(topic_vocabulary_size)
        self.register_buffer("topic_word_ids", topic_word_ids, persistent=False)
        self.register_buffer("bag_columns", bag_columns, persistent=False)
        self.register_buffer("subword_bag_columns", None, persistent=False)

    @torch.no_grad()
    def initialize_word_logits(self, word_counts: FloatArray) -> None:
        """Start from the topics in `word_counts` (topic_count, topic_vocabulary_size).

        A pretrained decoder trains for too few steps to learn them from random weights.
        """
        counts = torch.from_numpy(word_counts) + _WORD_COUNT_SMOOTHING
        log_probs = (counts / counts.sum(1, keepdim=True)).log().T
        self.to_words.weight.copy_(log_probs)
        self.word_norm.weight.copy_(log_probs.std(1, correction=0))
        self.word_norm.bias.copy_(log_probs.mean(1))

    def set_subword_map(self, word_ids: IntArray) -> None:
        """Count each of the decoder's soft tokens as its word in `word_ids` (token_count,)."""
        self.subword_bag_columns = self.bag_columns[torch.from_numpy(word_ids)]

    def compute_bag_of_words(
        self, batch: TokenBatch, soft_tokens: GumbelSoftmaxSample | None = None
    ) -> Tensor:
        """Return the word counts of `batch`, (batch_size, topic_vocabulary_size).

        If `soft_tokens` is given, sum its weights instead, which is differentiable.
        """
        column_count = len(self.topic_word_ids) + 1
        token_columns = self.bag_columns
        if soft_tokens is not None and self.subword_bag_columns is not None:
            token_columns = self.subword_bag_columns
        if soft_tokens is None:
            token_ids = batch.targets[:, None]
            weights = self.to_words.weight.new_ones(token_ids.shape)
        elif soft_tokens.token_ids is None:  # dense weights over the whole vocabulary
            weights = batch.sum_per_sentence(soft_tokens.weights)
            counts = weights.new_zeros(len(batch), column_count)
            return counts.index_add(1, token_columns, weights)[:, :-1]
        else:
            token_ids, weights = soft_tokens.token_ids, soft_tokens.weights
        weights = batch.mask_padding(weights)
        flat_indices = batch.sequence_indices[:, None] * column_count + token_columns[token_ids]
        counts = weights.new_zeros(len(batch) * column_count)
        counts = counts.index_add(0, flat_indices.view(-1), weights.view(-1))
        return counts.view(-1, column_count)[:, :-1]

    def compute_posterior_and_prior(
        self, bag_of_words: Tensor, z_s: Tensor, rng: BatchRng
    ) -> tuple[Dirichlet, Dirichlet]:
        """Return q(z_t | x, z_s) and p(z_t | z_s).

        `bag_of_words` is (batch_size, topic_vocabulary_size), and `z_s` (batch_size, latent_size).
        """
        if self.is_conjugate:
            # Detach z_s. Otherwise the topic losses would train it to encode the topic within its
            # unpenalized KL (`free_nats`), which conflicts with a z_t that the user requests.
            z_s = z_s.detach()
        q_t = self.posterior(bag_of_words, z_s, rng)
        p_t = self.compute_prior(z_s)
        if self.is_conjugate:
            q_t = Dirichlet(q_t.alpha + p_t.alpha)
        return q_t, p_t

    def compute_discriminator_loss(
        self,
        batch: TokenBatch,
        soft_tokens: GumbelSoftmaxSample,
        z_s: Tensor,
        log_z_t: Tensor,
        rng: BatchRng,
    ) -> Tensor:
        """Return -log q(z_t | soft_tokens), (batch_size,) (eq. 7).

        `soft_tokens` were decoded from `z_s` (batch_size, latent_size) and `log_z_t` (batch_size,
        topic_count). Both are detached: a Dirichlet density is unbounded, so z_t could otherwise
        decrease this term without limit by approaching a vertex of the simplex.

        With `conjugate_topics`, the term is the cross-entropy of the posterior mean against z_t,
        and its gradient reaches only `soft_tokens`.
        """
        inputs = (self.compute_bag_of_words(batch, soft_tokens), z_s.detach(), rng)
        if not self.is_conjugate:
            return -self.posterior(*inputs).log_prob(log_z_t.detach())
        frozen_parameters = {name: x.detach() for name, x in self.posterior.named_parameters()}
        word_pseudo_counts = functional_call(self.posterior, frozen_parameters, inputs)
        q_t = Dirichlet(word_pseudo_counts.alpha + self.compute_prior(z_s).alpha.detach())
        return -(log_z_t.detach().exp() * q_t.mean.log()).sum(1)

    def compute_prior(self, z_s: Tensor) -> Dirichlet:
        """Return p(z_t | z_s) for `z_s` (batch_size, latent_size)."""
        return Dirichlet.from_logits(self.to_prior(z_s))

    def compute_word_logits(self, z_t: Tensor) -> Tensor:
        """Map `z_t` (batch_size, topic_count) to logits (batch_size, topic_vocabulary_size).

        In training mode, batch normalization requires `z_t` of the global batch. Gathering `z_t`
        transfers less data than gathering the logits would.
        """
        return self.word_norm(self.to_words(z_t))

    def get_top_word_ids(self, word_count: int) -> Tensor:
        """Return the ids of the most probable words for each one-hot z_t (appendix A.4.1).

        The shape is (topic_count, word_count). With `distinctive_words`, words are sorted by their
        contribution to the KL divergence of the topic from the mean of all topics.
        """
        one_hot_z_t = torch.eye(self.to_words.in_features).to(self.to_words.weight)
        scores = self.compute_word_logits(one_hot_z_t)
        if self.sorts_words_by_distinctiveness:
            probs = scores.softmax(1)
            scores = torch.xlogy(probs, probs / probs.mean(0))
        return self.topic_word_ids[scores.topk(min(word_count, scores.size(1))).indices]
