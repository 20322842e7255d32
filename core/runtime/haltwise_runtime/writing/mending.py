"""A decoder may skip a sentence, stop early or loop. On each half of the same window it seldom does."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from haltwise_runtime.pipeline import Pipeline
from haltwise_runtime.policy import HaltingPolicy, Outcome, Request

_SURE = 0.5  # The least `_lead` of a half, as what was skipped may have been music. That of a loop is 0.


def without_gaps(model: Pipeline, requests: Sequence[Request], run: Callable[[], list[Outcome]]) -> list[Outcome]:
    """What `run` gives for the requests, but for the answers that say that they have a `_gap`."""
    policies = [each.policy for each in requests]  # A second pass changes them.
    rows = zip(requests, policies, run(), strict=True)
    return [_in_halves(model, *each) if each[2].answer.get("_gap") else each[2] for each in rows]


def _in_halves(model: Pipeline, request: Request, policy: HaltingPolicy, whole: Outcome) -> Outcome:
    if not (halves := model.modality._in_halves(request.sample)):
        return whole
    asking = model.asking(**model.task._going_on([whole.answer]) or {})
    parts = asking.run([Request(each, policy) for each in halves])
    answer = model.task.join([each.answer for each in parts], [each.segments._span for each in halves])
    says_more = answer["_tokens"] > whole.answer["_tokens"] and answer["_lead"] >= _SURE
    is_better = says_more or (whole.answer["_lead"] == 0 < answer["_lead"])
    passes = [replace(one, answer={}) for each in (whole, *parts) for one in each.passes or [each]]
    # Its halves have other segments, and a trace holds two passes at the most.
    depths = whole.depths if whole.passes else [2 * each for each in whole.depths]
    return replace(whole, answer=answer if is_better else whole.answer, depths=depths, passes=tuple(passes))
