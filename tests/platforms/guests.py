"""Pythons of other platforms, which run this checkout under qemu or wine. Each is installed once, under `.venvs/`."""

import hashlib
import os
import shutil
import subprocess
import sys
import tomllib
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from mindrt_cpu.runtime import processor
from mindrt_cpu.runtime.target import X86
from tools.register import register

ROOT = Path(__file__).parents[2]
HOME = Path(os.environ.get("MINDRT_TEST_GUESTS") or ROOT / ".venvs" / "guests")
PACKAGES = ("mindrt-core", "mindrt-cpu", "mindrt-graphkernel")
# pip judges markers by the machine that it runs on, so it would leave out colorama, which Windows needs.
TEST_REQUIREMENTS = ("colorama", "hypothesis", "pytest")
ARM_WHEELS = ("manylinux2014_aarch64", *(f"manylinux_2_{minor}_aarch64" for minor in range(17, 37)))


@dataclass(frozen=True)
class Guest:
    python: list
    """The command that starts it."""
    libraries: list = field(default_factory=list)
    environment: dict = field(default_factory=dict)
    separator: str = ":"

    def run(self, folder, *arguments, **variables):
        """Run Python with `arguments` in the checkout. `folder` takes the kernel cache and the packages' metadata."""
        for package in PACKAGES:
            register(folder, package)
        path = [*(ROOT / "packages" / package / "src" for package in PACKAGES), folder, *self.libraries]
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("MINDRT_")}
        settings = {"PYTHONPATH": self.separator.join(map(str, path)), "MINDRT_CACHE_DIR": str(folder / "cache")}
        environment = inherited | settings | self.environment | variables
        # Under wine, Python cannot start unless all three streams are pipes or files.
        done = subprocess.run(
            [*self.python, *arguments],
            cwd=ROOT,
            env=environment,
            input="",
            capture_output=True,
            text=True,
            timeout=3600,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout


def arm_linux(model):
    qemu = program("qemu-aarch64", "qemu-user")
    root = installed("arm-python", unpack_debian_python)
    python = (root / "usr/bin/python3").resolve()
    libraries = wheels("arm", python.name.removeprefix("python"), ARM_WHEELS)
    return Guest([qemu, "-cpu", model, "-L", root, python], [libraries], {"PYTHONHOME": str(root / "usr")})


def x86_linux(model):
    needs_x86()
    return Guest([program("qemu-x86_64", "qemu-user"), "-cpu", model, sys.executable])


def windows():
    needs_x86()
    wine = program("wine", "wine", "wine64")
    root = installed("windows-python", create_conda_python)
    libraries = wheels("windows", "3.11", ["win_amd64"])
    environment = {
        "WINEPREFIX": str(HOME / "wine"),
        "WINEDEBUG": "-all",
        # Microsoft's own C library, which comes with this Python; and no offer to download Mono or Gecko.
        "WINEDLLOVERRIDES": "ucrtbase=n,b;mscoree=;mshtml=",
        "WINEPATH": str(root / "Library" / "bin"),
    }
    return Guest([wine, root / "python.exe"], [libraries], environment, separator=";")


def needs_x86():
    if (sys.platform, processor.architecture()) != ("linux", X86):
        pytest.skip("this guest needs x86-64 Linux to run on")


def program(name, *debian_packages):
    if not shutil.which(name):
        if not shutil.which("apt-get") or os.geteuid() != 0:
            pytest.skip(f"{name} is missing, and only root on Debian can install it: {' '.join(debian_packages)}")
        fetch("apt-get", "update")
        fetch("apt-get", "install", "--yes", "--no-install-recommends", *debian_packages)
    return shutil.which(name)


def fetch(*command):
    if not shutil.which(command[0]):
        pytest.skip(f"{command[0]} is needed to install this guest")
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        pytest.skip(f"{' '.join(map(str, command))} failed: {done.stderr[-1000:]}")


def installed(name, install):
    """A folder that `install` has filled, now or in an earlier run."""
    folder = HOME / name
    if not (folder / "ready").exists():
        shutil.rmtree(folder, ignore_errors=True)
        HOME.mkdir(parents=True, exist_ok=True)
        install(folder)
        (folder / "ready").touch()
    return folder


def wheels(name, python_version, platforms):
    """A folder of what the packages and the tests require."""
    projects = [tomllib.loads((ROOT / "packages" / it / "pyproject.toml").read_text())["project"] for it in PACKAGES]
    listed = {requirement.partition(";")[0] for project in projects for requirement in project["dependencies"]}
    requirements = sorted({*TEST_REQUIREMENTS, *(it for it in listed if not it.startswith("mindrt"))})
    digest = hashlib.sha256(repr((python_version, requirements)).encode()).hexdigest()[:8]
    pip = [sys.executable, "-m", "pip", "install", "--only-binary=:all:", "--no-compile"]
    choices = [f"--python-version={python_version}", *(f"--platform={it}" for it in platforms)]
    return installed(f"{name}-wheels-{digest}", lambda folder: fetch(*pip, *choices, "--target", folder, *requirements))


def unpack_debian_python(folder):
    """apt keeps its state in the folder, so the system's own packages and architectures stay as they are."""
    state = folder / "apt"
    for part in ("lists", "archives"):
        (state / part / "partial").mkdir(parents=True)
    (state / "status").touch()
    settings = {
        "APT::Architecture": "arm64",
        "APT::Architectures": "arm64",
        "Dir::State": state,
        "Dir::State::status": state / "status",
        "Dir::Cache": state,
        "Debug::NoLocking": 1,
    }
    apt = ["apt-get", *(f"--option={name}={value}" for name, value in settings.items())]
    fetch(*apt, "update")
    fetch(*apt, "install", "--yes", "--download-only", "--no-install-recommends", "python3", "libstdc++6")
    for archive in (state / "archives").glob("*.deb"):
        subprocess.run(["dpkg-deb", "--extract", archive, folder], check=True)
    shutil.rmtree(state)
    if not (folder / "lib").exists():
        (folder / "lib").symlink_to("usr/lib")


def create_conda_python(folder):
    channel = ["--override-channels", "--channel", "conda-forge"]
    fetch(
        "micromamba", "create", "--yes", "--no-pyc", "--prefix", folder, "--platform", "win-64", *channel, "python=3.11"
    )
