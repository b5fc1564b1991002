"""A test that does not run, or whose failure nobody would hear of, fails CI."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
UNHEARD = {
    "a skip": ("def test(): pytest.skip('no tool')", "CI skips only"),
    "a mark": ("@pytest.mark.skipif(True, reason='no tool')\ndef test(): pass", "CI skips only"),
    "a missing module": ("pytest.importorskip('no_such_module')", "CI skips only"),
    "no cases": ("@pytest.mark.parametrize('case', [])\ndef test(case): pass", "Empty parameter set"),
    "a return for an assert": ("def test(): return 1 == 2", "PytestReturnNotNoneWarning"),
    "an assert in a thread": (
        "def check(): assert 1 == 2\ndef test(): (thread := threading.Thread(target=check)).start(); thread.join()",
        "PytestUnhandledThreadExceptionWarning",
    ),
}


def run_as_in_ci(folder, source):
    (file := folder / "test_it.py").write_text(f"import pytest, threading\n{source}\n")
    plugins = "--disable-plugin-autoload", "-p", "tests.no_skips", "-p", "no:cacheprovider"
    command = [sys.executable, "-m", "pytest", *plugins, "-c", ROOT / "pyproject.toml", file]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("name", UNHEARD)
def test_a_test_that_could_not_fail_does(tmp_path, name):
    source, cause = UNHEARD[name]
    done = run_as_in_ci(tmp_path, source)
    assert done.returncode in (pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.INTERRUPTED)
    assert cause in done.stdout


def test_one_that_needs_a_gpu_may_be_skipped(tmp_path):
    done = run_as_in_ci(tmp_path, "@pytest.mark.gpu\ndef test(): pytest.skip('needs a GPU')")
    assert done.returncode == 0
    assert "1 skipped" in done.stdout
