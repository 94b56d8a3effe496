import onnx
import pytest

from tests.formats.onnx.test_reading import model_of


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GROUPHEAD_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture
def write(tmp_path):
    def saved(graph, opset=17, **stored):
        onnx.save(model_of(graph, opset, **stored), tmp_path / "model.onnx")
        return tmp_path / "model.onnx"

    return saved
