"""Tools and calls of them, in OpenAI's form."""

import json
from typing import Any

from streampack.errors import InputError
from streampack.records.checks import as_text, is_missing, parse_json, quote, with_plain_names
from streampack.records.shapes.values import JsonValues, as_list, as_object, filled, snake_name, take

_CALL_KEYS = ("name", "id", "type", "index", "call_id", "tool_use_id", "status")
_SCHEMA_KEYS = ("input_schema", "parametersjsonschema", "parameters_json_schema")


def read_tools(value: Any, values: JsonValues) -> list[dict[str, Any]]:
    tools = []
    for item in as_list(value, "'tools'"):
        given = as_object(item, "a tool")
        named = filled(given)
        if "function_declarations" in named:  # Gemini
            tools += read_tools(named["function_declarations"], values)
        elif named.keys() != {"cachepoint"}:
            tools.append(_tool(values.plain(named.get("tool_spec", given), schema=True), values))
    return tools


def _tool(tool: dict[str, Any], values: JsonValues) -> dict[str, Any]:
    if "function" not in tool:  # only Chat Completions has the wrapper
        bare = {"parameters" if snake_name(key) in _SCHEMA_KEYS else key: item for key, item in tool.items()}
        if bare.get("type") in ("function", "custom"):
            del bare["type"]
        bare.pop("cache_control", None)
        if isinstance(schema := bare.get("parameters"), dict) and schema.keys() == {"json"}:  # Bedrock
            bare["parameters"] = schema["json"]
        tool = {"type": "function", "function": bare}
    function = tool["function"]
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InputError(f"a tool has no 'name': {quote(function)}. Add one.")
    if isinstance(parameters := function.get("parameters"), str):
        function["parameters"] = values.plain(parse_json(parameters, "'parameters'"))
    return tool


def read_call(value: Any, values: JsonValues) -> dict[str, Any]:
    call = with_plain_names(as_object(value, "a tool call"))
    function = filled(as_object(call.get("function") or call, "a tool call's 'function'"))
    if not isinstance(name := function.get("name"), str) or not name:
        raise InputError(f"a tool call has no 'name': {quote(value)}. Add one.")
    arguments = take(function, ("arguments", "parameters", "args", "input"))
    others = [key for key, item in function.items() if item and key not in _CALL_KEYS]
    if arguments is None and others:
        raise InputError(f"the call of {quote(name)} has {quote(others[0])} but no 'arguments'. Rename it.")
    what = f"'arguments' in the call of {quote(name)}"
    if isinstance(arguments, str):  # Arrow cannot have touched the nulls inside a string
        arguments = as_object(arguments.strip() or "{}", what)
        as_text(json.dumps(arguments, ensure_ascii=False), what)
    else:
        arguments = values.plain(as_object({} if arguments is None else arguments, what))
    own_id = take(function, ("call_id", "tool_use_id")) or call.get("id")
    head = {} if is_missing(own_id) else {"id": as_text(own_id, "a call's id")}
    return {**head, "type": "function", "function": {"name": as_text(name, "a name"), "arguments": arguments}}
