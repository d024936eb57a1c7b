"""One module per runtime: what it can do on this machine, and how to compile and run a model file."""

import os

# Both runtimes send telemetry unless these are set before they are imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
