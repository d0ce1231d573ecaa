"""Nothing is overwritten or deleted unless this product wrote it."""

import pytest

from tdma_scale.cli.comparing import report, sweep
from tdma_scale.distributed.stopping import Stopped
from tdma_scale.errors import UserError
from tests.training import stop_after

QUICK = {"stages": {"representation": {"max_steps": 2, "augment": "none"}, "crt": None}}


def plant(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("mine")
    return lambda: all((folder / name).read_text() == "mine" for name in names)


@pytest.mark.parametrize(
    "name",
    [
        "representation/notes.txt",
        "representation/result.json",
        "results.json",
        "metrics.jsonl",
        "checkpoints/best.pt",
    ],
)
def test_a_file_in_the_runs_way_is_kept(runs, name):
    intact = plant(runs.folder / "run", name)
    with pytest.raises(UserError, match=r"would be overwritten|another tool's"):
        runs.train("run", QUICK)
    assert intact()


@pytest.mark.parametrize(
    "text", ['{"version": 1}', '{"version": "1.2", "recipe": 3}', "[1]", "null", "\xff", ""]
)
def test_another_tools_run_json_is_named(runs, text):
    (runs.folder / "run").mkdir()
    (runs.folder / "run/run.json").write_bytes(text.encode("latin-1"))
    with pytest.raises(UserError, match=r"run.json is damaged, or is another tool's"):
        runs.train("run", QUICK)
    assert [path.name for path in (runs.folder / "run").iterdir()] == ["run.json"]


def test_files_that_only_look_like_leftovers_are_kept(runs, monkeypatch):
    intact = plant(
        runs.folder / "run", ".draft.partial", ".representation.partial/a", ".a.0123abcd.partial", ".lock"
    )
    stop_after(monkeypatch, 1)
    with pytest.raises(Stopped):
        runs.train("run", QUICK)
    also = plant(
        runs.folder / "run",
        "checkpoints/.gitkeep",
        "checkpoints/representation.best.safetensors",
        "report.html",
    )
    plant(runs.folder / "run", ".representation.0123abcd.partial/model.safetensors")
    runs.train("run", QUICK)
    assert intact()
    assert not (runs.folder / "run/.representation.0123abcd.partial").exists()
    with pytest.raises(UserError, match="not a report of ours"):
        runs.train("run", QUICK, {"report": True})
    with pytest.raises(UserError, match="not a report of ours"):
        report([runs.folder / "run"])
    assert also()


def test_a_sweep_replaces_only_its_own_tables(runs):
    (file := runs.folder / "grid.yaml").write_text(f"recipe: {runs.recipe('base', QUICK)}\nrows: {{a: {{}}}}")
    paper = runs.folder / "paper"
    intact = plant(paper, "table.tex")
    with pytest.raises(UserError, match=r"table.tex is not as a sweep left it"):
        sweep(str(file), [f"output={paper}"])
    assert intact()
    assert [path.name for path in paper.iterdir()] == ["table.tex"]
    (paper / "table.tex").unlink()
    for seeds in ("[0]", "[0,1]"):
        sweep(str(file), [f"output={paper}", f"seeds={seeds}"])
    assert "| a | 2 |" in (paper / "table.md").read_text()
    intact = plant(paper, "table.md")
    with pytest.raises(UserError, match=r"table.md is not as a sweep left it"):
        sweep(str(file), [f"output={paper}", "seeds=[0]"])
    assert intact()
