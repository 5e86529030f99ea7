"""The sentence encoder and the real examples with which `augment` checks generated examples."""

import logging
from collections.abc import Iterable

import numpy as np

from tavae_dist.data.corpus import NO_LABEL
from tavae_dist.data.readers.names import normalize_name
from tavae_dist.errors import InputError
from tavae_dist.generation.text_generator import TextGenerator
from tavae_dist.models.stored import StoredModel
from tavae_dist.storage.language_models import find_or_download_model
from tavae_dist.topics.label_filter import NearestCenterFilter
from tavae_dist.topics.sentence_encoder import DEFAULT_ENCODER, list_texts, load_encoder

log = logging.getLogger(__name__)

LabeledTexts = Iterable[tuple[str, str | None]]


def build_example_filter(
    model: StoredModel, generator: TextGenerator, encoder: str | None, examples: LabeledTexts | None
) -> NearestCenterFilter | None:
    """Return the filter for the arguments of `Model.augment`, or None if there is none."""
    is_requested = encoder != "auto" or examples is not None
    if encoder is None or not (is_requested or generator.is_pretrained):
        return None
    labels = generator.topic_names
    if examples is None:
        examples = _read_training_examples(model)
    rows = [(text, label) for text, label in examples if label is not None]
    label_id_by_name = {name: label_id for label_id, name in enumerate(labels)}
    label_ids = np.array(
        [label_id_by_name.get(normalize_name(str(label)), NO_LABEL) for _, label in rows], int
    )
    missing_ids = np.setdiff1d(np.arange(len(labels)), label_ids)
    if len(missing_ids) or len(labels) < 2:
        problem = "The encoder needs two or more labels, and real examples of each"
        if len(missing_ids):
            problem += f", but has none of {labels[missing_ids[0]]!r}"
        problem += ". Pass labeled texts with --examples (examples= in Python)"
        if is_requested:
            raise InputError(f"{problem}.")
        log.warning("%s to check the generated examples. They are now unchecked.", problem)
        return None
    name = DEFAULT_ENCODER if encoder == "auto" else encoder
    try:
        directory = find_or_download_model(name).directory
        assert directory
        encode = load_encoder(directory, generator.device.type)
    except InputError as error:
        raise InputError(
            f"Cannot use the encoder {name}. {error} To skip the check of the generated examples, "
            "add --encoder none (encoder=None in Python)."
        ) from None
    return NearestCenterFilter(encode, [text for text, _ in rows], label_ids, len(labels))


def _read_training_examples(model: StoredModel) -> LabeledTexts:
    """Return a run's labeled training sentences. An export has none."""
    if model.directory.export_metadata_file.is_file():
        return []
    from tavae_dist.runner.run import Run  # slow to import

    corpus = Run.open(model.directory).open_corpus()
    split = corpus.splits["train"].filter_labeled()
    labels = [corpus.labels[label_id] for label_id in split.labels.tolist()]
    return zip(list_texts(split, corpus.vocabulary), labels, strict=True)
