"""`batch --ray`, on a cluster of two nodes on loopback."""

import os
import secrets
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from random_models import SMALL, write_model
from served import wait_for
from support import COMMAND, not_on_windows, run_process
from support.requests import SAMPLED, lines, records

pytest.importorskip("ray", reason="needs the ray extra")
pytestmark = not_on_windows("stops and kills Ray's processes with POSIX signals")

# In a process of its own, since Ray reads its settings when it is imported.
NODES = """
import sys
from ray.cluster_utils import Cluster

cluster = Cluster()
cluster.add_node(node_ip_address="127.0.0.1", include_dashboard=False)
second = cluster.add_node(node_ip_address="127.0.0.1")
print(cluster.address, flush=True)
for _ in sys.stdin:
    cluster.remove_node(second, allow_graceful=False)
    print(flush=True)
"""


@pytest.fixture(scope="module")
def cluster():
    with tempfile.TemporaryDirectory() as home:  # a short name, which a socket's path needs
        # Without this file, Ray asks the clouds' metadata services which of them it runs on.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        env = {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps it to loopback
        }
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(
            [sys.executable, "-c", NODES], env=os.environ | env, **pipes
        ) as nodes:

            def lose_a_node():
                print(file=nodes.stdin, flush=True)
                assert nodes.stdout.readline()

            address = nodes.stdout.readline().strip()
            assert address.startswith("127.0.0.1:")
            yield SimpleNamespace(address=address, env=env, lose_a_node=lose_a_node)


def test_a_table_gives_the_rows_of_one_machine(cli, cluster, tmp_path):
    table = b"id,text\n" + b"".join(b'%d,"row\n%d"\n' % (n, n) for n in range(150))
    job = ["batch", "-i", "-", "-o", "-", *SAMPLED, "--template", "{text}", "--choice", "a"]
    (labelled := tmp_path / "labelled.csv").write_text("text,label\nx,a\ny,b\nz,b")
    job += ["--calibrate", labelled, "--examples", labelled]
    ran = run_process(*job, "--choice", "b", "--ray", cluster.address, env=cluster.env, input=table)
    assert ran.returncode == 0, ran.stderr
    assert ran.stdout.decode() == cli(*job, "--choice", "b", stdin=table).out


def test_vectors_are_those_of_one_machine(cli, cluster, tmp_path):
    job = ["embed", write_model(tmp_path / "m.gguf", "Q8_0", SMALL["bert"]), "-o", "-"]
    texts = b"".join(b"row %d\n" % n for n in range(150))
    ran = run_process(*job, "--ray", cluster.address, env=cluster.env, input=texts)
    assert (ran.returncode, ran.stdout.count(b"\n")) == (0, 150), ran.stderr
    assert ran.stdout.decode() == cli(*job, stdin=texts).out


@pytest.mark.slow
def test_a_job_that_loses_a_node_gives_the_records_of_one_machine(cli, cluster, tmp_path):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_bytes(lines({"prompt": f"row {n}"} for n in range(1000)))
    job = ["batch", "--input", source, *SAMPLED, "-n", 30, "--ignore-eos", "--logprobs", 1]
    command = [*COMMAND, *map(str, job), "--output", output, "--ray", cluster.address]

    def written():
        return output.read_bytes().count(b"\n") if output.exists() else 0

    with subprocess.Popen(command, env=os.environ | cluster.env, stdin=subprocess.DEVNULL) as run:
        wait_for(lambda: run.poll() is not None or written() >= 200)
        run.send_signal(signal.SIGSTOP)  # so that the job cannot end first
        cluster.lose_a_node()
        before = written()
        run.send_signal(signal.SIGCONT)
    assert (run.returncode, before < 1000) == (0, True)
    assert records(output.read_bytes()) == records(cli(*job, "--output", "-").out)


def test_a_cluster_that_cannot_run_the_job_is_refused(cluster):
    job = ["batch", "--input", "-", "--output", "-", *SAMPLED, "--threads", 64]
    for address, why in ((cluster.address, b"lower --threads"), ("local", b"is running")):
        ran = run_process(*job, "--ray", address, env=cluster.env, input=lines([{"prompt": "x"}]))
        assert (ran.returncode, ran.stdout, ran.stderr.count(b"\n")) == (1, b"", 1), ran.stderr
        assert why in ran.stderr
