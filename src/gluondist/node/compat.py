"""Makes `import mxnet` work on today's Python, or fail with one message that says what to do."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any, Callable, Iterator

from . import extras, outside

SYSTEM_PACKAGES = {"libgomp.so.1": "libgomp1", "libquadmath.so.0": "libquadmath0"}
CPU_INFO = Path("/proc/cpuinfo")
KERNELS_NEED = {
    "Haswell": {"avx2", "fma"},
    "SkylakeX": {"avx512f", "avx512cd", "avx512bw", "avx512dq", "avx512vl"},
}


def why_missing(python: str = sys.executable) -> str:
    """What to tell someone whose interpreter has no MXNet."""
    system = f"{sys.platform} {os.uname().machine}" if hasattr(os, "uname") else sys.platform
    if system != "linux x86_64":
        return (
            f"MXNet's distributed kvstore exists only for Linux on x86-64, and this is {system}. "
            "Use such a machine, container or virtual machine (on Windows, WSL 2)."
        )
    if python == sys.executable and sys.version_info >= (3, 13):
        return "MXNet needs NumPy 1.x, which ends at Python 3.12. Install Python 3.10 to 3.12."
    return (
        f"MXNet is not installed for {python}. In the gluondist folder run `make setup`, "
        'or `pip install ".[cpu]"` (for a GPU, ".[cu117]").'
    )


def load_engine(package: Path) -> ctypes.CDLL:
    """Load MXNet's shared library, taking what it links from NVIDIA's wheels where installed."""
    with _blas_kernels(package, "Haswell"):  # its OpenBLAS is too old to trust with AVX-512
        return _load(package / "libmxnet.so", wheels=package.parent / "nvidia")


def _numpy_with_fast_blas() -> ModuleSpec | None:
    spec = PathFinder.find_spec("numpy")
    if spec and spec.origin:
        loader: Any = spec.loader
        libraries = Path(spec.origin).parent.with_name("numpy.libs")
        loader.exec_module = _blas_kernels(libraries, "SkylakeX", "Haswell")(loader.exec_module)
    return spec


@contextlib.contextmanager
def _blas_kernels(folder: Path, *names: str) -> Iterator[None]:
    """OpenBLAS takes a CPU that is newer than itself for one without AVX, and is five times slower.

    So name the first of these kernels that the CPU can run. The variable is read as the library is
    loaded. It must not stay, since a job may pass it on to a host with another CPU.
    """
    is_ours_to_choose = "OPENBLAS_CORETYPE" not in os.environ and any(folder.glob("libopenblas*"))
    flags = set(CPU_INFO.read_text().split()) if is_ours_to_choose else set()
    usable = [name for name in names if KERNELS_NEED[name] <= flags]
    if usable:
        os.environ["OPENBLAS_CORETYPE"] = usable[0]
    try:
        yield
    finally:
        if usable:
            del os.environ["OPENBLAS_CORETYPE"]


def _load(library: Path, wheels: Path) -> ctypes.CDLL:
    tried = set()
    while True:
        try:
            return ctypes.CDLL(str(library))
        except OSError as error:
            # The loader names one missing library at a time, and reuses what is already loaded.
            missing = str(error).split(":")[0]
            shipped = next(wheels.glob(f"*/lib/{Path(missing).name}"), None)
            if shipped is None or missing in tried:
                raise ImportError(_why_unloadable(missing, error)) from None
            tried.add(missing)
            _load(shipped, wheels)


def _is_gpu_build() -> bool:
    """Whether loading libmxnet has loaded NVIDIA's driver."""
    try:
        return bool(ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD))
    except OSError:
        return False


def _disable_fusion_on_new_gpus() -> None:
    if "GLUONDIST_PROCESS" in os.environ:
        return  # the launcher has already decided
    from .gpus import visible_cards

    if not all(card.can_fuse for card in visible_cards(os.environ)):
        os.environ.setdefault("MXNET_USE_FUSION", "0")


def _check_driver_link() -> None:
    """At the first convolution cuDNN wants the driver as libcuda.so, and aborts without it."""
    try:
        ctypes.CDLL("libcuda.so")
    except OSError:
        print(
            "gluondist: warning: cuDNN needs the driver under the name libcuda.so. Make a link of "
            "that name to libcuda.so.1, in a folder on LD_LIBRARY_PATH (on WSL, add "
            "/usr/lib/wsl/lib).",
            file=sys.stderr,
        )


def _why_unloadable(library: str, error: OSError) -> str:
    if library in SYSTEM_PACKAGES:
        return (
            f"MXNet needs the system library {library}. Install it with `sudo apt-get install "
            f"{' '.join(SYSTEM_PACKAGES.values())}` (on Fedora: libgomp and libquadmath)."
        )
    if library == "libcuda.so.1":
        return (
            "This is a GPU build of MXNet, and the host has no NVIDIA driver (libcuda.so.1). "
            "Install the driver, or the CPU build with `make setup MXNET=cpu`."
        )
    if library.startswith(("libcu", "libnv", "libnccl")):
        return (
            f"This GPU build of MXNet needs CUDA 11's {library}. Install CUDA 11, cuDNN 8 and "
            "NCCL 2, or run `make setup MXNET=cu117`, which brings them along."
        )
    return f"MXNet's library cannot be loaded: {error}"


def prepare_numpy() -> None:
    """Restore aliases such as `numpy.bool`, which NumPy removed and MXNet uses."""
    try:
        import numpy
    except Exception as error:
        # NumPy's own message runs to a page, and ends with the cause.
        cause = str(error).strip().rpartition("\n")[2]
        raise ImportError(
            f"{sys.executable} cannot import NumPy ({type(error).__name__}: {cause}). "
            'Try pip install --force-reinstall "numpy<2".'
        ) from error
    if int(numpy.__version__.split(".")[0]) >= 2:
        raise ImportError(f'MXNet cannot use NumPy {numpy.__version__}: pip install "numpy<2".')
    for builtin in (bool, int, float, object):
        vars(numpy).setdefault(builtin.__name__, builtin)


class MXNetFinder:
    """An import hook that runs callbacks around `import mxnet`. `hook.py` adds to the lists.

    It also chooses the BLAS kernels of NumPy, on which MXNet depends.
    """

    def __init__(self) -> None:
        self.before: list[Callable[[Path], None]] = []  # each gets the package's folder
        self.once_loadable: list[Callable[[], None]] = []
        self.after: list[Callable[[ModuleType], None]] = []

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name == "numpy":
            return _numpy_with_fast_blas()
        if name != "mxnet":
            return None
        spec = PathFinder.find_spec(name)
        if spec is None or spec.origin is None:
            # importlib.util.find_spec only asks, and expects None for an answer.
            if sys._getframe(2).f_code.co_name != "find_spec":
                raise ModuleNotFoundError(why_missing(), name=name)
            return None
        loader: Any = spec.loader
        package, run_package = Path(spec.origin).parent, loader.exec_module

        def exec_module(module: ModuleType) -> None:
            for early_step in self.before:
                early_step(package)
            if (package / "libmxnet.so").exists():  # a source build keeps it elsewhere
                load_engine(package)
                if _is_gpu_build():
                    _check_driver_link()
                    _disable_fusion_on_new_gpus()
            prepare_numpy()
            with extras.deferred():
                for step in self.once_loadable:
                    step()
                run_package(module)
            for late_step in self.after:
                late_step(module)

        loader.exec_module = exec_module
        return spec


def install() -> MXNetFinder:
    """Watch for `import mxnet` from now on. Imports nothing itself."""
    # Compare names: the start-up hook loads a second copy of this module, as gluondist_node.
    for finder in sys.meta_path:
        if type(finder).__name__ == MXNetFinder.__name__:
            return finder  # type: ignore[return-value]
    ours = MXNetFinder()
    ours.after.append(outside.explain_missing_job)
    if hasattr(sys.modules.get("mxnet"), "base"):  # it was imported before us
        outside.explain_missing_job(sys.modules["mxnet"])
    sys.meta_path.insert(0, ours)
    return ours
