"""What a saved run is compared by."""

from streampack.catalog.catalog import Catalog
from streampack.catalog.selection import Selection
from streampack.config.schema import Config
from streampack.plan.phases import asked_of
from streampack.plan.settings import digest, plan_settings

SELECTING = ("where", "holdout", "exclude", "split")


class Identity:
    def __init__(self, config: Config, catalog: Catalog, selection: Selection) -> None:
        self._config, self._catalog = config, catalog
        self._names = [source.name for source in catalog.sources]
        counts = [len(source.shards) for source in catalog.sources]
        self.shards = [(count, self.first_shards(number, count)) for number, count in enumerate(counts)]
        self._selection, self._by_phase = selection, dict[int, list[dict[str, float | str]]]()
        self._selections = [self.selected(number, count) for number, count in enumerate(counts)]
        settings = plan_settings(config)
        self.packing = digest(
            {
                key: value
                for key, value in settings.items()
                if key.startswith("packing.") and key != "packing.max_input_seq_length"
            }
        )
        phases = range(len(config.phases))
        by_phase = [
            (config.phases[phase].tokens, config.widths[phase], self.of_sources(phase)) for phase in phases
        ]
        self.data = digest([self._names, self.shards, self._selections], 32)
        self.settings = digest([self.data, settings, by_phase], 24)

    def first_shards(self, number: int, count: int) -> str:
        """A digest of the contents of a source's first shards."""
        summaries = (
            self._catalog.shards[shard].summary for shard in self._catalog.sources[number].shards[:count]
        )
        return digest([(each.digest, each.tokens, each.loss_tokens) for each in summaries])

    def selected(self, number: int, count: int) -> dict[str, str]:
        """What is selected from a source's first shards."""
        own, shards = self._selection.describe(number, count), self._catalog.sources[number].shards[:count]
        left_out = [
            (at, each) for at, shard in enumerate(shards) if (each := self._catalog.shards[shard].excluded)
        ]
        return own | ({"split": digest(left_out)} if left_out else {})  # by the folder's own split

    def of_sources(self, phase: int) -> list[dict[str, float | str]]:
        """Each one's settings in a phase, without those that are unset."""
        if phase in self._by_phase:
            return self._by_phase[phase]
        found = self._by_phase[phase] = []
        asked = asked_of(self._config, self._names, phase)
        for (weight, passes), source, own in zip(
            asked, self._config.data.sources, self._selections, strict=True
        ):
            amounts = {"weight": weight, "passes": passes, "max_passes": source.max_passes}
            found.append({key: value for key, value in amounts.items() if value is not None} | own)
        return found

    def of_pieces(self, number: int) -> str:
        """A digest of all but the width that decides a source's pieces."""
        return digest([self.shards[number], self._selections[number], self.packing], 24)

    def past(self, phase: int) -> str:
        """A digest of the phases before one. A key that a later release adds does not change it."""
        return digest([each.model_dump(exclude_defaults=True) for each in self._config.phases[:phase]])
