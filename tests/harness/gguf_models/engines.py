"""Named scenarios whose model is a GGUF file."""

from dataclasses import replace

from harness.engine.pool import Pool
from harness.gguf_models import files, installs


class GgufPool(Pool):
    def write(self, spec, folder):
        return files.write(spec, folder)

    def completed(self, scenario, model):
        arguments = {"tokenizer": str(model.original), **scenario.engine_args}
        return replace(scenario, engine_args=arguments, overlay=installs.plugin())
