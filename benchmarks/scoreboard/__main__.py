"""Score graphfit's plans against the fastest peer that meets the same error budget."""

import argparse
import json
import math
import sys
from dataclasses import asdict
from pathlib import Path

from benchmarks import machine
from benchmarks.arguments import models
from benchmarks.corpus import NAMES, TFLITE
from benchmarks.scoreboard import markdown
from benchmarks.scoreboard.contest import Contest, Outcome
from benchmarks.scoreboard.scores import max_error


def budgets(text: str) -> list[str]:
    if not all(0 < max_error(budget) < math.inf for budget in text.split(",")):
        raise argparse.ArgumentTypeError("a budget is 'exact' or a positive number")
    return text.split(",")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scoreboard", description=__doc__)
    add = parser.add_argument
    add("--models", type=models, default=",".join(NAMES + TFLITE), help="default: %(default)s")
    add("--budgets", type=budgets, default="exact,0.02,0.05", help="default: %(default)s")
    add("--threads", type=int, default=machine.usable_threads(), help="use --retune after changing it")
    add("--time-limit", metavar="SECONDS", help="for each tune")
    add("--retune", action="store_true", help="replace the plans, and start from an empty cache")
    add("--peers-only", action="store_true", help="tune nothing; print every peer's time and error")
    add("--json", type=Path, metavar="FILE", help="also write the results here, after each model")
    return parser.parse_args()


def write_json(path: Path, outcomes: list[Outcome], threads: int) -> None:
    results = [
        asdict(outcome) | {"rows": [asdict(row) | {"score": row.ratio()} for row in outcome.rows]}
        for outcome in outcomes
    ]
    path.write_text(
        json.dumps({"machine": machine.describe(), "threads": threads, "models": results}, indent=1)
    )


def main() -> None:
    arguments, outcomes = parse_arguments(), []
    for entry in arguments.models:
        contest = Contest(entry, arguments.threads)
        if arguments.peers_only:
            outcomes.append(contest.time_all_peers())
        else:
            outcomes.append(contest.score(arguments.budgets, arguments.time_limit, arguments.retune))
        print(f"{entry.name}: done", file=sys.stderr)
        if arguments.json:
            write_json(arguments.json, outcomes, arguments.threads)

    rows = [row for outcome in outcomes for row in outcome.rows]
    tables = (
        [markdown.peers(outcomes)] if arguments.peers_only else [markdown.scores(rows), markdown.means(rows)]
    )
    print(*tables, markdown.footer(outcomes, arguments.threads), sep="\n\n")


if __name__ == "__main__":
    main()
