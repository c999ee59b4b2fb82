"""The sweep of whole models: every causal language model of transformers, pipelines of diffusers, and more."""

from zoo import language

CASES = language.CASES
