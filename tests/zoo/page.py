"""Writes docs/models.md."""

import collections
import textwrap

import diffusers
import torch
import transformers

from zoo import FAMILIES, trial

METHOD = """\
## What is counted

Each model has a small configuration, with about two layers and random weights. `fatwood.compile` is given the
whole of it, and it answers six requests, on the CPU in float32.

| Family | A request | Compared with eager's |
|---|---|---|
| language | greedy `generate` of five tokens, from a prompt of a new length | the tokens, and each step's logits |
| pipelines | three steps, from an embedded prompt of a new length, at a new size | the picture or video |
| others | an input of a new size, or a padded batch of a new shape | the outputs |

| Result | Meaning |
|---|---|
| settles | `stats().recordings` ends at four or less. The last request records nothing and runs a plan. After the first request, `stats().uncompiled` counts no call. |
| settles late | The same, but with more recordings. |
| keeps recording | The last request is recorded too. After 16 recordings the call [runs as Python](capture.md#what-runs-as-python). |
| leaves calls to Python | `stats().uncompiled` counts a call after the first request. The table has its reason. |
| does not run in eager | The sweep cannot build it, or cannot run it without Fatwood. It counts as not settled. |
| wrong | It raises, or a result differs by more than 2e-4 of its own size plus 2e-4 of the greatest in its tensor. |

The recordings are those of all of a model's functions together, such as the prompt and the decoding step. A
pipeline may have four for each model that it holds, such as a denoiser and a VAE. An operator in the last
column is a step of a plan that [calls ATen](operators.md#atens), through Python, and is not counted as a call
left to Python.

The texts have at most 17 tokens. A longer one may cost [further recordings](generation.md#when-it-records-again),
as when a window starts to slide. A chunked recurrence that loops over its chunks in Python, as Qwen3-Next's
does, has one for each count of chunks.
"""


def _share(count, total):
    return f"{count} ({count / total:.1%})"


def _summary(results):
    verdicts = [trial.SETTLED, trial.SLOW, trial.RECORDING, trial.PYTHON, trial.NOT_RUN, trial.WRONG]
    lines = [f"| Family | Models | {' | '.join(map(str.capitalize, verdicts))} |", "|---" * 8 + "|"]
    for title, names in (FAMILIES | {"All": results}).items():
        counts = collections.Counter(results[name].verdict for name in names)
        cells = [_share(counts[trial.SETTLED], len(names)), *(counts[verdict] for verdict in verdicts[1:])]
        lines.append(f"| {title} | {len(names)} | {' | '.join(map(str, cells))} |")
    settled = [outcome for outcome in results.values() if outcome.verdict == trial.SETTLED]
    in_four = sum(sum(outcome.recordings) <= trial.MOST_RECORDINGS for outcome in settled)
    native = sum(not outcome.fallbacks for outcome in settled)
    remark = (
        f"With four recordings for a whole pipeline too, {_share(in_four, len(results))} settle. "
        f"{_share(native, len(results))} settle and have no operator that falls back to ATen."
    )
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
