"""Tar files as other programs write them."""

import io
import tarfile

import numpy as np


def npy(values, dtype=np.int32):
    buffer = io.BytesIO()
    np.save(buffer, np.asarray(values, dtype))
    return buffer.getvalue()


def write_tar(path, members, tar_format=tarfile.PAX_FORMAT, mode="w"):
    """Members are (name, bytes), or (name, None) for a folder."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, mode, format=tar_format) as archive:
        for name, data in members:
            header = tarfile.TarInfo(name)
            header.type, header.size = (tarfile.DIRTYPE, 0) if data is None else (tarfile.REGTYPE, len(data))
            archive.addfile(header, io.BytesIO(data or b""))
    return path


def token_members(samples):
    return [
        (f"{sample['__key__']}.{name}.npy", npy(sample[name], sample[name].dtype))
        for sample in samples
        for name in ("input_ids", "loss_mask")
    ]


def offset_of(path, member):
    """Where a member's header and its data start."""
    with tarfile.open(path) as archive:
        found = archive.getmember(member)
        return found.offset, found.offset_data


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


def flip_token(path, key):
    flip(path, offset_of(path, f"{key}.input_ids.npy")[1] + 128)
