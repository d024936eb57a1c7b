"""MiniLM sentence embeddings within a cosine: one plan for mixed traffic, against the best peers."""

import argparse
from functools import partial

import numpy as np

import graphfit
from benchmarks import machine
from benchmarks.corpus import EMBEDDINGS, Entry, Feed, read_feeds
from benchmarks.corpus.samples import TEXTS_PER_BATCH, padded
from benchmarks.metric import cosines
from benchmarks.peers.catalog import Runner, load_ort
from benchmarks.scoreboard import markdown, plans, timing
from benchmarks.scoreboard.contest import Contest
from benchmarks.scoreboard.scores import Result, Row, rivals, shortlist

MIN_COSINE = 0.999
BUDGET = f"{1 - MIN_COSINE:g}"
QUERIES_TIMED = 64


def pooled(run: Runner, feed: Feed) -> list[np.ndarray]:
    """The mean over each text's tokens at unit length, for which their sum does as well."""
    total = np.einsum("blw,bl->bw", run(feed)[0], feed["attention_mask"].astype(np.float32))
    return [total / np.sqrt(np.square(total).sum(1, keepdims=True))]


def kinds_of_traffic(feeds: list[Feed]) -> dict[str, list[Feed]]:
    """The sentences of the batches among `feeds`, sent in three ways."""
    batches = [feed for feed in feeds if len(feed["input_ids"]) > 1]
    queries = [
        {name: array[row : row + 1, :length].copy() for name, array in batch.items()}
        for batch in batches
        for row, length in enumerate(batch["attention_mask"].sum(1))
    ]
    ordered = sorted(queries, key=lambda query: query["input_ids"].size)
    starts = range(0, len(ordered), TEXTS_PER_BATCH)
    return {
        "Batches in random order": batches,
        "Batches sorted by length": [padded(ordered[start : start + TEXTS_PER_BATCH]) for start in starts],
        "Single queries": queries,
    }


def compare(feeds: list[Feed], reference: Runner, plan: Runner, peers: dict[str, Runner]) -> list[str]:
    def embed(run: Runner) -> np.ndarray:
        return np.concatenate([run(feed)[0] for feed in feeds])

    def agreement(name: str) -> list[str]:
        return [f"{found[name].min():.5f}", f"{np.mean(found[name] < MIN_COSINE):.1%}"]

    def results(times: dict[str, float]) -> list[Result]:
        return [Result(name, ms, errors[name]) for name, ms in times.items()]

    expected = embed(reference)
    found = {name: cosines(embed(run), expected) for name, run in (peers | {"plan": plan}).items()}
    errors = {name: float(np.sqrt(np.square(1 - each).mean())) for name, each in found.items()}
    within = {name: run for name, run in peers.items() if errors[name] <= float(BUDGET)}
    timed = feeds[:QUERIES_TIMED]
    contenders = shortlist(results(timing.screen(within, timed[::3])), [BUDGET])
    *theirs, ours = results(
        timing.measure({name: peers[name] for name in contenders} | {"plan": plan}, timed)
    )
    row = Row(EMBEDDINGS, BUDGET, ours, rivals(theirs, BUDGET))
    best = row.rivals["best"]
    return [
        *(markdown.result(ours), *agreement("plan")),
        *(best.name, markdown.result(best), *agreement(best.name)),
        markdown.ratio(row.ratio()),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.embeddings", description=__doc__)
    parser.add_argument("--time-limit", metavar="SECONDS", help="for the tune")
    parser.add_argument(
        "--retune", action="store_true", help="replace the plan, and start from an empty cache"
    )
    arguments, entry, threads = parser.parse_args(), Entry(EMBEDDINGS), machine.usable_threads()
    if not entry.folder.exists():
        parser.error(f"first run: python -m benchmarks.corpus {EMBEDDINGS}")
    contest = Contest(entry, threads)
    if arguments.retune:
        plans.forget(entry, [BUDGET])
    options = ["--pool", "mean", "--normalize", "--min-cosine", str(MIN_COSINE)]
    cost = plans.ensure_plan(entry, BUDGET, options, arguments.time_limit)

    plan = partial(graphfit.load(plans.plan_path(entry, BUDGET)).run, None)
    reference = partial(pooled, load_ort(entry.model, threads, optimize=False))
    peers = {
        name: partial(pooled, contest.store.load(contest.peers[name], threads))
        for name in contest.outcome.peer_errors
    }
    traffic = kinds_of_traffic(read_feeds(entry.fresh))
    lines = [[kind, *compare(feeds, reference, plan, peers)] for kind, feeds in traffic.items()]
    agreement = ["Least cosine", f"Below {MIN_COSINE}"]
    header = ["Traffic", "Plan, ms (error)", *agreement, "Best peer", "Peer, ms (error)", *agreement, "Score"]
    note = (
        f"The error is one minus the cosine, as a root mean square over {len(traffic['Single queries'])} "
        f"fresh sentences. Its budget is {BUDGET}."
    )
    note += f" Seconds to tune: {markdown.tune_time(cost.seconds, cost.cached)}." if cost else ""
    print(markdown.table(header, lines), note, markdown.footer([contest.outcome], threads), sep="\n\n")


if __name__ == "__main__":
    main()
