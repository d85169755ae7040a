"""`python -m spatial_vap` is the `spatial-vap` program, so torchrun can start it."""

import sys

from spatial_vap.cli import program

if __name__ == "__main__":
    sys.exit(program())
