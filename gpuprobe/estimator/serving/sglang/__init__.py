"""SGLang: weights and cache together take a share of what is free, and everything else must fit in the rest."""

from gpuprobe.estimator.serving.server.engine import Server
from gpuprobe.estimator.serving.sglang.dialect import Sglang

ENGINE = Server(Sglang())
