"""What the profiles show, in plain sentences. Nothing is claimed that an interval does not bear out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any, final

from haltwise.halting.depth import depth_collapse
from haltwise.report.profiles import SETTINGS, Profile
from haltwise.report.statistics import FEWEST_EXAMPLES, Estimate, difference

_LEAST_STEPS, _LEAST_CORRELATION, _LEAST_SHARE = 0.05, 0.1, 0.02  # Smaller effects are not worth a sentence.
_SIZES = ((0.147, "negligible"), (0.33, "small"), (0.474, "medium"), (2, "large"))  # Of Cliff's delta, as is usual.
_TOLD_CONTRASTS = 3


@final
@dataclass(frozen=True)
class Contrast:
    deeper: Profile
    shallower: Profile
    steps: Estimate
    delta: Estimate

    @property
    def is_clear(self) -> bool:
        return self.steps.is_beyond(_LEAST_STEPS)

    @property
    def size(self) -> str:
        return next(word for limit, word in _SIZES if abs(self.delta.value) < limit)


def contrasts(profiles: Sequence[Profile]) -> list[Contrast]:
    """Every pair, largest difference first. All the intervals hold together at 95%."""
    ranked = sorted(
        (each for each in profiles if len(each.depths) >= FEWEST_EXAMPLES), key=lambda each: -each.depths.mean()
    )
    pairs = list(combinations(ranked, 2))
    found = [Contrast(one, other, *difference(one.depths, other.depths, 1 - 0.05 / len(pairs))) for one, other in pairs]
    return sorted(found, key=lambda each: -each.steps.value)


def across(profiles: Sequence[Profile], found: Sequence[Contrast]) -> list[str]:
    clear = [each for each in found if each.is_clear]
    sentences = [
        f"{_named(each.deeper)} runs {each.steps.value:.2f} steps deeper than {_named(each.shallower)} "
        f"({each.steps.low:.2f} to {each.steps.high:.2f}): a {each.size} effect."
        for each in clear[:_TOLD_CONTRASTS]
    ]
    if found and not clear:
        sentences.append("No difference in depth is clear: each is within chance, or under 0.05 steps.")
    elif len(found) > len(sentences):
        sentences.append(f"In all, {len(clear)} of the {len(found)} pairs clearly differ.")
    few = [each.name for each in profiles if len(each.depths) < FEWEST_EXAMPLES]
    return sentences + [f"{name} has under {FEWEST_EXAMPLES} examples, too few to compare." for name in few]


def within(profile: Profile) -> list[str]:
    at_cap = share(sum(profile.shares[profile.cap - 1 :]))
    opening = f"It takes {profile.mean_steps:.2f} of {profile.cap} steps a token; {at_cap} of its tokens reach the cap."
    if not profile.halts:
        return [f"It runs at a fixed depth of {profile.cap}."]
    net = " net of their second passes," * (profile.most_steps > profile.cap)
    savings = (
        f"Whole inputs that end early save {share(profile.saved_by_inputs)} of the steps,{net} "
        f"and segments that halt before their input ends save {share(profile.saved_by_segments)}."
    )
    return [opening, savings, *_against_baselines(profile), *_what_depth_follows(profile)]


def _against_baselines(profile: Profile) -> Iterator[str]:
    if not (details := profile.details) or not details.fixed:
        return
    for own, dealt in zip(details.adaptive, details.shuffled, strict=False):
        if profile.uses(own):
            nearest = min(details.fixed, key=lambda each: abs(each.mean_steps - own.mean_steps))
            yield (
                f"Its {details.metric} is {own.quality:.3f}, against {dealt.quality:.3f} with shuffled depths, "
                f"{nearest.quality:.3f} at a fixed depth of {nearest.setting:g}"
                + (f" and {details.fixed[-1].quality:.3f} at full depth." if nearest is not details.fixed[-1] else ".")
            )


def _what_depth_follows(profile: Profile) -> Iterator[str]:
    errors, loss, length = profile.wrong_less_right, profile.with_loss, profile.with_length
    if errors and errors.is_beyond(_LEAST_STEPS):
        way = "more" if errors.value > 0 else "fewer"
        yield f"Wrong answers take {abs(errors.value):.2f} steps {way} than right ones."
    elif loss and loss.is_beyond(_LEAST_CORRELATION):
        yield f"Examples with a higher loss run {_way(loss)} (rank correlation {loss.value:.2f})."
    if length and length.is_beyond(_LEAST_CORRELATION):
        yield f"Longer inputs run {_way(length)} (rank correlation {length.value:.2f})."
    if profile.from_class and profile.from_class.is_beyond(_LEAST_SHARE) and len(profile.by_class) > 1:
        (low, _, least), (high, _, most) = profile.by_class[0], profile.by_class[-1]
        subject = "What lies in a segment" if profile.has_segment_labels else "Class"
        yield (
            f"{subject} explains {share(profile.from_class.value)} of the variance in depth, "
            f"from “{low[:60]}” at {least.value:.2f} steps to “{high[:60]}” at {most.value:.2f}."
        )
    if position := profile.from_position:
        amount = share(position.value) if position.is_beyond(_LEAST_SHARE) else "no clear share"
        yield f"Position alone explains {amount} of the variance in depth."
    if profile.details and (noise := profile.details.noise) and profile.details.curve_examples >= FEWEST_EXAMPLES:
        clean, noisy = noise[0].mean_steps, noise[-1].mean_steps
        if abs(noisy - clean) >= _LEAST_STEPS:
            yield f"Strong added noise takes depth from {clean:.2f} to {noisy:.2f} steps."


def warnings(profiles: Sequence[Profile]) -> list[str]:
    """Settings that differ, and collapses."""
    found = []
    for key, name in SETTINGS.items():
        values = {each.name: setting(each.settings[key]) for each in profiles if key in each.settings}
        if len(set(values.values())) > 1:
            listed = ", ".join(f"{value} for {whose}" for whose, value in values.items())
            found.append(f"The {name} differs: {listed}.")
    if found:
        other = "modality" if len({each.modality for each in profiles}) > 1 else "data or the weights"
        found.append(f"So a difference in depth may come from these settings, rather than from the {other}.")
    for each in profiles:
        least = int(each.settings.get("min_steps", 1))
        if each.halts and not each.is_part and (collapse := depth_collapse(each.shares, least, each.cap)):
            found.append(f"In {each.name}, {collapse}")
    return found


def setting(value: Any) -> str:
    return value if isinstance(value, str) else f"{value:.4g}"


def share(value: float) -> str:
    return f"{value:.0%}" if value >= 0.01 or value < 0.0005 else f"{value:.1%}"


def _named(profile: Profile) -> str:
    return profile.name if profile.modality in profile.name.split() else f"{profile.name} ({profile.modality})"


def _way(correlation: Estimate) -> str:
    return "deeper" if correlation.value > 0 else "shallower"
