"""Tells `fatwood.compile` what a pipeline of diffusers is, and how its models are entered and offloaded."""


def register() -> None:
    from fatwood._capture import scope
    from fatwood._integrations import entries, hooks, memoized

    hooks.register()
    scope.entries["diffusers"] = entries.cells
    scope.helpers["diffusers"] = memoized.stand_ins
    scope.pipelines["diffusers.pipelines.pipeline_utils"] = "DiffusionPipeline"
