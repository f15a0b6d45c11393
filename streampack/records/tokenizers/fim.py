"""Fill-in-the-middle: a text is cut at two characters, and its middle is moved to the end.

The orders are Megatron's. With P, S and M for the markers, they are `P prefix S suffix M middle`, and with
the suffix first `P S suffix M prefix middle`. Prepared shards depend on the cuts: never change them.
"""

from collections.abc import Collection
from fractions import Fraction
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from streampack.base.randomness import derive_key
from streampack.config.prepare import PrepareConfig
from streampack.errors import ConfigError, Option

REARRANGED = "the text was rearranged to fill in the middle"
KEPT_WHOLE = "the text spells a special token, and so was not rearranged to fill in the middle"
_KNOWN_MARKERS = (  # of the prefix, the suffix and the middle
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),
    ("<\uff5cfim\u2581begin\uff5c>", "<\uff5cfim\u2581hole\uff5c>", "<\uff5cfim\u2581end\uff5c>"),
)


class FillInMiddle(NamedTuple):
    markers: tuple[str, ...]
    rate: Fraction
    suffix_first_rate: Fraction
    seed: int

    @classmethod
    def of(
        cls, config: PrepareConfig, added: Collection[str], usual: tuple[str, ...] = ()
    ) -> "FillInMiddle | None":
        """`added` are the tokenizer's added tokens, which nothing splits or joins."""
        tokens = Option("prepare.fim_tokens")
        if not config.fim_rate:
            if config.fim_tokens:
                raise ConfigError(tokens + " has no effect without " + Option("prepare.fim_rate") + ".")
            return None
        known = (each for each in _KNOWN_MARKERS if set(each) <= set(added))
        markers = config.fim_tokens or next(known, usual)
        if len(markers) != 3 or len(set(markers).intersection(added)) != 3:
            raise ConfigError(
                "Filling in the middle needs three of the tokenizer's added tokens, which mark the prefix, "
                "the suffix and the middle. Add some if it has none, and name them in that order in "
                + tokens
                + "."
            )
        return cls(markers, Fraction(str(config.fim_rate)), Fraction(str(config.fim_spm_rate)), config.seed)

    def arrange(self, text: str) -> list[tuple[str, bool]] | None:
        """Return the parts, each with whether it is a marker; None for a text that stays as it is."""
        content = xxh3_64_intdigest(text.encode(errors="surrogatepass"))
        choice, order, *cuts = (derive_key(self.seed, "fim", content, number) for number in range(4))
        if choice >= self.rate * 2**63:
            return None
        start, end = sorted(cut % (len(text) + 1) for cut in cuts)
        prefix, suffix, middle = ((marker, True) for marker in self.markers)
        if order < self.suffix_first_rate * 2**63:
            return [prefix, suffix, (text[end:], False), middle, (text[:end], False)]
        return [prefix, (text[:start], False), suffix, (text[end:], False), middle, (text[start:end], False)]
