import shlex

import gpuprobe


def command(line):
    return {"command": shlex.split(line)}


def preflight(job, gpu="RTX 4090", **options):
    return gpuprobe.preflight(command(job) if isinstance(job, str) else job, gpu=gpu, **options)


def serving(job, **options):
    return preflight(job, **options).estimate.serving


def notes(verdict):
    return "\n".join(verdict.estimate.assumptions)
