import os
import subprocess

from tests.support import ROOT


def test_the_slurm_example_sizes_the_job_for_all_of_its_nodes(tmp_path):
    programs = {"srun": 'while [ "${1#--}" != "$1" ]; do shift; done; exec "$@"', "gpuprobe": 'echo "$@"'}
    for name, script in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    slurm = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_NUM_NODES": "4", "SLURM_GPUS_ON_NODE": "8"}
    script = [ROOT / "deploy/slurm/train.sbatch", "job.yaml", "true"]
    done = subprocess.run(script, env=os.environ | slurm, capture_output=True, text=True)
    assert done.stdout == "preflight job.yaml --set nodes=4 --set gpus=8\n"
