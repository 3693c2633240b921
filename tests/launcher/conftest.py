import subprocess

import pytest

from .harness import Lab, require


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
