"""What no other test would run or read."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_every_benchmark_can_be_imported():
    names = [path.stem for path in (ROOT / "benchmarks").glob("*.py")]
    absent = "import sys, unittest.mock; sys.modules['gguf'] = sys.modules['vllm'] = unittest.mock.Mock()"
    script = f"{absent}; import {', '.join(names)}"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT / "benchmarks", check=True)


def test_every_link_in_the_docs_leads_somewhere():
    def exists(target, heading):
        if not (target.exists() and heading):
            return target.exists()
        titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
        return heading in (re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles)

    links = [
        (page.parent / (name or page.name), heading)
        for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md"))
        for name, heading in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text())
    ]
    assert len(links) > 50
    assert [link for link in links if not exists(*link)] == []
