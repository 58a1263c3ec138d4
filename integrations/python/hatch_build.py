"""Builds the C library with cargo, and puts it and its header in the wheel."""

import json
import os
import shutil
import subprocess
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class Library(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if shutil.which("cargo") is None:
            raise SystemExit(
                "restow: building from source needs Rust, and `cargo` is not on the PATH. "
                "Install Rust with rustup (https://rustup.rs), and run pip again."
            )
        crate = Path(self.root, "../../crates/restow-c").resolve()
        profile = os.environ.get("RESTOW_CARGO_PROFILE", "release")
        command = [
            "cargo",
            "build",
            "--profile",
            profile,
            "--message-format=json-render-diagnostics",
        ]
        messages = map(json.loads, subprocess.check_output(command, cwd=crate).splitlines())
        library = [message["filenames"][0] for message in messages if "filenames" in message][-1]
        build_data["force_include"][library] = "restow/librestow_c.so"
        build_data["force_include"][str(crate / "include/restow.h")] = "restow/glue/restow.h"
        build_data["force_include"][str(Path(self.root, "src/restow.pth"))] = "restow.pth"
        build_data["pure_python"] = False
        build_data["tag"] = "py3-none-" + sysconfig.get_platform().replace("-", "_")
