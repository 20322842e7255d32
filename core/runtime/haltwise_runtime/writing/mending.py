"""A decoder may skip a sentence, or stop early. On each half of the same window it seldom does."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from haltwise_runtime.pipeline import Pipeline
from haltwise_runtime.policy import HaltingPolicy, Outcome, Request

_SURE = 0.5  # The least `lead` of a half. What was skipped may have been music.


def without_gaps(model: Pipeline, requests: Sequence[Request], run: Callable[[], list[Outcome]]) -> list[Outcome]:
    """What `run` gives for the requests, but for the answers that say that they have a `_gap`."""
    policies = [each.policy for each in requests]  # A second pass changes them.
    rows = zip(requests, policies, run(), strict=True)
    return [_in_halves(model, *each) if each[2].answer.get("_gap") else each[2] for each in rows]


def _in_halves(model: Pipeline, request: Request, policy: HaltingPolicy, whole: Outcome) -> Outcome:
    if not (halves := model.modality._in_halves(request.sample)):
        return whole
    parts = model.asking(**model.going_on([whole.answer]) or {}).run([Request(each, policy) for each in halves])
    answer = model.task.join([each.answer for each in parts], [each.segments._span for each in halves])
    is_better = answer["_tokens"] > whole.answer["_tokens"] and all((each.lead or 0) >= _SURE for each in parts)
    passes = whole.passes or (replace(whole, answer={}),)  # The halves cost about as much as the first.
    depths = [one + other for one, other in zip(whole.depths, passes[0].depths, strict=True)]
    return replace(whole, answer=answer if is_better else whole.answer, depths=depths, passes=(*passes, passes[0]))
