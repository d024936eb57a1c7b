"""Run neighbouring stages at once, where their targets differ and neither needs the other."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, NamedTuple

from graphfit.engines.contract import Call, Feed
from graphfit.plan.schema import Stage


class Link(NamedTuple):
    """One step of a chain: a stage, or several that run together."""

    inputs: list[str]
    outputs: list[str]
    call: Call


def _together(links: Sequence[Link]) -> Link:
    helpers = ThreadPoolExecutor(len(links) - 1, "graphfit-stage")

    def run(link: Link, feed: Feed) -> list[Any]:
        return link.call({name: feed[name] for name in link.inputs if name in feed})

    def call(feed: Feed) -> list[Any]:
        others = [helpers.submit(run, link, feed) for link in links[1:]]
        try:
            outputs = run(links[0], feed)
        finally:
            wait(others)  # None may still read the caller's arrays when an error reaches it.
        return outputs + [output for other in others for output in other.result()]

    inputs = list(dict.fromkeys(name for link in links for name in link.inputs))
    return Link(inputs, [name for link in links for name in link.outputs], call)


def overlapped(stages: Sequence[Stage], links: Sequence[Link]) -> list[Link]:
    groups: list[dict[str, Link]] = [{}]
    for stage, link in zip(stages, links, strict=True):
        made = {name for other in groups[-1].values() for name in other.outputs}
        if stage.target in groups[-1] or made.intersection(link.inputs):
            groups.append({})
        groups[-1][stage.target] = link
    return [_together(group) if len(group) > 1 else group[0] for group in (list(g.values()) for g in groups)]
