import subprocess

import pytest

from .harness import Lab, require
from .network import Network


@pytest.fixture
def lab(tmp_path):
    lab = Lab(tmp_path)
    yield lab
    lab.close()


@pytest.fixture(scope="session")
def no_dns(tmp_path_factory):
    """Variables under which every name lookup fails, and is noted in the file `lookups`."""
    library = tmp_path_factory.mktemp("resolver") / "no_dns.so"
    source = """
        #include <stdio.h>
        int getaddrinfo(const char *name) {
            FILE *file = fopen("lookups", "a");
            fprintf(file, "%s\\n", name);
            fclose(file);
            return -2;
        }
    """
    command = [require("cc"), "-shared", "-fPIC", "-xc", "-", "-o", library]
    subprocess.run(command, input=source, text=True, check=True, timeout=60)
    return {"LD_PRELOAD": library}


@pytest.fixture(scope="module")
def shared_network():
    network = Network()
    try:
        network.build()
        yield network
    finally:
        network.remove()


@pytest.fixture
def network(shared_network):
    for host in range(3):
        shared_network.plug(host)
    return shared_network
