"""Compares a candidate with the release that it would replace, model by model, in its worker."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial

from edgefleet_agent.serving.comparer import Comparer, problem_of
from edgefleet_agent.serving.wire import Answer, BeginComparison
from edgefleet_common.errors import EdgefleetError
from edgefleet_ota.comparison import FLOOR, Pair
from edgefleet_ota.comparison.contract import Side, has_other_code
from edgefleet_ota.comparison.programs import changed_parts, check_fields, compare_programs
from edgefleet_ota.known_answers import KnownAnswers
from edgefleet_ota.messages import Problem
from edgefleet_ota.release import Artifact, verify_file
from edgefleet_targets.pipeline import Pipeline
from edgefleet_targets.programs import CROP, MAIN, Item, Program, read_options
from edgefleet_targets.programs.answers import shortened
from edgefleet_targets.programs.crop import Box, CropOptions, answer_in
from edgefleet_targets.tasks import Predictions

Reader = Callable[[Program], Item]  # Reads the input in hand, for that program.


class ProgramComparer:
    def __init__(
        self, old: Artifact, own: Artifact, program: Program, request: BeginComparison
    ) -> None:
        self._artifact, self._program, self._request = old, program, request
        self._old, self._own = Side.of(old.manifest, old.labels), Side.of(own.manifest, own.labels)
        self._main = Comparer(self._old, self._own, program.main, request)
        self._parts = {
            name: Comparer(*sides, program.parts[name], request)
            for name, sides in changed_parts(self._old, self._own).items()
        }

    def first_fault(self) -> Problem | None:
        """Looks for a fault in the two manifests, and on the old release's known inputs."""
        if not self._request.judge:
            return None
        for check in compare_programs(self._old, self._own, {}).checks:
            if check.subject == "size" and self._request.accept_size:
                continue
            breaks = check.subject in ("contract", "size")
            if check.outcome == "fail" and (breaks or not self._request.vouched):
                return problem_of("breaks_callers" if breaks else "disagrees", check.sentence)
        manifest = self._artifact.manifest
        fault = self._main.fault_on_known(
            self._cases(manifest.served_answers),
            lambda data, model: self._program.with_part(MAIN, model).answer_known(data),
        )
        for name, part in self._parts.items():
            cases = self._cases(manifest.parts[name].known_answers)
            fault = fault or part.fault_on_known(cases, lambda data, model: model.predict(data))
        return fault or self._fault_in_fields()

    def _fault_in_fields(self) -> Problem | None:
        """Other code that changes nearly every field needs no typical inputs to show it."""
        if self._request.vouched or not has_other_code(self._old, self._own):
            return None
        pairs: list[Pair] = []
        for data, old in self._cases(self._artifact.manifest.served_answers):
            with suppress(EdgefleetError):
                new = shortened(self._program.answer_known(data))
                if self._parts_agree(old, new):  # Or it may only pass on what a part now says.
                    pairs.append((old, new))
        failed = (it for it in check_fields(self._own, pairs) if it.outcome == "fail")
        said = (f"On the old release's known inputs: {it.sentence}" for it in failed)
        return next((problem_of("disagrees", it) for it in said), None)

    def _parts_agree(self, old: Predictions, new: Predictions) -> bool:
        shares = (
            self._program.parts[name].task.agreement(*pair)
            for name in self._parts
            for _, pair in self._program.metrics.part_pairs(name, old, new)
        )
        return all(it is None or it >= FLOOR for it in shares)

    def add(self, old: Predictions, new: Predictions, read: Reader | None) -> Answer:
        """Gives the agreement of the model that agrees least. `read` is None for raw tensors.

        A part is judged by one box of each input, or a crowd that stands still would be all of
        its evidence.
        """
        main = self._main.add(old, new, partial(self._again, read) if read else None)
        if not (read and self._program.steps):
            return main
        metrics, found, frame = self._program.metrics, [main], cache(partial(self._frame, read))
        for name, part in self._parts.items():
            if first := next(metrics.part_pairs(name, old, new), None):
                again = partial(self._again_in_box, frame, name, first[0].box)
                found.append(part.add(*first[1], again if self._crops(name) else None))
        shares = [it.agreement for it in found if it.agreement is not None]
        if shares and (fields := metrics.field_agreement(old, new, of_parts=False)) is not None:
            shares.append(fields)
        return Answer(
            0,
            0,
            agreement=min(shares, default=None),
            labels=main.labels,
            in_doubt=any(it.in_doubt for it in found),
            fault=next(filter(None, (it.fault for it in found)), None),
        )

    def _again(self, read: Reader, main: Pipeline) -> Predictions:
        program = self._program.with_part(MAIN, main)
        return program.answer(read(program))

    def _frame(self, read: Reader) -> Item:
        """The input as the models saw it, after any steps that change it."""
        item = read(self._program)
        if before := [it for it in self._program.steps if it.is_before]:
            Program(self._program.parts, before, self._program.code).answer(item)
        return item

    def _crops(self, name: str) -> CropOptions | None:
        steps = (it for it in self._program.steps if (it.kind, it.part) == (CROP, name))
        return next((read_options(it, CropOptions) for it in steps), None)

    def _again_in_box(
        self, frame: Callable[[], Item], name: str, box: Box | None, model: Pipeline
    ) -> Predictions:
        options = self._crops(name)
        return answer_in(model, frame().decoded, options.around(box)) if options and box else ()

    def _cases(self, known: KnownAnswers) -> Iterator[tuple[bytes, Predictions]]:
        files = {it.path: it for it in self._artifact.manifest.proof_files}
        for case in known.cases:
            with suppress(EdgefleetError, OSError):  # A damaged input is no evidence.
                verify_file(self._artifact.release, files[case.file])
                yield (self._artifact.release / case.file).read_bytes(), case.predictions
