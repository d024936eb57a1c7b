"""A session for code that insists on ONNX Runtime's own class, arguments and exceptions."""

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import graphfit.engines  # noqa: F401  Turns telemetry off, so it comes first.

# isort: split
import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as native

from graphfit.engines.contract import Feed
from graphfit.errors import GraphfitError, InputError
from graphfit.plan.folder import Plan, PlanSource
from graphfit.plan.session import Session


@functools.cache
def _both(ours: type[Exception], theirs: type[Exception]) -> type[Exception]:
    # Pickle cannot find such a class by its name, and a process pool pickles its workers' errors.
    members = {"__module__": __name__, "__reduce__": lambda error: (_error, (ours, theirs, *error.args))}
    return type(theirs.__name__, (ours, theirs), members)


def _error(ours: type, theirs: type, *args: Any) -> Exception:
    return _both(ours, theirs)(*args)


def _as_native(error: GraphfitError) -> Exception:
    cause = error.__cause__
    if isinstance(error, InputError):
        theirs = native.InvalidArgument
    else:
        theirs = type(cause) if type(cause).__module__ == native.__name__ else native.Fail
    return _error(type(error), theirs, *error.args)


class InferenceSession(Session, onnxruntime.InferenceSession):
    """Of `sess_options`, only the number of threads counts. The plan decides the providers."""

    def __init__(
        self,
        path_or_bytes: PlanSource,
        sess_options: onnxruntime.SessionOptions | None = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Any] | None = None,
        *,
        cpu_fallback: bool = False,
        strict: bool = False,
    ) -> None:
        self._sess_options = sess_options or onnxruntime.SessionOptions()
        threads = self._sess_options.intra_op_num_threads or None
        super().__init__(Plan.of(path_or_bytes), threads, cpu_fallback, strict)

    def run(self, output_names: Sequence[str] | None, input_feed: Feed, run_options: Any = None) -> list[Any]:
        try:
            return super().run(output_names, input_feed)
        except GraphfitError as error:
            raise _as_native(error) from error.__cause__

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[onnxruntime.OrtValue]:
        outputs = self.run(
            output_names, {name: value.numpy() for name, value in input_dict_ort_values.items()}
        )
        return list(map(onnxruntime.OrtValue.ortvalue_from_numpy, outputs))

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Feed,
        callback: Callable[[list[Any], Any, str], None],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        def work() -> None:
            try:
                outputs, fault = self.run(output_names, input_feed), ""
            except GraphfitError as error:
                outputs, fault = [], str(error)
            callback(outputs, user_data, fault)

        threading.Thread(target=work).start()

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {provider: {} for provider in self.get_providers()}

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise InputError(
            "A plan decides its own providers and buffers, so it has no set_providers, I/O binding or "
            "profiler. Call run() with arrays."
        )

    set_providers = io_binding = run_with_iobinding = end_profiling = _refuse
