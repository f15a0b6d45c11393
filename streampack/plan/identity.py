"""The digests by which a saved run is compared with today's data and settings."""

from collections import Counter

from streampack.catalog.catalog import Catalog
from streampack.catalog.selection import Selection
from streampack.config.schema import Config
from streampack.plan.phases import amounts_of
from streampack.plan.settings import digest, plan_settings

SELECTING = ("where", "holdout", "exclude", "split")


class Identity:
    """No digest depends on where the data lies, and so none depends on a name that was taken from a path."""

    def __init__(self, config: Config, catalog: Catalog, selection: Selection) -> None:
        self._config, self._catalog, self._selection = config, catalog, selection
        self._by_phase: dict[int, list[dict[str, float | str]]] = {}
        sources = catalog.sources
        self.shards = [(len(source.shards), catalog.digest_of(source.shards)) for source in sources]
        self._selections = [self.selected(number, len(each.shards)) for number, each in enumerate(sources)]
        settings = plan_settings(config)
        self.packing = digest(
            {
                key: value
                for key, value in settings.items()
                if key.startswith("packing.") and key != "packing.max_input_seq_length"
            }
        )
        phases = range(len(config.phases))
        by_phase: list[object] = [
            (config.phases[phase].tokens, config.widths[phase], self.of_sources(phase)) for phase in phases
        ]
        by_phase += [config.global_batch_sizes(0)] * config.has_phase_sizes
        names = [source.config.name for source in sources]
        self.data = digest([names, self.shards, self._selections], 32)
        self.settings = digest([self.data, settings, by_phase], 24)

    def shuffle_names(self) -> list[str]:
        """What seeds each source's shuffle: the name that the user gave it, or else its first shard."""
        names, uses = [], Counter[str]()
        for source in self._catalog.sources:
            name = source.config.name or f"shard {self._catalog.digest_of(source.shards[:1])}"
            names.append(f"{name} {uses[name]}" if uses[name] else name)
            uses[name] += 1
        return names

    def selected(self, number: int, count: int) -> dict[str, str]:
        """Short texts that say what is selected from the first `count` shards of a source."""
        texts, shards = self._selection.describe(number, count), self._catalog.sources[number].shards[:count]
        left_out = [
            (at, each) for at, shard in enumerate(shards) if (each := self._catalog.shards[shard].excluded)
        ]
        return texts | ({"split": digest(left_out)} if left_out else {})  # by the folder's own split

    def of_sources(self, phase: int) -> list[dict[str, float | str]]:
        """Each source's settings in a phase, without those that are unset."""
        if phase not in self._by_phase:
            sources, settings = self._catalog.sources, []
            asked = amounts_of(self._config, sources, phase)
            for (weight, passes), source, selected in zip(asked, sources, self._selections, strict=True):
                amounts: dict[str, float | str | None]
                amounts = {"weight": weight, "passes": passes, "max_passes": source.config.max_passes}
                amounts |= {"prepare": source.lazy.recipe} if source.lazy else {}
                settings.append(
                    {key: value for key, value in amounts.items() if value is not None} | selected
                )
            self._by_phase[phase] = settings
        return self._by_phase[phase]

    def of_pieces(self, number: int) -> str:
        """A digest of all but the width that decides a source's pieces."""
        return digest([self.shards[number], self._selections[number], self.packing], 24)

    def past(self, phase: int) -> str:
        """A digest of the phases before one. A key that a later release adds does not change it."""
        return digest([each.model_dump(exclude_defaults=True) for each in self._config.phases[:phase]])
