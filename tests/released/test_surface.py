"""All that 0.1.0 offered is still offered. There may be more. Never edit surface.json to make these pass."""

import json
from pathlib import Path

import pytest

import clipmill
import clipmill.extending
from tests.released import observing
from tests.released.observing import plain

SURFACE = json.loads((Path(__file__).parent / "surface.json").read_text())
OPTIONS = SURFACE["options"]
DEFAULTS = {name: option["default"] for name, option in OPTIONS.items()}
RECIPES = OPTIONS["seed"]["recipes"]
PRESETS = Path(__file__).parents[2] / "scale_configs" / "recipes"


def assert_takes_the_same_calls(now, then, what):
    """Parameters keep their names, places and defaults, and new ones are optional."""
    positional = [each[:2] for each in then if each[1] != "KEYWORD_ONLY"]
    assert [each[:2] for each in now[: len(positional)]] == positional, what
    defaults = {name: default for name, _, *default in now}
    for name, _, *default in then:
        assert name in defaults, what
        if default:
            assert defaults[name] == default, f"{name} of {what}"
    required = {name for name, kind, *default in now if not default and not kind.startswith("VAR_")}
    assert required <= {each[0] for each in then}, what


def launches_of(command):
    """A command that trains may show a recipe's flags only when it is named."""
    return [[command], *([command, "--recipe", recipe] for recipe in RECIPES if command in ("train", "demo"))]


@pytest.mark.parametrize("path", SURFACE["names"])
def test_a_name_keeps_its_parameters_and_members(path):
    thing, then = observing.find(path), SURFACE["names"][path]
    if "parameters" in then:
        assert_takes_the_same_calls(observing.parameters_of(thing), then["parameters"], path)
    if "members" in then:
        members = observing.members_of(thing)
        assert then["members"].keys() <= members.keys()
        assert set(getattr(thing, "__abstractmethods__", ())) <= set(then["abstract"])
        assert set(then["bases"]) - {"ABC", "Generic"} <= {base.__name__ for base in thing.__mro__}
        for name, parameters in then["members"].items():
            if parameters is not None:
                assert_takes_the_same_calls(observing.parameters_of(getattr(thing, name)), parameters, name)


@pytest.mark.parametrize("module", [clipmill, clipmill.extending])
def test_a_star_import_brings_the_same_names(module):
    places = (path.rpartition(".") for path in SURFACE["names"])
    assert {name for home, _, name in places if home == module.__name__} <= set(module.__all__)


def test_the_recipes_and_scales_are_there():
    assert set(RECIPES) <= clipmill.extending.RECIPES.keys()
    assert SURFACE["scales"].keys() <= set(clipmill.available_scales())
    assert {scale: clipmill.get_scale_config(scale) for scale in SURFACE["scales"]} == SURFACE["scales"]


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_option_is_an_attribute_with_its_default(recipe):
    config = clipmill.TrainConfig(recipe=recipe)
    assert {name: plain(getattr(config, name)) for name in OPTIONS} == DEFAULTS | {"recipe": recipe}


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_config_takes_the_options_of_its_recipe(recipe):
    for name, option in OPTIONS.items():
        for _, value in option["examples"] if recipe in option["recipes"] else ():
            assert plain(getattr(clipmill.TrainConfig(**{"recipe": recipe, name: value}), name)) == value, name


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_config_takes_every_option_at_its_default(recipe, tmp_path):
    """As in the config.yaml of a run, or a file from --print-config."""
    options = DEFAULTS | {"recipe": recipe}
    assert clipmill.TrainConfig(**options).recipe == recipe
    (tmp_path / "all.yaml").write_text(json.dumps(options))
    assert observing.printed_options("--config", tmp_path / "all.yaml")["recipe"] == recipe


def test_each_flag_of_train_sets_its_option():
    for name, option in OPTIONS.items():
        for words, value in option["examples"]:
            recipe = ["--recipe", option["recipes"][0]] * (name != "recipe")
            assert observing.printed_options(*recipe, *words)[name] == value, words


@pytest.mark.parametrize("command", SURFACE["arguments"])
def test_a_command_takes_its_arguments(command):
    now = {name: each for words in launches_of(command) for name, each in observing.arguments_of(*words).items()}
    then = SURFACE["arguments"][command]
    assert then.keys() - now.keys() == set()
    assert {name for name in now if now[name]["required"]} <= {name for name in then if then[name]["required"]}
    for name, argument in then.items():
        assert now[name]["nargs"] == argument["nargs"], name
        if "default" in argument:
            assert now[name].get("default") == argument["default"], name
        if "choices" in argument and "choices" in now[name]:
            assert set(argument["choices"]) <= set(now[name]["choices"]), name


@pytest.mark.parametrize("command", SURFACE["help"])
def test_help_shows_the_same_flags(command):
    shown = {flag for words in launches_of(command) for flag in observing.flags_in_help(*words)}
    assert set(SURFACE["help"][command]) - shown == set()


@pytest.mark.parametrize("line", SURFACE["exits"])
def test_an_exit_code(line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code, _, err = observing.call(*line.split())
    assert code == SURFACE["exits"][line], err


def test_the_exit_codes_of_errors():
    assert clipmill.ClipmillError.exit_code == 1
    assert clipmill.InputError.exit_code == 2


@pytest.mark.parametrize("line", SURFACE["jobs"])
def test_a_command_line_gives_the_same_options_and_run_name(line, monkeypatch):
    """Under another name, the same command would begin anew instead of resuming."""
    monkeypatch.chdir("/")
    words = observing.words_of(line, PRESETS)
    then, printed = SURFACE["jobs"][line], observing.printed_options(*words)
    assert {name: printed.get(name, DEFAULTS[name]) for name in DEFAULTS} == DEFAULTS | then["options"]
    assert observing.run_name(*words) == then["name"]
