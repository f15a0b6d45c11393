"""How a batch is cut into micro-batches."""

from dataclasses import dataclass, fields, replace
from numbers import Integral
from typing import Any, get_args

from streampack.config.schema import MicroBatchConfig
from streampack.errors import ConfigError, did_you_mean

# The config's `mb_spec` has the same fields, and is where their choices and most defaults are defined.
_DEFAULTS = MicroBatchConfig()
_ALGORITHMS = get_args(MicroBatchConfig.model_fields["packing_algorithm"].annotation)


@dataclass(frozen=True)
class MicroBatchSpec:
    """Limits on the micro-batches of one batch.

    Attributes:
        max_tokens_per_mb: No micro-batch holds more tokens. None sets no limit.
        n_mbs: The least number of micro-batches; the token limit may call for more. None means 1.
        n_mbs_divisor: The number of micro-batches is a multiple of this.
        granularity: This many adjacent samples stay together.
        packing_algorithm: "ffd" fills micro-batches one by one; "kk" balances their tokens; "auto", which
            is a loader's default, keeps packs whole where they fit, and else balances.
        static: All of a loader's micro-batches have the same shapes. It is set in the loader's config.
    """

    max_tokens_per_mb: int | None = _DEFAULTS.max_tokens_per_mb
    n_mbs: int | None = _DEFAULTS.n_mbs
    n_mbs_divisor: int = _DEFAULTS.n_mbs_divisor
    granularity: int = _DEFAULTS.granularity
    packing_algorithm: str = "ffd"
    static: bool = False

    def __post_init__(self) -> None:
        for name in ("max_tokens_per_mb", "n_mbs", "n_mbs_divisor", "granularity"):
            value, optional = getattr(self, name), name in ("max_tokens_per_mb", "n_mbs")
            if value is None and optional:
                continue
            if isinstance(value, bool) or not isinstance(value, Integral) or not 1 <= int(value) < 1 << 61:
                allowed = "a positive integer or None" if optional else "a positive integer"
                raise ConfigError(f"{name} must be {allowed}, but is {value!r}.")
            object.__setattr__(self, name, int(value))
        if self.packing_algorithm not in _ALGORITHMS:
            raise ConfigError(
                f"packing_algorithm must be {', '.join(map(repr, _ALGORITHMS[:-1]))} or {_ALGORITHMS[-1]!r}, "
                f"but is {self.packing_algorithm!r}." + did_you_mean(str(self.packing_algorithm), _ALGORITHMS)
            )

    @classmethod
    def new(cls, spec: "MicroBatchSpec", **changes: Any) -> "MicroBatchSpec":
        """A copy of `spec` with some fields changed."""
        names = [field.name for field in fields(spec)]
        for name in changes:
            if name not in names:
                raise ConfigError(
                    f"MicroBatchSpec has no field {name!r}.{did_you_mean(name, names)} "
                    f"Its fields are {', '.join(names)}."
                )
        return replace(spec, **changes)
