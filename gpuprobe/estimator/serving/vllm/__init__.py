"""vLLM: a share of the card, less what a profiling run measures, becomes the cache."""

from gpuprobe.estimator.serving.server.engine import Server
from gpuprobe.estimator.serving.vllm.dialect import Vllm

ENGINE = Server(Vllm())
