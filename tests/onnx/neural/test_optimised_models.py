"""Real models as onnxruntime's own optimiser and quantisers leave them."""

import onnx
import pytest

import mindrt
from benchmarks import zoo
from tests.onnx.neural.peer import run_peer

pytestmark = pytest.mark.slow


def agrees(model, name, kinds, tolerance):
    assert kinds <= {node.op_type for node in model.graph.node}
    loaded = mindrt.load(model)
    compiles = loaded.stats().compiles
    for feeds in zoo.samples(name)[:3]:
        assert zoo.error(next(iter(loaded.run(feeds).values())), run_peer(model, feeds)[0]) < tolerance
    assert loaded.stats().compiles == compiles


@pytest.fixture(scope="module")
def fused():
    optimizer = pytest.importorskip("onnxruntime.transformers.optimizer")
    return optimizer.optimize_model(str(zoo.path("minilm")), "bert", num_heads=12, hidden_size=384).model


def test_fused_minilm(fused):
    agrees(fused, "minilm", {"Attention", "SkipLayerNormalization", "BiasGelu"}, 1e-4)


def test_fused_minilm_in_8_bits(fused, tmp_path):
    from onnxruntime.quantization import quantize_dynamic

    # Weights of 7 bits keep onnxruntime's products from saturating. The tolerance is that of the zoo's own int8 MiniLM.
    extra = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantize_dynamic(
        onnx.ModelProto.FromString(fused.SerializeToString()),
        tmp_path / "q.onnx",
        reduce_range=True,
        extra_options=extra,
    )
    agrees(
        onnx.load(tmp_path / "q.onnx"), "minilm", {"QAttention", "MatMulInteger"}, zoo.MODELS["minilm-int8"].tolerance
    )


def test_minilm_in_4_bits():
    quantiser = pytest.importorskip("onnxruntime.quantization.matmul_nbits_quantizer")
    job = quantiser.MatMulNBitsQuantizer(onnx.load(zoo.path("minilm")), block_size=32, is_symmetric=False)
    job.process()
    agrees(job.model.model, "minilm", {"MatMulNBits"}, 1e-4)


@pytest.mark.parametrize(
    ("form", "kinds"), [("QDQ", {"DequantizeLinear"}), ("QOperator", {"QLinearConv", "QLinearAdd"})]
)
def test_resnet_in_8_bits(form, kinds, tmp_path):
    quantization = pytest.importorskip("onnxruntime.quantization")

    class Reader(quantization.CalibrationDataReader):
        samples = iter(zoo.samples("resnet50")[1:])

        def get_next(self):
            return next(self.samples, None)

    settings = {"quant_format": quantization.QuantFormat[form], "activation_type": quantization.QuantType.QUInt8}
    quantization.quantize_static(zoo.path("resnet50"), tmp_path / "q.onnx", Reader(), reduce_range=True, **settings)
    agrees(onnx.load(tmp_path / "q.onnx"), "resnet50", kinds, 0.1)
