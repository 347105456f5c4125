"""Every name that a program can depend on, one to a line. What must be given ends in `!`."""

import argparse
import inspect
from dataclasses import is_dataclass
from typing import get_args

import msgspec
import typer

import edgefleet
from edgefleet import plugins
from edgefleet.cli.main import app
from edgefleet_agent import cli as agent_cli
from edgefleet_agent.config import Config
from edgefleet_builder.report import Report
from edgefleet_builder.spec import Spec
from edgefleet_ota.topics import Channel, topic
from edgefleet_server.api.app import operator_app
from edgefleet_server.dashboard.app import dashboard_app
from edgefleet_targets.pipeline_spec import ImageSpec
from edgefleet_targets.profiles import Target, builtin_targets


def offered():
    return {
        *_commands(typer.main.get_command(app), "edgefleet"),
        *_agent_commands(agent_cli._parser(), "edgefleet-agent"),
        *_routes(operator_app(None, dashboard_app()).openapi()),
        *(line for module in (edgefleet, plugins) for line in _python(module)),
        *_keys(Spec, "spec"),
        *_keys(ImageSpec, "spec.input"),
        *_keys(Target, "profile"),
        *_keys(Config, "agent.toml"),
        *_keys(Report, "report.json"),
        *(f"target {name}" for name in builtin_targets()),
        *(f"topic {topic('DEVICE', channel)}" for channel in Channel),
    }


def _line(owner, name, required=False):
    return f"{owner} {name}{'!' * bool(required)}"


def _commands(command, name):
    yield name
    for parameter in command.params:
        for option in (*parameter.opts, *parameter.secondary_opts):
            yield _line(name, option, parameter.required)
    for verb, inner in getattr(command, "commands", {}).items():
        yield from _commands(inner, f"{name} {verb}")


def _agent_commands(parser, name):
    yield name
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for verb, inner in action.choices.items():
                yield from _agent_commands(inner, f"{name} {verb}")
        else:
            yield from (_line(name, it, action.required) for it in action.option_strings)


def _routes(document):
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            yield (route := f"{method.upper()} {path}")
            for it in operation.get("parameters", ()):
                yield _line(route, it["name"], it.get("required"))
    for name, schema in document["components"]["schemas"].items():
        yield from (_line(f"schema {name}", key) for key in schema.get("properties", ()))


def _python(module):
    for name in module.__all__:
        yield (whole := f"{module.__name__}.{name}")
        thing = getattr(module, name)
        if inspect.isfunction(thing) or is_dataclass(thing):
            yield from _parameters(thing, whole)
        for member, value in inspect.getmembers(thing if inspect.isclass(thing) else None):
            is_ours = inspect.isfunction(value) or inspect.ismethod(value)
            if is_ours and (member in ("__init__", "__call__") or member[0] != "_"):
                yield f"{whole}.{member}"
                yield from _parameters(value, f"{whole}.{member}")


def _parameters(function, name):
    for place, it in enumerate(inspect.signature(function).parameters.values()):
        if it.name != "self" and it.kind not in (it.VAR_POSITIONAL, it.VAR_KEYWORD):
            position = "" if it.kind is it.KEYWORD_ONLY else f"@{place}"
            yield _line(name, it.name + position, it.default is it.empty)


def _keys(kind, name):
    for field in msgspec.structs.fields(kind):
        yield _line(name, field.name)
        for inner in (field.type, *get_args(field.type)):
            if hasattr(inner, "__struct_fields__"):
                yield from _keys(inner, f"{name}.{field.name}")
