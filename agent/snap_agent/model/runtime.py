"""ONNX Runtime sessions on CUDA, with fallback to the CPU."""

import io
import logging
import os
import re
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from snap_agent.errors import ConfigError
from snap_agent.model.contract import NON_SATURATING_VERSION
from snap_agent.model.session_cache import open_optimized_graph

log = logging.getLogger(__name__)

ort.disable_telemetry_events()  # for a program that imported ONNX Runtime before this package

Provider = Literal["auto", "cuda", "cpu"]
CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
# ONNX Runtime's exception types share no base class narrower than Exception.
RUNTIME_ERRORS: tuple[type[Exception], ...] = (
    RuntimeError,
    *(
        value
        for value in vars(ort.capi.onnxruntime_pybind11_state).values()
        if isinstance(value, type) and issubclass(value, Exception)
    ),
)
CUDA_OPTIONS = {
    # TF32's 10-bit mantissa loses low-energy spectral bands, causing logit errors of up to 5.
    "use_tf32": 0,
    # The default times every algorithm whenever a batch has a new size, and finds none faster.
    "cudnn_conv_algo_search": "HEURISTIC",
}

# A graph holds two routes over the same weights, chosen by the length of this input. Fixing the
# length at load time lets ONNX Runtime drop the other route.
ROUTE_INPUT = "route"
INT8_ROUTE, FLOAT16_ROUTE = 1, 2
# Within one run of the graph, more threads than this gain little on blocks so short.
MAX_DEFAULT_THREADS = 4


def open_session(
    graph: Path | bytes, device: str, route: int, threads: int, options: Any = None
) -> ort.InferenceSession:
    options = options or ort.SessionOptions()
    options.add_free_dimension_override_by_name(ROUTE_INPUT, route)
    options.intra_op_num_threads = threads or min(count_usable_cores(), MAX_DEFAULT_THREADS)
    options.log_severity_level = 4  # failures arrive as exceptions, and are reported once
    if route == FLOAT16_ROUTE:
        # Lets constant folding dequantize the weights once, instead of on every run.
        options.add_session_config_entry("session.disable_quant_qdq", "1")
    options.add_session_config_entry("session.force_spinning_stop", "1")
    providers = [(CUDA, CUDA_OPTIONS), CPU] if device == CUDA else [CPU]
    # ONNX Runtime's own fallback prints to stdout, which belongs to the events.
    return ort.InferenceSession(graph, options, providers=providers, enable_fallback=0)


class Runtime:
    def __init__(self, graph: Path | bytes, provider: Provider = "auto", threads: int = 0) -> None:
        self._graph, self._threads = graph, threads
        self._cpu: Runtime | None = None  # for batches that overflow on CUDA
        self.provider: Literal["cuda", "cpu"] = "cpu"
        if provider == "cuda" or (provider == "auto" and CUDA in ort.get_available_providers()):
            try:
                self._start_cuda()
            except Exception as error:  # ONNX Runtime's errors share no narrower base
                if provider == "cuda":
                    raise ConfigError(f"CUDA cannot be used: {_summarize_error(error)}") from error
                log.warning(
                    "using the CPU, because CUDA cannot be used: %s", _summarize_error(error)
                )
        if self.provider == "cpu":
            self._start_cpu()

    @property
    def metadata(self) -> dict[str, str]:
        return dict(self._session.get_modelmeta().custom_metadata_map)

    def run(self, inputs: dict[str, NDArray[Any]]) -> list[NDArray[np.float32]]:
        try:
            outputs = self._session.run(None, {**inputs, ROUTE_INPUT: self._route})
        except Exception as error:
            if self.provider == "cpu":
                raise
            # Streams keep their state outside the session, so nothing is lost.
            log.warning(
                "CUDA failed, so inference falls back to the CPU: %s", _summarize_error(error)
            )
            self._start_cpu()
            return self.run(inputs)
        if self.provider == "cuda" and not all(np.isfinite(output).all() for output in outputs):
            if self._cpu is None:
                log.warning("float16 overflowed on CUDA, so such batches are rerun on the CPU")
                self._cpu = Runtime(self._graph, "cpu", self._threads)
            return self._cpu.run(inputs)
        return list(outputs)

    def _start_cpu(self) -> None:
        def open_cpu_session(graph: Path | bytes, options: Any = None) -> ort.InferenceSession:
            return open_session(graph, CPU, INT8_ROUTE, self._threads, options)

        if isinstance(self._graph, Path):
            session = open_optimized_graph(self._graph, open_cpu_session)
        else:
            session = open_cpu_session(self._graph)
        if session.get_modelmeta().version != NON_SATURATING_VERSION:
            del session  # before its replacement is loaded
            options = ort.SessionOptions()
            options.add_session_config_entry("session.x64quantprecision", "1")  # uint8 weights
            session = open_cpu_session(self._graph, options)
        self._session, self._route = session, np.zeros(INT8_ROUTE, np.float32)
        self.provider = "cpu"

    def _start_cuda(self) -> None:
        if CUDA not in ort.get_available_providers():
            raise RuntimeError(
                "this ONNX Runtime is built for the CPU only. Run: pip uninstall -y onnxruntime "
                "onnxruntime-gpu && pip install 'onnxruntime-gpu[cuda,cudnn]'"
            )
        ort.set_default_logger_severity(4)
        with redirect_stdout(io.StringIO()):
            ort.preload_dlls()
        self._session = open_session(self._graph, CUDA, FLOAT16_ROUTE, self._threads)
        self._route = np.zeros(FLOAT16_ROUTE, np.float32)
        # Missing libraries give a CPU session and no error.
        if CUDA not in self._session.get_providers():
            raise RuntimeError(
                "its libraries did not load. It needs an NVIDIA driver, and "
                "'onnxruntime-gpu[cuda,cudnn]'"
            )
        self.provider = "cuda"


def count_usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _summarize_error(error: Exception) -> str:
    # Extract the CUDA error from a long message of C++ signatures.
    cause = re.search(r"CU\w+ failure \d+: [^;]*", str(error))
    return " ".join((cause[0] if cause else str(error)).split())
