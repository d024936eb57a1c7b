"""One model's plans and peers, judged and timed together."""

from dataclasses import astuple, dataclass, field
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
        self.store, self.peers, self.outcome = (
            Store(entry),
            available_peers(entry.is_tflite),
            Outcome(entry.name),
        )
        for name, peer in self.peers.items():
            verdict = self.store.verdict(peer)
            if verdict.error is None:
                self.outcome.failures[name] = verdict.failure
            else:
                self.outcome.peer_errors[name] = verdict.error

    def time_all_peers(self) -> Outcome:
        runners = {name: self.store.load(self.peers[name], self.threads) for name in self.outcome.peer_errors}
        times = timing.measure_on_fresh(runners, read_feeds(self.entry.fresh))
        self.outcome.peers = self._peer_results(times)
        return self.outcome

    def score(self, budgets: list[str], time_limit: str | None, retune: bool) -> Outcome:
        costs, plan_runners, plan_errors = {}, {}, {}
        if retune:
            plans.forget(self.entry, budgets)
        for budget in budgets:
            try:
                options = ["--threads", str(self.threads)] + ["--max-error", budget] * (budget != "exact")
                costs[budget] = plans.ensure_plan(self.entry, budget, options, time_limit)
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
        fresh = read_feeds(self.entry.fresh)
        feeds = timing.feeds_to_time(fresh, next(iter(runners.values())))[: timing.MAX_FEEDS]
        contenders = shortlist(self._peer_results(timing.screen(runners, feeds)), budgets)
        runners = {name: run for name, run in runners.items() if name in contenders}
        referring = [each for each in plan_runners if plans.refers_calls(plans.plan_path(self.entry, each))]
        times = timing.measure_on_fresh(runners | plan_runners, fresh, referring)

        self.outcome.peers = self._peer_results({name: times[name] for name in runners})
        for budget in budgets:
            plan = Result("graphfit", times[budget], plan_errors[budget]) if budget in times else None
            cost = astuple(costs[budget]) if costs.get(budget) else ()
            self.outcome.rows.append(
                Row(self.entry.name, budget, plan, rivals(self.outcome.peers, budget), *cost)
            )
        return self.outcome

    def _peer_results(self, times: dict[str, float]) -> list[Result]:
        return [
            Result(name, ms, self.outcome.peer_errors[name], self.peers[name].plain, self.peers[name].float32)
            for name, ms in times.items()
        ]
