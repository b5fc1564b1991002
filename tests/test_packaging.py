"""Every way of installing gives the whole package, whether or not the symlinks in ekiden/ survive."""

import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LINKS = [path for path in (ROOT / "ekiden").iterdir() if path.is_symlink()]
OFFLINE = "--quiet", "--no-deps", "--no-index", "--no-build-isolation"


def python(*arguments, cwd):
    result = subprocess.run([sys.executable, *map(str, arguments)], cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts]


def package_files():
    folders = [path for path in (ROOT / "ekiden").iterdir() if path.is_dir() and path.name != "__pycache__"]
    files = [*(ROOT / "ekiden").glob("*.py"), ROOT / "ekiden/py.typed"]
    return {str(path.relative_to(ROOT)) for path in files + [file for folder in folders for file in files_in(folder)]}


def wheel_files(source, folder):
    python("-m", "pip", "wheel", *OFFLINE, "--no-cache-dir", "--wheel-dir", folder, source, cwd=folder)
    (wheel,) = folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        return {name for name in archive.namelist() if ".dist-info/" not in name}


@pytest.fixture
def repository_zip(tmp_path):
    """Each symlink is the text of its target, which is how pip unpacks one."""
    sources = [file for folder in (ROOT / "ekiden", *(ROOT / link.name for link in LINKS)) for file in files_in(folder)]
    with zipfile.ZipFile(tmp_path / "ekiden-main.zip", "w") as archive:
        for file in (*filter(Path.is_file, ROOT.glob("[!.]*")), *sources):
            archive.write(file, f"ekiden-main/{file.relative_to(ROOT)}")
        for link in LINKS:
            archive.writestr(f"ekiden-main/ekiden/{link.name}", str(link.readlink()))
    return tmp_path / "ekiden-main.zip"


@pytest.fixture
def unpacked(repository_zip, tmp_path):
    with zipfile.ZipFile(repository_zip) as archive:
        archive.extractall(tmp_path)
    return tmp_path / "ekiden-main"


def test_a_zip_of_the_repository_gives_the_whole_wheel(repository_zip, tmp_path):
    assert {"ekiden/router/__init__.py", "ekiden/protos/inference.proto"} <= package_files()
    assert wheel_files(repository_zip, tmp_path) == package_files()


def test_the_sdist_of_a_clone_gives_the_whole_wheel(unpacked, tmp_path):
    for link in LINKS:
        (unpacked / "ekiden" / link.name).unlink()
        (unpacked / "ekiden" / link.name).symlink_to(link.readlink())
    python("-c", "from setuptools.build_meta import build_sdist; build_sdist('..')", cwd=unpacked)
    (sdist,) = tmp_path.glob("*.tar.gz")
    assert wheel_files(sdist, tmp_path) == package_files()


def test_an_editable_install_of_an_unpacked_zip_finds_every_folder(unpacked, tmp_path):
    site = tmp_path / "site"
    python("-m", "pip", "install", *OFFLINE, "--target", site, "--editable", unpacked, cwd=tmp_path)
    script = (
        "import importlib.util, site, sys; site.addsitedir(sys.argv[1])\n"
        "for name in sys.argv[2:]: print(importlib.util.find_spec('ekiden.' + name).submodule_search_locations[0])"
    )
    found = python("-I", "-S", "-c", script, site, *(link.name for link in LINKS), cwd=tmp_path)
    assert [Path(line).resolve() for line in found.splitlines()] == [unpacked / link.name for link in LINKS]
