"""GraphSAGE's step time and working memory on the CPU, as the count of edges grows tenfold."""

import statistics
import subprocess
import sys
import time

import torch

import race
import workloads

NODES = 8000


def measure(engine: str, degree: int) -> None:
    """Working memory is the peak of a warmed-up step, less what the process held before its first."""
    model = workloads.import_geometric().nn.GraphSAGE(100, 256, num_layers=3, out_channels=47)
    tiny = torch.randn(4, 100), torch.randint(0, 4, (2, 9))
    for _ in range(3):  # Imports and threads are no working memory.
        race.engine(engine)(lambda: model(*tiny))().sum().backward()
    inputs = torch.randn(NODES, 100), torch.randint(0, NODES, (2, NODES * degree))
    run = race.engine(engine)(model)
    race.take_peak_mb("cpu")
    before, times = race.take_peak_mb("cpu"), []
    for step in range(8):
        if step == 3:
            race.take_peak_mb("cpu")
        start = time.perf_counter()
        run(*inputs).square().mean().backward()
        times.append(time.perf_counter() - start)
    working = race.take_peak_mb("cpu") - before
    milliseconds = statistics.median(times[3:]) * 1e3
    print(f"{engine:16} {NODES * degree:8} edges {milliseconds:6.0f} ms {working:6.0f} MiB")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        measure(sys.argv[1], int(sys.argv[2]))
    else:
        for name in ("eager", "fatwood", "fatwood.compile"):
            for count in ("10", "100"):
                subprocess.run([sys.executable, __file__, name, count], check=True)
