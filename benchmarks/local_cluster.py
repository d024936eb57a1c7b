"""A real Ray cluster on this machine's loopback interface, which contacts nothing else."""

import contextlib
import os
import tempfile
from pathlib import Path
from unittest.mock import patch


@contextlib.contextmanager
def local_cluster():
    """Yields it empty, with a function that adds a node. Ray must not be imported before."""
    with tempfile.TemporaryDirectory(prefix="ray") as home:  # Short, as the paths of sockets must be.
        # Without this file the head asks cloud metadata servers where it is, even with reporting off.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        settings = {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_AUTH_MODE": "token",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "off",  # Or the head reports that reporting is off.
            # Or it finds its own address by the route to a public host.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_health_check_period_ms": "1000",
            "RAY_enable_worker_prestart": "0",
        }
        with patch.dict(os.environ, settings):
            from ray.cluster_utils import Cluster

            cluster = Cluster()

            def add_node(cap="ALL", cpus=1):
                with patch.dict(os.environ, ONEDNN_MAX_CPU_ISA=cap):
                    return cluster.add_node(
                        num_cpus=cpus,
                        node_ip_address="127.0.0.1",
                        include_dashboard=False,
                        resources={"TPU": 0},
                    )

            try:
                yield cluster, add_node
            finally:
                cluster.shutdown()
