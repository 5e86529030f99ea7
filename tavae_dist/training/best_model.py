"""Model selection: the weights with the best validation score so far."""

import logging
import math
from pathlib import Path

from tavae_dist.distributed.context import DistributedContext
from tavae_dist.errors import CorruptFileError
from tavae_dist.files import quarantine_file
from tavae_dist.training.checkpoints import Checkpoint
from tavae_dist.training.plan import TrainingPlan

log = logging.getLogger(__name__)


class BestModelTracker:
    """Saves the best weights of `plan.inference_model` to `weights_file`, which inference loads.

    Each checkpoint also has a copy, so that a checkpoint alone can resume a run. That copy,
    `checkpointed_best_weights`, replaces a missing or corrupt `weights_file`.
    """

    def __init__(
        self,
        weights_file: Path,
        plan: TrainingPlan,
        dist_context: DistributedContext,
        checkpointed_best_weights: Checkpoint | None,
    ) -> None:
        self.weights_file = weights_file
        self.plan = plan
        self.dist_context = dist_context
        self.best_weights: Checkpoint | None = None  # set on rank 0 only
        self.best_score = dist_context.run_on_rank_zero_and_broadcast(
            lambda: self._load_weights(checkpointed_best_weights)
        )

    def update_best(self, score: float, step: int) -> None:
        """Save the current weights if `score` is the lowest so far or `plan.keep_last` is set."""
        if self.plan.keep_last or score < self.best_score:
            self.best_score = score
            self.dist_context.run_on_rank_zero_and_broadcast(lambda: self._save_weights(step))

    def restore_weights(self) -> int:
        """Load the best weights into the model on every rank, and return their step."""
        best_weights = self.dist_context.run_on_rank_zero_and_broadcast(lambda: self.best_weights)
        assert best_weights
        self.plan.inference_model.load_state_dict(best_weights.tensors)
        return int(best_weights.metadata["step"])

    def _load_weights(self, checkpointed_best_weights: Checkpoint | None) -> float:
        """Set `best_weights`, and return their score, or infinity if there are none."""
        try:
            if self.weights_file.exists():
                self.best_weights = Checkpoint.load(self.weights_file)
        except CorruptFileError as error:
            # Weights that are newer than the checkpoint are selected again as training proceeds.
            if checkpointed_best_weights:
                log.warning("%s Restoring it from the latest checkpoint.", error)
            else:
                log.warning("%s Training writes it again.", error)
                quarantine_file(self.weights_file)
        if checkpointed_best_weights and not self.best_weights:
            self.best_weights = checkpointed_best_weights
            checkpointed_best_weights.save(self.weights_file)
        return self.best_weights.metadata["score"] if self.best_weights else math.inf

    def _save_weights(self, step: int) -> None:
        self.best_weights = Checkpoint.from_tensors(
            self.plan.inference_model.state_dict(), {"step": step, "score": self.best_score}
        )
        self.best_weights.save(self.weights_file)
