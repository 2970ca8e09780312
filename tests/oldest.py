"""Prints the oldest release of each dependency that pyproject.toml allows, for pip to install.

torch is left out, as its build depends on the machine. The Triton that it would bring is in.
"""

import tomllib
from pathlib import Path

if __name__ == "__main__":
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    triton = [each for each in project["optional-dependencies"]["dev"] if each.startswith("triton")]
    for requirement in project["dependencies"] + triton:
        if not requirement.startswith("torch"):
            print(requirement.replace(">=", "=="))
