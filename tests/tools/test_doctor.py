import os
import resource
from pathlib import Path

from harness import command, run

from codsworth.tools import doctor


def test_it_finds_a_folder_that_is_not_shared():
    shown = run(["doctor"], ranks=2).ok().output
    expected = ("NCCL's interface: lo", "Versions: ok", "Folder runs: ok", "Network: ok", "Backend: gloo", "GB/s")
    assert all(line in shown for line in expected)
    done = run(lambda: command(["doctor", "--dir", f"local{os.environ['RANK']}"]), ranks=2)
    done.refused("not shared with rank 1", code=1)


def test_the_hosts_are_reported_before_any_device_is_touched():
    def hanging_in_nccl():
        from codsworth.distributed import devices

        describe = devices.describe_rank
        devices.describe_rank = lambda launch, device: describe(launch, device) if device == "cpu" else os._exit(9)
        command(["doctor"])

    done = run(hanging_in_nccl)
    assert done.codes == [9] and "Network: ok" in done.output


def test_it_warns_of_a_fast_network_that_nccl_cannot_use(monkeypatch):
    monkeypatch.setattr(doctor, "RDMA_DEVICES", Path("adapters"))
    monkeypatch.setattr(doctor, "_loads", (libraries := set()).__contains__)
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (limit, limit))
    limit = 2**16
    assert not list(doctor.rdma_problems())

    Path("adapters/mlx5_0/device").mkdir(parents=True)
    assert [("libibverbs" in one, "ulimit -l" in one) for one in doctor.rdma_problems()] == [(1, 0), (0, 1)]
    libraries.add("libibverbs.so.1")
    limit = resource.RLIM_INFINITY
    assert not list(doctor.rdma_problems())

    Path("adapters/mlx5_0/device/driver").symlink_to("../drivers/efa")
    assert "aws-ofi-nccl" in run(["doctor"], env=None).ok().output
    libraries.add("libnccl-net.so")
    assert not list(doctor.rdma_problems())


def test_it_reads_the_transports_from_nccls_log():
    log = """\
n1:7:9 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM
n1:7:9 [0] NCCL INFO Channel 01/0 : 0[0] -> 8[0] [send] via NET/IB/3/GDRDMA
n1:7:9 [0] NCCL INFO Channel 01/0 : 8[0] -> 0[0] [receive] via NET/AWS Libfabric/0
"""
    assert doctor.transports(log) == ["P2P/CUMEM", "NET/IB", "NET/AWS Libfabric"]
