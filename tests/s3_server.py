"""moto's S3 server on loopback, in a process of its own. It can be taken down and brought back."""

import json
import os
import subprocess
import sys
import threading
from contextlib import contextmanager

# Set on import, before any test starts Ray: no process may look for a cloud's metadata service.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
KEY_ID, SECRET = "dummy-id", "dummy/secret"
VARIABLES = {
    "AWS_ACCESS_KEY_ID": KEY_ID,
    "AWS_SECRET_ACCESS_KEY": SECRET,
    "AWS_REGION": "us-east-1",
}


class Server:
    def __init__(self, process=None, endpoint=None):
        self._process = process
        self.endpoint = endpoint or f"http://127.0.0.1:{self.ask('up')}"
        self.variables = VARIABLES | {"AWS_ENDPOINT_URL": self.endpoint}

    def ask(self, command):
        """The commands are up, down and log, which gives the requests since the last log."""
        print(command, file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    def client(self):
        import boto3

        keys = {"aws_access_key_id": KEY_ID, "aws_secret_access_key": SECRET}
        return boto3.client("s3", "us-east-1", endpoint_url=self.endpoint, **keys)

    def upload(self, folder, prefix):
        client = self.client()
        for path in filter(os.path.isfile, folder.rglob("*")):
            key = f"{prefix}/{path.relative_to(folder)}"
            client.put_object(Bucket="bucket", Key=key, Body=path.read_bytes())
        return f"s3://bucket/{prefix}"

    def keys(self, prefix):
        found = self.client().list_objects_v2(Bucket="bucket", Prefix=f"{prefix}/")
        return sorted(filter(None, (o["Key"][len(prefix) + 1 :] for o in found["Contents"])))


@contextmanager
def running():
    """A Server that holds an empty bucket named "bucket"."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, __file__], env=os.environ | VARIABLES, **pipes
    ) as process:
        server = Server(process)
        server.client().create_bucket(Bucket="bucket")
        yield server


def _serve():
    import logging

    from moto.server import create_backend_app
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.CRITICAL)
    moto, log, port, server = create_backend_app("s3"), [], 0, None

    def application(environ, respond):
        method = "COPY" if "HTTP_X_AMZ_COPY_SOURCE" in environ else environ["REQUEST_METHOD"]
        log.append((method, environ["PATH_INFO"], environ.get("HTTP_RANGE")))
        return moto(environ, respond)

    for command in map(str.strip, sys.stdin):
        if command == "up":
            server = make_server("127.0.0.1", port, application, threaded=True)
            threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
            port = server.port
        elif command == "down":
            server.shutdown()
            server.server_close()
        print(json.dumps(log if command == "log" else port), flush=True)
        log.clear()


if __name__ == "__main__":
    _serve()
