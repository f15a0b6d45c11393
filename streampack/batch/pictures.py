"""The name under which `PackedDataset` turns processed arrays into tensors."""

import torch

from streampack.media.processed import ProcessedMedia


def in_tensors(media: ProcessedMedia) -> ProcessedMedia:
    return media.map_arrays(torch.from_numpy)
