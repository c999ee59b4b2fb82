"""Exported models on the CPU, against `fatwood.compile`, ONNX Runtime and OpenVINO, in turns."""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy
import onnxruntime
import openvino
import torch

import fatwood
import workloads

ROUNDS, STEPS = 8, 4
EXAMPLES = {
    "bert": lambda: torch.randint(0, 30000, (1, 128)),
    "resnet50": lambda: torch.randn(1, 3, 224, 224),
}


def seconds(step: Callable[[], Any]) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def race(name: str, folder: Path) -> None:
    model, x = workloads.WORKLOADS[name]("cpu").model, EXAMPLES[name]()
    model.config.use_cache = False
    fatwood.export(model, (x,), folder / "model.fw")
    torch.onnx.export(model, (x,), folder / "model.onnx", input_names=["x"], verbose=False)
    numpy.save(folder / "x.npy", x.numpy())
    command = ["fatwood-run", folder / "model.fw", "--input", folder / "x.npy", "--output", folder / "y.npy"]
    first = statistics.median(seconds(lambda: subprocess.run(command, check=True)) for _ in range(5))

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(folder / "model.onnx", options)
    # Where the processor has bfloat16, OpenVINO would round to it unasked.
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    network = openvino.Core().compile_model(folder / "model.onnx", "CPU", settings)
    loaded, compiled = fatwood.load(folder / "model.fw"), fatwood.compile(model)
    steps: dict[str, Callable[[], Any]] = {
        "onnxruntime": lambda: session.run(None, {"x": x.numpy()}),
        "openvino": lambda: network(x.numpy()),
        "fatwood.compile": lambda: compiled(x),
        "fatwood.load": lambda: loaded(x),
    }
    expected, times = model(x)[0].numpy(), {engine: [] for engine in steps}
    for _ in range(ROUNDS):
        for engine, step in steps.items():
            time.sleep(0.3)  # Until the last engine's threads have stopped spinning.
            assert numpy.linalg.norm(numpy.asarray(step()[0]) - expected) < 1e-4 * numpy.linalg.norm(expected)
            times[engine] += [seconds(step) for _ in range(STEPS)]
    cells = (f"{engine} {statistics.median(taken) * 1e3:.1f} ms" for engine, taken in times.items())
    print(f"{name}: {', '.join(cells)}; fatwood-run's whole process {first:.2f} s")


if __name__ == "__main__":
    with torch.no_grad(), tempfile.TemporaryDirectory() as scratch:
        for workload in sys.argv[1:] or EXAMPLES:
            race(workload, Path(scratch))
