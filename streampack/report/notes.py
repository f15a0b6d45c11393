"""What a loader would warn of is a note in a report."""

import contextlib
import warnings
from collections.abc import Iterator


@contextlib.contextmanager
def noting(notes: list[str]) -> Iterator[None]:
    """Adds each different `UserWarning` to the notes, instead of printing it."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        yield
    for each in caught:
        if each.category is not UserWarning:
            warnings.warn_explicit(each.message, each.category, each.filename, each.lineno)
        elif str(each.message) not in notes:
            notes.append(str(each.message))
