"""Embeddings of the training sentences from a pretrained sentence-transformers model."""

import logging
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tavae_dist.data.corpus import Corpus, FloatArray, Split
from tavae_dist.data.vocabulary import UNKNOWN, Vocabulary
from tavae_dist.errors import CorruptFileError, InputError
from tavae_dist.files import hash_json, open_atomic
from tavae_dist.integrity import map_npy, read_npz
from tavae_dist.storage.language_models import LanguageModelStore, name_setting_in_errors
from tavae_dist.topics.clustering import normalize_rows

log = logging.getLogger(__name__)

DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
ENCODER_KEY = "model.guide_encoder"
_MAX_COMPONENT_COUNT = 32


def get_embeddings_file_name(encoder_name: str, text_fingerprint: str | None) -> str:
    key = [encoder_name, text_fingerprint] if text_fingerprint else encoder_name
    return f"encoder-{hash_json(key)[:8]}.npz"


def compute_encoder_embeddings(
    corpus: Corpus, encoder_name: str, store: LanguageModelStore
) -> FloatArray:
    """Return the L2-normalized principal components of the training sentences' embeddings.

    The shape is (sentence_count, component_count), with at most 32 components. The components are
    cached beside the corpus, by `encoder_name`.
    """

    def compute_components() -> NDArray[np.float32]:
        from sklearn.decomposition import PCA  # slow to import

        directory = store.fetch(ENCODER_KEY, encoder_name).directory
        assert directory
        with name_setting_in_errors(ENCODER_KEY, encoder_name):
            encode = load_encoder(directory)
        texts = list_texts(corpus.splits["train"], corpus.vocabulary)
        log.info("Encoding %d sentences with %s", len(texts), encoder_name)
        embeddings = encode(texts)
        pca = PCA(min(_MAX_COMPONENT_COUNT, *embeddings.shape), random_state=0)
        return pca.fit_transform(embeddings)

    def save_components(path: Path) -> None:
        components: NDArray[np.float32]
        try:
            components = map_npy(path.with_suffix(".npy"))  # the former format, without a checksum
        except CorruptFileError:
            components = compute_components()
        with open_atomic(path) as file:
            np.savez(file, components=components)
        path.with_suffix(".npy").unlink(missing_ok=True)

    file_name = get_embeddings_file_name(encoder_name, corpus.text_fingerprint)
    path = corpus.get_or_create_artifact(file_name, save_components)
    (components,) = read_npz(path, "components")
    return normalize_rows(components.astype(np.float64))


def load_encoder(directory: Path, device: str | None = None) -> Callable[[list[str]], FloatArray]:
    """Return a function from texts to L2-normalized embeddings (text_count, embedding_size)."""
    from sentence_transformers import SentenceTransformer  # imports torch

    try:
        model = SentenceTransformer(str(directory), device=device, local_files_only=True)
    except (OSError, ValueError) as error:
        raise InputError(f"It is not a sentence encoder: {error}") from None
    return lambda texts: model.encode(
        texts, batch_size=64, normalize_embeddings=True, show_progress_bar=False
    )


def list_texts(split: Split, vocabulary: Vocabulary) -> list[str]:
    """Return the sentences as written or, if `split` has no texts, their known words."""
    if split.texts is not None:
        return split.texts.tolist()
    sentences = (split.get_sentence(index) for index in range(len(split)))
    return [vocabulary.decode(word_ids[word_ids != UNKNOWN]) for word_ids in sentences]
