"""The shape of the package, and how MXNet is imported."""

import ast
import graphlib
import importlib
import re
import subprocess
import sys
from pathlib import Path

import numpy
import pytest
from gluondist import cli
from gluondist.node import compat

from support.jobs import ROOT
from support.platforms import nvidia_smi

PACKAGE = ROOT / "src" / "gluondist"
MAY_IMPORT = {
    "cluster": set(),
    "launch": {"cluster", "node"},
    "node": set(),
    "data": {"bars", "environment"},
    "export": {"__version__", "data", "pretrained", "train", "vision"},
    "pretrained": {"environment", "train"},
    "testing": {"environment", "patches", "train"},
    "train": {"cluster", "data", "environment", "patches"},
    "vision": {"bars", "data", "plots", "pretrained", "train"},
}


def imports(path):
    """(is ours, top name) for each import, wherever it stands."""
    depth = len(path.relative_to(PACKAGE).parts)  # as many dots lead to the package itself
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from ((False, alias.name.split(".")[0]) for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level in (0, depth):
            yield node.level == depth, (node.module or node.names[0].name).split(".")[0]


@pytest.mark.parametrize("part", MAY_IMPORT)
def test_imports_run_one_way(part):
    files = (PACKAGE / part).rglob("*.py")
    found = {entry for path in files for entry in imports(path)}
    assert {name for is_ours, name in found if is_ours} <= MAY_IMPORT[part]
    outside = {name for is_ours, name in found if not is_ours} - sys.stdlib_module_names
    assert "gluondist" not in outside
    if part in ("cluster", "launch"):
        assert not outside
    if part == "data":
        assert "mxnet" not in outside


def modules_imported_by(path):
    """The package's own files, also those imported in a function or for type checking."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            for alias in node.names:
                choices = [base / f"{alias.name}.py", base / alias.name / "__init__.py"]
                choices += [base / "__init__.py", base.with_suffix(".py")]
                yield next(choice for choice in choices if choice.exists())


def test_no_file_is_in_an_import_cycle():
    graph = {path: set(modules_imported_by(path)) for path in PACKAGE.rglob("*.py")}
    assert PACKAGE / "train/job.py" in graph[PACKAGE / "train/trainer.py"]
    graphlib.TopologicalSorter(graph).prepare()  # its error lists the cycle


def test_examples_and_lessons_import_from_top_level_packages_only():
    files = [*(ROOT / "examples").rglob("*.py"), *(ROOT / "docs/tutorials").glob("*.md")]
    deep = re.compile(r"(?:from|import) gluondist\.\w+\.[\w.]+")
    assert [(file.name, line) for file in files for line in deep.findall(file.read_text())] == []


RELEASED = {
    "": "Checkpoints Job Precision Pretrained ResNet ShardSampler SparseEmbedding SyncBatchNorm "
    "Trainer TrainingError ValidationSampler freeze join",
    ".cluster.platforms": "detect",
    ".data": "DataError Dataset Pictures cache_folder fetch_cifar10 load read_picture",
    ".data.augment": "Augmenter Scaling prefetch",
    ".data.hashed": "Examples load_hashed scores",
    ".horovod": "init DistributedTrainer DistributedOptimizer",
    ".launch.main": "launch doctor",
    ".notebook": "run cannot_run practice_cluster close_cluster",
    ".plots": "compare_runs read_history",
    ".testing": "LaunchedJob Verdict assert_same_as_one_worker run verify wait_until",
    ".testing.fixtures": "launch",
    ".train.checkpoints": "Checkpoints",
    ".train.embedding": "SparseEmbedding",
    ".train.job": "FIRST_KEY KVSTORES Job current_job join",
    ".train.models": "BIAS_LR_MULT Residual SmoothedCrossEntropy accuratenet build_model quicknet",
    ".train.mpi": "MPIStore",
    ".train.muon": "NEWTON_SCHULZ Muon orthogonalize",
    ".train.precision": "PRECISIONS Precision",
    ".train.recipes": "RECIPES Recipe Schedule choose_recipe",
    ".train.replicas": "weights_sha256",
    ".train.report": "Report seconds_since_process_start",
    ".train.trainer": "COMPRESSIONS Trainer",
    ".vision.feeding": "batches check_the_split sample_of validate",
    ".vision.models": "SmoothedCrossEntropy build_model",
    ".vision.recipes": "RECIPES Recipe choose_recipe",
    ".vision.report": "Report",
    ".vision.starting": "Start",
}


@pytest.mark.parametrize("path", RELEASED)
def test_a_released_import_path_works(path):
    module = importlib.import_module(f"gluondist{path}")
    assert [name for name in RELEASED[path].split() if not hasattr(module, name)] == []


def test_the_version_is_the_projects():
    assert f'version = "{cli.__version__}"' in (ROOT / "pyproject.toml").read_text()


def run_python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=60)


def test_the_launcher_loads_neither_mxnet_nor_numpy():
    code = "import sys, gluondist.launch.main; print({'mxnet', 'numpy'} & set(sys.modules))"
    assert run_python("-c", code).stdout == "set()\n"


def test_mxnet_imports():
    first = "import gluondist; " * (sys.version_info >= (3, 12))
    assert run_python("-c", first + "import mxnet; print(mxnet.__version__)").stdout == "1.9.1\n"


@pytest.mark.skipif("avx2" not in compat.CPU_INFO.read_text(), reason="needs AVX2")
@pytest.mark.parametrize(
    ("package", "folder", "suffix", "kernels"),
    [
        ("mxnet", "", "", "Haswell"),
        (
            "numpy",
            ".libs",
            "64_",
            "SkylakeX" if "avx512vl" in compat.CPU_INFO.read_text() else "Haswell",
        ),
    ],
)
def test_blas_uses_fast_kernels_and_the_variable_is_gone_again(package, folder, suffix, kernels):
    code = (
        "import os; os.environ.pop('OPENBLAS_CORETYPE', None); "
        f"import ctypes, glob, gluondist, {package}; "
        f"blas = ctypes.CDLL(*glob.glob({package}.__path__[0] + '{folder}/libopenblas*')); "
        f"name = blas.openblas_get_corename{suffix}; name.restype = ctypes.c_char_p; "
        "print(name().decode(), 'OPENBLAS_CORETYPE' in os.environ)"
    )
    assert run_python("-c", code).stdout == f"{kernels} False\n"


def test_large_extras_load_only_when_mxnet_uses_them():
    code = (
        "import sys, gluondist, mxnet; mxnet.nd.array([1]); "
        "large = {'sklearn', 'scipy.stats', 'scipy.sparse', 'requests', 'mxnet.onnx'}; "
        "print(large & set(sys.modules)); "
        "assert mxnet.onnx.export_model and mxnet.contrib.onnx.import_model; "
        "import sklearn.base; print(mxnet.test_utils.ss.norm.cdf(0)); "
        "sparse = mxnet.nd.ones((1, 2)).tostype('csr').asscipy(); "
        "print(mxnet.nd.array(sparse).stype, mxnet.gluon.utils.requests.codes.ok)"
    )
    assert run_python("-c", code).stdout == "set()\n0.5\ncsr 200\n"


def test_a_missing_mxnet_says_what_to_install():
    code = (
        f"import sys; sys.path.insert(0, {str(ROOT / 'src')!r}); import gluondist, importlib.util; "
        "print(importlib.util.find_spec('mxnet')); import mxnet"
    )
    run = run_python("-S", "-c", code)
    assert run.stdout == "None\n" and "make setup" in run.stderr.splitlines()[-1]


@pytest.mark.parametrize("modules", ["gluondist, mxnet", "mxnet, gluondist"])
def test_a_distributed_store_outside_a_job_says_how_to_launch(modules):
    if sys.version_info >= (3, 12) and modules.startswith("mxnet"):
        pytest.skip("here MXNet cannot be imported first")
    code = f"import {modules}; print(mxnet.kv.create('local').type); mxnet.kv.create('dist_sync')"
    run = run_python("-c", code)
    assert (run.returncode, run.stdout) == (1, "local\n")
    assert "gluondist launch -n 2 train.py" in run.stderr.splitlines()[-1]


@pytest.mark.parametrize(("capability", "fusion"), [("8.6", "None"), ("8.9", "0")])
def test_a_gpu_build_fuses_only_where_it_can_with_no_launcher_too(tmp_path, capability, fusion):
    path = nvidia_smi(tmp_path, card=capability)["PATH"]
    code = (
        f"import os, gluondist; os.environ['PATH'] = {path!r}; "
        "gluondist.node.compat._is_gpu_build = lambda: True; "
        "import mxnet; print(os.environ.get('MXNET_USE_FUSION'))"
    )
    assert run_python("-c", code).stdout == f"{fusion}\n"


def test_a_missing_system_library_says_what_to_install(tmp_path):
    # A real library, edited to need one that no system has.
    package = tmp_path / "mxnet"
    package.mkdir()
    library = Path(numpy.random.mtrand.__file__).read_bytes()
    (package / "libmxnet.so").write_bytes(library.replace(b"libc.so.6\0", b"libq.so.6\0"))
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ImportError) as error:
        patch.setitem(compat.SYSTEM_PACKAGES, "libq.so.6", "libq6")
        compat.load_engine(package)
    assert "apt-get install libgomp1 libquadmath0" in str(error.value)


def test_an_unsupported_platform_is_named(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    assert "only for Linux on x86-64, and this is darwin" in compat.why_missing()


def test_examples_are_written_and_edits_are_kept(tmp_path, capsys):
    assert cli.main(["examples", str(tmp_path)]) == 0
    (tmp_path / "cifar10_dist.py").write_text("mine")
    assert cli.main(["examples", str(tmp_path)]) == 1
    assert "would replace" in capsys.readouterr().err
    assert (tmp_path / "cifar10_dist.py").read_text() == "mine"
    assert (tmp_path / "linear_regression.py").exists()
