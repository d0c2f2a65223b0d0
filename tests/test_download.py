import hashlib
import io
import tarfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from ocl_ops import OclOpsError
from ocl_ops.demo.download import ARCHIVES, Archive, download_voc


@pytest.fixture
def served(synthetic, tmp_path, monkeypatch):
    """The synthetic dataset, on a local server that stands in for 2007's."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        tar.add(synthetic, "VOCdevkit/VOC2007")
    file = tmp_path / "voc.tar"
    file.write_bytes(buffer.getvalue())
    with HTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)
    ) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        url = f"http://127.0.0.1:{server.server_port}/voc.tar"
        monkeypatch.setitem(
            ARCHIVES, "2007", Archive(url, hashlib.md5(file.read_bytes()).hexdigest())
        )
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield file
        server.shutdown()


def test_the_pipeline_downloads_once(served, cluster, tmp_path, monkeypatch, capsys):
    import runpy
    from pathlib import Path

    main = runpy.run_path(Path(__file__).parents[1] / "pipelines" / "voc.py")["main"]
    monkeypatch.setattr(
        "sys.argv", ["voc.py", "--download", "2007", "--out", str(tmp_path / "out/s")]
    )
    main()
    served.unlink()
    main()
    assert capsys.readouterr().out.count("Streamed 60 images") == 2
    assert [path.name for path in (tmp_path / "out/VOCdevkit").iterdir()] == ["VOC2007"]


@pytest.mark.parametrize(("fault", "message"), [("cut", "checksum"), ("absent", "404")])
def test_a_failed_download_leaves_nothing(served, tmp_path, fault, message):
    served.write_bytes(served.read_bytes()[:-1])
    if fault == "absent":
        served.unlink()
    with pytest.raises(OclOpsError, match=message):
        download_voc("2007", tmp_path / "to")
    assert not list((tmp_path / "to").iterdir())


def test_the_checksums_are_those_that_torchvision_knows():
    from torchvision.datasets.voc import DATASET_YEAR_DICT

    for year, archive in ARCHIVES.items():
        assert archive.md5 == DATASET_YEAR_DICT[year]["md5"]
