"""Lists what programs may rely on: public names, arguments, commands, flags and config keys."""

import dataclasses
import functools
import importlib
import inspect
import pkgutil

import typer
from pydantic import BaseModel

import streampack
import streampack.integrations
from streampack.cli.main import app
from tests.support import make_config

# A batch is made by a loader, never by users, and the manual names no `layout`.
_NOT_PUBLIC = ("PackedBatch(", "batch.layout")


def _arguments(name, function):
    """An argument's place matters where it can be passed by position."""
    yield name
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    for place, parameter in enumerate(parameters):
        by_position = parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
        if by_position:
            yield f"{name}({parameter.name} at {place})"
        else:
            yield f"{name}({parameter.name})"
        if parameter.default is not parameter.empty:
            yield f"{name}({parameter.name}={parameter.default!r})"


def _is_ours(member):
    return getattr(member, "__module__", "").startswith("streampack")


def _members(name, kind):
    yield name
    if _is_ours(kind.__init__):
        yield from _arguments(name, kind.__init__)
    yield from (f"{name}.{field}" for field in getattr(kind, "_fields", ()))
    for owner in filter(_is_ours, kind.__mro__):
        for member_name, member in vars(owner).items():
            inherited = any(hasattr(base, member_name) for base in kind.__mro__ if not _is_ours(base))
            if member_name.startswith("_") or inherited:
                continue
            if isinstance(member, property | functools.cached_property):
                yield f"{name}.{member_name}"
            elif inspect.isroutine(member):
                yield from _arguments(f"{name}.{member_name}", getattr(kind, member_name))


def _names():
    modules = [streampack]
    for found in pkgutil.iter_modules(streampack.integrations.__path__, "streampack.integrations."):
        if found.name != "streampack.integrations.torchtitan":  # which `dev` does not install
            modules.append(importlib.import_module(found.name))
    for module in modules:
        for name in getattr(module, "__all__", ()):
            value = getattr(module, name)
            describe = _members if isinstance(value, type) else _arguments
            yield from describe(f"{module.__name__}.{name}", value)


def _attributes(name, value):
    names = set(getattr(value, "__dict__", ()))
    names |= {each for each, member in inspect.getmembers(type(value)) if isinstance(member, property)}
    if dataclasses.is_dataclass(value):
        names |= {field.name for field in dataclasses.fields(value)}
    return (f"{name}.{each}" for each in names if not each.startswith("_"))


def _returned_objects(folder):
    with streampack.ShardWriter(folder) as writer:
        writer.write({"input_ids": [1, 2, 3]})
    loader = streampack.PackedLoader(make_config(folder))
    objects = {
        "writer": writer,
        "writer.manifest": writer.manifest,
        "loader": loader,
        "loader.stats": loader.stats,
        "loader.stats.overlong": loader.stats.overlong,
        "loader.stats.sources[]": loader.stats.sources[0],
        "batch": next(iter(loader)),
        "stream": streampack.pack_stream([], 4),
        "bins": streampack.pack_lengths([1], 4),
    }
    for name, value in objects.items():
        yield from _attributes(name, value)
    yield from (f"loader.stats.as_dict()[{key}]" for key in loader.stats.as_dict())
    yield from (f"writer.manifest.info[{key}]" for key in writer.manifest.info)


def _commands():
    root = typer.main.get_command(app)
    for name, command in {"": root, **root.commands}.items():
        prefix = f"streampack {name}".strip()
        yield prefix
        positional = [each for each in command.params if each.param_type_name == "argument"]
        yield from (f"{prefix} {each.name} at {place}" for place, each in enumerate(positional))
        for option in command.params:
            if option not in positional:
                yield from (f"{prefix} {flag}={option.default!r}" for flag in option.opts)


def _config_keys():
    schema = streampack.Config.model_json_schema()

    def keys(model, prefix):
        for name, field in model.model_fields.items():
            if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
                yield from keys(field.annotation, f"{prefix}{name}.")
                continue
            yield f"config {prefix}{name}"
            if not field.is_required():
                yield f"config {prefix}{name}={field.default!r}"
            described = schema["$defs"].get(model.__name__, schema)["properties"].get(name, {})
            for option in [described, *described.get("anyOf", ())]:
                yield from (f"config {prefix}{name}: {choice}" for choice in option.get("enum", ()))

    yield from keys(streampack.Config, "")
    (source,) = streampack.load_config(make_config("shards")).data.sources
    yield from keys(type(source), "data.sources[].")


def list_surface(scratch):
    """One line for each fact. `scratch` is a folder to write a dataset into."""
    lines = {*_names(), *_returned_objects(scratch), *_commands(), *_config_keys()}
    return sorted(line for line in lines if not any(part in line for part in _NOT_PUBLIC))
