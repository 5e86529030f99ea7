"""The repair of a run that does not train any further. Checking an intact run imports no torch."""

import logging

from tavae_dist.errors import CorruptFileError
from tavae_dist.files import quarantine_file
from tavae_dist.integrity import find_corruption
from tavae_dist.models.registry import FAMILIES
from tavae_dist.models.stored import verify_model_file
from tavae_dist.runner.run import Run

log = logging.getLogger(__name__)


def quarantine_corrupt_result(run: Run) -> None:
    """Rename a corrupt result.json, so that resuming the run evaluates it again."""
    directory = run.directory
    if not (error := find_corruption(directory.result_file, lambda _: directory.read_result())):
        return
    if directory.weights_file.exists() and not directory.list_checkpoints():
        raise CorruptFileError(
            f"{directory.result_file} is corrupt, and the run has no checkpoint to resume from. "
            "Restore it from a backup, or delete it to train the run again."
        )
    log.warning("%s Evaluating the run again.", error.problem)
    quarantine_file(directory.result_file)


def repair_finished_run(run: Run) -> None:
    """Rebuild the missing or corrupt files that inference needs, or raise `CorruptFileError`."""
    directory = run.directory
    family = FAMILIES[run.config.model.family]
    if error := find_corruption(directory.record_file, lambda _: directory.read_record()):
        log.warning("%s Writing it again.", error.problem)
        directory.write_record(run.record)
    corrupt_files = {
        path
        for path in family.list_model_files(directory)
        if find_corruption(path, verify_model_file)
    }
    if not corrupt_files:
        return
    with directory.acquire_lock():
        if directory.weights_file in corrupt_files:
            restore_best_weights(run)
        run.ensure_vocabulary_file()
        if corrupt_files - {directory.weights_file, directory.vocabulary_file}:
            family.ensure_fitted_files(run.config, run.open_corpus(), directory)


def restore_best_weights(run: Run) -> None:
    """Restore the weights file of a finished or paused run, if it is missing or corrupt.

    An earlier checkpoint may have other best weights than the run selected, so the step must match.
    """
    directory = run.directory
    if not (error := find_corruption(directory.weights_file)):
        return
    from tavae_dist.training.checkpoints import Checkpoint  # imports torch

    result = directory.read_result()
    for path in directory.list_checkpoints():
        try:
            checkpoint = Checkpoint.load(path)
        except CorruptFileError:
            continue
        if not (best_weights := checkpoint.extract_section("best")):
            continue
        if (
            best_weights.metadata["step"] == result["best_step"]
            if result
            else checkpoint.metadata["step"] == directory.read_state().step
        ):
            log.warning("%s Restoring it from %s.", error, path)
            best_weights.save(directory.weights_file)
            return
    action = f"delete {directory.result_file.name} and run" if result else "run"
    raise CorruptFileError(
        f"{error} No intact checkpoint has a copy of it. Restore it from a backup, or {action} "
        "`tavae resume` to train the lost steps again."
    )
