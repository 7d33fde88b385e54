import re
import runpy
import shlex
from pathlib import Path

import pytest

from fastcl import cli

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for code in blocks(page, "python"):
        if "simulate" in code:
            pytest.importorskip("sionna")
        exec(code, {"__name__": "example"})


def test_the_commands_shown_parse_and_the_links_lead_somewhere():
    shown = [
        c
        for page in PAGES
        for text in blocks(page, "sh")
        for c in re.findall(r"fastcl (\w.*)", text)
    ]
    assert len(shown) > 5
    for command in shown:
        cli.parser().parse_args(shlex.split(command, comments=True))
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


def test_si_and_ewc_clearly_beat_fine_tuning_on_permuted_digits():
    pytest.importorskip("sklearn")
    accuracy = runpy.run_path(ROOT / "examples" / "permuted_digits.py")["accuracy_on_all_tasks"]
    assert min(accuracy("SI"), accuracy("EWC")) > accuracy("fine-tuning") + 0.1
