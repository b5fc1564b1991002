"""What can be shown of the image without a container engine."""

import shutil
import sys
import tomllib
import zipfile

import yaml

from tests.helm.chart import CHART, ROOT, run


def test_the_build_context_gives_a_wheel_with_every_module(tmp_path):
    context = tmp_path / "context"
    context.mkdir()
    for name in (line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line.startswith("!")):
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, context / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(ROOT / name, context)
    run(
        sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-index", "--no-build-isolation", "-w", tmp_path, context
    )

    (wheel,) = tmp_path.glob("*.whl")
    folders = [path for path in (ROOT / "ekiden").iterdir() if path.is_dir()]
    modules = {str(path.relative_to(ROOT)) for folder in folders for path in folder.rglob("*.py")}
    assert "ekiden/router/router.py" in modules
    with zipfile.ZipFile(wheel) as archive:
        assert modules - set(archive.namelist()) == set()


def test_the_default_tag_is_the_packages_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == version
