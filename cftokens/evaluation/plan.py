"""What an evaluation was asked to do."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from cftokens.base.files import PathLike
from cftokens.base.outputs import STUDY_FILES
from cftokens.evaluation.arms import ArmPlan
from cftokens.evaluation.gates import GateOptions
from cftokens.options.settings import BATCH_SIZE


@dataclass(frozen=True)
class StudyPlan:
    #: The first is the baseline.
    arms: Sequence[ArmPlan]
    folder: Path
    #: The most samples of a prompt.
    samples: int
    gates: GateOptions = field(default_factory=GateOptions)
    batch_size: int = BATCH_SIZE
    cross_scores: bool = True
    prune: bool = False
    progress: bool = False
    #: scorer, or for want of one, judge or kl.
    ranked_by: str = "scorer"
    markdown: PathLike | None = None

    @property
    def outputs(self) -> list[PathLike]:
        """All that the study writes."""
        in_folder: list[PathLike] = [self.folder / name for name in (*STUDY_FILES, "runs", ".lock")]
        return in_folder if self.markdown is None else [*in_folder, self.markdown]
