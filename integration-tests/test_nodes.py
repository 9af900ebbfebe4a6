"""`plait router` and torchrun's `plait shard` on two nodes, which are network namespaces joined by one link."""

import contextlib
import ctypes
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
import trustme

from plait_router.generation import Request
from small_models.in_process import generate, load, tokens_of
from small_models.server import PLAIT, launch, serve, wait_for
from small_models.targets import PROMPTS

HOSTS = "192.0.2.1", "192.0.2.2"
SECRET = {"SHARD_SECRET": "only the test knows this"}


def ip(command):
    subprocess.run(["ip", *command.split()], check=True)


@pytest.fixture
def spaces():
    names = [f"plait-test-{os.getpid()}-{node}" for node in "ab"]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]]).returncode:
        pytest.skip("network namespaces need root and iproute2")
    try:
        ip(f"netns add {names[1]}")
        ip(f"-n {names[0]} link add wire type veth peer name wire netns {names[1]}")
        for name, host in zip(names, HOSTS, strict=True):
            for command in f"address add {host}/24 dev wire", "link set wire up", "link set lo up":
                ip(f"-n {name} {command}")
        yield names
    finally:
        for name in names:
            ip(f"netns delete {name}")


def inside(space, work):
    """A namespace belongs to a thread, and to the sockets and processes that it makes."""

    def enter():
        with open(f"/run/netns/{space}") as handle:
            assert ctypes.CDLL(None).setns(handle.fileno(), 0) == 0
        return work()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(enter).result()


@contextlib.contextmanager
def node(space, rank, *flags):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes", 2, "--node-rank", rank]
    command = ["ip", "netns", "exec", space, *torchrun, "--master-addr", HOSTS[0], "-m", "plait", "shard", *flags]
    environment = os.environ | SECRET | {"GLOO_SOCKET_IFNAME": "wire", "OMP_NUM_THREADS": "1"}
    process = psutil.Popen([*map(str, command), "--hostname", HOSTS[rank]], env=environment)
    try:
        yield process
    finally:
        family = process.children(recursive=True)
        process.terminate()
        process.wait(60)
        wait_for(lambda: not any(each.is_running() and each.status() != "zombie" for each in family), "no orphans", 30)


def test_two_nodes_demand_the_secret_and_outlast_a_cut_link_and_a_killed_shard(folders, spaces, tmp_path):
    authority, model = trustme.CA(), ["--model-id", folders.target("hybrid")]
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert(*HOSTS).private_key_and_cert_chain_pem.write_to_path(tmp_path / "shard.pem")
    flags = [*model, "--dtype", "float32", "--shard-tls-cert", tmp_path / "shard.pem"]
    router = [*model, "--shard-tls-ca", tmp_path / "ca.pem", "--health-timeout", 4]
    both = ["--shards", f"{HOSTS[1]}:9300,{HOSTS[0]}:9300"]  # in any order
    [want] = tokens_of(generate(load(folders.target("hybrid")), [Request(PROMPTS[3], 400, 1, seed=1)]))

    def refusal(*flags, env):
        with launch(*router, *flags, env=env, command="router") as server:
            assert server.process.wait(200) == 1
            return server.log.read_text()

    def use(far):
        assert "--shard-secret is wrong" in refusal(*both, env={"SHARD_SECRET": "x" * 24})
        assert "the group has 2 shards" in refusal("--shards", f"{HOSTS[0]}:9300", env=SECRET)
        with serve(*router, *both, env=SECRET, command="router") as server:
            stream, got = server.complete(PROMPTS[3], 400, temperature=1, seed=1, stream=True), []

            def read(count):
                while len(got) < count:
                    got.extend(next(stream).choices[0].token_ids)

            read(20)
            ip(f"-n {spaces[1]} link set wire down")
            wait_for(lambda: server.metric("plait_shard_failures_total") == 1, "the router to notice")
            assert httpx.get(f"{server.url}/health").status_code == 503
            ip(f"-n {spaces[1]} link set wire up")
            read(200)
            far.children()[0].children()[0].kill()
            read(400)
            assert got == want
            assert server.metric("plait_shard_failures_total") == 2

    with node(spaces[0], 0, *flags), node(spaces[1], 1, *flags) as far:
        inside(spaces[0], lambda: use(far))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["shard"], "--shard-secret"),
        (["shard", "--shard-secret", "short"], "at least 16 characters"),
        (["shard", "--shard-secret", "x" * 16, "--shard-tls-cert", __file__], "cannot use --shard-tls-cert"),
        (["router", "--shard-secret", "x" * 16, "--shards", "localhost"], "'localhost', which is not HOST:PORT"),
    ],
)
def test_bad_flags_of_a_node_are_refused(arguments, message):
    result = subprocess.run([*PLAIT, *arguments, "--model-id", "unused"], capture_output=True, text=True)
    assert result.returncode and message in result.stderr
