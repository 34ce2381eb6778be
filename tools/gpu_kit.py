#!/usr/bin/env python3
"""Packs what gpu.py needs beside this checkout and Python, for a machine that has a GPU and no network.

That machine must have this one's processor type, and a glibc that is no older.
WEIR_LIB_DIR names a folder with libweir.so, and WEIR_WHEEL a wheel; without them, both are built.
"""

import argparse
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

sys.dont_write_bytecode = True
from compare_peers import CACHE, MOONCAKE_RELEASE, NIXL_RELEASE, NUMPY  # noqa: E402
from compare_runs import MIB, ROOT, output_of  # noqa: E402

TARGET = ROOT / os.environ.get("CARGO_TARGET_DIR", "target")
FOLDER = TARGET / "gpu-kit"
THIS_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
# In order of need.
WHEELS = ("numpy", "nixl", "mooncake")
# Every machine has these, and they must be its own.
SYSTEM = re.compile(
    r"(libc|libm|libdl|librt|libpthread|libresolv|libutil|libstdc\+\+|libgcc_s|libcuda|libnvidia-\w+)\.so"
)


class Wheels(NamedTuple):
    """`needed` are patterns of files. Of the rest, only the libraries that those load are packed."""

    packages: list[str]
    needed: list[str]


def wheels_of(part: str, cuda: int) -> Wheels:
    runtime = "nvidia-cuda-runtime==13.0.96" if cuda == 13 else "nvidia-cuda-runtime-cu12==12.9.79"
    nixl, mooncake = f"nixl_cu{cuda}", "mooncake-transfer-engine" + ("-cuda13" if cuda == 13 else "")
    # UCX opens the last three by name.
    plugins = ["**/libplugin_UCX.so", "*/ucx/libuct_cuda.so*", "*/ucx/libucm_cuda.so*", "*/ucx/libuct_cma.so*"]
    return {
        "numpy": Wheels([NUMPY], ["numpy/**/*.py", "numpy/**/*.so"]),
        "nixl": Wheels([f"{nixl}=={NIXL_RELEASE}", runtime], [f"{nixl}/*.py", f"{nixl}/*.so", *plugins]),
        "mooncake": Wheels([f"{mooncake}=={MOONCAKE_RELEASE}", runtime], ["mooncake/*.py", "mooncake/engine.so"]),
    }[part]


def pack(archive: Path, files: dict[str, Path]) -> None:
    partial = archive.with_suffix(f".{os.getpid()}")
    with tarfile.open(partial, "w:xz", preset=1, dereference=True) as tar:
        for name, file in sorted(files.items()):
            tar.add(file, name)
    partial.rename(archive)


def pack_weir(archive: Path) -> None:
    if not (library := os.environ.get("WEIR_LIB_DIR")):
        output_of("cargo", "build", "--quiet", "--release", "--lib")
    library = Path(library or TARGET / "release").resolve()
    wheel = os.environ.get("WEIR_WHEEL") or output_of("tools/build-wheel")
    tests = TARGET / "c_tests"
    output_of("make", "-s", "-C", "c_tests", f"OUT={os.path.relpath(tests, ROOT / 'c_tests')}", f"LIBRARY={library}")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        zipfile.ZipFile(wheel).extractall(folder / "python")
        # Python reads no .pth file on PYTHONPATH, but it does import this.
        (folder / "python/weir_hook.pth").rename(folder / "python/sitecustomize.py")
        programs = {f"c_tests/{source.stem}": tests / source.stem for source in (ROOT / "c_tests").glob("*.c")}
        modules = {str(file.relative_to(folder)): file for file in folder.glob("python/weir/*.so")}
        for inside, file in (programs | modules | {"lib/libweir.so": library / "libweir.so"}).items():
            (folder / inside).parent.mkdir(exist_ok=True)
            output_of("strip", "--strip-unneeded", "-o", folder / inside, file)
        pack(archive, {entry.name: entry for entry in folder.iterdir()})


def libraries_of(file: Path, search: list[Path]) -> dict[str, Path]:
    variables = os.environ | {"LD_LIBRARY_PATH": ":".join(map(str, search))}
    listing = subprocess.run(["ldd", file], env=variables, capture_output=True, text=True, check=False).stdout
    found = {name: path for name, path in re.findall(r"(\S+) => (\S+)", listing) if not SYSTEM.match(name)}
    if missing := [name for name, path in found.items() if path == "not"]:
        raise FileNotFoundError(f"{file.name} needs {', '.join(missing)}, which `make setup` installs")
    return {name: Path(os.path.normpath(path)) for name, path in found.items()}


def pack_wheels(archive: Path, wheels: Wheels, python: str) -> None:
    with tempfile.TemporaryDirectory() as name:
        site = Path(name, "python")
        pip = "-m pip install --quiet --no-deps --no-compile --only-binary :all: --root-user-action ignore".split()
        output_of(sys.executable, *pip, "--python-version", python, "--target", site, *wheels.packages)
        own = {file for pattern in wheels.needed for file in site.glob(pattern) if "tests" not in file.parts}
        files, runtime = {}, list(site.glob("nvidia/*/lib"))
        for binary in [file for file in own if ".so" in file.suffixes]:
            for library, path in libraries_of(binary, [*runtime, *site.glob(".*.libs")]).items():
                if path.is_relative_to(site) and path.parent not in runtime:
                    own.add(path)
                else:
                    files[f"lib/{library}"] = path
        pack(archive, files | {str(file.relative_to(name)): file for file in own})


def build(folder: Path, python: str, cuda: int, mib: float, parts: list[str]) -> None:
    for old in folder.glob("*.tar.xz"):
        old.unlink()
    for needed in folder, CACHE:
        needed.mkdir(parents=True, exist_ok=True)
    pack_weir(folder / "weir.tar.xz")
    size, left_out = (folder / "weir.tar.xz").stat().st_size, {}
    if size > mib * MIB:
        sys.exit(f"Weir alone takes {size / MIB:.1f} MiB; raise --mib")
    for part in WHEELS:
        wheels = wheels_of(part, cuda)
        archive = CACHE / f"{'-'.join(wheels.packages)}-{python}-{platform.machine()}.tar.xz"
        try:
            if part in parts and not archive.exists():
                pack_wheels(archive, wheels, python)
        except (OSError, subprocess.CalledProcessError) as why:
            left_out[part] = f"it could not be installed: {why}"
            continue
        if part not in parts:
            left_out[part] = "--parts did not name it"
        elif size + archive.stat().st_size > mib * MIB:
            left_out[part] = f"its {archive.stat().st_size / MIB:.1f} MiB do not fit in {mib:g}"
        else:
            size += Path(shutil.copy(archive, folder / f"{part}.tar.xz")).stat().st_size
    commit = subprocess.getoutput(f"git -C '{ROOT}' describe --always --dirty 2>/dev/null") or "an unknown commit"
    contents = {"commit": commit, "python": python, "cuda": cuda, "left_out": left_out}
    (folder / "contents.json").write_text(json.dumps(contents))
    print(f"{folder} has {size / MIB:.1f} MiB, for Python {python} and CUDA {cuda}.")
    for part, why in left_out.items():
        print(f"LEFT OUT: {part}, because {why}")


class Kit(NamedTuple):
    """Unpacked, with a folder for each part."""

    folder: Path
    commit: str
    python: str
    cuda: int
    left_out: dict[str, str]

    def has(self, part: str) -> bool:
        return part not in self.left_out

    def variables(self, part: str) -> dict[str, str]:
        """Each part has only its own libraries, so that none can break another."""
        python = [str(self.folder / name / "python") for name in (part, "numpy") if self.has(name)]
        libraries = [str(self.folder / part / "lib"), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
        return {"PYTHONPATH": ":".join(python), "LD_LIBRARY_PATH": ":".join(libraries)}


@contextmanager
def unpacked(folder: Path) -> Iterator[Kit]:
    if not (folder / "contents.json").exists():
        sys.exit(f"{folder} holds no kit. Run `make gpu-kit` where there is a network, and bring that folder.")
    # Not in /tmp, which may forbid programs.
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix="gpu-kit.") as name:
        kit = Kit(Path(name).resolve(), **json.loads((folder / "contents.json").read_text()))
        if kit.python != THIS_PYTHON:
            kit.left_out.update(dict.fromkeys(WHEELS, f"the kit is for Python {kit.python}, and this is {THIS_PYTHON}"))
        for part in filter(kit.has, ("weir", *WHEELS)):
            with tarfile.open(folder / f"{part}.tar.xz") as tar:
                tar.extraction_filter = getattr(tarfile, "data_filter", None)
                tar.extractall(kit.folder / part)
        yield kit


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kit", type=Path, default=FOLDER, help="the folder to fill")
    parser.add_argument("--python", default=THIS_PYTHON, help="that machine's version, such as 3.12")
    parser.add_argument("--cuda", type=int, choices=(12, 13), default=13, help="13 needs driver 580 or later")
    parser.add_argument("--mib", type=float, default=56, help="leave out the wheels that exceed this size in all")
    parser.add_argument("--parts", nargs="*", choices=WHEELS, default=WHEELS, help="the wheels to pack")
    options = parser.parse_args()
    build(options.kit.resolve(), options.python, options.cuda, options.mib, options.parts)


if __name__ == "__main__":
    main()
