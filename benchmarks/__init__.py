import os

os.environ.setdefault("STREAMPACK_KERNELS", "compiled")  # so that a warm-up leaves nothing to the background
