"""Looking at clipmill from outside. The scripts store what these functions see of a release; the tests look again."""

import argparse
import contextlib
import dataclasses
import importlib
import inspect
import io
import json
import re
from pathlib import Path
from unittest import mock

import torch
from PIL import Image

import clipmill
from clipmill.cli import main

MODULES = ("clipmill", "clipmill.extending", "clipmill.models.captioning.parts")


def call(*words):
    """The exit code, the output and the errors of a command."""
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        try:
            code = main(list(map(str, words)))
        except SystemExit as stop:
            code = stop.code
    return code, out.getvalue(), err.getvalue()


def output_of(*words):
    code, out, err = call(*words)
    assert code == 0, err
    return out


def plain(value):
    return json.loads(json.dumps(value, default=lambda options: options.model_dump(mode="json")))


def find(path):
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(module), name)


def parameters_of(function):
    """`[name, kind]`, followed by the default if there is one. A default that is no plain value is `...`."""

    def default(value):
        return repr(value) if isinstance(value, str | int | float | tuple | None) else "..."

    return [
        [each.name, each.kind.name, *([] if each.default is each.empty else [default(each.default)])]
        for each in inspect.signature(function).parameters.values()
        if each.name != "self"
    ]


def members_of(kind):
    """The public members that clipmill gives a class: a method's parameters, or None for any other."""
    names = {field.name for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else set()
    for base in kind.__mro__:
        if base.__module__.startswith("clipmill"):
            names |= {*vars(base), *inspect.get_annotations(base)}
    public = sorted(name for name in names if not name.startswith("_") or name in ("__len__", "__getitem__"))
    fields = getattr(kind, "__dataclass_fields__", ())
    methods = {name for name in public if inspect.isfunction(getattr(kind, name, None)) and name not in fields}
    return {name: parameters_of(getattr(kind, name)) if name in methods else None for name in public}


def arguments_of(*command):
    """What the parser behind `COMMAND --help` takes, hidden flags included. Positional ones go by their place."""
    with mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True) as print_help:
        output_of(*command, "--help")
    actions = print_help.call_args.args[0]._actions
    positional = [action for action in actions if not action.option_strings]
    return {
        name: {"nargs": action.nargs, "required": action.required}
        | ({"choices": list(action.choices)} if action.choices else {})
        | ({"default": action.default} if _has_fixed_default(action) else {})
        for action in actions
        for name in action.option_strings or [f"argument {positional.index(action) + 1}"]
    }


def _has_fixed_default(action):
    is_plain = type(action.default) in (int, float, str) and action.default != argparse.SUPPRESS
    return is_plain and "-j" not in action.option_strings


def flags_in_help(*command):
    return set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", output_of(*command, "--help")))


def words_of(line, presets):
    words = [word.replace("PRESETS", str(presets)) for word in line.split()]
    return words if {"--config", "--data-dir"} & set(words) else [*words, "--train-data", "data"]


def printed_options(*words):
    return json.loads(output_of("train", *words, "--print-config", "--json"))


def run_name(*words):
    """Refusing to mirror a run into itself names its folder, before any model or data is needed."""
    _, _, err = call("train", *words, "--dry-run", "--output-dir", "/example", "--remote-sync", "/example")
    named = re.search(r"/example/(\S+)", err)
    assert named, err
    return named[1]


def metrics_of(run):
    """Losses, gradient norms, rates and scores, as `step/name`."""
    lines = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
    return {
        f"{line['step']}/{name}": value
        for line in lines
        for name, value in line.items()
        if re.search(r"loss|^grad_norm$|^lr$|scale$|^damaged_samples$|^eval/length$", name)
    }


def samples_of(run, step, imports):
    allowed = [word for path in imports for word in ("--allow-import", path)]
    lines = output_of("samples", run, "--step", step, "--json", *allowed).splitlines()
    return [[entry["key"], entry["caption"]] for entry in map(json.loads, lines)]


@torch.no_grad()
def features_of(run, **how):
    """A few numbers that depend on every part of a stored model."""
    model, transform, tokenizer = clipmill.load(run, **how)
    pictures, tokens = transform(Image.radial_gradient("L").convert("RGB"))[None], tokenizer(["a red dog"])
    if not hasattr(model, "encode_text"):
        return model(pictures, tokens.clamp(min=0))[0, 2, :8].tolist()
    return model.encode_image(pictures)[0, :4].tolist() + model.encode_text(tokens)[0, :4].tolist()
