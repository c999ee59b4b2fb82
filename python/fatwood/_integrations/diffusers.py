"""Tells `fatwood.compile` what a pipeline of diffusers is, how it is offloaded, and what it memoizes."""


def register() -> None:
    from fatwood._capture import scope
    from fatwood._integrations import hooks, memoized

    hooks.register()
    scope.helpers["diffusers"] = memoized.stand_ins
    scope.pipelines["diffusers.pipelines.pipeline_utils"] = "DiffusionPipeline"
