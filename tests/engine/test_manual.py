"""The manual's examples. Those that deploy the starter's result are run beside it, in test_starter.py."""

import re
import runpy
import shlex
import shutil

import numpy as np
import pytest
import timm
import torch
import typer
from PIL import Image

from automc.cli._app import app
from automc.config import load_config
from tests.engine import toy
from tests.engine.runs import call, summary_of
from tests.manual import PAGES, ROOT, examples


def test_the_config_reference_is_the_schemas():
    generator = runpy.run_path(ROOT / "docs/make_reference.py")
    assert generator["PAGE"].read_text() == generator["current_page"](), "run docs/make_reference.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_configs_load_commands_parse_and_links_lead_somewhere(page, tmp_path):
    for text in examples(page, "yaml"):
        if "apiVersion" not in text:
            (tmp_path / "example.yaml").write_text(text)
            load_config(tmp_path / "example.yaml")
    commands = typer.main.get_command(app).commands
    for line in re.findall(r"(?m)^automc (.*)", "".join(examples(page, "sh"))):
        name, *arguments = shlex.split(line, comments=True)
        load_config({}, commands[name].make_context(name, arguments).params.get("overrides") or ())
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


@pytest.mark.parametrize(
    "page", ["README.md", *(f"docs/{name}.md" for name in ("python", "tasks", "controllers", "models"))]
)
def test_python_examples_run(page, project, net):
    """With a second in place of minutes, so that each search ends with the untouched model."""
    (project / "config.yaml").write_text((project / "toy.yaml").read_text().replace("1h", "1s") + "name: resnet20\n")
    data = toy.load()
    names = {"net": net, "train": data["train"], "val": data["validation"], "batch": toy.examples(8, 0)[0]}
    names |= {"fine_tune": torch.nn.Module.train, "automc": __import__("automc")}
    for code in examples(page, "python"):
        if "reward=" in code:
            shutil.rmtree("runs")
        exec(code.replace('"5m"', '"1s"'), names)
    assert {"small", "Denoising", "Climber", "load"} & names.keys()


def test_the_tutorial_goes_from_a_timm_model_and_photos_to_a_prediction(project, capsys):
    random = np.random.default_rng(0)
    for split in ("train", "validation"):
        for channel, name in enumerate(("cat", "dog")):
            (folder := project / "photos" / split / name).mkdir(parents=True)
            for at in range(12):
                pixels = random.integers(100, size=(40 + at, 50, 3)) + 120 * np.eye(3)[channel]
                Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{at}.jpg")
    shutil.copy(folder / "0.jpg", "photo.jpg")
    torch.manual_seed(0)
    model = timm.create_model("test_resnet", num_classes=2)
    optimizer, labels = torch.optim.Adam(model.parameters(), 0.01), torch.arange(8) % 2
    for _ in range(40):
        images = torch.randn(8, 3, 32, 32) / 8 - 0.6 + torch.eye(3)[labels][..., None, None]
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
    torch.save(model.state_dict(), "pets.pt")

    (config,), (code,) = examples("docs/tutorial.md", "yaml"), examples("docs/tutorial.md", "python")
    assert len(config.splitlines()) <= 10
    smaller = config.replace("resnet18", "test_resnet").replace("latency", "size")
    smaller = smaller.replace("20m}", "1h, trials: 2}\ntrain: {epochs: 0}\nspace: {bits: [8, 32]}")
    (project / "pets.yaml").write_text(smaller.replace("augment", "image: {size: 32}, augment"))
    for line in re.findall(r"(?m)^automc (.*)", "".join(examples("docs/tutorial.md", "sh"))):
        call(*line.split(), *["--seconds=0.1"] * line.startswith("bench"))
    assert summary_of(project / "runs/pets")["trials"]["completed"] == 2
    exec(code, {})
    assert capsys.readouterr().out.endswith("dog\n")
