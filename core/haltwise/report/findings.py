"""What the profiles show, in plain sentences. Nothing is claimed that an interval does not bear out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, product
from typing import Any, final

import numpy as np

from haltwise.halting.depth import depth_collapse
from haltwise.report.profiles import ANY_REGION, SETTINGS, Profile
from haltwise.report.statistics import FEWEST_EXAMPLES, Estimate, cliffs_delta

_LEAST_STEPS, _LEAST_CORRELATION, _LEAST_SHARE = 0.05, 0.1, 0.02  # Smaller effects are not worth a sentence.
_SIZES = ((0.147, "negligible"), (0.33, "small"), (0.474, "medium"), (2, "large"))  # Of Cliff's delta, as is usual.
_MISS = 0.03  # Of the cap. A model that is further from its budget was not matched.
_SEEDS_APART = 0.15  # Of the cap. Beyond it, their mean describes none of them.
_TOLD_CONTRASTS, _TOLD_REGIONS, _LISTED_SETTINGS = 3, 4, 12


@final
@dataclass(frozen=True)
class Contrast:
    deeper: Profile
    shallower: Profile
    steps: Estimate
    share_of_cap: Estimate
    delta: Estimate
    paired: int  # The examples that both have.

    @property
    def is_clear(self) -> bool:
        if self.has_one_cap:
            return self.steps.is_beyond(_LEAST_STEPS)
        return self.share_of_cap.is_beyond(_LEAST_STEPS / min(self.deeper.cap, self.shallower.cap))

    @property
    def has_one_cap(self) -> bool:
        """If not, steps are not comparable, and shares of the cap decide."""
        return self.deeper.cap == self.shallower.cap

    @property
    def compares_seeds(self) -> bool:
        return min(len(self.deeper.seeds), len(self.shallower.seeds)) > 1

    @property
    def size(self) -> str:
        return next(word for limit, word in _SIZES if abs(self.delta.value) < limit)


def contrasts(profiles: Sequence[Profile]) -> list[Contrast]:
    """Every pair, largest difference first. All the intervals hold together at 95%."""
    ranked = sorted(
        (each for each in profiles if len(each.keys) >= FEWEST_EXAMPLES), key=lambda each: -each.share_of_cap.value
    )
    pairs, found = list(combinations(ranked, 2)), []
    for one, other in pairs:
        _, ours, theirs = np.intersect1d(one.keys, other.keys, assume_unique=True, return_indices=True)
        how = (ours, theirs), 1 - 0.05 / len(pairs)
        steps, part = one.steps.against(other.steps, *how), one.share_of_cap.against(other.share_of_cap, *how)
        delta = cliffs_delta(one.depths / one.cap, other.depths / other.cap, *how)
        found.append(Contrast(one, other, steps, part, delta, len(ours)))
    return sorted(found, key=lambda each: -each.share_of_cap.value)


def across(profiles: Sequence[Profile], found: Sequence[Contrast]) -> list[str]:
    clear = [each for each in found if each.is_clear]
    sentences = list(map(_headline, clear[:_TOLD_CONTRASTS]))
    if found and not clear:
        are_seeded = all(each.compares_seeds for each in found)
        but = "With few seeds, even a large one can be." if are_seeded else "Seeds were not compared."
        sentences.append(
            f"No difference in depth is clear between the groups: each is under 0.05 steps, or within chance. {but}"
        )
    elif len(found) > len(sentences):
        sentences.append(f"In all, {len(clear)} of the {len(found)} pairs clearly differ.")
    if len(goals := {each.settings.get("matched") for each in profiles}) == 1 and (goal := goals.pop()):
        kind, _, amount = goal.partition(" ")
        aim = f"take {amount} of its cap" if kind == "budget" else f"lose at most {amount} of its metric on validation"
        missed = [
            each for each in profiles if kind == "budget" and abs(each.share_of_cap.value - float(amount)) > _MISS
        ]
        took = ", ".join(f"{each.name} took {share(each.share_of_cap.value)}" for each in missed)
        sentences.insert(0, f"Every model was set to {aim}{f', but {took}' * bool(missed)}.")
    few = [each.name for each in profiles if len(each.keys) < FEWEST_EXAMPLES]
    return sentences + [f"{name} has under {FEWEST_EXAMPLES} examples, too few to compare." for name in few]


def _headline(contrast: Contrast) -> str:
    """Whatever weakens the finding is in the same sentence."""
    pair, steps = (contrast.deeper, contrast.shallower), contrast.steps
    shares = " against ".join(share(each.share_of_cap.value) for each in pair)
    unlike = [SETTINGS[key] for key in _differing(pair)]
    buts = [f"they differ in {' and '.join(filter(None, [', '.join(unlike[:-1]), unlike[-1]]))}"] if unlike else []
    buts += [] if contrast.compares_seeds else ["seeds were not compared"]
    amount, ends = f"{steps.value:.2f} steps", f"{steps.low:.2f} to {steps.high:.2f}"
    if not contrast.has_one_cap:
        part = contrast.share_of_cap
        amount, ends = f"{part.value:.0%} of its cap", f"{part.low:.0%} to {part.high:.0%}"
    return (
        f"{_named(pair[0])} runs {amount} deeper than {_named(pair[1])} ({ends}; {shares} of the cap): "
        f"a {contrast.size} effect" + (f", but {', and '.join(buts)}." if buts else ", over seeds and examples.")
    )


def _differing(profiles: Sequence[Profile]) -> dict[str, dict[str, str]]:
    """Each setting that differs, by profile. Under one goal, thresholds are meant to."""
    found = {key: {e.name: _of_seeds(e, key) for e in profiles if key in e.settings} for key in SETTINGS}
    if len(found["matched"]) == len(profiles) and len({*found["matched"].values()}) == 1:
        del found["threshold"]
    elif found["matched"]:
        found["matched"] = {each.name: each.settings.get("matched", "none") for each in profiles}
    return {key: values for key, values in found.items() if len({*values.values()}) > 1}


def _of_seeds(profile: Profile, key: str) -> str:
    if key != "threshold" or not profile.members:
        return setting(profile.settings[key])
    return " and ".join(map(setting, sorted({each.settings.get(key, 1) for each in profile.members})))


def within(profile: Profile) -> list[str]:
    if not profile.halts:
        return [f"It runs at a fixed depth of {profile.cap}."]
    opening = (
        f"It takes {profile.mean_steps:.2f} of {profile.cap} steps a token, or {share(profile.share_of_cap.value)} of "
        f"its cap; {share(profile.at_cap)} of its tokens reach the cap."
    )
    net = " net of their second passes," * (profile.most_steps > profile.cap)
    savings = (
        f"Whole inputs that end early save {share(profile.saved_by_inputs.value)} of the steps,{net} "
        f"and segments that halt before their input ends save {share(profile.saved_by_segments.value)}."
    )
    return [opening, savings, *_on_regions(profile), *_against_baselines(profile), *_what_depth_follows(profile)]


def _on_regions(profile: Profile) -> Iterator[str]:
    lone = "" if len(profile.seeds) > 1 else "; seeds were not compared"
    whose = " (by its own answers)" if profile.details and profile.details.has_own_regions else ""
    for kind, each in list(profile.by_region.items())[:_TOLD_REGIONS]:
        name, lead = kind if kind == ANY_REGION else f"“{kind[:60]}”", each.difference
        verdict = f"{_way(lead)} by {abs(lead.value):.2f}" if lead.is_beyond(_LEAST_STEPS) else "no clear difference"
        verdict += f" {'within an input' if each.is_within else 'between inputs'} ({lead.low:+.2f} to {lead.high:+.2f})"
        if profile.members and not lead.is_beyond(_LEAST_STEPS):
            deeper = np.count_nonzero(each.lead.values >= _LEAST_STEPS)
            verdict += f", though it is deeper there in {deeper} of {len(profile.members)} seeds" * bool(deeper)
        verdict = verdict if each.examples >= FEWEST_EXAMPLES else "too few examples to tell"
        depths = f"it takes {each.on.value:.2f} steps, and elsewhere {each.off.value:.2f}"
        yield f"On {name}{whose} {depths}: {verdict}{lone}."
        lone = ""
    if more := len(list(profile.by_region)[_TOLD_REGIONS:]):
        yield f"The report has {more} more kind{'s' * (more > 1)} of region."


def _against_baselines(profile: Profile) -> Iterator[str]:
    if not (details := profile.details) or not details.fixed:
        return
    for own, dealt in product(details.adaptive, details.shuffled):
        if profile.uses(own) and profile.uses(dealt):
            nearest = min(details.fixed, key=lambda each: abs(each.mean_steps - own.mean_steps))
            count = details.curve_examples
            whose = f"On a sample of {count:,} examples, its" if 0 < count < len(profile.keys) else "Its"
            yield (
                f"{whose} {details.metric} is {own.quality:.3f}, against {dealt.quality:.3f} with shuffled depths, "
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
        (low, (_, least)), *_, (high, (_, most)) = profile.by_class.items()
        subject = "What lies in a segment" if profile.has_segment_labels else "Class"
        yield (
            f"{subject} explains {share(profile.from_class.value)} of the variance in depth, "
            f"from “{low[:60]}” at {least.value:.2f} steps to “{high[:60]}” at {most.value:.2f}."
        )
    if position := profile.from_position:
        amount = share(position.value) if position.is_beyond(_LEAST_SHARE) else "no clear share"
        yield f"Position alone explains {amount} of the variance in depth."
    if profile.details and (noise := profile.details.noise) and profile.details.curve_examples >= FEWEST_EXAMPLES:
        (clean, *_), (noisy, lowest, highest) = (each.bounded("mean_steps") for each in (noise[0], noise[-1]))
        if abs(noisy - clean) >= _LEAST_STEPS and not lowest < clean < highest:
            yield f"Strong added noise takes depth from {clean:.2f} to {noisy:.2f} steps."


def warnings(profiles: Sequence[Profile]) -> list[str]:
    """Settings that differ, and collapses."""
    found = []
    for key, values in _differing(profiles).items():
        listed = ", ".join(f"{value} for {whose}" for whose, value in list(values.items())[:_LISTED_SETTINGS])
        found.append(f"The {SETTINGS[key]} differs: {listed}{', and more' * (len(values) > _LISTED_SETTINGS)}.")
    if found:
        other = "modality" if len({each.modality for each in profiles}) > 1 else "data or the weights"
        found.append(f"So a difference in depth may come from these settings, rather than from the {other}.")
    for each in (each for each in profiles if np.ptp(each.share_of_cap.values) > _SEEDS_APART):
        depths = ", ".join(f"{steps:.2f}" for steps in each.steps.values)
        found.append(f"The seeds of {each.name} take {depths} steps. To set them alike, give --data and --budget.")
    for each in (member for group in profiles for member in group.members or [group]):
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
