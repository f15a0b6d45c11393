"""A reference model's log-probs, computed once and stored beside the shards.

They are a container (`base/container.py`) named `reference-DIGEST.logprobs`. Its column `sequences` has the
XXH3-64 of each sequence's tokens and loss mask, and `logprobs` has that sequence's sum as float32. A file
that is lost or damaged is computed again.
"""

import contextlib
import json
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_64_intdigest, xxh3_128

from streampack.base.checks import FormatError, check
from streampack.base.container import Container, Format
from streampack.batch.data import by_token, real_numbers, trained_tokens
from streampack.batch.packed import PackedBatch
from streampack.batch.tensors.spans import upload
from streampack.catalog.opening import open_sources
from streampack.config.schema import Config
from streampack.errors import ConfigError, InputError, StorageError
from streampack.integrations._reference_model import from_all_ranks, reshard, whole_on_host
from streampack.loader.loader import PackedLoader
from streampack.plan.old_states import old_fingerprint
from streampack.storage.files import open_storage
from streampack.storage.urls import absolute, is_local, join

LOGPROBS_FORMAT = Format(b"SPLOGPS\0")
# The settings that decide which tokens a sequence keeps.
_CUTTING = ("max_input_seq_length", "overlong", "share_prefix", "make_sequence_length_divisible_by")
# So do these, which name a file only if they are set.
_LIMITS = ("max_sample_length", "max_images_per_bin", "max_clips_per_bin")
_NOT_THE_MODEL: tuple[str, ...] = ("_name_or_path", "transformers_version", "use_cache", "architectures")
_NOT_THE_MODEL += ("base_model_name_or_path", "inference_mode", "peft_version")
_log = logging.getLogger("streampack")


def model_digest(model: Any, precision: Any, fields: Sequence[str], adapters: Sequence[str]) -> str:
    """Of the weights and configs of the model with these adapters, and the names of its further fields.

    All ranks call it. It is the same however the model is sharded.
    """
    digest = xxh3_128(" ".join([repr(precision), *sorted(fields)]).encode())
    of_adapters = getattr(model, "peft_config", {})
    for config in (getattr(model, "config", None), *(of_adapters[name] for name in adapters)):
        if config is not None and hasattr(config, "to_dict"):
            described = {
                name: value for name, value in config.to_dict().items() if name not in _NOT_THE_MODEL
            }
            digest.update(json.dumps(described, sort_keys=True, default=_as_json).encode())
    reshard(model)
    unused, is_whole = of_adapters.keys() - set(adapters), True
    for name, weight in model.named_parameters():
        if unused.isdisjoint(name.split(".")):
            whole = whole_on_host(weight)
            is_whole &= not whole.is_meta
            if is_whole:
                digest.update(whole.contiguous().view(-1).view(torch.uint8).numpy().data)
    # Under FSDP, only the first rank need have loaded the weights.
    if (first := from_all_ranks(digest.hexdigest() if is_whole else None)[0]) is None:
        raise ConfigError(
            "Some of the reference's weights are offloaded, so nothing would tell its stored log-probs from "
            "another model's. Load it without offloading, or turn precompute_ref_log_probs off."
        )
    return str(first)


def _as_json(value: Any) -> Any:
    return sorted(value) if isinstance(value, set) else str(value)


def _identities(batch: PackedBatch) -> np.ndarray:
    """A sequence is known by its tokens, its loss mask and its media, whatever its key, order or batch."""
    ids, trains = by_token(batch, batch.input_ids), trained_tokens(batch)
    marked = (2 * ids + trains).cpu().numpy()
    parts = np.split(marked, np.cumsum(batch.sequences.real().length))[:-1]
    for media in batch.media:
        numbers = real_numbers(batch).tolist()
        parts = [np.append(part, media.digests_of(at)) for part, at in zip(parts, numbers, strict=True)]
    return np.array([xxh3_64_intdigest(part.data) for part in parts], np.uint64)


def _each_source_once(config: Config) -> Iterator[Config]:
    """Configs that together give every sample, whatever the weights and the length of an epoch."""
    loader = config.loader.model_copy(update={"tail": "pad", "endless": False})
    if config.service.urls:  # the workers decide the stream
        yield config.model_copy(update={"loader": loader})
        return
    once: dict[str, str | None] = {"weight": None, "passes": None, "max_passes": None}
    sources = tuple(
        source.model_copy(update=once if source.metadataset == "ignore" else once | {"metadataset": "once"})
        for source in config.data.sources
    )
    # A source that is read alone gets a file of its own, which serves any blend. But what `exclude` and
    # `holdout` select may depend on the sources' names, and so on the others.
    stay_together = config.data.exclude or config.data.holdout
    widths = [max(config.widths)] if config.packing.overlong == "error" else config.widths
    for chosen in [sources] if stay_together else [(source,) for source in sources]:
        data = config.data.model_copy(
            update={"sources": chosen, "epoch_tokens": None, "lanes": 1, "phases": ()}
        )
        one_pass = config.model_copy(update={"loader": loader, "data": data})
        for width in sorted(set(widths)):
            yield one_pass.with_packing(max_input_seq_length=width)


def _fingerprints(loader: PackedLoader) -> Iterator[str]:
    """What names the loader's data in a stored file: today's fingerprint, then that of older files."""
    yield loader.feed.facts.fingerprint
    if not loader.config.service.urls:
        yield old_fingerprint(open_sources(loader.config))


class StoredReference:
    """`digest` names the model. All ranks call `add` together."""

    def __init__(self, digest: str) -> None:
        self._digest = digest
        self._identities, self._logprobs = np.empty(0, np.uint64), np.empty(0, np.float32)
        self._current: dict[int, float] = {}  # by each sequence's number in the batch that was looked up

    def add(
        self,
        loader: PackedLoader,
        score: Callable[[PackedLoader], Iterator[tuple[PackedBatch, torch.Tensor]]],
    ) -> None:
        """Read the log-probs of a loader's sources, or compute with `score` those that are not stored."""
        for config in _each_source_once(loader.config):
            place: dict[str, Any] = {"rank": loader.rank, "world_size": loader.world_size}
            with PackedLoader(config, **place, transform=loader.decoder.transform) as once_over:
                # The form is all that is known of the model, unless `score` probes it.
                once_over.set_input_form(loader.input_form)
                scored = self._read(once_over)
                if any(from_all_ranks(scored is None)):
                    parts = [
                        (_identities(micro), sums.float().cpu().numpy()) for micro, sums in score(once_over)
                    ]
                    identities, logprobs = zip(
                        *(part for each in from_all_ranks(parts) for part in each), strict=True
                    )
                    scored = np.concatenate(identities), np.concatenate(logprobs)
                    self._write(once_over, *scored)
            assert scored
            self._identities, firsts = np.unique(np.append(self._identities, scored[0]), return_index=True)
            self._logprobs = np.append(self._logprobs, scored[1])[firsts]

    def _places(self, loader: PackedLoader, fingerprint: str | None = None) -> list[str]:
        """Beside the shards if the source is a local folder, and else in the cache."""
        config, transform = loader.config, loader.decoder.transform
        cutting = [getattr(config.packing, key) for key in _CUTTING]
        cutting += [{key: limit} for key in _LIMITS if (limit := getattr(config.packing, key))]
        identity = [self._digest, fingerprint or loader.feed.facts.fingerprint, cutting]
        name = f"reference-{xxh3_128(json.dumps(identity).encode()).hexdigest()[:24]}.logprobs"
        folders = [absolute(source.path) for source in config.data.sources if not config.service.urls]
        folders = [
            folder
            for folder in folders
            if is_local(folder) and os.path.isdir(folder) and not loader.feed.prepared
        ]
        folders.append(join(open_storage(config.storage).cache_dir, "references"))
        return [] if transform else [join(folder, name) for folder in folders]  # nothing names a transform

    def _read(self, loader: PackedLoader) -> tuple[np.ndarray, np.ndarray] | None:
        storage = open_storage(loader.config.storage)
        for url in (url for name in _fingerprints(loader) for url in self._places(loader, name)):
            with contextlib.suppress(StorageError, FormatError):  # a damaged file is made again
                stored = Container.from_buffer(LOGPROBS_FORMAT, storage.read(url))
                identities, logprobs = stored.get("sequences", np.uint64), stored.get("logprobs", np.float32)
                check(len(identities) == len(logprobs), "its columns differ")
                return identities, logprobs
        return None

    def _write(self, loader: PackedLoader, identities: np.ndarray, logprobs: np.ndarray) -> None:
        data = b"".join(
            LOGPROBS_FORMAT.encode({"model": self._digest}, {"sequences": identities, "logprobs": logprobs})
        )
        for url in self._places(loader) if os.environ.get("LOCAL_RANK", "0") == "0" else ():
            folder = os.path.dirname(url)
            if not os.path.isdir(folder) or os.stat(folder).st_mode & 0o222:
                with contextlib.suppress(StorageError):
                    open_storage(loader.config.storage).write(url, data)
                    return _log.info("The reference log-probs are in %s.", url)
        return None

    def look_up(self, batch: PackedBatch) -> None:
        """Find a whole batch's log-probs before its passes, since that takes its tokens on the host."""
        wanted = _identities(batch)
        places = np.searchsorted(self._identities, wanted).clip(max=len(self._identities) - 1)
        if (missing := self._identities[places] != wanted).any():
            raise InputError(
                f"No reference log-prob was computed for sample {batch.keys[missing.argmax()]!r}. Give its "
                "loader to the trainer's constructor, without a random transform, or turn "
                "precompute_ref_log_probs off."
            )
        self._current = dict(zip(real_numbers(batch).tolist(), self._logprobs[places].tolist(), strict=True))

    def of(self, micro: PackedBatch) -> torch.Tensor:
        """Return the log-probs of a part of the batch that was last looked up."""
        logprobs = [self._current[number] for number in real_numbers(micro).tolist()]
        return upload(np.array(logprobs, np.float32), micro.device)
