"""A plain `mpirun` in a cluster, with Debian's Open MPI and conda-forge's Open MPI and MPICH."""

from dataclasses import dataclass
from pathlib import Path

import pytest

from harness.applications import SUMS_IN_A_ROUND, check_allreduce, compile_program
from harness.cluster import Cluster
from harness.process import ENVIRONMENT, needs_root
from harness.stacks import conda_mpich, conda_open_mpi

SLOW_LINKS = """
[link]
rate = "1gbit"

[[switch]]
name = "switch0"
hosts = ["host0", "host1"]
"""
# The second switch's hosts follow.
FAST_RAILS = """
[link]
rate = "400gbit"

[[switch]]
name = "rail0"
hosts = ["host0", "host1", "host2"]
uplinks = ["rail1"]

[[switch]]
name = "rail1"
hosts = """


@dataclass
class Mpi:
    env: dict
    programs: Path
    is_mpich: bool


@pytest.fixture(scope="module", params=[None, conda_open_mpi, conda_mpich],
                ids=["debian-open-mpi", "conda-open-mpi", "conda-mpich"])
def mpi(request, workspace):
    folder = workspace / f"mpi-{request.param_index}"
    folder.mkdir()
    env, options, compiler = {}, [], "mpicc"
    if request.param:
        prefix = request.param()
        env, compiler = {"PATH": f"{prefix}/bin:{ENVIRONMENT['PATH']}"}, "cc"
        options = [f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lmpi"]
    for name in ("allreduce", "one_sided"):
        compile_program(name, folder, *options, compiler=compiler)
    return Mpi(env, folder, request.param is conda_mpich)


def least_received(counters):
    """The bytes that RoCE has put in the memory of the host that got fewest."""
    return min(device["dma_write_shared_bytes"] + device["dma_write_copied_bytes"]
               for device in counters.values())


@pytest.mark.parametrize("ranks", [4, 8])
def test_every_host_uses_roce(cluster, mpi, ranks):
    process, counters = cluster.run_counted(f"mpirun -n {ranks} {mpi.programs}/allreduce",
                                            "--hosts", 4, env=mpi.env)
    check_allreduce(process, ranks, rounds=1)
    assert least_received(counters) >= SUMS_IN_A_ROUND * 8 // 2
    # Open MPI 4 races with its own child to set the child's process group.
    assert [line for line in process.stderr.splitlines() if "setpgid" not in line] == []


@pytest.mark.parametrize("second_rail", ['["host0", "host1", "host2"]', '["host0", "host1"]'],
                         ids=["every-host", "some-hosts"])
def test_a_job_runs_on_fast_rails(cluster, mpi, second_rail):
    process, counters = cluster.run_counted(f"mpirun {mpi.programs}/allreduce", "--fabric",
                                            cluster.write_fabric(FAST_RAILS + second_rail),
                                            env=mpi.env)
    check_allreduce(process, ranks=3, rounds=1)
    assert all(counters[f"host{number}"]["rx_qp_packets"] > 100 for number in range(3))


@needs_root
def test_root_uses_roce_for_one_sided_calls_even_on_slow_links(urnic, scratch, mpi):
    cluster = Cluster(urnic, scratch, [])
    process, counters = cluster.run_counted(f"mpirun {mpi.programs}/one_sided", "--fabric",
                                            cluster.write_fabric(SLOW_LINKS), env=mpi.env)
    assert sorted(process.stdout.splitlines()) == ["rank 0: 0 wrong", "rank 1: 0 wrong"]
    assert least_received(counters) >= 50021 * 8


def test_ranks_are_spread_over_the_hosts_and_not_bound(cluster, mpi):
    process = cluster.run("""
        place() { mpirun "$@" sh -c 'echo ${URNIC0_ADDR##*.}:$(hostname):$(nproc)' | sort | xargs; }
        nproc; place -n 4; place; place -n 2; place -n 8; place -n 2 -host host2,host3
        """, "--hosts", 4, env=mpi.env)
    cpus, *placements = process.stdout.splitlines()
    assert placements == [" ".join(f"{int(host) + 1}:host{host}:{cpus}" for host in hosts)
                          for hosts in ("0123", "0123", "01", "00112233", "23")]


def test_the_hosts_replace_those_of_a_slurm_job(cluster, mpi):
    job = {"SLURM_JOBID": "7", "SLURM_JOB_ID": "7", "SLURM_NODELIST": "rack[1-2]",
           "SLURM_NNODES": "2", "SLURM_TASKS_PER_NODE": "4(x2)"}
    process = cluster.run("mpirun hostname | sort", "--hosts", 3, env={**mpi.env, **job})
    assert process.stdout.split() == ["host0", "host1", "host2"], repr(process)


def test_the_users_environment_wins(cluster, mpi):
    (cluster.folder / "hosts").write_text("host2\nhost3\n" if mpi.is_mpich
                                          else "host2 slots=1\nhost3 slots=1\n")
    hosts = dict.fromkeys(["HYDRA_HOST_FILE", "OMPI_MCA_orte_default_hostfile",
                           "PRTE_MCA_prte_default_hostfile"], cluster.folder / "hosts")
    process, counters = cluster.run_counted(
        f"mpirun -n 2 hostname | sort >placed; mpirun -n 2 {mpi.programs}/allreduce", "--hosts", 4,
        env={**mpi.env, **hosts, "UCX_TLS": "tcp", "OMPI_MCA_pml": "ob1"})
    check_allreduce(process, ranks=2, rounds=1)
    assert (cluster.folder / "placed").read_text() == "host2\nhost3\n"
    assert not any(device["rx_qp_packets"] for device in counters.values())


def test_excluding_another_transport_keeps_roce(cluster, mpi):
    cluster.run(f"mpirun {mpi.programs}/allreduce", "--hosts", 2, "--require-traffic",
                env={**mpi.env, "OMPI_MCA_btl": "^openib"})


def test_the_command_line_wins(cluster, mpi):
    over_tcp = "-genv UCX_TLS tcp" if mpi.is_mpich else "--mca pml ob1 --mca btl tcp,self"
    process, counters = cluster.run_counted(f"mpirun {over_tcp} {mpi.programs}/allreduce",
                                            "--hosts", 2, env=mpi.env)
    check_allreduce(process, ranks=2, rounds=1)
    assert not any(device["rx_qp_packets"] for device in counters.values())
