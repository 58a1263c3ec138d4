"""Builds the C library and the `restow` command with cargo, and puts both in a manylinux wheel.

They are linked with this machine's glibc. With RESTOW_GLIBC set to an older version, such as 2.28,
cargo-zigbuild links them with that one, and the wheel installs on older systems too.
"""

import json
import os
import platform
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


def build_with_cargo(workspace: Path) -> dict[str, Path]:
    """The files that cargo built, by their names."""
    if shutil.which("cargo") is None:
        raise SystemExit(
            "restow: building from source needs Rust, and `cargo` is not on the PATH. "
            "Install Rust with rustup (https://rustup.rs), and run pip again."
        )
    command = ["cargo", "build"]
    if glibc := os.environ.get("RESTOW_GLIBC"):
        command = ["cargo", "zigbuild", f"--target={platform.machine()}-unknown-linux-gnu.{glibc}"]
    # The command's one feature is the wgpu back end, which would double the time of the build.
    command += ["--package=restow-c", "--package=restow-cli", "--no-default-features"]
    command += ["--profile", os.environ.get("RESTOW_CARGO_PROFILE", "release")]
    command += ["--message-format=json-render-diagnostics"]
    messages = map(json.loads, subprocess.check_output(command, cwd=workspace).splitlines())
    return {Path(name).name: Path(name) for it in messages for name in it.get("filenames", [])}


def platform_tag(binaries: list[Path]) -> str:
    """A manylinux tag names the newest version of glibc that the binaries need symbols of."""
    symbol_versions = re.compile(rb"\0GLIBC_2\.(\d+)")
    minors = [int(it) for path in binaries for it in symbol_versions.findall(path.read_bytes())]
    tag = sysconfig.get_platform().replace("-", "_")
    return tag.replace("linux", f"manylinux_2_{max(minors)}") if minors else tag


class Binaries(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        workspace = Path(self.root, "../..").resolve()
        built = build_with_cargo(workspace)
        library, command = built["librestow_c.so"], built["restow"]
        build_data["force_include"] |= {
            str(library): "restow/librestow_c.so",
            str(workspace / "crates/restow-c/include/restow.h"): "restow/glue/restow.h",
            str(Path(self.root, "src/restow.pth")): "restow.pth",
        }
        build_data["shared_scripts"][str(command)] = "restow"
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-{platform_tag([library, command])}"
