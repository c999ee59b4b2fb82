"""Tells `fatwood.compile` what a pipeline of diffusers is, and how it is offloaded."""


def register() -> None:
    from fatwood._capture import scope
    from fatwood._integrations import hooks

    hooks.register()
    scope.pipelines["diffusers.pipelines.pipeline_utils"] = "DiffusionPipeline"
