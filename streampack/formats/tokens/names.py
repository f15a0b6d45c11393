"""What token files are called, and which files belong together."""

import re

from streampack.storage.urls import join, split

MEGATRON_INDEX, ARROW, CHECKSUMS = ".idx", ".arrow", ".checksums"
_DOLMA_INDEX = ".csv.gz"
_DATA_ENDINGS = (".bin", ".ds", ".npy", ARROW)
_OLMO_IDS, _OLMO_MASK = re.compile(r"^token_ids(?=.*\.npy$)"), re.compile(r"^labels_mask(?=.*\.npy$)")
_MEGATRON_CACHE = re.compile(
    r".+_indexmap_.+_idx\.npy|[0-9a-f]{32}-\w+Dataset-.*(_index\.npy|description\.txt)"
)


def is_data_name(name: str) -> bool:
    return name.endswith(_DATA_ENDINGS) and not _OLMO_MASK.match(name) and not is_megatron_cache(name)


def is_megatron_cache(name: str) -> bool:
    """Whether it is one of the shuffled orders that Megatron keeps beside its data, or describes them."""
    return bool(_MEGATRON_CACHE.fullmatch(name))


def data_behind(name: str) -> str | None:
    """Return the file of tokens that a name stands for.

    An index stands for its data, even if that is gone.
    """
    if is_data_name(name):
        return name
    if name.endswith(MEGATRON_INDEX):
        return name.removesuffix(MEGATRON_INDEX) + ".bin"
    if name.endswith((".ds.index", ".ds.loss", ".ds.metadata")):
        return name.rpartition(".")[0]
    return _OLMO_MASK.sub("token_ids", name) if _OLMO_MASK.match(name) else None


def is_of_a_set(name: str) -> bool:
    """Whether it may be a file of tokens, or one that goes with such a file."""
    return bool(data_behind(name)) or name.endswith((_DOLMA_INDEX, CHECKSUMS))


def stem(name: str) -> str:
    return name.rpartition(".")[0]


def key_prefix(url: str) -> str:
    """A document's key is this and its number in the file, from 0."""
    return f"{stem(split(url)[1])}:"


def companion_urls(url: str) -> dict[str, str]:
    """Return the files that may describe a file of tokens, by their role."""
    folder, name = split(url)
    names = {}
    if name.endswith(".bin"):
        names = {"index": stem(name) + MEGATRON_INDEX}
    elif name.endswith(".ds"):
        names = {"index": f"{name}.index", "mask": f"{name}.loss", "metadata": f"{name}.metadata"}
    elif name.endswith(".npy"):
        names = {"index": stem(name) + _DOLMA_INDEX}
        names |= {"mask": _OLMO_IDS.sub("labels_mask", name)} if _OLMO_IDS.match(name) else {}
    return {role: join(folder, each) for role, each in names.items()}
