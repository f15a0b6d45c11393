"""Every setting, with its default and its meaning."""

import os
import re
from collections import Counter
from typing import Annotated, Any, Final, Literal, Self

from pydantic import BeforeValidator, Field, PlainValidator, PrivateAttr, TypeAdapter, model_validator
from pydantic.json_schema import SkipJsonSchema

from streampack.config.prepare import PrepareConfig
from streampack.config.section import Section

MAX_WIDTH = 1 << 24
DEFAULT_BUFFER = 256
_UNITS = (
    {"": 1}
    | {u: 1000**n for n, u in enumerate("kmgt", 1)}
    | {u + "i": 1024**n for n, u in enumerate("kmgt", 1)}
)


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it must be a number")
    if isinstance(value, str) and re.fullmatch(r"[\d.]+[eE]\+?\d{1,2}", value):  # YAML takes 1e9 for text
        return float(value)
    if isinstance(value, str) and re.fullmatch(r"[\d.]+ ?[kKMGBT]", value):
        raise ValueError("it must be a number without a unit, such as 1_000_000_000 or 1e9")
    return value


def _size(value: Any) -> Any:
    match = re.fullmatch(r"([\d.]+) ?([kmgt]i?)?b?", value.lower()) if isinstance(value, str) else None
    return int(float(match[1]) * _UNITS[match[2] or ""]) if match else _number(value)


def _path(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _is_dataset(value: Any) -> bool:
    return hasattr(value, "with_format") and hasattr(value, "features")


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


Count = Annotated[int, Field(ge=1, lt=2**31), BeforeValidator(_number)]
Whole = Annotated[int, Field(ge=0, lt=2**31), BeforeValidator(_number)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_number)]
Location = Annotated[str, Field(min_length=1), BeforeValidator(_path)]
Tokens = Annotated[int, Field(ge=1, lt=2**60), BeforeValidator(_number)]
Weight = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_number)]
Passes = Annotated[float, Field(ge=1e-6, le=1e9), BeforeValidator(_number)]
Width = Annotated[Count, Field(le=MAX_WIDTH)]
HoldoutRule = Literal["prompt", "content", "stored"]
DEFAULT_HOLDOUT_RULE: HoldoutRule = "prompt"  # of a new run; a resumed one keeps its own
LossMean = Literal["token", "sample", "sqrt"]
LossWeight = Annotated[float, Field(gt=-1e38, lt=1e38, allow_inf_nan=False), BeforeValidator(_number)]
AUTO: Final = "auto"
NO_EOS: Final = "none"
RepeatedEos = Literal["opens", "pads", "ends"]
VALIDATION = "validation"
WRAPPED = "wrapped"


def _number_or(word: str, kind: Any) -> PlainValidator:
    """A union would report one problem for each of its members."""
    number = TypeAdapter[int](kind)
    return PlainValidator(
        lambda value: value if value == word else number.validate_python(value),
        json_schema_input_type=kind | Literal[word],
    )


def _count_or_auto(most: int) -> PlainValidator:
    return _number_or(AUTO, Annotated[Count, Field(le=most)])


class SourceConfig(Section):
    path: Location = Field(repr=False)
    """A folder, URL, glob or brace pattern: of shards, or of raw files if there is a `prepare` section."""
    name: Annotated[str, Field(min_length=1, max_length=100)] | None = None
    """What states, phases and logs call the source. Unset, the last part of its path."""
    weight: Weight | None = None
    """This source's share of the tokens, relative to the other weights."""
    loss_weight: LossWeight = 1.0
    """A factor on the loss of its tokens, which may be 0 or negative. It does not change what is read."""
    passes: Passes | None = None
    """How often an epoch reads the source, instead of a weight."""
    max_passes: Passes | None = None
    """How often the whole run may read the source. Then the others share its part."""
    where: Annotated[str, Field(min_length=1, max_length=100_000)] | None = None
    """Only samples that meet this condition are read, such as `score >= 0.7 and lang in ['en', 'de']`."""
    metadataset: Literal["blend", "once", "ignore"] = "blend"
    """For an Energon metadataset: follow its `blend`, read each of its datasets `once`, or `ignore` it."""
    dtype: Literal["uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"] | None = None
    """The type of the ids, in a file of tokens that does not say."""
    eos_token_id: Annotated[int | Literal["none"], _number_or(NO_EOS, Whole)] | None = None
    """The id that ends each document, in a file of tokens with no index. With `none`, the file is one."""
    repeated_eos: RepeatedEos | None = None
    """Where that id follows itself: it `opens` the next document, it `pads`, or it `ends` an empty one."""
    vocab_size: Count | None = None
    """In a file of tokens, an id from this on is an error."""
    prepare: PrepareConfig | None = None
    """The keys of `prepare` that differ for this source."""
    dataset: SkipJsonSchema[Any] = Field(default=None, repr=False)  # a Hugging Face Dataset given as the path

    @model_validator(mode="before")
    @classmethod
    def _accept_path(cls, value: Any) -> Any:
        value = {"path": value} if isinstance(value, str | os.PathLike) or _is_dataset(value) else value
        if isinstance(value, dict) and _is_dataset(value.get("path")):
            dataset = value["path"]
            if not hasattr(dataset, "_fingerprint"):
                raise ValueError(
                    "an IterableDataset cannot be prepared. Write it with ShardWriter, or use pack_stream"
                )
            return value | {"path": f"Dataset of {len(dataset):,} rows", "dataset": dataset}
        if (
            isinstance(value, dict)
            and value
            and all(map(_is_dataset, value.values()))
            and "dataset" not in value
        ):
            raise ValueError(
                f"a DatasetDict holds several splits. Pass one, as in dataset[{next(iter(value))!r}]"
            )
        return value

    @property
    def is_bare(self) -> bool:
        """Whether it only says where data is and how to read it, and nothing of its place in the mix."""
        return all(getattr(self, key) is None for key in ("name", "weight", "passes", "max_passes", "where"))


_ONE_SOURCE = Location | SourceConfig


class PhaseConfig(Section):
    tokens: Tokens | None = None
    """How long the phase lasts. Only the last may leave it out, and then has no end."""
    weights: dict[str, Weight] | None = None
    """By source name; a source that is left out has 0. Unset, the sources' own."""
    max_input_seq_length: Width | None = None
    """The pack width. Unset, that under `packing`."""
    global_batch_size: Count | None = None
    """Packs for all ranks together in a step. Unset, as `loader` says."""


class DataConfig(Section):
    sources: Annotated[
        tuple[SourceConfig, ...],
        BeforeValidator(_as_list, json_schema_input_type=_ONE_SOURCE | list[_ONE_SOURCE]),
    ] = ()
    """Where the shards or raw files are: one path, or a list of paths or of {path, name, weight, ...}."""
    max_samples_per_sequence: Count | None = None
    """Read order only: samples in a row from one shard. Unset, shards interleave one sample at a time."""
    shuffle: bool = True
    """Give each epoch an order of its own."""
    seed: Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_number)] = 0
    """Fixes every random choice."""
    open_shards: Annotated[int | Literal["auto"], _count_or_auto(4096)] = AUTO
    """How many shards of a source are read in turn. `auto` takes from 16 to 256."""
    lanes: Annotated[Count, Field(le=4096)] = 1
    """For compressed shards, the number of nodes, so each fetches only its part. Above 1, chunks are off."""
    epoch_tokens: Tokens | None = None
    """Tokens in an epoch. Unset, the sum of the phases, or else of the sources."""
    phases: tuple[PhaseConfig, ...] = ()
    """Stretches of the run, each with its weights, width and batch size. The last one's go on after it."""
    holdout: Annotated[float, Field(gt=0, lt=1), BeforeValidator(_number)] | None = None
    """The share of samples that training leaves out, and that `split: validation` reads."""
    holdout_by: HoldoutRule | None = None
    """What keeps samples on one side. Unset, their `prompt`; a resumed run keeps the rule that it had."""
    exclude: Annotated[
        tuple[Location, ...], BeforeValidator(_as_list, json_schema_input_type=str | list[str])
    ] = Field(default=(), repr=False)
    """Shards, keys or sample ids that are never read, or files that list them."""
    fields: dict[Literal["input_ids", "loss_mask", "labels"], str] = Field(default={})
    """The files or JSON keys that hold tokens, in shards that name them differently."""
    split: str | None = None
    """The split to read: of `holdout`, or of data that has its own. `all` merges those. Unset, `train`."""

    @model_validator(mode="before")
    @classmethod
    def _accept_plan_version(cls, value: Any) -> Any:
        """Many configs hold `plan_version: 2`, which chooses nothing: there is one planner."""
        if not isinstance(value, dict) or "plan_version" not in value:
            return value
        if value["plan_version"] not in (2, None):
            quoted = ", which is text in quotes" if isinstance(value["plan_version"], str) else ""
            raise ValueError(
                f"data.plan_version is {value['plan_version']!r}{quoted}, but there is only one planner. "
                "Remove the key. A state that was saved with it still resumes with its unread samples"
            )
        return {key: each for key, each in value.items() if key != "plan_version"}

    @model_validator(mode="after")
    def _check_sources(self) -> Self:
        is_weighted = any(source.weight is not None for source in self.sources)
        for at, source in enumerate(self.sources):
            if source.weight is not None and source.passes:
                raise ValueError(f"data.sources.{at} has both a weight and passes. Keep one")
            if is_weighted and source.weight is None and not source.passes:
                raise ValueError(f"data.sources.{at} has no weight. Give all sources one, or none")
        for name, uses in Counter(source.name for source in self.sources if source.name).items():
            if uses > 1:
                raise ValueError(f"data.sources has {uses} sources called {name!r}. Give each its own name")
        return self

    @model_validator(mode="after")
    def _check_phases(self) -> Self:
        for at, phase in enumerate(self.phases):
            if phase.tokens is None and at < len(self.phases) - 1:
                raise ValueError(
                    f"data.phases.{at} has no tokens, so later phases would never begin. Set them"
                )
            if phase.weights is not None and not any(phase.weights.values()):
                raise ValueError(f"data.phases.{at}.weights has none above 0. Give a source a weight")
        if self.holdout and self.split not in (None, "train", VALIDATION, "all"):
            raise ValueError(f"data.split is {self.split!r}, but data.holdout makes train and validation")
        return self

    @property
    def loss_weights(self) -> tuple[float, ...]:
        """That of each of the `sources`; empty if all are 1."""
        weights = tuple(source.loss_weight for source in self.sources)
        return weights if any(weight != 1 for weight in weights) else ()

    @property
    def stored_split(self) -> str | None:
        """The split to take from data that has its own. `holdout` divides the usual one."""
        return None if self.holdout and self.split != "all" else self.split


class PackingConfig(Section):
    max_input_seq_length: Width
    """The pack width, in tokens."""
    max_sample_length: Width | None = None
    """A sample with more tokens is over-long, however wide the packs are. Unset, the width."""
    packing_buffer_size: Annotated[int | Literal["auto"], _count_or_auto(2**31 - 1)] | None = AUTO
    """The most samples that wait to be packed. `auto` grows with the width; null puts one in each row."""
    algorithm: str = "tight"
    """A packer's name, or `module:function`; or `wrapped`, which joins samples and cuts every row full."""
    max_sequences_per_bin: Count | None = None
    """The most samples in one pack; a group is one. Unset, only the width limits it."""
    max_images_per_bin: Count | None = None
    """The most pictures in one pack. A sample with more counts as over-long."""
    max_clips_per_bin: Count | None = None
    """The same for clips: videos and sounds together."""
    make_sequence_length_divisible_by: Count = 1
    """Each sample is padded to a multiple of this, which must divide the width."""
    share_prefix: bool = False
    """Lay out each group as a tree, in which its sequences' common starts lie once. It needs `model=`."""
    overlong: Literal["error", "truncate", "split", "drop"] = "error"
    """What happens to a sample that is longer than the width, or has too many pictures or clips."""
    document_masking: bool = True
    """False makes each row of `wrapped` one sequence, with attention and a loss across the joins."""
    overlap: Annotated[Whole, Field(le=1)] = 0
    """With 1, what follows a cut begins with the token before it, so that no target is lost."""
    pad_token_id: Whole | None = None
    """The id in padding. Unset, the tokenizer's, or 0."""
    balanced_knapsack_delta: Whole | None = None
    """Spare bins that `balanced_greedy_knapsack` starts with."""
    min_bin_count: Count | None = None
    """The fewest packs in a segment."""
    bin_count_multiple: Count | None = None
    """The number of packs in a segment is a multiple of this."""
    options: dict[str, bool | int | float | str] = Field(default={})
    """Keyword arguments for a plug-in packer."""

    @model_validator(mode="after")
    def _check_cutting(self) -> Self:
        if self.algorithm != WRAPPED:
            if not self.document_masking:
                raise ValueError("packing.document_masking is false, which needs packing.algorithm: wrapped")
            if self.overlap and self.overlong != "split":
                raise ValueError(
                    "packing.overlap is 1, which needs packing.algorithm: wrapped or overlong: split"
                )
            return self
        unused = {"max_sequences_per_bin": self.max_sequences_per_bin, "share_prefix": self.share_prefix}
        unused |= {
            "max_images_per_bin": self.max_images_per_bin,
            "max_clips_per_bin": self.max_clips_per_bin,
            "max_sample_length": self.max_sample_length,
        }
        unused |= self.packer_options() | {"overlong": self.overlong in ("truncate", "drop")}
        if given := [key for key, value in unused.items() if value]:
            raise ValueError(
                f"packing.algorithm is wrapped, which cuts every row full. Leave out packing.{given[0]}"
            )
        return self

    @property
    def longest_sample(self) -> int:
        """The most tokens that one sequence may have."""
        return min(self.max_sample_length or MAX_WIDTH, self.max_input_seq_length)

    @property
    def has_extra_slot(self) -> bool:
        """Whether a row of L + 1 slots stands for L inputs and their L targets."""
        return (
            self.algorithm == WRAPPED and bool(self.overlap) and self.make_sequence_length_divisible_by == 1
        )

    def packer_options(self) -> dict[str, Any]:
        named = ("balanced_knapsack_delta", "min_bin_count", "bin_count_multiple")
        return {name: getattr(self, name) for name in named if getattr(self, name) is not None} | self.options


class CostConfig(Section):
    """A sample of n tokens costs `token * n + attention * n^2`, and more in a window. Any unit will do."""

    token: Annotated[Weight, Field(gt=0)]
    """The cost of a token, apart from attention."""
    attention: Weight
    """The factor on a sample's squared length, for the layers that see all of it."""
    window_attention: Weight = 0.0
    """The same for the layers with a sliding window."""
    window: Count | None = None
    """That window, in tokens."""

    @model_validator(mode="after")
    def _check_window(self) -> Self:
        if bool(self.window_attention) != bool(self.window):
            raise ValueError("loader.cost has only one of window and window_attention. Set both, or neither")
        return self


class LoaderConfig(Section):
    batch_size: Count | None = None
    """Packs for each rank in a step. Unset, 1."""
    global_batch_size: Count | None = None
    """Packs for all ranks together in a step, instead of `batch_size`."""
    loss_mean: LossMean = "token"
    """A step's loss is a mean over tokens, or over samples; `sqrt` lies between the two."""
    num_workers: Annotated[Whole, Field(le=256)] = 0
    """DataLoader worker processes. Batches are the same for any number."""
    persistent_workers: bool = True
    """Keep workers from one finished epoch to the next."""
    multiprocessing_context: Literal["fork", "spawn", "forkserver"] | None = None
    """How workers start. Unset, as Python does by default."""
    max_worker_restarts: Whole = 3
    """How often in one loop killed or frozen workers are replaced."""
    worker_timeout: Seconds | None = 600.0
    """Seconds after which a worker that shows no sign of life is replaced. Null waits for ever."""
    tail: Literal["pad", "drop"] = "pad"
    """Fill an epoch's last step with packs that have no loss, or leave it out and count it."""
    endless: bool = False
    """Run on from one epoch into the next, with no tail."""
    balance: Literal["auto", "none", "kk"] = AUTO
    """`auto` deals packs so that passes which run at once cost the same. `kk` evens only ranks' totals."""
    cost: CostConfig | None = None
    """The coefficients of a sample's cost. Unset, the model's, or those of hidden size 4,096."""
    on_error: Literal["error", "skip"] = "error"
    """`skip` masks a damaged sample in place and counts it."""
    max_skipped_steps: Count | None = 100
    """`skip` stops once so many steps in a row, or a whole epoch, bring nothing sound. Null: never."""
    decode_images: str | None = None
    """A webdataset image format, such as `pil` or `torchrgb`. Unset, images stay bytes."""

    @model_validator(mode="after")
    def _check_batch_size(self) -> Self:
        if self.batch_size and self.global_batch_size:
            raise ValueError(
                f"loader.batch_size ({self.batch_size}) and loader.global_batch_size "
                f"({self.global_batch_size}) are both set. Keep one, and set the other to null"
            )
        return self


class MicroBatchConfig(Section):
    max_tokens_per_mb: Annotated[int, Field(ge=1, lt=2**60), BeforeValidator(_number)] | None = None
    """The most tokens in a micro-batch, each sample's padding included. Unset, no limit."""
    n_mbs: Count | None = 1
    """The fewest micro-batches in a batch."""
    n_mbs_divisor: Count = 1
    """The number of micro-batches is a multiple of this."""
    granularity: Count = 1
    """Adjacent samples that stay together. Packing reorders samples, so a loader takes only 1."""
    packing_algorithm: Literal["auto", "ffd", "kk"] = AUTO
    """`auto` keeps packs whole where they fit. First-fit decreasing and Karmarkar-Karp regroup samples."""
    static: bool = False
    """Every micro-batch of the run has the same shapes and scalars, and every step has as many."""


class StorageConfig(Section):
    options: dict[str, Any] = Field(default={}, repr=False)
    """Arguments for the fsspec file system, such as `endpoint_url`. Under a protocol's name, only for it."""
    timeout: Seconds = 30.0
    """Seconds of silence after which a request fails."""
    give_up_after: Seconds = 300.0
    """Seconds for which a request that keeps failing is repeated."""
    retries: Whole | None = None
    """How often a failed request is repeated, instead of `give_up_after`."""
    cache_dir: Location | None = None
    """The node's cache. Unset, $STREAMPACK_CACHE or ~/.cache/streampack."""
    cache_size: Annotated[int, Field(ge=1), BeforeValidator(_size, json_schema_input_type=int | str)] = (
        20 << 30
    )
    """The most bytes of shards in the cache, such as `50GB`."""
    plan_dir: Location | None = None
    """Where the plan's tables and the holdout's digests are kept. Unset, in the cache."""
    course_dir: Location | None = None
    """A local folder for what `inspect --step` needs of a run's past. Unset, in the cache."""


class ServiceConfig(Section):
    urls: Annotated[tuple[str, ...], BeforeValidator(_as_list, json_schema_input_type=str | list[str])] = (
        Field(default=(), repr=False)
    )
    """Data workers to fetch batches from, instead of reading shards."""
    fingerprint: str | None = None
    """The fingerprint that the workers' data must have. Unset, the one that they report at the start."""
    token_file: Location | None = None
    """A file that holds the token with which requests are signed. Unset, $STREAMPACK_TOKEN."""
    ca_file: Location | None = None
    """The certificates that vouch for https workers. Unset, the system's."""
    prefetch: Annotated[Count, Field(le=64)] = 4
    """Requests kept in flight, each for up to about two million tokens."""
    timeout: Seconds = 30.0
    """Seconds of silence after which a request goes to another worker."""
    give_up_after: Seconds = 300.0
    """Seconds that training waits for any worker to answer, before it stops with an error."""


class Config(Section):
    """All settings of a loader. `load_config` makes one from YAML or a dict."""

    data: DataConfig = DataConfig()
    packing: PackingConfig
    loader: LoaderConfig = LoaderConfig()
    mb_spec: MicroBatchConfig = MicroBatchConfig()
    storage: StorageConfig = StorageConfig()
    service: ServiceConfig = ServiceConfig()
    prepare: PrepareConfig | None = None
    """How raw files under `data.sources` become shards: the options of `streampack write`."""

    _origins: dict[str, str] = PrivateAttr(default={})

    @model_validator(mode="after")
    def _check_overlap(self) -> Self:
        if self.packing.overlap and min(self.widths) < 3:
            raise ValueError("packing.overlap is 1, which needs a width of 3 or more")
        if self.packing.overlap and (self.packing.max_sample_length or 3) < 3:
            raise ValueError("packing.overlap is 1, which needs a packing.max_sample_length of 3 or more")
        return self

    @model_validator(mode="after")
    def _check_static(self) -> Self:
        sizes = self.global_batch_sizes(self.loader.global_batch_size or 0)
        varying = {
            "mb_spec.packing_algorithm": self.mb_spec.packing_algorithm != AUTO,
            "packing.share_prefix": self.packing.share_prefix,
            "a width that differs between data.phases": len(set(self.widths)) > 1,
            "a batch size that differs between data.phases": len(set(sizes)) > 1,
        }
        if self.mb_spec.static and (given := [name for name, varies in varying.items() if varies]):
            raise ValueError(
                f"mb_spec.static is true, but shapes vary with {given[0]}. Leave one of them out"
            )
        return self

    @property
    def phases(self) -> tuple[PhaseConfig, ...]:
        """Those that the loader follows: at least one, and no other in validation."""
        return (PhaseConfig(),) if self.is_validation else self.data.phases or (PhaseConfig(),)

    @property
    def widths(self) -> list[int]:
        """The pack width of each phase."""
        return [phase.max_input_seq_length or self.packing.max_input_seq_length for phase in self.phases]

    @property
    def has_phase_sizes(self) -> bool:
        return any(phase.global_batch_size for phase in self.phases)

    def global_batch_sizes(self, default: int) -> list[int]:
        """Return the global batch size of each phase. Those that set none have the `default`."""
        return [phase.global_batch_size or default for phase in self.phases]

    @property
    def is_validation(self) -> bool:
        return self.data.split == VALIDATION

    def with_packing(self, **changes: Any) -> "Config":
        return self.model_copy(update={"packing": self.packing.model_copy(update=changes)})

    def key(self, path: str) -> str:
        """What the user's own file calls this key."""
        return self._origins.get(path, path)
