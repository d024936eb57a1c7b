"""Tunes GPT-2 with a key-value cache, Whisper's encoder, a Piper voice and Silero VAD, and runs each plan.

The exit code is 1 if a plan breaks its budget on fresh samples, or does not serve in use.
"""

import argparse
import logging
import sys
from pathlib import Path

import graphfit
from benchmarks import metric
from benchmarks.kinds.models import CASES
from graphfit.engines.ort import reference_session


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="MODEL", help=f"out of {', '.join(CASES)}")
    parser.add_argument("--max-error", type=float, help="the default is an exact plan")
    parser.add_argument("--time-limit", type=float, default=60)
    parser.add_argument("--plan", type=Path, help="check this plan of the one model, and tune nothing")
    arguments = parser.parse_args()
    logging.basicConfig(format="[%(relativeCreated)6d ms] %(message)s")
    logging.getLogger("graphfit").setLevel(logging.INFO)
    missed = False
    print("| Model | Budget | Error on fresh samples | In use | Plan |\n|---|---|---|---|---|")
    for name in arguments.names or CASES:
        case = CASES[name]()
        plan = arguments.plan or graphfit.tune(
            case.model, samples=case.tuning, max_error=arguments.max_error, time_limit=arguments.time_limit
        )
        session, original = graphfit.load(plan), reference_session(case.model)
        error = metric.error(*([each.run(None, feed) for feed in case.fresh] for each in (session, original)))
        budget = session.plan.manifest.budget.max_error
        serves, words = case.in_use(session)
        print(f"| {name} | {budget:g} | {error:.2g} | {words} | {plan} |", flush=True)
        missed = missed or error > budget or not serves
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
