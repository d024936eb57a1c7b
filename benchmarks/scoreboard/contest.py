"""One model's plans and peers, judged and timed together."""

from dataclasses import dataclass, field
from functools import partial

import graphfit
from benchmarks.corpus import Entry, read_feeds
from benchmarks.peers.catalog import available_peers
from benchmarks.peers.store import Store
from benchmarks.scoreboard import plans, timing
from benchmarks.scoreboard.scores import Result, Row, max_error, rivals, shortlist


@dataclass
class Outcome:
    model: str
    peers: list[Result] = field(default_factory=list)  # Those that were timed in full.
    peer_errors: dict[str, float] = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)


class Contest:
    def __init__(self, entry: Entry, threads: int) -> None:
        self.entry, self.threads = entry, threads
        self.store, self.peers, self.outcome = Store(entry), available_peers(), Outcome(entry.name)
        for name, peer in self.peers.items():
            verdict = self.store.verdict(peer)
            if verdict.error is None:
                self.outcome.failures[name] = verdict.failure
            else:
                self.outcome.peer_errors[name] = verdict.error

    def time_all_peers(self) -> Outcome:
        runners = {name: self.store.load(self.peers[name], self.threads) for name in self.outcome.peer_errors}
        feeds = timing.feeds_to_time(read_feeds(self.entry.fresh), runners["ort-f32"])
        self.outcome.peers = self._peer_results(timing.measure(runners, feeds))
        return self.outcome

    def score(self, budgets: list[str], time_limit: str | None, retune: bool) -> Outcome:
        costs, plan_runners, plan_errors = {}, {}, {}
        for budget in budgets:
            try:
                costs[budget] = plans.ensure_plan(self.entry, budget, self.threads, time_limit, retune)
                run = partial(graphfit.load(plans.plan_path(self.entry, budget)).run, None)
                plan_errors[budget] = self.store.fresh_error(run)
                plan_runners[budget] = run
            except (plans.TuneFailed, graphfit.GraphfitError) as failure:
                self.outcome.failures[f"plan for {budget}"] = str(failure)

        runners = {
            name: self.store.load(self.peers[name], self.threads)
            for name, error in self.outcome.peer_errors.items()
            if error <= max(map(max_error, budgets)) or self.peers[name].float32
        }
        feeds = timing.feeds_to_time(read_feeds(self.entry.fresh), runners["ort-f32"])
        contenders = shortlist(self._peer_results(timing.screen(runners, feeds)), budgets)
        runners = {name: run for name, run in runners.items() if name in contenders}
        times = timing.measure(runners | plan_runners, feeds)

        self.outcome.peers = self._peer_results({name: times[name] for name in runners})
        for budget in budgets:
            plan = Result("graphfit", times[budget], plan_errors[budget]) if budget in times else None
            cost = (costs[budget].seconds, costs[budget].peak_mb) if costs.get(budget) else ()
            self.outcome.rows.append(
                Row(self.entry.name, budget, plan, rivals(self.outcome.peers, budget), *cost)
            )
        return self.outcome

    def _peer_results(self, times: dict[str, float]) -> list[Result]:
        return [
            Result(name, ms, self.outcome.peer_errors[name], self.peers[name].plain, self.peers[name].float32)
            for name, ms in times.items()
        ]
