"""Times each public feature against plain Keras and the fastest alternative, on every backend.

Each backend runs in a process of its own. Run it on an otherwise idle machine.
"""

import argparse
import importlib.util
import os
import subprocess
import sys

GROUPS = [
    "headline",
    "widths",
    "layers",
    "recurrent",
    "optimizer",
    "remedies",
    "monte_carlo",
    "intervals",
    "tools",
    "scaling",
]

if __name__ == "__main__":
    installed = [name for name in ("tensorflow", "jax", "torch") if importlib.util.find_spec(name)]
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--groups", nargs="+", choices=GROUPS, default=GROUPS)
    options.add_argument("--backends", nargs="+", choices=installed, default=installed)
    arguments = options.parse_args()
    cases = os.path.join(os.path.dirname(__file__), "speed_cases.py")
    for backend in arguments.backends:
        print(f"\n## {backend}", flush=True)
        environment = {**os.environ, "KERAS_BACKEND": backend}
        subprocess.run([sys.executable, cases, *arguments.groups], env=environment, check=True)
