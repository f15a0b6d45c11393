"""What a state keeps of a raw source's files, so that a resumed run can tell which are new.

A run reads its files in the order in which they joined it, whatever their names.
"""

import re
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import NamedTuple

from xxhash import xxh3_64_hexdigest

_MARK_LENGTH = 10
SAVED_RECIPE = re.compile(r"([0-9a-f]{24}(?:-\w{4}){5,7})(?:\+(lazy|\d{1,7}):((?:[0-9a-f]{10})+))?")


class KnownFiles(NamedTuple):
    recipe: str  # as `Recipe.short` gives it: of the files that were written together, or else of all
    together: int | None = None  # the first files, which are one dataset. None for all; later ones are apart.
    marks: tuple[str, ...] = ()
    is_lazy: bool = False

    @classmethod
    def parse(cls, text: str) -> "KnownFiles":
        match = SAVED_RECIPE.fullmatch(text)
        assert match  # the state was checked
        recipe, way, marks = match.groups("")
        together = 0 if way == "lazy" else int(way) if way else None
        return cls(recipe, together, tuple(re.findall("." * _MARK_LENGTH, marks)), way == "lazy")

    def __str__(self) -> str:
        if self.together is None:
            return self.recipe
        return f"{self.recipe}+{'lazy' if self.is_lazy else self.together}:{''.join(self.marks)}"

    def order_of(self, marks: Sequence[str]) -> list[int] | None:
        """Return the places of the known files among today's, and then the others. None if one is gone."""
        places = defaultdict[str, deque[int]](deque)
        for at, mark in enumerate(marks):
            places[mark].append(at)
        known = [places[mark].popleft() for mark in self.marks if places[mark]]
        others = sorted(at for left in places.values() for at in left)
        return known + others if len(known) == len(self.marks) else None


def file_mark(name: str, size: int) -> str:
    return xxh3_64_hexdigest(f"{name} {size}".encode())[:_MARK_LENGTH]
