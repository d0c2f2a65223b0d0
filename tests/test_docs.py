import re
import shutil
from pathlib import Path

import pytest

from ocl_ops import ops, recipes
from ocl_ops.demo.coco import generate_coco
from ocl_ops.demo.images import generate_images, generate_labelme, generate_yolo
from ocl_ops.demo.video import generate_davis

CHECKOUT = Path(__file__).parents[1]


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_examples_run(cluster, synthetic, tmp_path, monkeypatch):
    shutil.copytree(synthetic.parent, tmp_path / "VOCdevkit")
    generate_coco(tmp_path / "coco", count=8)
    generate_davis(tmp_path / "DAVIS", count=3)
    generate_images(tmp_path / "defects", count=3)
    generate_yolo(tmp_path / "shapes", count=4)
    generate_labelme(tmp_path / "drawn", count=3)
    monkeypatch.chdir(tmp_path)
    for page in (
        CHECKOUT / "README.md",
        *sorted(CHECKOUT.glob("docs/**/*.md"), key=lambda page: (len(page.parts), page)),
    ):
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
    assert [stem for stem in stems if not re.search(f"`{stem}[`/]", chains)] == []


def test_links_lead_to_pages_and_headings():
    for page in (CHECKOUT / "README.md", *CHECKOUT.glob("docs/**/*.md")):
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / (file or page.name)
            assert target.exists(), (page, file)
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
            slugs = [re.sub(r"[^\w -]", "", text).replace(" ", "-").lower() for text in headings]
            assert anchor in slugs, (page, file, anchor)
