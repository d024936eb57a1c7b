"""`tune --ray` on local nodes that differ in their cap: `python -m benchmarks.fleet FOLDER PLAN [--kill]`.

The folder is one of the corpus. With `--kill`, the uncapped node dies during its search, and a new one joins.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.local_cluster import local_cluster

_COMMAND = [sys.executable, "-m", "graphfit"]


def _check(plan: str, samples: str, cap: str) -> str:
    import graphfit

    variant = graphfit.load(plan, strict=True).variant
    assert (variant.machines[0].instruction_cap or "ALL") == os.environ["ONEDNN_MAX_CPU_ISA"] == cap
    result = graphfit.check(plan, samples)
    return f"The node capped at {cap} loads variant {result.variant}. Fresh samples: {result.verdict}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("plan", type=Path)
    parser.add_argument("--kill", action="store_true")
    parser.add_argument("--helpers", type=int, default=0, help="More uncapped nodes.")
    parser.add_argument("--time-limit", default="30")
    given = parser.parse_args()
    with local_cluster() as (cluster, add_node):
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        nodes = {"AVX2": add_node("AVX2"), "ALL": add_node()}
        for _ in range(given.helpers):
            add_node()
        options = [
            "--samples",
            given.folder / "tuning",
            "--max-error",
            "0.02",
            "--time-limit",
            given.time_limit,
        ]
        command = [*_COMMAND, "tune", given.folder / "model.onnx", "-o", given.plan, *options, "--no-cache"]
        start, is_due = time.monotonic(), given.kill
        with subprocess.Popen(
            [*command, "--ray", cluster.address], stderr=subprocess.PIPE, text=True
        ) as tune:
            for line in tune.stderr:
                print(line, end="", flush=True)
                if is_due and "Calibrated" in line:
                    cluster.remove_node(nodes["ALL"], allow_graceful=False)
                    nodes["ALL"], is_due = add_node(), False
        print(f"Exit code {tune.returncode} after {time.monotonic() - start:.0f} s")
        with ray.init(cluster.address):
            for cap, node in nodes.items():
                there = NodeAffinitySchedulingStrategy(node.node_id, soft=False)
                check = ray.remote(_check).options(scheduling_strategy=there)
                print(
                    ray.get(
                        check.remote(str(given.plan.absolute()), str(given.folder.absolute() / "fresh"), cap)
                    )
                )


if __name__ == "__main__":
    main()
