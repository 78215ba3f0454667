"""caller.py URL KEY: stock clients call until stdin closes. Prints each change in what they get."""

import select
import sys

import numpy
from tritonclient import grpc, http

address, headers = sys.argv[1].partition("://")[2], {"authorization": f"Bearer {sys.argv[2]}"}
clients, last = {library: library.InferenceServerClient(address) for library in (http, grpc)}, None
x = numpy.arange(8, dtype="float32").reshape(2, 4)
while not select.select([sys.stdin], [], [], 0.02)[0]:
    for library, client in clients.items():
        try:
            tensor = library.InferInput("x", [2, 4], "FP32").set_data_from_numpy(x)
            got = client.infer("vision", [tensor], headers=dict(headers)).as_numpy("y").tolist()
        except Exception as error:
            got = f"error {error}"
        if got != last:
            print(last := got, flush=True)
