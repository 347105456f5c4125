"""The accuracy and the speed of each model that is tried, before it is quantised."""

from edgefleet_builder.report import Point
from edgefleet_builder.search.evaluator import Evaluator
from edgefleet_builder.shrinking.candidates import Candidate
from edgefleet_builder.shrinking.speed import Speeds
from edgefleet_common.errors import ModelError


class Curve:
    def __init__(self, source: Candidate, speeds: Speeds) -> None:
        self._speeds = speeds
        self.points: dict[Candidate, Point] = {}
        self.keeps_budget(source)

    def keeps_budget(self, candidate: Candidate) -> bool:
        """Scores and times the model, once."""
        job, evaluator = candidate.job, Evaluator(candidate.job)
        if candidate not in self.points:
            job.progress.subject = candidate.name
            try:
                score = (
                    evaluator.score(candidate.as_built)[0]
                    if candidate.changes
                    else evaluator.reference
                )
            except ModelError:  # Such as NaN.
                return False
            self.points[candidate] = Point(
                model=candidate.name,
                precision=job.source.contents.precision,
                score=round(score.score, 3),
                drop=round(score.drop, 3),
                speedup=self._speeds.in_float(candidate),
                best_speedup=self._speeds.at_best(candidate),
                training=candidate.training,
            )
        return self.points[candidate].drop <= round(job.metric.budget, 9)
