"""What tests/test_user_clusters.py runs inside a network namespace that has no route out.

hosts.py alone COMMAND...        Runs the command, and fails if it asks the web for anything.
hosts.py nodes SOURCE STORE      Runs the main job on two hosts and S3, and copies its store here.
"""

import json
import logging
import os
import socketserver
import subprocess
import sys
import threading
import time
from pathlib import Path

CHECKOUT = Path(__file__).parents[1]
# The range that is reserved for examples. These exist only on this namespace's own bridge.
S3, HOSTS = "192.0.2.1", {"head": "192.0.2.10", "worker": "192.0.2.11"}
IMAGES_BEFORE_THE_CUT = 25
# By default, Ray waits for minutes before it gives up a call to a node that has fallen silent.
IMPATIENT = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 500,
    "health_check_timeout_ms": 2000,
    "grpc_client_keepalive_time_ms": 3000,
    "grpc_client_keepalive_timeout_ms": 10000,
}
SMALL_TASKS = """
import runpy, sys, ocl_ops.sources.base
ocl_ops.sources.base._FEWEST_TASK_BYTES = 1
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


def sh(command):
    return subprocess.run(command.split(), check=True, stdout=subprocess.PIPE, text=True).stdout


def alone(*command):
    """Ray's metadata probes and usage reports honour proxies, so a local one would catch them."""
    requests = []

    class Recorder(socketserver.StreamRequestHandler):
        def handle(self):
            requests.append(self.rfile.readline())

    proxy = socketserver.TCPServer(("127.0.0.1", 0), Recorder)
    threading.Thread(target=proxy.serve_forever, daemon=True).start()
    url = f"http://127.0.0.1:{proxy.server_address[1]}"
    variables = {"http_proxy": url, "https_proxy": url, "no_proxy": "127.0.0.1,localhost"}
    subprocess.run(command, env=os.environ | variables, check=True)
    assert requests == []


def nodes(source, store):
    make_hosts()
    # These nodes are a user's, so they are told what our own start-up would have seen to.
    Path("~/ray_bootstrap_config.yaml").expanduser().write_text("{}")
    os.environ.update(
        RAY_USAGE_STATS_ENABLED="0",
        RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:9/",
        RAY_DATA_USAGE_DISABLED="1",
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=os.urandom(16).hex(),
    )
    server, images_read = serve_s3()
    address = f"{HOSTS['head']}:6379"
    head = ["--head", "--include-dashboard=false", f"--system-config={json.dumps(IMPATIENT)}"]
    for name, role in (("head", head), ("worker", [f"--address={address}"])):
        ray = ["-m", "ray.scripts.scripts", "start", "--num-cpus=1", *role]
        on(name, *ray, f"--node-ip-address={HOSTS[name]}", f"--object-store-memory={300 << 20}")

    os.environ.update(server.variables, RAY_ADDRESS=address)  # Only the driver has the keys.
    options = ["--source", server.upload(Path(source), "voc"), "--out", "s3://bucket/store"]
    on("head", "-c", SMALL_TASKS, CHECKOUT / "pipelines/voc.py", *options)
    for key in server.keys("store"):
        server.client().download_file("bucket", f"store/{key}", f"{store}/{key}")
    print(json.dumps(images_read))


def make_hosts():
    sh("mount -t tmpfs tmpfs /run")
    sh("ip link add name switch type bridge")
    sh(f"ip address add {S3}/24 dev switch")
    sh("ip link set dev switch up")
    for name, address in HOSTS.items():
        sh(f"ip netns add {name}")
        sh(f"ip link add name to-{name} type veth peer name eth0 netns {name}")
        sh(f"ip link set dev to-{name} master switch up")
        sh(f"ip -n {name} address add {address}/24 dev eth0")
        sh(f"ip -n {name} link set dev eth0 up")
        sh(f"ip -n {name} link set dev lo up")


def on(host, *arguments):
    subprocess.run(["ip", "netns", "exec", host, sys.executable, *arguments], check=True)


def serve_s3():
    """A server that cuts the worker's link while it reads. Also gives each host's count."""
    import s3_server
    from moto.server import create_backend_app
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.CRITICAL)
    moto, images_read = create_backend_app("s3"), dict.fromkeys(HOSTS, 0)
    names = {address: name for name, address in HOSTS.items()}

    def application(environ, respond):
        if environ["REQUEST_METHOD"] == "GET" and environ["PATH_INFO"].endswith(".jpg"):
            host = names[environ["REMOTE_ADDR"]]
            images_read[host] += 1
            if host == "worker" and images_read[host] == IMAGES_BEFORE_THE_CUT:
                sh("ip link set dev to-worker down")
            if host == "head" and images_read["worker"] < IMAGES_BEFORE_THE_CUT:
                time.sleep(0.3)  # The head must not do everything before the worker begins.
        return moto(environ, respond)

    listener = make_server(S3, 9000, application, threaded=True)
    threading.Thread(target=listener.serve_forever, daemon=True).start()
    server = s3_server.Server(endpoint=f"http://{S3}:9000")
    server.client().create_bucket(Bucket="bucket")
    return server, images_read


if __name__ == "__main__":
    assert not sh("ip route show default"), "This must run in a namespace of its own."
    sh("ip link set dev lo up")
    {"alone": alone, "nodes": nodes}[sys.argv[1]](*sys.argv[2:])
