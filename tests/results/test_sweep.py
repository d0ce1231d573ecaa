import csv
import re
import shutil

import pytest
import torch
import yaml

from tdma_scale.cli.comparing import sweep
from tdma_scale.errors import UserError
from tdma_scale.recipe.sweeps import load_sweep
from tdma_scale.results.sweep_table import Outcome, as_csv, as_latex, as_markdown, summarise
from tests.engine.children import on_ranks, sweep_counting_groups


def outcomes(row, accuracies, paper=()):
    scores = [
        value and {"all": value, "many": value, "medium": None, "few": value / 2} for value in accuracies
    ]
    return [Outcome(row, "", seed, one, "base", list(paper)) for seed, one in enumerate(scores)]


def test_differences_are_paired_by_seed_and_names_stay_text():
    lines = summarise(outcomes("base", [30, 40, 50], [38.39]) + outcomes("=a|b_&%", [31, None, 53]))
    markdown = as_markdown(lines).splitlines()
    assert markdown[0].endswith("the paper's (all / many / medium / few) |")
    assert markdown[2].startswith(
        "| base | 3 | 40.00 ± 10.00 | 40.00 ± 10.00 | – | 20.00 ± 5.00 | – | – | 38.39"
    )
    assert markdown[3].startswith(r"| =a\|b\_\&% | 2 (1 failed) | 42.00 ± 15.56")
    assert "| +2.00 ± 1.41 | +1.00 ± 0.71 |" in markdown[3]
    assert r"=a\textbar{}b\_\&\% & 2 (1 failed) & 42.00 $\pm$ 15.56" in as_latex(lines)
    row = list(csv.DictReader(as_csv(lines).splitlines()))[1]
    assert (row["row"], row["all_difference"], row["medium"]) == ("'=a|b_&%", "2.0000", "")


def test_the_papers_figures_go_with_its_protocol_only():
    assert load_sweep("table1", ["data.workers=2", "seeds=[4]"]).cells[0].paper == [38.39, 71.11, 38.42, 3.00]
    assert not any(cell.paper for cell in load_sweep("table1", ["stages.representation.epochs=1"]).cells)
    assert not any(cell.paper for cell in load_sweep("table1_cpu").cells)


def test_a_sweep_shares_its_first_stage_survives_a_failure_and_resumes(runs, capfd):
    rows = {
        "plain": {},
        "broken": {"set": {"stages.crt.lr": 1e30, "stages.crt.train": "all"}},
        "lws": {"set": {"stages.crt.train": "scales"}},
    }
    file, output = runs.folder / "sweep.yaml", runs.folder / "grid"
    file.write_text(
        yaml.safe_dump({"recipe": runs.recipe("base").name, "seeds": [0, 1], "rows": rows}, sort_keys=False)
    )
    with pytest.raises(UserError, match=r"(?s)2 of 6 cells failed.*broken, seed 1: The loss"):
        sweep(str(file), [f"output={output}"])
    printed = capfd.readouterr()
    assert printed.err.count("Stage representation is taken from") == 4
    assert printed.out == (output / "table.md").read_text()
    assert "| broken | 0 (2 failed) |" in printed.out
    runs.train("alone", {"seed": 1, "stages": {"crt": {"train": "scales"}}})
    runs.assert_same_weights("alone", "grid/lws/seed1")
    assert len(runs.log("alone")) == len(runs.log("grid/lws/seed1"))
    capfd.readouterr()
    sweep(str(file), [f"output={output}", "rows.broken=null"])
    assert capfd.readouterr().err.count("is finished") == 8
    mean = sum(runs.results(f"grid/lws/seed{seed}")["stages"]["crt"]["all"] for seed in (0, 1)) / 2
    assert float(list(csv.DictReader((output / "table.csv").open()))[1]["all"]) == pytest.approx(mean)


def test_on_several_ranks_a_shared_failure_is_survived_and_a_lone_one_ends_the_job(runs):
    damaged = shutil.copytree(runs.dataset, runs.folder / "damaged")
    with (damaged / "train-000000.tar").open("r+b") as shard:
        shard.write(b"altered")  # one record, which only one rank reads first
    rows = {
        "nan": {"set": {"stages.representation.lr": 1e30}},
        "missing": {"set": {"data.root": str(runs.folder / "nowhere")}},
        "unscored": {"set": {"data.eval_split": "tset"}},
        "good": {},
        "lone": {"set": {"data.root": str(damaged), "stages.representation.lr": 0.05}},
        "after": {},
    }
    grid = {
        "recipe": runs.recipe("base").name,
        "output": str(runs.folder / "grid"),
        "seeds": [0],
        "rows": rows,
    }
    (runs.folder / "sweep.yaml").write_text(yaml.safe_dump(grid, sort_keys=False))
    statuses, said = on_ranks(2, runs.folder, sweep_counting_groups, runs.folder / "sweep.yaml")
    assert statuses == [1, 1], said
    assert "train-000000.tar is altered" in said
    # In every cell but the first. The two ranks' lines may run into each other.
    assert len(re.findall(r"(?<!\d)0 new groups", said)) == 2 * 4
    assert runs.results("grid/good/seed0")["processes"] == 2
    assert not (runs.folder / "grid/after").exists()


def test_every_cell_is_compiled_however_many_there_are(runs, monkeypatch):
    compile_module, graphs = torch.nn.Module.compile, []

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(
        torch.nn.Module, "compile", lambda self, **_: compile_module(self, backend=backend, fullgraph=True)
    )
    monkeypatch.setattr(torch._dynamo.config, "recompile_limit", 2)
    short = {"compile": True, "stages": {"representation": {"max_steps": 1, "augment": "none"}, "crt": None}}
    rows = {str(size): {"set": {"model.options.widths": [size]}} for size in (3, 4, 5)}
    (file := runs.folder / "sweep.yaml").write_text(
        yaml.safe_dump({"recipe": runs.recipe("base", short).name, "rows": rows})
    )
    sweep(str(file), [f"output={runs.folder / 'grid'}", "seeds=[0]"])
    assert len(graphs) == 3
