import re
from pathlib import Path


def test_the_example_prints_what_the_page_shows(capsys):
    page = (Path(__file__).parents[2] / "docs/kernel.md").read_text(encoding="utf-8")
    (_, script), (_, console) = re.findall(r"```(python|console)\n(.*?)```", page, re.DOTALL)
    exec(script, {})
    assert capsys.readouterr().out == console.partition("\n")[2]
