"""Access to the Hugging Face Hub and its local cache. Both return a snapshot directory.

The name of a snapshot directory is its revision, a commit hash.
"""

import logging
from pathlib import Path

from huggingface_hub import errors, snapshot_download

from tavae_dist.errors import InputError
from tavae_dist.storage.model_files import FILE_PATTERNS, VOCABULARY_PATTERNS, check_model_files

log = logging.getLogger(__name__)


def find_cached_snapshot(repo_id: str, revision: str | None) -> Path | None:
    """Return the model's complete snapshot in the cache, or None. This never uses the network."""
    try:
        directory = snapshot_download(
            repo_id, revision=revision, allow_patterns=FILE_PATTERNS, local_files_only=True
        )
        check_model_files(Path(directory))
    except errors.HFValidationError:
        raise InputError("It is neither a directory nor a valid Hub id (OWNER/NAME).") from None
    except (errors.LocalEntryNotFoundError, InputError):
        return None
    return Path(directory)


def download_snapshot(repo_id: str, revision: str | None) -> Path:
    """Download the model into the cache. Raise `InputError` with the cause if that fails."""
    log.info("Downloading %s from the Hugging Face Hub", repo_id)
    patterns = FILE_PATTERNS + VOCABULARY_PATTERNS
    try:
        return Path(snapshot_download(repo_id, revision=revision, allow_patterns=patterns))
    except errors.GatedRepoError:
        raise InputError(
            f"The model is gated. Request access at https://huggingface.co/{repo_id}, and then run "
            "`hf auth login` or set HF_TOKEN."
        ) from None
    except errors.RepositoryNotFoundError:
        raise InputError(
            "It is neither a directory nor a model on the Hugging Face Hub. For a private model, "
            "run `hf auth login` or set HF_TOKEN."
        ) from None
    except errors.LocalEntryNotFoundError as error:
        raise InputError(
            f"It is not a directory or in the Hugging Face cache, and the Hub is unreachable or "
            f"refused the request ({error.__cause__ or error}). Repeat the command on a machine "
            "with network access, or name a directory with the model's files."
        ) from None
    # The base class of the errors of the Hub and of its HTTP client, which varies by release.
    except errors.HTTPError as error:  # type: ignore[attr-defined]
        raise InputError(f"The download failed ({error}). Repeat the command.") from None
