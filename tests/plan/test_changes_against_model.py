"""Random sequences of changes, checked token by token."""

import itertools
import json
import random

import pytest

from streampack import PackedLoader
from streampack.plan import source as source_module
from tests.plan.support import (
    Ledger,
    config_of,
    pieces_of,
    restored,
    saved,
    shrink_chunks,
    without_course,
    write_source,
)
from tests.support import endlessly, seeds

ALGORITHMS = ["tight", "tight", "first_fit_decreasing", "concatenative", "wrapped"]


class World:
    """A run's data and settings, which change at random."""

    def __init__(self, folder, seed):
        self.folder, self.rng, self.next = folder, random.Random(seed), 0
        self.lengths, self.own, self.listed, self.ledgers, self.excluded = {}, {}, [], {}, []
        self.width, self.packing, self.data = 64, {}, {"seed": seed}
        self.by_weight = seed % 3 > 0
        for _ in range(2):
            self.add_source()

    def write(self, name, count):
        longest = self.rng.choice([20, 60, 400])
        lengths = [self.rng.randint(1, self.rng.choice([20, longest])) for _ in range(count)]
        written = write_source(self.folder / name, lengths, self.next, append=True)
        self.next += count
        self.lengths[name] = self.lengths.get(name, {}) | written
        return written

    def add_source(self):
        name = f"s{len(self.own)}"
        self.write(name, self.rng.randint(30, 90))
        self.own[name], self.ledgers[name] = {"weight": 1} if self.by_weight else {}, Ledger()
        self.listed.insert(self.rng.randint(0, len(self.listed)), name)

    def change(self):
        """Returns the samples that were appended."""
        rng = self.rng
        name, kind = rng.choice(self.listed), rng.randrange(11)
        if kind == 0 and self.by_weight:
            self.own[name]["weight"] = rng.choice([0, 0.3, 1, 5])
        elif kind == 0:
            self.own[name]["passes"] = rng.choice([0.5, 1, 2])
        elif kind == 1 and len(self.own) < 4:
            self.add_source()
        elif kind == 2:
            other = rng.choice(list(self.own))
            self.listed = (
                [each for each in self.listed if each != other]
                if other in self.listed
                else [*self.listed, other]
            )
            self.listed = self.listed or [other]
        elif kind == 3:
            return self.write(name, rng.randint(1, 30))
        elif kind == 4:
            self.excluded.append((name, rng.choice(list(self.lengths[name])[20:])))
        elif kind == 5:
            self.own[name]["where"] = f"score >= {rng.randint(0, 7)}"
        elif kind in (6, 7):
            self.width = rng.choice([16, 24, 64, 100, 128])
        elif kind == 8:
            self.packing = {
                "algorithm": (algorithm := rng.choice(ALGORITHMS)),
                "packing_buffer_size": rng.choice([None, 4, 32, "auto"]),
                "max_sequences_per_bin": None if algorithm == "wrapped" else rng.choice([None, 3]),
                "make_sequence_length_divisible_by": rng.choice([1, 4]),
            }
        elif kind == 9:
            phases = [
                {"tokens": rng.randint(50, 9000), "max_input_seq_length": rng.choice([None, 32, 80])}
                for _ in range(rng.randint(0, 8))
            ]
            self.data |= {"phases": phases, "epoch_tokens": rng.choice([None, None, 20_000])}
        else:
            self.data |= {
                "seed": rng.randrange(9),
                "lanes": rng.choice([1, 2, 3]),
                "shuffle": rng.random() < 0.8,
            }
        return {}

    def config(self, appended=()):
        if self.by_weight and not any(self.own[name]["weight"] for name in self.listed):
            self.own[self.listed[0]]["weight"] = 1
        for name in self.listed:
            least = int(self.own[name].get("where", "0").split()[-1])
            chosen = {
                n: own
                for n, own in self.lengths[name].items()
                if n % 10 >= least and (name, n) not in self.excluded
            }
            self.ledgers[name].select(chosen, appended)
        sources = {name: (self.folder / name, self.own[name]) for name in self.listed}
        exclude = [f"{name}/n{number}" for name, number in self.excluded if name in self.listed]
        loader = {"endless": self.rng.random() < 0.5, "batch_size": self.rng.randint(1, 4)}
        return config_of(sources, self.width, loader, self.packing, exclude=exclude, **self.data)


@pytest.mark.slow
@pytest.mark.parametrize("seed", seeds(12, usual=(0, 1, 8, 9)))
def test_no_change_repeats_or_loses_a_token_and_every_state_resumes(tmp_path, monkeypatch, seed):
    if seed >= 8:
        shrink_chunks(monkeypatch)
    elif seed % 2:  # several segments and lanes, even of this little data
        monkeypatch.setattr(source_module, "_SEGMENT_POSITIONS", (8, 24))
        monkeypatch.setattr(source_module, "_LANE_PACKS", 2)
    world, state, appended = World(tmp_path, seed), None, {}
    for _ in range(30):
        loader = PackedLoader(config := world.config(appended))
        if state:
            loader.load_state_dict(state, allow_changes=True)
        steps, states = [], [saved(loader)]
        for batch in itertools.islice(endlessly(loader), world.rng.choice([0, 1, 3, 10, 25])):
            steps.append(pieces_of(batch))
            states.append(saved(loader))
            for number, name in enumerate(loader.source_names):
                world.ledgers[name].receive_step(own for source, *own in steps[-1] if source == number)
        state, at = states[-1], world.rng.randrange(len(states))
        assert len(json.dumps(without_course(state))) < 2048 + 1024 * len(world.listed)
        again = restored(config, states[at])
        assert saved(again) == states[at]
        assert [pieces_of(batch) for batch in itertools.islice(endlessly(again), len(steps) - at)] == steps[
            at:
        ]
        assert saved(again) == state
        appended = world.change()
    assert sum(ledger.passes for ledger in world.ledgers.values()) > 1
