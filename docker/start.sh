#!/bin/sh
# Numba reads compiled kernels only from a folder that it could also write to.
if ! { mkdir -p "$NUMBA_CACHE_DIR" && cp -R /opt/streampack/kernels/. "$NUMBA_CACHE_DIR"; } 2>/dev/null; then
  echo "$NUMBA_CACHE_DIR is not writable, so kernels are compiled at every start. Mount a tmpfs on /tmp." >&2
fi
exec "$@"
