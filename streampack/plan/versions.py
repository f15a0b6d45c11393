"""The stream of whichever plan a config follows."""

from streampack.catalog.catalog import Catalog
from streampack.config.schema import Config
from streampack.plan.cursor import PackStream
from streampack.plan.plan import Plan
from streampack.plan.planner import Planner
from streampack.plan.stream import MixedStream


def open_stream(config: Config, catalog: Catalog | None = None) -> PackStream | MixedStream:
    if config.plan_version == 1:
        return PackStream(Plan(config, catalog))
    return MixedStream(Planner(config, catalog))
