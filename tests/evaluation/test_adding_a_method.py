"""The example of docs/adding-a-method.md, run as the page gives it."""

import re
import shutil
import sys
from pathlib import Path

import pytest
from hrn_evaluation.sweep import sweep

import hrn
from hrn.models import methods
from hrn.models.method import METHODS
from hrn.training import setup

PAGE = Path(__file__).parents[2] / "docs" / "adding-a-method.md"
METHOD, SCRIPT = re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)


@pytest.fixture(autouse=True)
def unregistered_afterwards():
    before = dict(METHODS)
    yield
    METHODS.clear()
    METHODS.update(before)
    sys.modules.pop(f"{methods.__name__}.from_the_page", None)


def test_as_a_file_among_the_methods(quick, tmp_path, monkeypatch):
    (tmp_path / "from_the_page.py").write_text(METHOD)
    monkeypatch.setattr(methods, "__path__", [*methods.__path__, str(tmp_path)])
    exec(Path(methods.__file__).read_text(), dict(vars(methods)))  # as a new process would
    classifier = hrn.train(**quick, method="marginal", relabel=0.5, self_training=False)
    assert classifier.metrics["leaf_accuracy"] > 3 / 12


def test_in_a_script(creatures, tiny_resnet, monkeypatch, capsys):
    tiny = {"backbone": tiny_resnet, "image_size": 32}
    monkeypatch.setattr(setup, "recipe_defaults", lambda *arguments, **keywords: tiny)
    shutil.copytree(creatures.parent, ".", dirs_exist_ok=True)
    exec(METHOD + SCRIPT, script := {})
    assert not script["study"].failures and len(script["study"].finished) == 4
    assert "marginal" in capsys.readouterr().out


def test_from_a_file_that_the_environment_names(quick, hrn_cli, monkeypatch):
    Path("mine.py").write_text(METHOD)
    monkeypatch.setenv("HRN_METHODS", "mine.py")
    hrn.train(**quick, method="marginal", out="run")
    del METHODS["marginal"]
    assert hrn_cli("evaluate", "--model", "run").exit_code == 0
    del METHODS["marginal"]
    monkeypatch.delenv("HRN_METHODS")
    assert "set HRN_METHODS" in hrn_cli("evaluate", "--model", "run").stderr


def test_a_sweep_trains_again_when_the_methods_code_changes(quick, monkeypatch):
    def cell(code, file):
        Path(file).write_text(code)
        monkeypatch.setenv("HRN_METHODS", file)
        METHODS.pop("marginal", None)
        return sweep(**quick, method="marginal", epochs=1, out="sweep").finished[0].folder

    first = cell(METHOD, "first.py")
    assert cell(f"# a remark\n{METHOD}", "same.py") == first
    assert cell(METHOD.replace("(-allowed", "(-2 * allowed"), "changed.py") != first
