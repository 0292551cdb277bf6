"""The real launchers and their set-up, in a copy that has no .venv. Its one requirement is a few lines named torch."""

import ensurepip
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import packaging
import pytest
from support import ROOT

LAUNCHERS = sorted({*ROOT.glob("scripts/[!_]*.sh"), *ROOT.glob("examples/*.sh")} - {ROOT / "scripts/test.sh"})
PROGRAMS = [ROOT / name for name in ("train_colocate.py", "lora_grpo/cli/launch.py", "scripts/check_gpu.py")]
PROGRAMS += ROOT.glob("examples/*.py")
PIP = next(Path(ensurepip.__file__).with_name("_bundled").glob("pip-*.whl"), None)
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not PIP, reason="this Python brings no wheel of pip")]


def wheel(folder, name, version):
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as file:
        info = f"{name}-{version}.dist-info"
        file.writestr(f"{name}.py", "")
        file.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        file.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        file.writestr(f"{info}/RECORD", "")


class Clone:
    def __init__(self, root):
        self.root = root
        for folder in ("scripts", "examples", "lora_grpo/cli", "sglang_cpu", "wheels", "site", "bin"):
            (root / folder).mkdir(parents=True)
        for script in (*LAUNCHERS, ROOT / "scripts/_venv.sh", ROOT / "scripts/can_run.py"):
            shutil.copy(script, root / script.relative_to(ROOT))
        for program in PROGRAMS:
            (root / program.relative_to(ROOT)).write_text("import torch\nprint('ran with', torch.__file__)\n")
        (root / "requirements.txt").write_text("torch>=1\n")
        (root / "site/packaging").symlink_to(Path(packaging.__file__).parent)
        (root / "sglang_cpu/requirements.txt").touch()
        for name, version in {"torch": "1", "sglang": "1.0.1", "flash_linear_attention": "0.6"}.items():
            wheel(root / "wheels", name, version)
        shutil.copy(PIP, root / "wheels")
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", root / "system"], check=True)
        self.env = {"PATH": f"{root}/bin:/usr/bin:/bin", "PYTHONPATH": f"{root}/site", "CXX": "true"}
        self.env |= {"PIP_CONFIG_FILE": os.devnull, "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": f"{root}/wheels"}
        self.env |= {"PIP_NO_COMPILE": "0", "PIP_NO_CACHE_DIR": "1", "GET_PIP_URL": f"file://{root}/get-pip.py"}
        self.env |= {"ENGINE_URLS": "unused"}
        self.system_packages = next(root.glob("system/lib/*/site-packages"))
        # A wrapper, as pyenv's is. A bare Python would look itself up on the PATH, and so find .venv in any case.
        self.command("python3", f'exec {root}/system/bin/python3 "$@"')
        self.card("")

    def command(self, name, line):
        (self.root / "bin" / name).write_text(f"#!/bin/sh\n{line}\n")
        (self.root / "bin" / name).chmod(0o755)

    def card(self, capability):
        self.command("nvidia-smi", f"echo {capability}")

    def run(self, script="scripts/quickstart.sh", status=0):
        result = subprocess.run([self.root / script], cwd=self.root, env=self.env, capture_output=True, text=True)
        assert result.returncode == status, result.stdout + result.stderr
        return result.stdout + result.stderr

    def install(self, name, version):
        """Into the machine's own Python."""
        wheel(self.root, name, version)
        shutil.unpack_archive(next(self.root.glob("*.whl")), self.system_packages, "zip")

    def installed(self):
        return {file.stem for file in self.root.glob(".venv/lib/*/site-packages/*.py")}


@pytest.fixture
def clone(tmp_path):
    return Clone(tmp_path)


def test_the_first_try_works_and_installs_what_the_card_can_use(clone):
    clone.card("7.5")
    assert f"ran with {clone.root}/.venv/" in clone.run() and clone.installed() == {"torch"}
    clone.card("12.0")
    clone.env["CXX"] = "no-such-compiler"
    output = clone.run()
    assert "need a C++ compiler" in output and "pip install" not in output
    clone.env["CXX"] = "true"
    clone.run()
    assert clone.installed() == {"torch", "sglang", "flash_linear_attention"}


def test_every_launcher_sets_up_first_also_after_an_install_that_was_cut_short(clone):
    pip = clone.root / ".venv/bin/pip"
    pip.parent.mkdir(parents=True)
    pip.write_text("#!/bin/sh\nexit 7\n")
    pip.chmod(0o755)
    for script in LAUNCHERS:
        clone.run(script.relative_to(ROOT), status=7)
    clone.install("torch", "1")
    (clone.root / ".venv/.unfinished").touch()
    clone.run("examples/doors.sh", status=7)


def test_an_environment_of_ones_own_gets_no_install(clone):
    clone.install("torch", "1")
    assert "Install SGLang (docs/reference/engines.md), or set JUDGE_URL" in clone.run("examples/judge.sh", status=1)
    clone.env["JUDGE_URL"] = "http://127.0.0.1:1/v1"
    for script in LAUNCHERS:
        if script.name != "quickstart.sh":
            assert f"ran with {clone.system_packages}" in clone.run(script.relative_to(ROOT))
    assert not (clone.root / ".venv").exists()


def test_an_environment_whose_torch_is_too_old_is_passed_over(clone):
    clone.install("torch", "0.9")
    output = clone.run("scripts/run_grpo_gsm8k_qlora_7b.sh")
    assert "it has torch 0.9, and the recipe needs torch>=1" in output and f"ran with {clone.root}/.venv/" in output


@pytest.mark.parametrize("has_pip", [True, False])
def test_a_python_without_ensurepip(clone, has_pip):
    (clone.root / "site/ensurepip.py").write_text("raise SystemExit('No module named ensurepip')")
    if has_pip:
        shutil.unpack_archive(PIP, clone.system_packages, "zip")
    else:
        assert "python3-venv" in clone.run(status=1)
        installer = f"import subprocess, sys\nsubprocess.run([sys.executable, '{PIP}/pip', 'install', 'pip'])"
        (clone.root / "get-pip.py").write_text(installer)
    assert f"ran with {clone.root}/.venv/" in clone.run("examples/calculator.sh")


def test_ranks_on_one_machine_do_not_need_its_name(tmp_path):
    (tmp_path / "rank.sh").write_text('echo "$MASTER_ADDR"')
    command = [sys.executable, "-P", ROOT / "lora_grpo/cli/launch.py", "--standalone", "--no-python", "sh", "rank.sh"]
    assert subprocess.check_output(command, cwd=tmp_path, text=True) == "127.0.0.1\n"
