"""The limit on `loader.on_error: skip`, without which a job could train on padding for ever."""

from streampack.errors import ShardError
from streampack.plan.cursor import Cursor


class SkipLimit:
    """Follows one rank's steps. Steps of filler alone count neither way."""

    def __init__(self, limit: int | None) -> None:
        self._limit = limit
        self._steps = 0  # in a row, with skipped samples and no sound one
        self._since = Cursor(0, 0)

    def reset(self) -> None:
        self._steps = 0

    def count(self, before: Cursor, after: Cursor, sound: int, skipped: int, problem: str) -> None:
        if sound or self._limit is None:
            self._steps = 0
            return
        if not self._steps:
            self._since = before
        self._steps += bool(skipped)
        first_whole_epoch = self._since.epoch + bool(self._since.position)
        if self._steps >= self._limit or (self._steps and after.epoch > first_whole_epoch):
            span = f"{self._steps:,} steps in a row" if self._steps >= self._limit else "a whole epoch"
            raise ShardError(
                f"For {span}, every sample of this rank was skipped, so it would train on padding. "
                f"{problem} If the data was replaced, restore it. To go on regardless, set "
                "loader.max_skipped_steps to null."
            )
