"""Runs scripts, dry or for real, each in a fork of one process, so that torch is imported once.

Each line of standard input names a request file and says how to run it. A line is written when that has ended.
"""

import json
import os
import runpy
import sys

import torch
import torch._dynamo

from benchmarks.cpu_memory import tensor_peak
from gpuprobe.estimator.trace.worker.script import main


def run_for_real(request_file):
    """Replies with the most bytes that tensors held at once, from torch's profiler."""
    with open(request_file) as file:
        request = json.load(file)
    sys.argv[:] = [request["target"], *request["arguments"]]
    sys.path.insert(0, os.path.dirname(request["target"]))
    peak = tensor_peak(lambda: runpy.run_path(request["target"], run_name="__main__"))
    os.write(request["reply_fd"], b"%d\n" % peak)
    os._exit(0)


if __name__ == "__main__":
    # A pool of threads would not survive a fork.
    torch.set_num_threads(1)
    for line in sys.stdin:
        how, folder = json.loads(line)
        if not (child := os.fork()):
            os.chdir(folder)
            for descriptor, name in ((1, "output"), (2, "errors"), (100, "replies")):
                os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), descriptor)
            (run_for_real if how == "real" else main.run)("request.json")
        os.waitpid(child, 0)
        print(flush=True)
