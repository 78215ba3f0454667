import socket

from computeai_hpc.runtime.rank import rendezvous


def test_ranks_have_met_once_one_connects_to_either_port():
    with rendezvous.reserve_port() as first, rendezvous.reserve_port() as second:
        ports = [reserved.getsockname()[1] for reserved in (first, second)]
        address = ("127.0.0.1", ports[1])
        with socket.create_server(address):
            assert not rendezvous.is_any_in_use(ports)
            with socket.create_connection(address):
                assert rendezvous.is_any_in_use(ports)
                assert not rendezvous.is_any_in_use(ports[:1])
