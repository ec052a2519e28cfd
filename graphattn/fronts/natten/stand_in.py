"""Standing in for the package `natten`."""

import sys
import warnings
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType

from graphattn.errors import InputError
from graphattn.fronts.natten import dinat
from graphattn.fronts.natten.versions import VERSIONS, Names

_ORIGIN = "graphattn"


def install(version: str = "0.17.5") -> None:
    """Make `import natten` give that version's names, arguments and defaults, in this process.

    Call it before importing the code that needs NATTEN; transformers may be imported already. It
    warns if another NATTEN has been imported, since names taken from that one stay as they are.

    Args:
        version: The one that the code was written for: 0.14.6, 0.15.1, any 0.17, or 0.21.7.
            `"0.14"` stands for the last of its series.
    """
    known = [each for each in VERSIONS if version in (each, each.rpartition(".")[0])]
    if not known:
        raise InputError(f"the version must be one of {', '.join(VERSIONS)}, got {version!r}")
    version = known[-1]
    if (other := sys.modules.get("natten")) is not None:
        its_version = getattr(other, "__version__", "(of no known version)")
        if its_version == version and other.__spec__ and other.__spec__.origin == _ORIGIN:
            return
        warnings.warn(
            f"NATTEN {its_version} is already imported. Later imports get graphattn's {version}, "
            "but code that has imported the other keeps it; call install() earlier, and once",
            stacklevel=2,
        )
    for name in [name for name in sys.modules if name.startswith("natten.")]:
        del sys.modules[name]
    contents = VERSIONS[version]()
    top = contents.pop("")
    submodules = {name: _imported(f"natten.{name}", names) for name, names in contents.items()}
    _imported("natten", submodules | top | {"__version__": version})
    dinat.adopt()


def _imported(name: str, names: Names) -> ModuleType:
    module = module_from_spec(ModuleSpec(name, None, origin=_ORIGIN, is_package=name == "natten"))
    vars(module).update(names)
    sys.modules[name] = module
    return module
