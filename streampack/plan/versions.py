"""The stream of whichever plan a config follows."""

from streampack.catalog.catalog import Catalog
from streampack.config.schema import Config
from streampack.plan.mix.mixer import Mixer
from streampack.plan.mix.stream import MixedStream
from streampack.plan.plan import Plan
from streampack.plan.stream import PackStream


def open_stream(config: Config, catalog: Catalog | None = None) -> PackStream | MixedStream:
    if config.plan_version == 1:
        return PackStream(Plan(config, catalog))
    return MixedStream(Mixer(config, catalog))
