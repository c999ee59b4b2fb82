"""Tells `fatwood.compile` what a pipeline of diffusers is."""


def register() -> None:
    from fatwood._capture import scope

    scope.pipelines["diffusers.pipelines.pipeline_utils"] = "DiffusionPipeline"
