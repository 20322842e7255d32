"""A task knows the targets and the metrics, and takes inputs to results. Its head holds the weights."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import TYPE_CHECKING, Any, ClassVar

from haltwise.interfaces.head import Head
from haltwise.interfaces.modality import Modality
from haltwise.interfaces.runner import Runner, Targets
from haltwise.interfaces.samples import Batch, Sample, Segments
from haltwise.model.continuation import Continuation
from haltwise.model.gate import Gates
from haltwise_runtime import options as base
from haltwise_runtime.errors import HaltwiseError
from haltwise_runtime.examples import Example
from haltwise_runtime.policy import Outcome, Request, settled

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Answer = Mapping[str, Any]


class _Targets(ABC):
    """How a task takes its targets from the data."""

    target_kind: ClassVar[str] = "label"
    """Chooses the readers: "label", "labels", "tags", "transcript", "boxes" or a kind of your own."""
    columns: ClassVar[tuple[str, ...]] = ()
    """Headers under which a table usually holds the target."""
    allows_empty_targets: ClassVar[bool] = False
    takes_flags: ClassVar[bool] = False
    """Whether a target may be a 0 or 1 for each label: a table's columns, by name, or a row of a matrix."""
    labels_places: ClassVar[bool] = False
    """Whether a target has a part for each place or segment, which augmentation must leave where it is."""
    needs_pairs: ClassVar[bool] = False
    """Whether each input is two texts."""
    learns_from_windows: ClassVar[bool] = False
    """Whether each window of a long input is a training example, for which `encode` is given the whole target."""
    counted: ClassVar[str] = "classes"
    """What `count` counts."""

    def toy_target(self, index: int, sample: Sample) -> Any:
        """For `check_plugin`: a made-up target for the `index`-th toy input, as a reader would give it."""
        return str(index % 2)

    def strata(self, targets: Sequence[Any]) -> list[str]:
        """The kind of each target. A split that is cut takes a fair share of each kind."""
        return [""] * len(targets)

    def fit(self, examples: Sequence[Example]) -> dict[str, Any]:
        """Learn the labels from the training split. The result is saved, as JSON."""
        return {}

    def named(self, labels: Sequence[str]) -> dict[str, Any]:
        """What `fit` would have returned for a head, made in another library, whose outputs have these names."""
        return {"labels": list(labels), "counts": [1] * len(labels)}

    def adopt(self, ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> Mapping[str, Any] | None:
        """The state with which a head that was made for `theirs` can learn the data that gave `ours`, if it can."""
        return ours if ours == theirs or ("labels" in ours and ours["labels"] == theirs.get("labels")) else None

    def restore(self, state: Mapping[str, Any]) -> None:  # noqa: B027
        """Take up what `fit` returned. Called before anything below, in training and after loading."""

    def check(self, target: Any, sample: Sample) -> Any:
        """The user's target, mended once into the form in which everything below gets it."""
        return target

    def obstacle(self, target: Any, sample: Sample, stride: int) -> str | None:
        """Why a sound example cannot be trained on at `stride` places a token. It is listed, and left out of train."""
        return None

    def attach(self, target: Any, sample: Sample) -> Sample:
        """Before augmentation, give the sample the `boxes` or the `mask` that must move with it."""
        return sample

    def mix_examples(self, target: Any, sample: Sample, others: Iterator[tuple[Any, Sample]]) -> tuple[Any, Sample]:
        """In training, after `attach`, blend in some `others`. Samples are cached, so change only copies.

        There is no end to the others. They are drawn at random from the training split, each of its `strata` alike.
        """
        return target, sample

    @abstractmethod
    def encode(self, target: Any, sample: Sample) -> Any:
        """A target as the head's loss takes it. Raise `HaltwiseError` for one that cannot be used."""

    def count(self, target: Any) -> Mapping[str, int]:
        """The classes in a target, for `data check`."""
        return {}

    def as_target(self, answer: Answer) -> Any:
        """An answer in the form of a target, to learn from inputs that have no labels."""
        if "label" not in answer:
            raise HaltwiseError(f"{type(self).__name__} cannot learn from a model's answers: it has no `as_target`.")
        return answer["label"]


class _Showing:
    """How answers are shown and written."""

    formats: ClassVar[tuple[str, ...]] = ()
    """What `write` offers."""

    def as_answer(self, target: Any) -> Answer:
        """A target in the form of an answer, to be drawn."""
        return {"label": str(target)}

    def caption(self, answer: Answer) -> str:
        """An answer in a few words, for traces."""
        shown = next(iter(answer.values()), "")
        return " ".join(map(str, shown)) if isinstance(shown, list) else str(shown)

    def segment_labels(self, answer: Answer, target: Any, segments: Segments) -> Sequence[str] | None:
        """What lies in each segment, for a task whose labels have places. The report sets depth against it."""
        return None

    def find_regions(self, answer: Answer, target: Any, segments: Segments) -> Sequence[tuple[str, Sequence[float]]]:
        """The things in an input, for traces: each one's kind, and its place as `segments.places` would give it.

        They are the target's. Where that is `None`, or has no places, they are the answer's.
        """
        return ()

    def draw(self, answer: Answer, axes: "Axes") -> None:
        """Add an answer to the modality's drawing of its input."""
        axes.set_title(self.caption(answer)[:60], parse_math=False)

    def summarise(self, answer: Answer) -> list[str]:
        """The cells of an answer's line in a terminal."""
        shown = ((name, value) for name, value in answer.items() if name not in ("input", "steps"))
        return [f"{name}={value:.3f}" if isinstance(value, float) else f"{name}={value}" for name, value in shown]

    def sample_row(self, answer: Answer, target: Any) -> Mapping[str, str] | None:
        """A row for the table of validation samples in MLflow, if that table would tell anything."""
        return None

    def write(self, format: str, examples: Sequence[Example], answers: Sequence[Answer]) -> str:
        """All the answers as the text of a file, in one of `formats`."""
        raise NotImplementedError


class _Scoring(_Showing, ABC):
    """How answers are scored."""

    metric: str
    """The key of `metrics` by which thresholds are chosen and depths compared."""
    higher_is_better: ClassVar[bool] = True
    risk_meaning: ClassVar[str] = "1 if its answer differs, and else 0"
    """What `risk` measures, for the statement of a guarantee."""
    default_agreement: ClassVar[float] = 0.98
    """The `agreement` that `accelerate` keeps where there are no labels."""

    @abstractmethod
    def metrics(self, answers: Sequence[Answer], targets: Sequence[Any]) -> dict[str, float]:
        """Score decoded answers. A figure for one class is called "name/class"."""

    def resampler(self, answers: Sequence[Answer], targets: Sequence[Any]) -> Callable[[Sequence[int]], float]:
        """`metric` on any draw of the examples, by index. It is called hundreds of times, for an interval."""
        return lambda drawn: self.metrics([answers[i] for i in drawn], [targets[i] for i in drawn])[self.metric]

    def confusion_counts(self, answers: Sequence[Answer], targets: Sequence[Any]) -> Mapping[tuple[str, str], int]:
        """For `eval --report`: how often each class got each answer."""
        return {}

    def precision_curves(self, answers: Sequence[Answer], targets: Sequence[Any]) -> Mapping[str, Sequence[float]]:
        """For `eval --report`: each class's precision at recalls that run evenly from 0 to 1."""
        return {}

    def options_from_validation(self, answers: Sequence[Answer], targets: Sequence[Any]) -> Mapping[str, Any]:
        """The best values on validation for options that do not bear on `metric`. Those not set by hand are saved."""
        return {}

    def diagnose(self, metrics: Mapping[str, float]) -> str | None:
        """Name a collapse that the validation metrics show after training, and its remedy."""
        return None

    def is_correct(self, answer: Answer, target: Any) -> bool | None:
        """Whether an answer is wholly right; `None` if that has no meaning."""
        wanted = self.as_answer(target)
        return all(answer[key] == value for key, value in wanted.items()) if wanted.keys() <= answer.keys() else None

    def risk(self, answer: Answer, full: Answer) -> float:
        """From 0 to 1, how far an answer departs from full depth's. This is what `calibrate` can guarantee."""
        return float(self.caption(answer) != self.caption(full))

    def agreement(self, answers: Sequence[Answer], full: Sequence[Answer]) -> float:
        """From 0 to 1, how well answers match full depth's. It should track `metric`, and needs no labels."""
        return 1 - fmean(map(self.risk, answers, full))


class Task(_Targets, _Scoring, ABC):
    """Only `head`, `encode`, `decode` and `metrics` must be written."""

    Options: ClassVar[type[base.Options]] = base.Options
    adjustable: ClassVar[tuple[str, ...]] = ()
    """Options that a user may change after training."""
    joins: ClassVar[bool] = False
    """Whether it has `join`. If so, a long input is answered in windows rather than cut."""
    axes: ClassVar[int | None] = None
    """How many axes an input must have, if that matters: 2 for boxes."""
    only_modality: ClassVar[str | None] = None
    """The one modality that it works with, if it is tied to one."""
    _is_one_pass: ClassVar[bool] = True  # Whether an answer is read from one pass over its input, after any step.
    _transcribes: ClassVar[bool] = False  # Whether its answers have `text` and timed `words`.
    _has_masks: ClassVar[bool] = False  # Whether its answers have a `mask` of indices in `labels`.
    _only_grows: ClassVar[bool] = False  # Whether a further window only adds to the end of what `join` gives.
    _ranks: ClassVar[bool] = False  # Whether a query's passages are its windows, and rivals for its option `top_k`.
    _gates: ClassVar[Gates | None] = None  # The only gates that it may use.

    def __init__(self, options: Any) -> None:
        self.options = options

    @abstractmethod
    def head(self, dim: int) -> Head:
        """`dim` is the width of what it reads: a token's read-out, or if it `is_pooled`, an input's."""

    def infer(self, runner: Runner, requests: Sequence[Request], targets: Targets | None = None) -> list[Outcome]:
        """One batch, from inputs to results. Its arguments are not public: to write, subclass `WritingTask`."""
        return settled(requests, runner.run, lambda finished: runner.outcomes(finished, self.decode, targets))

    @abstractmethod
    def decode(self, output: Any, batch: Batch) -> list[dict[str, Any]]:
        """The head's output as one JSON-ready answer an input. Users do not see keys that start with "_"."""

    def joins_for(self, modality: Modality) -> bool:
        """Whether it can `join` this modality's windows."""
        return self.joins

    def _going_on(self, answers: Sequence[Answer]) -> Mapping[str, Any] | None:
        """The options to change for a long input's other windows, after these. `None` if the next must decide that."""
        return {}

    def join(self, answers: Sequence[Answer], spans: Sequence[tuple[float, float]]) -> dict[str, Any]:
        """One answer from those for overlapping windows, each of which lies at its span of the source.

        Each has the `_steps` of its deepest segment. The result's `_shown`, if any, picks from all the windows'
        segments, end to end, those that `steps` and traces list.
        """
        raise NotImplementedError


class WritingTask(Task):
    """Its head's `extend` appends the targets, and `decode` reads the choices that were made with those in view.

    Every answer has `tokens`: a string for each written token, which is the text that that token chose.
    An answer that is scored also gets its example's loss, as `_loss`.
    """

    is_scored_by_writing: ClassVar[bool] = True
    """If not, as for a language model, evaluation scores what `decode` gives and writes nothing."""
    _is_one_pass = False
    _gates = "segment"  # An input gate would tell each token about those after it.

    @abstractmethod
    def compose(self, head: Any, continuation: Continuation, samples: Sequence[Sample]) -> list[dict[str, Any]]:
        """Write an answer for each input, through `continuation.begin` and then `continuation.add`."""

    def infer(self, runner: Runner, requests: Sequence[Request], targets: Targets | None = None) -> list[Outcome]:
        """A loss comes from a pass with the target in view; an answer and its depths come from writing."""
        (batch, tokens), head, found = runner.encode(requests), runner.network.head, list[Outcome]()
        if targets is not None:
            extended = head.extend(tokens, [targets[each] for each in requests])
            found = runner.outcomes(runner.run_tokens(requests, batch, extended), self.decode, targets)
        if targets is None or self.is_scored_by_writing:
            continuation, losses = runner.continuation(requests, tokens), [each.loss for each in found]
            with runner.precision():
                answers = self.compose(head, continuation, [each.sample for each in requests])
            found = list(
                map(Outcome, answers, continuation.depths, continuation.sizes, losses or [None] * len(answers))
            )
        scored = (
            each if targets is None else replace(each, answer={**each.answer, "_loss": each.loss}) for each in found
        )
        return [replace(each, written=each.answer["tokens"]) for each in scored]
