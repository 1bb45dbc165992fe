"""The launcher puts this folder on PYTHONPATH, so Python runs this file before the script."""

import importlib.util
import sys
from pathlib import Path


def _install_hook(package: Path) -> None:
    # Under a name of its own, so that it never shadows an installed gluondist.
    spec = importlib.util.spec_from_file_location("gluondist_node", package / "__init__.py")
    assert spec and spec.loader
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    importlib.import_module("gluondist_node.hook").install()


def _run_the_sitecustomize_that_we_hide(folder: Path) -> None:
    sys.path[:] = [entry for entry in sys.path if Path(entry) != folder]
    ourselves = sys.modules.pop("sitecustomize")
    if importlib.util.find_spec("sitecustomize"):
        importlib.import_module("sitecustomize")
    else:
        sys.modules["sitecustomize"] = ourselves


if "gluondist_node" not in sys.modules:
    _install_hook(Path(__file__).parents[1])
_run_the_sitecustomize_that_we_hide(Path(__file__).parent)
