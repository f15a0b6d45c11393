"""Exit with 0 if the worker on this machine is ready, over http or https. The port is the only argument."""

import contextlib
import http.client
import ssl
import sys

port = int(sys.argv[1]) if sys.argv[1:] else 8750
# The certificate is not made out to loopback, and the probe sends nothing secret.
unverified = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
unverified.check_hostname, unverified.verify_mode = False, ssl.CERT_NONE

for connection in (
    http.client.HTTPConnection("127.0.0.1", port, timeout=2),
    http.client.HTTPSConnection("127.0.0.1", port, timeout=2, context=unverified),
):
    with contextlib.suppress(OSError, http.client.HTTPException):
        connection.request("GET", "/readyz")
        sys.exit(connection.getresponse().status != 200)
sys.exit(1)
