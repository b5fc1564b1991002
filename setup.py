"""Restores the symlinks in ekiden/ before a build. All else is in pyproject.toml.

pip unpacks a zip's symlink as a text file that holds its target, and the package would lack that folder.
"""

from pathlib import Path

from setuptools import setup

for path in (Path(__file__).parent / "ekiden").iterdir():
    target = f"../{path.name}"
    if path.is_file() and path.read_bytes().strip() == target.encode():
        path.unlink()
        path.symlink_to(target)

setup()
