import re
import shutil
from pathlib import Path

import pytest

from ocl_ops import ops, recipes

CHECKOUT = Path(__file__).parents[1]


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_examples_run(cluster, synthetic, tmp_path, monkeypatch):
    shutil.copytree(synthetic.parent, tmp_path / "VOCdevkit")
    monkeypatch.chdir(tmp_path)
    for page in (CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))):
        names = {}
        for example in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
            exec(compile(example, page, "exec"), names)
    assert {path.name for path in tmp_path.iterdir()} >= {
        "voc-train",
        "voc-masks",
        "voc-eval",
        "pad.onnx",
    }


def test_every_operator_and_recipe_is_listed():
    operators, chains = (
        (CHECKOUT / f"docs/{name}.md").read_text() for name in ("operators", "recipes")
    )
    assert [name for name in ops.__all__ if f"`{name}" not in operators] == []
    stems = {name.removesuffix("/train").removesuffix("/eval") for name in recipes.names()}
    assert [stem for stem in stems if f"`{stem}`" not in chains] == []
