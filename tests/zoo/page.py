"""Writes docs/models.md."""

import collections
import textwrap
from pathlib import Path

import diffusers
import torch
import transformers

from zoo import FAMILIES, trial

METHOD = Path(__file__).with_name("method.md").read_text()


def _share(count, total):
    return f"{count} ({count / total:.1%})"


def _summary(results):
    verdicts = [trial.SETTLED, trial.SLOW, trial.RECORDING, trial.PYTHON, trial.NOT_RUN, trial.WRONG]
    lines = [f"| Family | Models | {' | '.join(verdicts)} |", "|---" * 8 + "|"]
    for title, names in (FAMILIES | {"All": results}).items():
        counts = collections.Counter(results[name].verdict for name in names)
        cells = [_share(counts[trial.SETTLED], len(names)), *(counts[verdict] for verdict in verdicts[1:])]
        lines.append(f"| {title} | {len(names)} | {' | '.join(map(str, cells))} |")
    settled = [outcome for outcome in results.values() if outcome.verdict == trial.SETTLED]
    native = sum(not outcome.fallbacks for outcome in settled)
    remark = f"{_share(native, len(results))} settle and have no operator that falls back to ATen."
    return "\n".join([*lines, "", textwrap.fill(remark, 110), ""])


def _row(name, outcome):
    result = ": ".join(filter(None, [outcome.verdict, outcome.cause.replace("|", "/")]))
    operators = sorted({f"`{fallback.split('.')[1]}`" for fallback in outcome.fallbacks})
    return f"| `{name}` | {result} | {sum(outcome.recordings) or ''} | {', '.join(operators)} |"


def page(results):
    introduction = (
        "`make sweep-zoo` generates this page. It runs each class that `AutoModelForCausalLM` can give, "
        "pipelines of diffusers, and detection, speech and embedding models. These results are of torch "
        f"{torch.__version__.partition('+')[0]}, transformers {transformers.__version__} and diffusers "
        f"{diffusers.__version__}."
    )
    parts = ["# Models\n", textwrap.fill(introduction, 110) + "\n", _summary(results), METHOD]
    for title, names in FAMILIES.items():
        heading = [f"## {title}", "", "| Model | Result | Recordings | Falls back |", "|---|---|---|---|"]
        parts.append("\n".join([*heading, *(_row(name, results[name]) for name in names), ""]))
    return "\n".join(parts)
