"""A program that was written for commit 1020850 finds every name of `api.txt`, and its calls still bind."""

import ast
from pathlib import Path
from typing import NamedTuple

import pytest
from released import api

LINES = Path(__file__).with_name("api.txt").read_text().splitlines()
NAMES = dict(line.partition(" ")[::2] for line in LINES if not line.startswith(("$", "command ")))


class Parameters(NamedTuple):
    positional: list[str]
    by_keyword: set[str]
    #: The source text of each parameter's default, or None if the parameter is required.
    defaults: dict[str, str | None]
    takes_args: bool
    takes_kwargs: bool


def parse(signature):
    found = ast.parse(f"def function{signature}: pass").body[0].args
    positional = found.posonlyargs + found.args
    defaults = [None] * (len(positional) - len(found.defaults)) + found.defaults + found.kw_defaults
    return Parameters(
        [each.arg for each in positional],
        {each.arg for each in found.args + found.kwonlyargs},
        {each.arg: default and ast.unparse(default) for each, default in zip(positional + found.kwonlyargs, defaults)},
        found.vararg is not None,
        found.kwarg is not None,
    )


def accepts_old_calls(old_signature, new_signature):
    """Whether each call that bound to the old signature gives its parameters the same values in the new signature."""
    old, new = parse(old_signature), parse(new_signature)
    # A parameter that could only be passed by position may have a new name.
    renamed = {was: now for was, now in zip(old.positional, new.positional) if was not in old.by_keyword}
    positional = [renamed.get(name, name) for name in old.positional]
    defaults = {renamed.get(name, name): default for name, default in old.defaults.items()}
    return (
        # A new positional parameter would take the first of the old `*args`.
        (new.positional if old.takes_args else new.positional[: len(positional)]) == positional
        and old.by_keyword <= new.by_keyword
        and all(new.defaults[name] == default for name, default in defaults.items() if default is not None)
        and all(default is not None for name, default in new.defaults.items() if name not in defaults)
        and (new.takes_args or not old.takes_args)
        and (new.takes_kwargs or not old.takes_kwargs)
    )


def breakage(name, old):
    try:
        new = api.describe(name)
    except (ImportError, AttributeError):
        return "is gone"
    if old.startswith("(") and new.startswith("("):
        return None if accepts_old_calls(old, new) else f"took {old}, and now takes {new}"
    return None if old in ("", new) else f"was {old}, and is now {new or 'something else'}"


def test_every_name_is_there_and_takes_the_old_calls():
    assert [f"{name} {problem}" for name, old in NAMES.items() if (problem := breakage(name, old))] == []


def test_every_variable_is_there_with_its_default():
    assert {line for line in LINES if line.startswith("$")} - set(api.variables()) == set()


def test_every_command_and_flag_is_there():
    assert {line for line in LINES if line.startswith("command ")} - set(api.commands()) == set()


@pytest.mark.parametrize(
    ("old", "new", "is_accepted"),
    [
        ("(a, b=1)", "(a, b=1, c=2, *, d=3)", True),
        ("(a, *, b=1)", "(a=0, b=1)", True),
        ("(a, /)", "(x)", True),
        ("(a)", "(x)", False),
        ("(a)", "(a, /)", False),
        ("(a, b)", "(b, a)", False),
        ("(a, b=1)", "(a, *, b=1)", False),
        ("(a, b=1)", "(a, b=2)", False),
        ("(a, b=1)", "(a, b)", False),
        ("(a, *, b=1)", "(a)", False),
        ("(a)", "(a, *, b)", False),
        ("(a, *rest)", "(a, b=1, *rest)", False),
        ("(a, *rest)", "(a)", False),
        ("(a, **options)", "(a)", False),
    ],
)
def test_the_comparison_of_signatures(old, new, is_accepted):
    assert accepts_old_calls(old, new) == is_accepted
