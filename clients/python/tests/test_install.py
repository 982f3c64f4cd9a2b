"""The package as users get it, in environments of its own outside the checkout."""

import subprocess
import sys
from pathlib import Path

import pytest

from support.cluster import exited, running

CLIENT = Path(__file__).parent.parent


def wheel_with_airflows_pins(directory, python):
    subprocess.run(["uv", "build", "--quiet", "--out-dir", directory, CLIENT], check=True)
    [wheel] = directory.glob("*.whl")
    subprocess.run(["uv", "pip", "install", "-p", python, "-c", CLIENT / "dev/oldest.txt", wheel], check=True)


def pip_from_git(_, python):
    """This installs the last commit, not the work tree."""
    url = f"git+{CLIENT.parent.parent.as_uri()}#subdirectory=clients/python"
    subprocess.run([sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", url], check=True)


@pytest.mark.parametrize("install", [wheel_with_airflows_pins, pip_from_git])
def test_an_installed_package_drives_the_three_streaming_calls(install, server, space, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    python = tmp_path / "venv/bin/python"
    install(tmp_path, python)
    space.start("held", "istio-proxy")
    space.report("held", "Running", {"base": exited(0), "istio-proxy": running()})

    command = [python, "-I", CLIENT / "tests/support/three_streams.py", server.address, space.name, space.node]
    said = []
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout:
            said.append(line.strip())
            if said[-1] == "SIDECAR_STEP_PLANNED":
                space.report("held", "Succeeded", {"base": exited(0), "istio-proxy": exited(0)})

    assert process.returncode == 0
    assert (said[0], said[-1]) == ("Completed", "TASK_NOT_FOUND")
    assert {"SIDECAR_STEP_STOPPED", "SIDECAR_STEP_DONE", "DRAIN_STEP_CORDONED", "DRAIN_STEP_DONE"} <= set(said)
