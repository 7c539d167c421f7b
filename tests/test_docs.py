"""The docs' examples run, on synthetic creatures and a tiny backbone, and their links hold."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

from hrn import config
from hrn.training import setup

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```({language})\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


@pytest.mark.parametrize("name", ["quick-start", "own-photos", "python-api"])
def test_examples_run_in_order(name, creatures, tiny_resnet, hrn_cli, monkeypatch):
    shutil.copytree(creatures.parent, ".", dirs_exist_ok=True)
    tiny = {"backbone": tiny_resnet, "image_size": 64}
    monkeypatch.setattr(setup, "recipe_defaults", lambda *arguments, **keywords: tiny)
    monkeypatch.setattr(config, "SMALL_VIT", tiny_resnet)
    examples = blocks(ROOT / "docs" / f"{name}.md", "sh|python")
    assert examples
    for language, code in examples:
        if language == "python":
            exec(code, {})
            continue
        for line in code.splitlines():
            result = hrn_cli(*shlex.split(line)[1:])
            assert result.exit_code == 0, (line, result.stderr)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_use_flags_that_exist(page):
    from hrn_cli.main import app
    from typer.main import get_command

    commands = get_command(app).commands
    text = page.read_text("utf-8").replace("\\\n", " ")
    for verb, rest in re.findall(r"(?:^|`)hrn ([a-z]+)([^`\n]*)", text, re.M):
        if verb in commands:
            known = {flag for p in commands[verb].params for flag in (*p.opts, *p.secondary_opts)}
            assert set(re.findall(r"--[a-z-]+", rest)) <= known | {"--help"}, f"hrn {verb}{rest}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
