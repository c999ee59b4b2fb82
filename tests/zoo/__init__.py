"""The sweep of whole models: each causal language model of transformers, diffusers' pipelines, and more."""

from zoo import language, perception, pipelines

FAMILIES = {
    "Causal language models": language.CASES,
    "Pipelines of diffusers": pipelines.CASES,
    "Detection, speech and embedding": perception.CASES,
}
CASES = {name: case for family in FAMILIES.values() for name, case in family.items()}
