"""Each recipe is one package, which the rest of clipmill reaches only through the registry."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import clipmill
from clipmill.cli import COMMANDS, build_parser
from clipmill.config.train_config import RECIPE_OPTIONS
from clipmill.options.base import flag_of
from clipmill.recipes import DEFAULT_RECIPE, PACKAGES
from tests.released.observing import flags_in_help, output_of

SOURCE = Path(clipmill.__file__).parent
METHODS = re.compile(r"supcon|clipself|region_?clip|densevlm|captioner|recipe caption|\"contrastive\"", re.IGNORECASE)


def test_only_the_recipes_and_the_table_of_aliases_name_a_method():
    files = [path for path in SOURCE.rglob("*.py") if "recipes" not in path.relative_to(SOURCE).parts]
    naming = [path.relative_to(SOURCE).as_posix() for path in files if METHODS.search(path.read_text())]
    assert naming == ["options/open_clip_compat.py"]


@pytest.mark.parametrize("recipe", RECIPE_OPTIONS)
def test_help_names_each_recipe_and_shows_its_flags_only_when_it_is_chosen(recipe):
    assert re.search(rf"^  {recipe} +\w", output_of("train", "--help"), re.MULTILINE)
    added = flags_in_help("train", "--recipe", recipe) - flags_in_help("train")
    own = set(map(flag_of, RECIPE_OPTIONS[recipe].own_options()))
    assert {flag for flag in added if not flag.startswith("--no-")} == own


@pytest.mark.parametrize("command", COMMANDS)
def test_every_option_has_a_sentence_of_help(command):
    helps = {action.dest: action.help for action in build_parser(command)._actions if action.help != "==SUPPRESS=="}
    helps |= {name: field.description for name, field in clipmill.TrainConfig.model_fields.items()}
    sentences = {name: re.sub(r"\(default.*", "", text or "") for name, text in helps.items() if name != "help"}
    assert {name: text for name, text in sentences.items() if len(text.split()) < 3 or not text[0].isupper()} == {}


def test_help_does_not_import_torch():
    script = (
        "import sys; from clipmill.cli import main\ntry: main(sys.argv[1:])\nfinally: assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, "train", "--recipe", "caption", "--help"], check=True)


@pytest.mark.slow
@pytest.mark.parametrize("package", [name for name in PACKAGES if name != DEFAULT_RECIPE])
def test_a_package_can_be_removed(package, runs, tmp_path):
    copy = shutil.copytree(SOURCE, tmp_path / "src/clipmill", ignore=shutil.ignore_patterns(package, "__pycache__"))
    registry = copy / "recipes/__init__.py"
    registry.write_text(registry.read_text().replace(f'    "{package}",\n', ""))
    shutil.copy(Path(__file__).parents[2] / "pyproject.toml", tmp_path)

    def run(*words):
        environment = os.environ | {"PYTHONPATH": str(copy.parent)}
        done = subprocess.run(list(map(str, words)), cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    run(Path(sys.executable).with_name("lint-imports"), "--no-cache")
    script = """
import importlib, pkgutil, sys, clipmill.cli, clipmill.extending
for module in pkgutil.walk_packages(clipmill.__path__, "clipmill."):
    if not module.name.endswith(("__main__", "azure_blobs")):  # which needs its extra
        importlib.import_module(module.name)
assert clipmill.cli.main(sys.argv[1:]) == 0
print(*{recipe.build.__module__.split(".")[2] for recipe in clipmill.extending.RECIPES.values()})
"""
    other = DEFAULT_RECIPE if package == "caption" else "caption"
    printed = run(sys.executable, "-c", script, *runs.words(recipe=other, max_steps=1, export="native"))
    assert set(printed.splitlines()[-1].split()) == set(PACKAGES) - {package}
    assert (runs.output_dir / "run/export/README.md").is_file()
