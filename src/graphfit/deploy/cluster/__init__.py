"""`tune --ray`: the same search on each kind of node of a Ray cluster. The nodes need no shared disk."""

import os

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
