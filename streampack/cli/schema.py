"""`streampack schema`: the config's JSON Schema, for editors."""

import json

from streampack.base.console import say


def schema() -> None:
    """Print the JSON Schema of a config file."""
    from streampack.config.schema import Config

    say(json.dumps(Config.model_json_schema(), indent=1))
