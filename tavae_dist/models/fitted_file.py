"""A run's guide or conditions: a .npz file that is fitted to the corpus before training.

Fitting again can give other values, for example after a library upgrade. So the run records the
checksums of the arrays that it trains on, and accepts a rebuilt file only if they match.
"""

import logging
from collections.abc import Callable
from pathlib import Path

from tavae_dist.errors import CorruptFileError
from tavae_dist.files import create_temporary_path, quarantine_file
from tavae_dist.integrity import find_corruption, verify_npz
from tavae_dist.storage.run_directory import RunDirectory

log = logging.getLogger(__name__)


def ensure_fitted_file(
    directory: RunDirectory, path: Path, fit_and_save: Callable[[Path], None]
) -> None:
    """Create `path` with `fit_and_save`, if it is missing or corrupt."""
    is_trained = directory.has_training_output()
    expected_checksums = directory.read_checksums().get(path.name) if is_trained else None

    def verify_content(file: Path) -> None:
        checksums = verify_npz(file)
        if expected_checksums and checksums != expected_checksums:
            raise CorruptFileError(f"{file} is not the file that the run was trained with.")

    if error := find_corruption(path, verify_content):
        with create_temporary_path(path) as temporary_path:
            fit_and_save(temporary_path)
            if find_corruption(temporary_path, verify_content):
                raise CorruptFileError(
                    f"{error} Fitting it again gives other values than the run was trained with.",
                    "Restore it from a backup, or train again with another output directory.",
                )
            if expected_checksums:
                log.warning("%s It was rebuilt with the original content.", error)
            elif is_trained:
                log.warning(
                    "%s It was rebuilt, but may differ from the original, whose checksum is "
                    "unknown.",
                    error,
                )
                quarantine_file(path)
            temporary_path.replace(path)
    if not expected_checksums:
        directory.add_checksums(path.name, verify_npz(path))
