"""Print pip constraints that pin each dependency to the lowest version that pyproject.toml allows.

Arguments such as `torch==2.4.0` replace a pin, and a bare name lifts it.
"""

import re
import sys
import tomllib
from pathlib import Path

EXTRAS = ("timm", "onnx", "tensorboard")


def main() -> None:
    text = (Path(__file__).parent.parent / "pyproject.toml").read_text(encoding="utf-8")
    project = tomllib.loads(text)["project"]
    extras = [line for extra in EXTRAS for line in project["optional-dependencies"][extra]]
    replaced = {pin.partition("==")[0] for pin in sys.argv[1:]}
    for line in (*project["dependencies"], *extras):
        bound = re.fullmatch(r"([\w-]+)>=([\d.]+)[^;]*(;.*)?", line)
        if bound and bound[1] not in replaced:
            print(f"{bound[1]}=={bound[2]}{bound[3] or ''}")
    print(*sys.argv[1:], sep="\n")


if __name__ == "__main__":
    main()
