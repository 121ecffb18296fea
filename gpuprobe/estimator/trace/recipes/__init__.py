"""Dry runs of TRL, axolotl and LLaMA-Factory: of their commands, and of configs that the fast path cannot size."""

from gpuprobe.job.spec import Tool

# The programs and modules that start a launcher by themselves.
PROGRAMS: dict[str, Tool] = {
    **dict.fromkeys(("trl", "trl.cli"), "trl"),
    **dict.fromkeys(("axolotl", "axolotl.cli.main"), "axolotl"),
    **dict.fromkeys(("llamafactory-cli", "lmf", "llamafactory.cli"), "llama-factory"),
}
