"""The worker's entry point, run by path: the job's interpreter need not have gpuprobe.

Given a request file, it dry-runs a script. Otherwise it traces callables, as asked on standard input.
"""

import importlib.util
import os
import sys

if __name__ == "__main__":
    # Python put this folder first on the path, where its files would shadow the job's modules.
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != os.path.realpath(here)]
    spec = importlib.util.spec_from_file_location("_gpuprobe_worker", os.path.join(here, "__init__.py"))
    assert spec
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if len(sys.argv) > 1:
        importlib.import_module(f"{spec.name}.script.main").run(sys.argv[1])
    importlib.import_module(f"{spec.name}.service").serve()
