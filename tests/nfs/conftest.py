import pytest

from clusters.nfs import NfsCluster


@pytest.fixture(scope="session")
def nfs_cluster():
    with NfsCluster() as cluster:
        yield cluster


@pytest.fixture
def run_on_guest(nfs_cluster, request):
    """Execute `cells` on `guest`, in the test's directory, and return their variable `result`."""
    directory = request.node.originalname
    nfs_cluster.run_command("server", "mkdir", directory)
    return lambda guest, *cells: nfs_cluster.run_cells(guest, directory, *cells)
