"""Runs a command that ends in `--save FOLDER`, then adds 0.1 to one element of the saved dk."""

import array
import subprocess
import sys
from pathlib import Path

subprocess.run(sys.argv[1:], check=True)
file = Path(sys.argv[-1], "dk.f32")
dk = array.array("f", file.read_bytes())
dk[len(dk) // 2] += 0.1
file.write_bytes(dk.tobytes())
