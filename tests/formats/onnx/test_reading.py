"""Small models, written in ONNX's text form. Their right values are onnxruntime's."""

import os
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

import grouphead
from grouphead.formats.onnx.reading import read_onnx
from tests.recorded import assert_agrees
from tests.spec.refusals import assert_survives_mutation, refusal

_LINEAR = "(float[N, 3] x) => (float[N, 2] y) { y = Gemm <transB = 1> (x, w, b) }"


def normal(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype(np.float32)


def whole(*numbers):
    return np.array(numbers, np.int64)


def model_of(graph, opset=17, **stored):
    header = f'<ir_version: 9, opset_import: ["": {opset}, "mine": 1], producer_name: "pytorch">'
    model = onnx.parser.parse_model(f"{header} model {graph}")
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in stored.items())
    return model


def theirs(path, *inputs):
    session = onnxruntime.InferenceSession(path)
    names = [each.name for each in session.get_inputs()]
    return session.run(None, dict(zip(names, inputs, strict=True)))[0]


def ours(path, *inputs, phase="test"):
    net = grouphead.Net(path, device="reference", phase=phase)
    return net.forward(dict(zip(net.inputs, inputs, strict=True)))["scores"]


def assert_is_right(path, *inputs):
    assert_agrees({"y": ours(path, *inputs)}, {"y": np.float32(theirs(path, *inputs))})


def types_of(path):
    return [layer.type for layer in read_onnx(path).net.layers]


def test_several_inputs_and_outputs_keep_their_names(write):
    path = write(
        "(float[N] a, float[N] b) => (float[N] s, float[N] t) { s = Add(a, b) t = Neg(s) }"
    )
    net = grouphead.Net(path, device="reference")
    assert (net.inputs, net.outputs) == (["a", "b"], ["s", "t"])
    assert net.forward(a=[1, 2], b=[3, 4])["t"].tolist() == [-4, -6]
    assert "needs N and N, but is given 2 and 1" in refusal(net.forward, a=[1, 2], b=[3])


def test_the_names_that_a_job_needs_are_left_free(write):
    path = write("(float[N] x) => (float[N] y) { label = Neg(x) data = Exp(label) y = Abs(data) }")
    tops = [top for layer in read_onnx(path).net.layers for top in layer.top]
    assert tops == ["data", "label#2", "data#2", "scores"]


def test_only_float_initializers_of_several_values_train(write):
    path = write(
        """(float[N, 2] x) => (float[N, 2] y) {
            made = Constant <value = float[2] {1, 2}> ()
            a = Mul(x, gain)  b = Mul(a, one)  c = Add(b, made)  d = Add(c, mask)
            e = Add(d, windows)  f = Mul(e, running_var)  y = Exp(f)
        }""",
        gain=normal(2),
        one=normal(1),
        windows=np.float32([0, -100]),
        running_var=np.float32([2, 0.5]),
        mask=np.float32([0, np.finfo(np.float32).min]),
    )
    assert [*read_onnx(path).weights] == ["gain"]
    assert_is_right(path, normal(3, 2))


def test_a_weight_that_two_nodes_read_is_shared_but_its_identity_is_a_copy(write):
    path = write(
        """(float[N, 2] x) => (float[N, 2] y) {
            v = Identity(w)  t = Transpose(w)  a = MatMul(x, w)  b = MatMul(a, t)  y = MatMul(b, v)
        }""",
        w=normal(2, 2),
    )
    assert_is_right(path, normal(3, 2))
    first, second, third = (x for (x,) in grouphead.Net(path, device="reference").params.values())
    first.data[...] = 0
    assert not second.data.any()
    assert third.data.all()


def test_the_newer_exporters_notes_name_what_it_has_merged_or_folded(tmp_path):
    graph = """(float[N, 2, 2] x) => (float[N, 2, 2] y) {
        c = Conv(x, "conv.weight")  y = LayerNormalization(c, "norm.bias", "norm.bias") }"""
    model = model_of(graph, **{"conv.weight": normal(2, 2, 1), "norm.bias": normal(2)})
    names = ("conv.weight", "bn.weight", "bn.bias", "norm.weight", "norm.bias")
    signature = "".join(f"p{at}: PARAMETER target='{name}'\n" for at, name in enumerate(names))
    model.graph.metadata_props.add(
        key="pkg.torch.export.ExportedProgram.graph_signature", value=signature
    )
    conv, norm = (node.metadata_props for node in model.graph.node)
    conv.add(key="pkg.onnxscript.rewriter.rule_name", value="FuseBatchNormIntoConv")
    conv.add(key="pkg.torch.onnx.fx_node", value="(args = (%conv, %p1, %p2))")
    norm.add(key="pkg.torch.onnx.fx_node", value="(args = (%c, [2], %p3, %p4))")
    onnx.save(model, tmp_path / "model.onnx")
    params = grouphead.Net(tmp_path / "model.onnx", device="reference").params
    assert {name: len(blobs) for name, blobs in params.items()} == {"conv": 2, "norm": 2}
    params["norm"][0].data[...] = 0
    assert params["norm"][1].data.all()


def test_float16_weights_are_computed_with_as_float32(write):
    w, x = np.float16(normal(3, 2)), normal(4, 3)
    path = write("(float16[N, 3] x) => (float16[N, 2] y) { y = MatMul(x, w) }", w=w)
    assert_agrees({"y": ours(path, x)}, {"y": x @ np.float32(w)})


def test_a_models_own_functions_are_read(write):
    path = write(
        """(float[N] x) => (float[N] y) { y = mine.Twice <k = 0.5> (x) }
        <domain: "mine", opset_import: ["": 17]>
        Twice <k> (a) => (c) { b = LeakyRelu <alpha: float = @k> (a)  c = Add(b, b) }"""
    )
    assert ours(path, [-3, 2]).tolist() == [-3, 4]


_SHAPED = {
    "padding to a multiple": """
        s = Shape <start = 2> (x)  rest = Mod(s, four)  gap = Sub(four, rest)  more = Mod(gap, four)
        pads = Concat <axis = 0> (zero, zero, zero, zero, zero, more)  y = Pad(x, pads)""",
    "a length as a number": """
        s = Shape <start = 2> (x)  n = Cast <to = 1> (s)  r = Sqrt(n)  y = Div(x, r)""",
    "a slice from a length": """
        s = Shape <start = 2> (x)  h = Div(s, four)  b = Neg(h)  y = Slice(x, b, s, two)""",
    "positions": """
        s = Shape <start = 2> (x)  n = Squeeze(s)  a = Squeeze(two)  d = Squeeze(four)
        r = Range(a, n, d)  y = Gather <axis = 2> (x, r)""",
    "a branch on a fixed length": """
        s = Shape <start = 1, end = 2> (x)  c = Equal(s, two)
        y = If (c) <then_branch = a () => (float[] p) { p = Neg(x) },
                    else_branch = b () => (float[] q) { q = Exp(x) }>""",
    "a sequence of parts": """
        parts = SplitToSequence <axis = 1> (x)  i = Constant <value_int = -1> ()
        y = SequenceAt(parts, i)""",
    "a tensor of a shape": """
        s = Shape(x)  ones = ConstantOfShape <value = float[1] {1.5}> (s)
        y = Concat <axis = 2> (x, ones)""",
    "pooling that keeps the size": """
        y = MaxPool <kernel_shape = [3], strides = [2], auto_pad = "SAME_UPPER"> (x)""",
    "standardised filters": """
        w = Constant <value = float[1, 2, 2] {1, 5, 2, -3}> ()  m = ReduceMean(x)  v = Sub(w, m)
        y = Conv(x, v)""",
    "statistics that are not kept": """
        s = Constant <value = float[2] {2, 3}> ()  m = ReduceMean <axes = [0, 2], keepdims = 0> (x)
        v = Exp(m)  y = BatchNormalization(x, s, s, m, v)""",
    "resizing by a fraction": """
        f = Constant <value = float[3] {1, 1, 1.5}> ()  y = Resize <mode = "linear"> (x, "", f)""",
}


@pytest.mark.parametrize("nodes", _SHAPED.values(), ids=_SHAPED)
def test_arithmetic_on_shapes_holds_for_each_shape_that_is_fed(nodes, write):
    graph = f"(float[N, 2, T] x) => (float[A, B, C] y) {{ {nodes} }}"
    path = write(graph, zero=whole(0), two=whole(2), four=whole(4))
    net = grouphead.Net(path, device="reference")
    for x in (normal(1, 2, 8), normal(3, 2, 13), normal(2, 2, 6)):
        assert_agrees(net.forward(data=x), {"scores": theirs(path, x)})


def test_the_declared_size_of_a_free_axis_is_one_that_the_model_takes(write):
    path = write(
        "(float[N,C,H,W] x) => (float[N,2] y) { c = Conv(x, k) f = Flatten(c) y = MatMul(f, w) }",
        k=normal(2, 3, 3, 3),
        w=normal(50, 2),
    )
    assert read_onnx(path).net.layers[0].options["shape"] == [[1, 3, 7, 7]]


@pytest.mark.parametrize("batch", [1, 2])
def test_a_mask_that_is_indexed_by_sample_does_not_fix_the_batch(batch, write):
    path = write(
        f"(float[{batch}, 3] x) => (float[] y) {{ f = Reshape(x, all) y = Gather(f, at) }}",
        all=whole(-1),
        at=np.arange(batch)[:, None] * 3 + [2, 0],
    )
    assert (ours(path, normal(5, 3)) == normal(5, 3)[:, [2, 0]]).all()


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Softmax <axis = 0> (x)",
        "m = ReduceMean <axes = [0]> (x)  y = Sub(x, m)",
        "y = Add(x, rows)",
        "t = Transpose(x)  y = Reshape(t, shape)",
        "t = Transpose(x)  g = MatMul(x, t)  y = MatMul(g, x)",
        "y = Gather(x, swap)",
        "y = CumSum(x, first)",
    ],
)
def test_a_fixed_batch_stays_fixed_where_the_samples_meet(nodes, write):
    stored = {"rows": normal(2, 4), "shape": whole(2, 4), "swap": whole(1, 0)}
    path = write(f"(float[2, 4] x) => (float[2, 4] y) {{ {nodes} }}", first=np.array(0), **stored)
    assert_is_right(path, normal(2, 4))
    message = refusal(ours, path, normal(4, 4))
    assert "needs 2 x 4, but is given 4 x 4" in message
    assert "export it with a dynamic batch axis" in message


_NORM = """
    m = ReduceMean <axes = [1]> (x)  c = Sub(x, m)  d = Sub(x, m)  q = Mul(c, c)
    v = ReduceMean <axes = [{}]> (q)  e = Add(v, eps)  r = Sqrt(e)  n = Div(d, r)
    y = Mul(gain, n)"""
_GELU = "h = Mul(x, half)  z = Div(x, {})  e = Erf(z)  g = Add(e, one)  y = Mul(h, g)"
_ATTENTION = """
    k = Transpose <perm = [0, 2, 1]> (x)  p = MatMul(x, k)  s = Mul(p, half)
    hidden = Greater(p, one)  t = Where(hidden, {}, s)  w = Softmax <axis = {}> (t)
    y = MatMul(w, x)"""


@pytest.mark.parametrize(
    ("nodes", "layer", "is_found"),
    [
        (_NORM.format(1), "LayerNorm", True),
        (_NORM.format(2), "LayerNorm", False),
        (_GELU.format("root"), "GELU", True),
        (_GELU.format("half"), "GELU", False),
        (_ATTENTION.format("low", 2), "Attention", True),
        (_ATTENTION.format("low", 1), "Attention", False),
        (_ATTENTION.format("eps", 2), "Attention", False),
    ],
    ids=lambda each: str(each)[:9].strip(),
)
def test_pieces_are_joined_only_if_they_are_the_whole(nodes, layer, is_found, write):
    numbers = {"eps": 0.1, "half": 0.5, "one": 1, "root": 2**0.5, "low": -3e38}
    stored = {name: np.array(each, np.float32) for name, each in numbers.items()}
    graph = f"(float[N, 4, 3] x) => (float[N, 4, 3] y) {{ {nodes} }}"
    path = write(graph, gain=normal(4, 1), **stored)
    assert (layer in types_of(path)) == is_found
    assert_is_right(path, normal(2, 4, 3))


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Dropout(x, half, yes)",
        """u = RandomUniform <shape = [2, 1]> ()  k = Less(u, half)  f = Cast <to = 1> (k)
           s = Div(f, half)  y = Mul(x, s)""",
    ],
    ids=["dropout", "stochastic depth"],
)
def test_what_drops_values_does_so_only_in_training(nodes, write):
    stored = {"half": np.array(0.5, np.float32), "yes": np.array(True)}
    path, x = (
        write(f"(float[2, 3] x) => (float[2, 3] y) {{ {nodes} }}", **stored),
        np.ones((400, 3)),
    )
    assert (ours(path, x) == 1).all()
    dropped = ours(path, x, phase="train")
    assert set(dropped.flat) == {0, 2}
    assert 0.8 < dropped.mean() < 1.2


def test_a_batch_norm_with_stand_ins_for_statistics_always_takes_the_batchs(write):
    graph = """(float[N, 2] x) => (float[N, 2] y) {
        y, m, v = BatchNormalization <training_mode = 1> (x, gain, gain, val_1, val_2) }"""
    path = write(graph, gain=normal(2), val_1=np.zeros(2, np.float32), val_2=np.ones(2, np.float32))
    assert_is_right(path, normal(5, 2))


def test_the_standards_own_attention_becomes_one_layer(write):
    graph = "(float[N, 2, T, 4] x) => (float[] y) { y = Attention <is_causal = 1> (x, x, x) }"
    path = write(graph, 23)
    assert "Attention" in types_of(path)
    assert_is_right(path, normal(3, 2, 5, 4))


def test_heads_that_are_unbound_from_one_projection_stay_packed(write):
    path = write(
        """(float[N, 3, 12] x) => (float[N, 2, 3, 2] y) {
            r = Reshape(x, shape)  t = Transpose <perm = [2, 0, 3, 1, 4]> (r)
            a, b, c = Split(t)  q = Squeeze(a, zero)  k = Squeeze(b, zero)  v = Squeeze(c, zero)
            u = Transpose <perm = [0, 1, 3, 2]> (k)  p = MatMul(q, u)  w = Softmax(p)
            y = MatMul(w, v)
        }""",
        shape=whole(0, 0, 3, 2, 2),
        zero=whole(0),
    )
    assert [x.bottom for x in read_onnx(path).net.layers if x.type == "Attention"] == [("data",)]
    assert_is_right(path, normal(2, 3, 12))


@pytest.mark.parametrize("counted", ["Identity(count)", "Range(zero, count, one)"])
def test_a_fixed_batch_stays_fixed_where_its_size_is_computed_with(counted, write):
    graph = f"""(float[4] x) => (float[4] y) {{
        count = Size(x)  n = {counted}  real = Cast <to = 1> (n)  y = Add(x, real) }}"""
    path = write(graph, zero=np.array(0), one=np.array(1))
    assert_is_right(path, normal(4))
    assert "cannot be shown to treat each sample by itself" in refusal(ours, path, normal(2))


def test_a_free_batch_that_a_reshape_has_fixed_is_read_at_that_size(write):
    graph = "(float[N, 2, 3] x) => (float[4, 6] y) { y = Reshape(x, shape) }"
    assert_is_right(write(graph, shape=whole(4, 6)), normal(4, 2, 3))


def test_a_head_is_found_before_a_log_softmax(write):
    graph = "(float[N, 3] x) => (float[N, 2] y) { s = MatMul(x, w) y = LogSoftmax(s) }"
    model = read_onnx(write(graph, w=normal(3, 2)))
    assert (model.task, model.head) == ("classify", "w")


def test_a_convolutional_net_takes_any_size_unless_it_may_pool_adaptively(write):
    graph = """(float[1, 2, 4, 4] x) => (float[1, 2, 1, 1] y) {{
        n = BatchNormalization(x, one, zero, zero, one)  y = {} (n) }}"""
    stored = {"one": np.ones(2, np.float32), "zero": np.zeros(2, np.float32)}
    x = normal(3, 2, 5, 5)
    got = ours(write(graph.format("GlobalMaxPool"), **stored), x)
    assert_agrees({"y": got}, {"y": x.max((2, 3), keepdims=True)})
    path = write(graph.format("MaxPool <kernel_shape = [4, 4], strides = [4, 4]>"), **stored)
    assert "export it with dynamic axes" in refusal(ours, path, x)


def test_a_model_that_sees_later_words_is_no_language_model(write):
    graph = """(int64[N, T] ids) => (float[N, T, 5] y) {{
        x = Gather(words, ids)  k = Transpose <perm = [0, 2, 1]> (x)  p = MatMul(x, k)
        shape = Shape <start = 1> (p)  all = Expand(low, shape)  mask = Trilu(all, {})
        s = Add(p, mask)  w = Softmax(s)  a = MatMul(w, x)  y = MatMul(a, head) }}"""
    stored = {"words": normal(5, 2), "head": normal(2, 5), "low": np.array(-np.inf, np.float32)}
    stored |= {"next": np.array(1), "far": np.array(9)}
    path = write(graph.format("next"), **stored)
    path.with_name("tokenizer.json").touch()
    assert (read_onnx(path).task, [*read_onnx(path).files]) == ("language", ["tokenizer.json"])
    assert read_onnx(write(graph.format("far"), **stored)).task is None


def test_unsupported_operators_are_listed_together(write):
    path = write(
        """(float[N] x) => (float[N] y) {
            a = NonZero(x)  b = Relu(a)  c = mine.Odd(b)  d = NonZero(c)  y = QuantizeLinear(d, d)
            unused = Det(x)
        }"""
    )
    assert refusal(read_onnx, path).splitlines()[1:] == [
        '  the NonZero that makes "a", and 1 more',
        '  the mine.Odd that makes "c"',
        '  the QuantizeLinear that makes "y", as in quantized models; use the float model',
    ]


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ("s = Cast <to = 7> (x)  y = Reshape(x, s)", 'its input "s" must follow from constants'),
        ("y = Add(x, nothing)", 'nothing before it makes its input "nothing"'),
        ("y = Add(x, three)", "the lengths of its inputs do not agree: 2 and 3"),
        (
            "i = Cast <to = 7> (x)  y = Add(i, huge)",
            "whole numbers are exact only up to 16,777,216",
        ),
        ("y = Softmax <axis = 3> (x)", "axis 3 does not exist"),
        ("z = Neg(x)", 'nothing makes the output "y"'),
    ],
)
def test_a_node_that_cannot_be_translated_is_named(nodes, cause, write):
    path = write(
        f"(float[2] x) => (float[2] y) {{ {nodes} }}", three=normal(3), huge=whole(2**24 + 1)
    )
    assert cause in refusal(read_onnx, path)


@pytest.mark.parametrize("node", ["Div", "Mod", "Mod <fmod = 1>"])
def test_whole_numbers_are_divided_exactly_or_give_nan(node, write):
    path = write(f"(int64[N, 1] a, int64[M] b) => (int64[N, M] y) {{ y = {node} (a, b) }}")
    a = whole(0, 6, -7, 2**23 + 1, -(2**23) - 3, 12_345_677, 2**24 - 1)[:, None]
    b = whole(1, -1, 3, -3, 7, 1000, 2**23 + 1)
    assert ours(path, a, b).tolist() == theirs(path, a, b).tolist()
    assert np.isnan(ours(path, whole(30_001 * 59_743)[None], b)).all()


def _doubling(kind):
    return " ".join(f"a{n + 1} = {kind}(a{n}, a{n})" for n in range(40))


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ("s = SplitToSequence <axis = 2> (x)  y = SequenceAt(s, zero)", "over 10,000 parts"),
        ("y = MaxPool <kernel_shape = [99999999], dilations = [2]> (x)", "a kernel over 256"),
        (
            f"s = Shape <end = 1> (x)  a0 = Add(s, one)  {_doubling('Mul')}  y = Reshape(x, a40)",
            "its arithmetic on lengths is too involved",
        ),
        (f"a0 = Shape <end = 1> (x)  {_doubling('Max')}  y = Add(x, a40)", "too involved"),
    ],
    ids=["parts", "taps", "powers", "nesting"],
)
def test_a_small_file_that_asks_for_endless_work_is_refused(nodes, cause, write):
    graph = f"(float[N, 1, 1000000000] x) => (float[N] y) {{ {nodes} }}"
    assert cause in refusal(read_onnx, write(graph, zero=np.array(0), one=whole(1)))


@pytest.mark.parametrize(
    ("nodes", "layer"),
    [
        ("a = Pad(c, pads)  b = ReduceMax <keepdims = 0> (a)", "Pad"),
        (
            "a = ConstantOfShape(image)  p = MaxPool <kernel_shape = [100, 100]> (a)"
            "b = ReduceMax <keepdims = 0> (p)",
            "Pooling",
        ),
        (f"a0 = Add(rows, rows)  {_doubling('Add')}  b = Identity(a40)", "Eltwise"),
    ],
    ids=["large", "slow", "branching"],
)
def test_long_work_on_stored_values_is_left_to_the_net(nodes, layer, write):
    stored = {"c": normal(1), "pads": whole(0, 10**9), "image": whole(1, 1, 1000, 1000)}
    graph = f"(float[2, 3] x) => (float[2, 3] y) {{ {nodes}  y = Add(x, b) }}"
    assert layer in types_of(write(graph, rows=np.ones((2, 3), np.float32), **stored))


def test_functions_that_call_each_other_without_end_are_refused(write):
    head = '<domain: "mine", opset_import: ["": 17, "mine": 1]>'
    calls = (
        f"{head} f{n} (x) => (y) {{ a = mine.f{n + 1}(x)  y = mine.f{n + 1}(a) }}"
        for n in range(40)
    )
    last = f"{head} f40 (x) => (y) {{ y = Neg(x) }}"
    path = write(f"(float[2] x) => (float[2] y) {{ y = mine.f0(x) }} {' '.join(calls)} {last}")
    assert "they make over 1,000,000 nodes" in refusal(read_onnx, path)


@pytest.fixture
def split_model(tmp_path):
    path = tmp_path / "folder/model.onnx"
    path.parent.mkdir()
    model = model_of(_LINEAR, w=normal(2, 3), b=normal(2))
    onnx.save(model, path, save_as_external_data=True, location="values", size_threshold=0)
    return path


def test_external_data_is_read_also_through_the_links_of_a_cache(split_model, tmp_path):
    (tmp_path / "links").mkdir()
    for name in ("model.onnx", "values"):
        (tmp_path / "links" / name).symlink_to(split_model.with_name(name))
    for path in (split_model, tmp_path / "links/model.onnx"):
        got = ours(path, normal(4, 3))
        assert_agrees({"y": got}, {"y": normal(4, 3) @ normal(2, 3).T + normal(2)})


def test_external_data_must_be_whole_and_in_the_models_folder(split_model, tmp_path):
    values = split_model.with_name("values")
    outside = values.rename(tmp_path / "values")
    assert '"values", which is missing' in refusal(read_onnx, split_model)
    values.write_bytes(outside.read_bytes()[:-1])
    assert "which is cut short" in refusal(read_onnx, split_model)
    values.unlink()
    values.symlink_to(outside)
    assert "which is outside its folder" in refusal(read_onnx, split_model)
    for location in ("../values", str(outside)):
        model = onnx.load(split_model, load_external_data=False)
        model.graph.initializer[0].external_data[0].value = location
        split_model.write_bytes(model.SerializeToString())
        assert f'"{location}", which is outside its folder' in refusal(read_onnx, split_model)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is not an ONNX model"),
        (b"<html>Not found</html>", "is not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1", "run git lfs pull"),
        (model_of(_LINEAR, 6).SerializeToString(), "uses operator set 6; export it for 13"),
    ],
    ids=["empty", "a page", "a pointer", "old"],
)
def test_a_file_that_is_no_usable_model_is_told_apart(content, cause, tmp_path):
    (tmp_path / "model.onnx").write_bytes(content)
    assert cause in refusal(read_onnx, tmp_path / "model.onnx")


def test_a_damaged_file_is_read_or_refused(tmp_path):
    graph = f"(float[N, 4, 3] x) => (float[N, 4, 3] y) {{ {_NORM.format(1)} }}"
    content = model_of(graph, gain=normal(4, 1), eps=normal(1)).SerializeToString()
    assert_survives_mutation(read_onnx, tmp_path / "model.onnx", content, count=150)


@pytest.mark.slow
def test_the_library_is_imported_only_for_onnx_files():
    code = (
        "import sys, grouphead; grouphead.export, grouphead.Solver;"
        "grouphead.Net([{'name': 'x', 'type': 'Input', 'shape': [1]}], device='reference');"
        "sys.exit('onnx' in sys.modules)"
    )
    paths = {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", code], check=True, env=os.environ | paths)
