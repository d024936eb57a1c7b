"""Forms for the finished stages. Each pays on some engines only, so they can change which one is fastest."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

from graphfit.measure.clock import Clock
from graphfit.passes.forms import Form
from graphfit.placement.alternatives import Alternative, Costs, Placement
from graphfit.placement.merge import rewritten
from graphfit.tuning.candidate import Candidate, Trial
from graphfit.tuning.mixing import Mixer
from graphfit.tuning.referee import Referee

_WORTH_A_MIX = 0.95
_CONTENDER = 1.25  # Forms do not make up for a target that is this much slower without them.


def _in_each_form(
    standing: Callable[[], Candidate], forms: Sequence[Form]
) -> Iterator[tuple[Form, Candidate]]:
    """Each form on top of the candidate that stands when its turn comes, unless it matches nothing there."""
    models_of = functools.lru_cache(1)(lambda each: each.builder.stage_models(each.placement, each.settings))
    for form in forms:
        candidate = standing()
        taken, toggles = candidate.settings.forms, candidate.builder.toggles
        if form.name not in taken and any(rewritten(model, form, toggles) for model in models_of(candidate)):
            yield form, candidate.with_settings(forms=(*taken, form.name))


def _exact(forms: Sequence[Form]) -> list[Form]:
    return [form for form in forms if not form.lossy]


def _on_other_targets(candidate: Candidate, costs: Costs) -> Iterator[Candidate]:
    """With the same layers in int8, where those were studied, and the rest in float32."""
    layout, recipes = candidate.builder.layout, candidate.placement.recipes
    group = max((recipe for _, recipe in recipes), default=0)
    for name, target in layout.targets.items():
        alternative = Alternative(name, "float32", group)
        studied = {(each.site, each.recipe) for each in costs.sites if each.alternative == alternative}
        whole = layout.everywhere(alternative)
        if (
            target not in candidate.targets
            and studied >= set(recipes)
            and layout.spread(alternative) == whole
        ):
            yield dataclasses.replace(candidate, placement=Placement(whole.pieces, recipes))


def _in_its_best_forms(referee: Referee, trial: Trial, forms: Sequence[Form]) -> Trial:
    def standing() -> Candidate:
        return trial.candidate

    for _, candidate in _in_each_form(standing, _exact(forms)):
        [rival] = referee.race([candidate], trial)
        trial = rival if referee.is_faster(rival, trial) else trial
    return trial


def finished_exact(referee: Referee, trials: Sequence[Trial], forms: Sequence[Form]) -> Trial | None:
    """The fastest of these that proves exact, after each target's best has tried the forms."""
    ranked = sorted(trials, key=Trial.rank)
    leads = {tuple(trial.candidate.targets): trial for trial in reversed(ranked)}.values()
    ranked += [
        _in_its_best_forms(referee, lead, forms)
        for lead in leads
        if lead.rank() < _CONTENDER * ranked[0].rank()
    ]
    return next(filter(referee.verify_exact, sorted(ranked, key=Trial.rank)), None)


def finish(referee: Referee, forms: Sequence[Form], ground: Candidate, costs: Costs, clock: Clock) -> None:
    """Try each form on the incumbent. One that is much faster but too lossy gets a mix of its own."""
    plain = referee.best
    for form, candidate in _in_each_form(lambda: referee.best.candidate, forms):
        [trial] = referee.contest([candidate])
        referee.tidy()
        share = trial.rank() / referee.best.rank()
        if form.lossy and share < _WORTH_A_MIX and not candidate.referring:
            base = ground.with_settings(forms=candidate.settings.forms)
            Mixer(referee, base, costs, slowdown=share).run(clock.share(0.4))
    moved = list(_on_other_targets(plain.candidate, costs))
    if moved and any(_in_each_form(lambda: plain.candidate, _exact(forms))):
        for rival in referee.race(moved, plain):
            if rival.rank() < _CONTENDER * plain.rank():
                referee.offer(_in_its_best_forms(referee, rival, forms))
                referee.tidy()
