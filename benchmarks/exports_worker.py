"""Serves the `run` of one script over pipes. It needs no graphfit, so it works in an export's environment."""

import pickle
import runpy
import sys
import time


def turn(run, feeds) -> list[float]:
    """Seconds for each feed, between a warm-up and a pause in which spinning threads fall asleep."""
    warm, seconds = time.perf_counter() + 0.02, []
    while time.perf_counter() < warm:
        run(feeds[-1])
    for feed in feeds:
        start = time.perf_counter()
        run(feed)
        seconds.append(time.perf_counter() - start)
    time.sleep(0.05)
    return seconds


def main() -> None:
    run, feeds = runpy.run_path(sys.argv[1])["run"], []
    while sys.stdin.buffer.peek():
        command, argument = pickle.load(sys.stdin.buffer)
        feeds = argument if command == "keep" else feeds
        answer = run(argument) if command == "run" else turn(run, feeds)
        pickle.dump(answer, sys.stdout.buffer)
        sys.stdout.flush()


if __name__ == "__main__":
    main()
