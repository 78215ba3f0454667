"""Connections for a caller who does not know a deployment's secret, and knows a server by its certificate alone."""

import asyncio
import ssl

from computeai_hpc.serving.gateway.http.connections import Holding

_DIAL_TIMEOUT = 3


async def dial_by_certificate(certificate: str | None, address: tuple[str, int]) -> asyncio.Transport:
    """Connect to the server that has this very certificate. Anybody may take the port of a job that has ended."""
    if not certificate:
        raise ConnectionError("it has no TLS")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False  # From a laptop, the address is a tunnel's.
    context.verify_flags = ssl.VERIFY_X509_PARTIAL_CHAIN
    context.load_verify_locations(cadata=certificate)
    async with asyncio.timeout(_DIAL_TIMEOUT):
        transport, _ = await asyncio.get_running_loop().create_connection(Holding, *address, ssl=context)
    return transport
