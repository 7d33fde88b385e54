"""Builds csrc/ once per instruction set; fastcl.ops.backend picks one at run time.

Separate modules, unlike one with several targets, cannot leak an AVX-512 copy of an inline
function into the code that older processors run.
"""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import ninja
import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

COMPILER = shlex.split(os.environ.get("CXX", "c++"))
SOURCES = sorted(map(str, Path("csrc").glob("*.cpp")))
FLAGS = ["-std=c++17", "-O3", "-fno-math-errno", "-fno-trapping-math", "-ffp-contract=fast"]
FLAGS += ["-fPIC", "-fvisibility=hidden", "-Wall", "-Wno-psabi"]
MODULES: dict[str, list[str]] = {"_C": []}
if platform.machine() == "x86_64":
    MODULES["_C_avx2"] = ["-mavx2", "-mfma", "-mf16c"]
    MODULES["_C_avx512"] = MODULES["_C_avx2"] + [f"-mavx512{x}" for x in ("f", "bw", "dq", "vl")]


def openmp_flags() -> list[str]:
    """Apple's compiler, and Clang without libomp, get single-threaded kernels."""
    probe = subprocess.run(
        [*COMPILER, "-fopenmp", "-xc++", "-", "-o", os.devnull],
        input=b"#include <omp.h>\nint main() { return omp_get_max_threads(); }",
        capture_output=True,
    )
    return ["-fopenmp"] if probe.returncode == 0 else []


class NinjaBuild(build_ext):
    def build_extensions(self) -> None:
        folder = Path(self.build_temp).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        compiler = [*COMPILER, *FLAGS, *openmp_flags(), *shlex.split(os.getenv("CXXFLAGS", ""))]
        headers = ["-isystem", pybind11.get_include(), "-isystem", sysconfig.get_path("include")]
        linking = ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else []
        with open(folder / "build.ninja", "w") as file:
            plan = ninja.Writer(file)
            compile_command = f"{shlex.join(compiler + headers)} $flags -MMD -MF $out.d -c $in"
            plan.rule("compile", f"{compile_command} -o $out", depfile="$out.d", deps="gcc")
            plan.rule("link", f"{shlex.join(compiler + linking)} -shared $in -o $out")
            for name, flags in MODULES.items():
                objects = [f"{name}/{Path(source).stem}.o" for source in SOURCES]
                variables = {"flags": shlex.join([*flags, f"-DFASTCL_MODULE={name}"])}
                for source, target in zip(SOURCES, objects, strict=True):
                    plan.build(target, "compile", os.path.abspath(source), variables=variables)
                library = os.path.abspath(self.get_ext_fullpath(f"fastcl.{name}"))
                plan.build(library, "link", objects)
        subprocess.run(
            [shutil.which("ninja") or Path(ninja.BIN_DIR, "ninja"), "-C", folder], check=True
        )


# With no compiler the package still installs, and warns at first use that it runs on plain torch.
extensions = [Extension(f"fastcl.{name}", SOURCES) for name in MODULES]
setup(
    ext_modules=extensions if shutil.which(COMPILER[0]) else [], cmdclass={"build_ext": NinjaBuild}
)
