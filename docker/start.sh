#!/bin/sh
# With a copy of the image's kernels, one that it lacks can be added. Without, they are read where they are.
if ! { mkdir -p "$NUMBA_CACHE_DIR" && cp -R /opt/streampack/kernels/. "$NUMBA_CACHE_DIR"; } 2>/dev/null; then
  export NUMBA_CACHE_DIR=/opt/streampack/kernels
fi
exec "$@"
