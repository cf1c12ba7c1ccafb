"""`python -m collector.integrations.stable_worldmodel SCRIPT ...` runs it with our format known."""

import os
import runpy
import sys

if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit("usage: python -m collector.integrations.stable_worldmodel SCRIPT [ARGUMENT ...]")
    del sys.argv[0]
    sys.path[0] = os.path.dirname(os.path.abspath(sys.argv[0]))
    runpy.run_path(sys.argv[0], run_name="__main__")
