"""The hashes of a stored model's training sentences, with which `augment` detects copies."""

from tavae_dist.data.sentence_hashes import HashArray, hash_split, load_hashes
from tavae_dist.errors import InputError, add_corruption_advice
from tavae_dist.models.stored import StoredModel


def load_training_hashes(model: StoredModel) -> HashArray:
    """Read an export's hashes, or compute a run's from its corpus. Raise `InputError` if neither.

    Held-out sentences are not included, so that they have no effect on generated training data.
    """
    directory = model.directory
    if not directory.export_metadata_file.is_file():
        from tavae_dist.runner.run import Run  # slow to import, and other methods do not need it

        corpus = Run.open(directory).open_corpus()
        return hash_split(corpus.splits["train"], corpus.vocabulary)
    if not directory.training_hashes_file.exists():
        raise InputError(
            f"{directory.path} has no {directory.training_hashes_file.name}, which augment needs "
            "to exclude copies of training sentences. Export the run again."
        )
    with add_corruption_advice(model.repair_advice):
        return load_hashes(directory.training_hashes_file)
