"""Latent classification (TA-VAE, A.3.6): the accuracy of an MLP that maps latents to labels."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tavae_dist.data.corpus import Corpus, FloatArray, IntArray, Split
from tavae_dist.evaluation.result import EvaluationResult

_PROBE_COUNT = 5  # independently trained probes, whose accuracies are averaged
_EXAMPLES_PER_PROBE = 2000
_MAX_TEST_EXAMPLES = 10_000
_HIDDEN_SIZE = 64
_STEP_COUNT = 100
_VALIDATION_INTERVAL = 10
_LEARNING_RATE = 2e-2

# Features (example_count, feature_count) and labels (example_count,).
LabeledFeatures = tuple[FloatArray, IntArray]


def evaluate_latent_classification(
    corpus: Corpus,
    compute_features: Callable[[Split], dict[str, FloatArray]],
    device: torch.device | str = "cpu",
) -> EvaluationResult:
    """Return the probe accuracy for each feature set, or no metrics if a split has no labels.

    `compute_features` returns (sentence_count, feature_count) arrays by metric name.
    """
    result = EvaluationResult()
    train_split = (
        corpus.splits["train"].filter_labeled().subsample(_EXAMPLES_PER_PROBE * _PROBE_COUNT)
    )
    valid_split = corpus.splits["valid"].filter_labeled().subsample(_EXAMPLES_PER_PROBE)
    test_split = corpus.splits["test"].filter_labeled().subsample(_MAX_TEST_EXAMPLES)
    if not (
        corpus.has_categorical_labels and len(train_split) and len(valid_split) and len(test_split)
    ):
        return result
    train_features = compute_features(train_split)
    valid_features = compute_features(valid_split)
    test_features = compute_features(test_split)
    protocol = (
        f"a two-layer network on standardised posterior means, trained {_PROBE_COUNT} times on "
        f"{min(_EXAMPLES_PER_PROBE, len(train_split))} sentences and chosen on validation; "
        f"{len(test_split)} test sentences, {len(corpus.labels)} labels"
    )
    for name in train_features:
        accuracies = compute_probe_accuracies(
            (train_features[name], train_split.labels),
            (valid_features[name], valid_split.labels),
            (test_features[name], test_split.labels),
            device,
        )
        result.add_metric(name, accuracies.mean(), protocol)
    majority_label = np.bincount(train_split.labels).argmax()
    result.add_metric(
        "latent_accuracy_majority",
        np.mean(test_split.labels == majority_label),
        "always train's commonest label",
    )
    return result


def compute_probe_accuracies(
    train_split: LabeledFeatures,
    valid_split: LabeledFeatures,
    test_split: LabeledFeatures,
    device: torch.device | str = "cpu",
) -> FloatArray:
    """Return each probe's test accuracy at its best validation step, (probe_count,).

    The probes train in parallel as one batched network, each on its own subset of `train`.
    """
    feature_mean = train_split[0].mean(0)
    feature_std = train_split[0].std(0) + 1e-12

    def to_tensors(examples: LabeledFeatures) -> tuple[Tensor, Tensor]:
        features, labels = examples
        standardized = torch.tensor((features - feature_mean) / feature_std)
        return standardized.float().to(device), torch.tensor(labels).long().to(device)

    train_features, train_labels = to_tensors(train_split)
    valid_tensors, test_tensors = to_tensors(valid_split), to_tensors(test_split)
    example_count, feature_count = train_features.shape
    label_count = int(train_split[1].max()) + 1

    generator = torch.Generator().manual_seed(0)  # on the CPU, so all devices get the same draws
    permutations = torch.rand(_PROBE_COUNT, example_count, generator=generator).argsort(1)
    indices = permutations[:, :_EXAMPLES_PER_PROBE].to(device)
    train_features, train_labels = train_features[indices], train_labels[indices].flatten()
    probes = _BatchedMlp(feature_count, label_count, generator).to(device)
    optimizer = torch.optim.Adam(probes.parameters(), _LEARNING_RATE, fused=True)

    best_valid_accuracies = train_features.new_full((_PROBE_COUNT,), -1.0)
    test_accuracies = train_features.new_zeros(_PROBE_COUNT)
    for step in range(1, _STEP_COUNT + 1):
        optimizer.zero_grad()
        # The logits are flattened because CUDA has no deterministic kernel for a 3-D nll_loss.
        F.cross_entropy(probes(train_features).flatten(0, 1), train_labels).backward()
        optimizer.step()
        if step % _VALIDATION_INTERVAL == 0:
            valid_accuracies = probes.compute_accuracies(*valid_tensors)
            has_improved = valid_accuracies > best_valid_accuracies
            current_test_accuracies = probes.compute_accuracies(*test_tensors)
            test_accuracies = torch.where(has_improved, current_test_accuracies, test_accuracies)
            best_valid_accuracies = best_valid_accuracies.maximum(valid_accuracies)
    return test_accuracies.cpu().double().numpy()


class _BatchedMlp(nn.Module):
    """Independent two-layer networks, whose parameters are stacked along dimension 0."""

    def __init__(self, feature_count: int, label_count: int, generator: torch.Generator) -> None:
        super().__init__()

        def build_layer(in_features: int, out_features: int) -> tuple[nn.Parameter, nn.Parameter]:
            weight = torch.randn(_PROBE_COUNT, in_features, out_features, generator=generator)
            weight /= (3 * in_features) ** 0.5  # the variance of nn.Linear's initial weights
            return nn.Parameter(weight), nn.Parameter(torch.zeros(_PROBE_COUNT, 1, out_features))

        self.hidden_weight, self.hidden_bias = build_layer(feature_count, _HIDDEN_SIZE)
        self.output_weight, self.output_bias = build_layer(_HIDDEN_SIZE, label_count)

    def forward(self, features: Tensor) -> Tensor:
        """Return (probe_count, example_count, label_count) logits.

        `features` is (example_count, feature_count), with an optional leading probe dimension.
        """
        hidden = (features @ self.hidden_weight + self.hidden_bias).relu_()
        return hidden @ self.output_weight + self.output_bias

    @torch.no_grad()
    def compute_accuracies(self, features: Tensor, labels: Tensor) -> Tensor:
        """Return the accuracy of each probe, (probe_count,)."""
        return (self(features).argmax(2) == labels).float().mean(1)
