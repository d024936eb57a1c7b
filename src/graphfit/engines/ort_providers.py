"""ONNX Runtime's execution providers for devices other than the CPU: built in, or from plugin packages."""

import functools
import importlib
import logging
import os
import pkgutil
from pathlib import Path

import onnxruntime

from graphfit.engines import accelerators
from graphfit.errors import DeviceError, EngineError, first_line

CPU = "CPUExecutionProvider"
_REMOTE = "AzureExecutionProvider"  # It would send the inputs to a server.
_OF_NVIDIA = ("cuda", "tensorrt")
_PLUGIN_PACKAGES = ("onnxruntime_ep_", "onnxruntime_qnn")

# By device and precision: the provider's options. Each states whatever would lower the precision unasked.
_OPTIONS: dict[str, dict[str, dict[str, str]]] = {
    "cuda": {"float32": {"use_tf32": "0"}, "tfloat32": {"use_tf32": "1"}},
    "tensorrt": {
        "float32": {"trt_fp16_enable": "False"},
        "tfloat32": {"trt_fp16_enable": "False"},
        "float16": {"trt_fp16_enable": "True"},
    },
    "coreml": {
        # The older format, and the Neural Engine, compute in float16.
        "float32": {
            "ModelFormat": "MLProgram",
            "MLComputeUnits": "CPUAndGPU",
            "AllowLowPrecisionAccumulationOnGPU": "0",
        },
        "float16": {"ModelFormat": "NeuralNetwork", "MLComputeUnits": "ALL"},
    },
    "qnn": {"float16": {"backend_type": "htp", "enable_htp_fp16_precision": "1"}},
}


@functools.cache
def _plugin_providers() -> list[str]:
    names = []
    for module in pkgutil.iter_modules():
        if module.name.startswith(_PLUGIN_PACKAGES):
            try:
                plugin = importlib.import_module(module.name)
                if plugin.get_ep_name() not in onnxruntime.get_available_providers():
                    onnxruntime.register_execution_provider_library(module.name, plugin.get_library_path())
                names.append(plugin.get_ep_name())
            except Exception as error:  # It may lack its driver, or be built for another version.
                logging.getLogger("graphfit").warning("Left out %s: %s", module.name, first_line(error))
    return names


@functools.cache
def providers() -> dict[str, str]:
    """By device, such as "cuda" for the CUDAExecutionProvider."""
    plugins = _plugin_providers()
    with_hardware = {each.ep_name for each in onnxruntime.get_ep_devices()}
    found = {
        name.removesuffix("ExecutionProvider").lower(): name
        for name in onnxruntime.get_available_providers()
        if name not in (CPU, _REMOTE) and (name not in plugins or name in with_hardware)
    }
    # A build lists its own providers with or without their hardware.
    return {k: name for k, name in found.items() if k not in _OF_NVIDIA or accelerators.may_have_cuda()}


def _hardware(provider: str) -> list[onnxruntime.OrtEpDevice]:
    return [each for each in onnxruntime.get_ep_devices() if each.ep_name == provider]


def device_name(device: str) -> str | None:
    if (provider := providers().get(device)) is None:
        return None
    found = [each.device for each in _hardware(provider)]
    names = [each.metadata.get("Description") or f"{each.vendor} {each.device_id:#06x}" for each in found]
    cards = accelerators.nvidia_cards() if device in _OF_NVIDIA else []
    return next(iter(cards + names), provider)


def options_by_precision(device: str) -> dict[str, dict[str, str]]:
    options = dict(_OPTIONS.get(device, {"float32": {}}))
    if device == "tensorrt" and os.environ.get("NVIDIA_TF32_OVERRIDE") == "0":
        del options["tfloat32"]
    elif device == "tensorrt":  # No option of the provider turns TF32 off.
        del options["float32"]
    return options


def open_session(
    model: bytes | Path, options: onnxruntime.SessionOptions, device: str, precision: str
) -> onnxruntime.InferenceSession:
    if (provider := providers().get(device)) is None:
        raise DeviceError(f"ONNX Runtime has no execution provider for {device} here")
    if (settings := options_by_precision(device).get(precision)) is None:
        advice = " Set NVIDIA_TF32_OVERRIDE as it was when the plan was tuned" * (device == "tensorrt")
        raise EngineError(f"the {provider} does not compute in {precision}.{advice}")
    options.enable_mem_pattern = device != "dml"  # DirectML refuses to start with it.
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    if provider in _plugin_providers():
        options.add_provider_for_devices(_hardware(provider)[:1], settings)
        session = onnxruntime.InferenceSession(model, options, enable_fallback=False)
    else:
        session = onnxruntime.InferenceSession(
            model, options, [(provider, settings), CPU], enable_fallback=False
        )
    if provider not in session.get_providers():  # It goes on without one whose libraries are missing.
        raise DeviceError(f"the {provider} did not start. Check its driver and libraries")
    return session


def left_to_cpu(session: onnxruntime.InferenceSession) -> dict[str, str]:
    """The op of each node that the provider did not take, by the node's name."""
    parts = session.get_provider_graph_assignment_info()
    return {node.name: node.op_type for part in parts if part.ep_name == CPU for node in part.get_nodes()}
