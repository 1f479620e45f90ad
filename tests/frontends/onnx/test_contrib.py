"""The operators of com.microsoft against onnxruntime, with fixed and with dynamic sizes."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx_support import model_of, normal, reference, runner_of

from weftgrad import GlobalCounters
from weftgrad.errors import FormatError, ShapeError

pytest.importorskip("onnxruntime")
f32 = np.float32


def codes(*shape, dtype=np.uint8, seed=0):
    """Signed weights have 7 bits, since onnxruntime's sums saturate on AVX2 otherwise."""
    low, high = (0, 256) if dtype == np.uint8 else (-64, 64)
    return np.random.default_rng([seed, *shape]).integers(low, high, shape).astype(dtype)


def ints(*values):
    return np.array(values, np.int32)


def nibbles(*shape, signed=False, seed=0):
    dtype = helper.tensor_dtype_to_np_dtype(TensorProto.INT4 if signed else TensorProto.UINT4)
    return (codes(*shape, seed=seed).astype(int) % 16 - 8 * signed).astype(dtype)


class Node:
    """One node. The inputs at `fed` are the model's, and the others are its weights."""

    def __init__(self, operator, *inputs, fed=(0,), outputs=1, **attributes):
        self.operator, self.inputs, self.fed = operator, inputs, fed
        self.outputs, self.attributes = outputs, attributes

    @property
    def feed(self):
        given = [i for i in self.fed if i < len(self.inputs) and self.inputs[i] is not None]
        return {f"x{i}": np.asarray(self.inputs[i]) for i in given}

    def model(self, is_dynamic=False):
        names = ["" if x is None else f"x{i}" for i, x in enumerate(self.inputs)]
        wanted = range(self.outputs) if isinstance(self.outputs, int) else self.outputs
        outputs = [f"y{i}" if i in wanted else "" for i in range(max(wanted) + 1)]
        domain = "" if self.operator.startswith(":") else "com.microsoft"
        operator = self.operator.removeprefix(":")
        node = helper.make_node(operator, names, outputs, domain=domain, **self.attributes)

        def declared(name, x):
            sizes = [f"{name}_{i}" if is_dynamic else n for i, n in enumerate(x.shape)]
            code = helper.np_dtype_to_tensor_dtype(x.dtype)
            return helper.make_tensor_value_info(name, code, sizes)

        weights = [
            onnx.numpy_helper.from_array(np.asarray(x), name)
            for name, x in zip(names, self.inputs, strict=True)
            if name and name not in self.feed
        ]
        inputs = [declared(*pair) for pair in self.feed.items()]
        results = [helper.make_empty_tensor_value_info(name) for name in outputs if name]
        graph = helper.make_graph([node], "one", inputs, results, weights)
        opsets = [helper.make_opsetid("", 16), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def run(self, is_dynamic=False):
        return {k: y.numpy() for k, y in runner_of(self.model(is_dynamic))(self.feed).items()}


X, V = normal(2, 9, 16), normal(16)
IMAGE, FILTERS = normal(2, 4, 6, 6), normal(4, 2, 3, 3)
IDS, MASK = codes(2, 9).astype(np.int32) % 20, (np.arange(9) < ints([9], [5])).astype(np.int32)
TABLES = normal(20, 16), normal(12, 16), normal(2, 16)
FUSED = {
    "gelu": Node("Gelu", X),
    "bias gelu": Node("BiasGelu", X, V),
    "fast gelu": Node("FastGelu", X, V),
    "quick gelu": Node("QuickGelu", X),
    "silu": Node("QuickGelu", X, alpha=1.0),
    "matmul": Node("FusedMatMul", X, normal(2, 5, 16), alpha=0.5, transB=1),
    "matmul a": Node("FusedMatMul", X, normal(9, 3), transA=1),
    "matmul batch": Node(
        "FusedMatMul", normal(4, 2, 3, 5), normal(6, 2, 3, 4), transA=1, transB=1,
        transBatchA=1, transBatchB=1,
    ),
    "gemm": Node("FusedGemm", X[0], normal(16, 16), V, activation="Relu", beta=0.5),
    "gemm selu": Node(
        "FusedGemm", X[0], X[1], transB=1, activation="Selu", activation_alpha=1.5,
        activation_gamma=0.7,
    ),
    "conv": Node(
        "FusedConv", IMAGE, FILTERS, normal(4), IMAGE, group=2, pads=[1] * 4, activation="Clip",
        activation_params=[0.0, 6.0],
    ),
    "conv sigmoid": Node(
        "FusedConv", IMAGE, FILTERS, group=2, activation="HardSigmoid", activation_params=[0.3, 0.4]
    ),
    "old layer norm": Node(":LayerNormalization", X, V, V, epsilon=0.1),
    "rms": Node(":SimplifiedLayerNormalization", X, V, epsilon=0.1),
    "skip": Node("SkipLayerNormalization", X, X[:1], V, V + 1, V + 2, outputs=(0, 3)),
    "skip rms": Node("SkipSimplifiedLayerNormalization", X, X * X, V, V + 1, outputs=(0, 3)),
    "embed": Node(
        "EmbedLayerNormalization", IDS, IDS % 2, *TABLES, V, V, MASK, fed=(0, 1, 7), outputs=3
    ),
    "embed positions": Node(
        "EmbedLayerNormalization", IDS, None, *TABLES[:2], None, V, V, None, IDS[:1] % 12,
        fed=(0, 8), outputs=2,
    ),
}  # fmt: skip

W, B, PAST = normal(16, 48) / 4, normal(48), normal(2, 2, 2, 3, 8)
K, LONG_MASK = normal(2, 9, 16, seed=1), np.pad(MASK, ((0, 0), (3, 0)), constant_values=1)
COS, SIN = np.cos(normal(20, 4)), np.sin(normal(20, 4))


def attention(*inputs, **options):
    return Node("Attention", X, *inputs, fed=(0, 3, 4, 5), num_heads=2, **options)


def multi_head(*inputs, **options):
    return Node("MultiHeadAttention", *inputs, fed=(0, 1, 2, 4, 5, 6, 7), num_heads=2, **options)


def grouped(new, lengths, capacity, *rest, is_packed=False, **options):
    """4 heads of 16 share 2. The examples have `lengths` tokens, with the `new` ones."""
    n = len(lengths)
    qkv = [normal(n, new, width, seed=i) for i, width in enumerate((64, 32, 32))]
    qkv = [np.concatenate(qkv, -1), None, None] if is_packed else qkv
    past = [None if capacity is None else normal(n, 2, capacity, 16, seed=i) for i in (3, 4)]
    return Node(
        *("GroupQueryAttention", *qkv, *past, ints(*lengths) - 1, np.int32(max(lengths)), *rest),
        **{"fed": (*range(7), 9, 10), "outputs": 3, "num_heads": 4, "kv_num_heads": 2, **options},
    )


ANGLES = np.cos(normal(20, 8)), np.sin(normal(20, 8))
ATTENTION = {
    "plain": attention(W, B),
    "lengths": attention(W, B, ints(9, 4), scale=0.2),
    "ends and starts": attention(W, B, ints(9, 6, 2, 0)),
    "weak mask": attention(W, B, MASK, None, normal(1, 2, 9, 9), mask_filter_value=-2.0),
    "square mask": attention(W, B, codes(2, 9, 9).astype(np.int32) % 4),
    "causal": attention(W, B, unidirectional=1),
    "past": attention(W, B, LONG_MASK, PAST, unidirectional=1, outputs=2),
    "narrow values": attention(W[:, :40], B[:40], qkv_hidden_sizes=[16, 16, 8]),
    "quantised": Node(
        "QAttention", codes(2, 9, 16), codes(16, 48, dtype=np.int8), B, f32(0.01),
        np.abs(B) / 100, LONG_MASK, np.uint8(120), np.zeros(48, np.int8), PAST, fed=(0, 5, 8),
        num_heads=2, unidirectional=1, outputs=2,
    ),
    "cross": multi_head(X, K[:, :5], X[:, :5], B, MASK[:, 2:7], normal(2, 1, 9, 5)),
    "cached cross": multi_head(X, *PAST, B),
    "multi-head past": multi_head(X, K, K * X, B, None, None, *PAST, unidirectional=1, outputs=3),
    "rotary": Node("RotaryEmbedding", X, IDS.astype(np.int64), COS, SIN, fed=(0, 1)),
    "rotary offset": Node(
        "RotaryEmbedding", normal(2, 3, 5, 8), np.array([4]), COS, SIN, fed=(0, 1), interleaved=1
    ),
    "rotary part": Node(
        "RotaryEmbedding", X, np.array([1]), COS[:, :2], SIN[:, :2], num_heads=2,
        rotary_embedding_dim=4,
    ),
    "prompt": grouped(9, [9, 9], None),
    "empty past": grouped(9, [9], 0, *ANGLES, do_rotary=1, is_packed=True),
    "token": grouped(1, [7, 4], 6, *ANGLES, do_rotary=1, rotary_interleaved=1),
    "buffer": grouped(1, [7, 4], 12),
    "chunk": grouped(9, [14], 5, *ANGLES, do_rotary=1, scale=0.1),
    "positions": grouped(3, [8], 5, *ANGLES, np.array([[9, 2, 4]]), do_rotary=1),
    "first positions": grouped(3, [3], None, *ANGLES, np.array([[9, 2, 4]]), do_rotary=1),
    "window": grouped(9, [14], 5, local_window_size=3),
    "softcap": grouped(9, [9], None, None, None, None, normal(1, 4, 9, 9), softcap=1.5),
    "sinks": grouped(9, [11], 2, None, None, None, None, normal(4)),
    "smooth": grouped(1, [5, 3], 4, smooth_softmax=1, softcap=2.0),
    "bidirectional": grouped(9, [9], None, causal=0),
}  # fmt: skip

U, S8 = codes(2, 9, 16), codes(16, 16, dtype=np.int8)
P, Q, R = (
    (f32(scale), np.uint8(zero)) for scale, zero in ((0.031, 120), (0.0217, 99), (0.053, 131))
)
COLUMNS = np.abs(V) / 50 + f32(0.01), codes(16, dtype=np.int8) // 8


def lstm(directions, per_column, **options):
    shape = (directions, 32) if per_column else (directions,)
    scales, zeros = np.abs(normal(*shape)) / 200, np.zeros(shape, np.int8)
    weights = [codes(directions, n, 32, dtype=np.int8) for n in (16, 8)]
    state = normal(directions, 1, 8)
    inputs = X[0, :, None], *weights, normal(directions, 64), None, state, state, None
    parameters = scales, zeros, scales * 2, zeros
    return Node("DynamicQuantizeLSTM", *inputs, *parameters, outputs=3, hidden_size=8, **options)


BYTES = {
    "add": Node("QLinearAdd", U, *P, codes(16), *Q, *R),
    "mul": Node("QLinearMul", S8, P[0], np.int8(3), S8[0], Q[0], np.int8(0), R[0], np.int8(-9)),
    "sigmoid": Node("QLinearSigmoid", U, *P, f32(1 / 256), np.uint8(0)),
    "leaky relu": Node("QLinearLeakyRelu", U, *P, *Q, alpha=0.2),
    "softmax": Node("QLinearSoftmax", U, *P, f32(1 / 256), np.uint8(0), axis=1, opset=13),
    "old softmax": Node("QLinearSoftmax", U, *P, f32(1 / 256), np.uint8(0), axis=1, opset=11),
    "concat": Node("QLinearConcat", *R, U, *P, U[:, :3], *R, fed=(2, 5), axis=1),
    "where": Node("QLinearWhere", X > 0, U, *P, codes(2, 9, 16, seed=1), *Q, *R, fed=(0, 1)),
    "pool": Node(
        "QLinearAveragePool", codes(2, 3, 7, 7), *P, *Q, kernel_shape=[3, 3], strides=[2, 2],
        pads=[1] * 4,
    ),
    "pool last": Node(
        "QLinearAveragePool", codes(2, 6, 6, 3), *P, *Q, kernel_shape=[2, 2], channels_last=1
    ),
    "global pool": Node("QLinearGlobalAveragePool", codes(2, 3, 5, 5), *P, *Q),
    "global pool last": Node("QLinearGlobalAveragePool", U, *P, *Q, channels_last=1),
    "conv last": Node(
        "QLinearConv", codes(2, 6, 6, 3), *P, codes(4, 3, 3, 3, dtype=np.int8), f32(0.002),
        np.int8(0), *R, channels_last=1,
    ),
    "gemm": Node("QGemm", U[0], *P, S8, *COLUMNS, ints(*range(16)) * 99, f32(0.2), R[1], transB=1),
    "gemm to float": Node("QGemm", S8.view(np.uint8), *P, S8, *COLUMNS, alpha=0.5, transA=1),
    "quantize": Node("QuantizeLinear", X, f32(1e-4), np.int16(7)),
    "dequantize": Node("DequantizeLinear", S8, *COLUMNS, axis=0),
    "dynamic": Node("DynamicQuantizeMatMul", X, S8, *COLUMNS, V),
    "to float": Node("MatMulIntegerToFloat", U, S8, P[0], COLUMNS[0], P[1], COLUMNS[1], V),
    "embed": Node(
        "QEmbedLayerNormalization", IDS, IDS % 2, codes(20, 16), codes(12, 16), codes(2, 16),
        codes(16), codes(16, seed=1), MASK, *(x[0] for x in (P, Q, R, P, Q)),
        *(x[1] for x in (P, Q, R, P, Q)), fed=(0, 1, 7), outputs=2, epsilon=1e-5,
    ),
    "lstm": lstm(1, per_column=False),
    "lstm both ways": lstm(2, per_column=True, direction="bidirectional"),
}  # fmt: skip


def n_bits(bits, depth, zeros=None, *rest, dtype=f32):
    blocks = -(-depth // 32)
    scales = (normal(24, blocks) / 2**bits).astype(dtype)
    zeros = {"packed": codes(24, -(-blocks * bits // 8)), "float": normal(24, blocks) + 8}.get(
        zeros
    )
    inputs = normal(2, 3, depth).astype(dtype), codes(24, blocks, 4 * bits), scales, zeros, *rest
    return Node("MatMulNBits", *inputs, K=depth, N=24, bits=bits, block_size=32)


def gather(data, scales, zeros=None, **options):
    inputs = data, np.array([[3, -1], [0, 17]]), normal(*scales), zeros
    return Node("GatherBlockQuantized", *inputs, fed=(1,), block_size=16, **options)


BLOCKS = {
    "4 bits": n_bits(4, 64),
    "ragged": n_bits(4, 75, "packed", None, normal(24)),
    "float zeros": n_bits(4, 96, "float"),
    "2 bits": n_bits(2, 160, "packed"),
    "8 bits": n_bits(8, 70, "packed"),
    "8 bits, symmetric": n_bits(8, 64),
    "groups": n_bits(4, 96, "float", codes(96).astype(np.int32) % 3),
    "half": n_bits(4, 64, dtype=np.float16),
    **{
        name: Node(
            "MatMulBnb4", normal(3, 40), codes(600), normal(38), K=40, N=30, block_size=32,
            quant_type=i,
        )
        for i, name in enumerate(("fp4", "nf4"))
    },
    "gather int4": gather(nibbles(20, 48, signed=True), (20, 3), nibbles(20, 3, signed=True)),
    "gather uint4": gather(nibbles(20, 41), (20, 3)),
    "gather in blocks": gather(nibbles(40, 20), (3, 20), nibbles(3, 20), quantize_axis=0),
    "gather columns": gather(nibbles(40, 20), (3, 20), quantize_axis=0, gather_axis=1),
    "gather bytes": gather(codes(20, 24), (20, 3), codes(20, 2)),
    "gather 8 bits": gather(codes(20, 32), (20, 2), bits=8),
}  # fmt: skip
GROUPS = {"fused": FUSED, "attention": ATTENTION, "bytes": BYTES, "blocks": BLOCKS}
NODES = {f"{group}: {name}": x for group, nodes in GROUPS.items() for name, x in nodes.items()}


@pytest.mark.slow(keep=16)
@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize("name", NODES)
def test_operator(name, is_dynamic):
    node = NODES[name]
    expected, outputs = reference(node.model(), node.feed), node.run(is_dynamic)
    assert list(outputs) == list(expected)
    for got, wanted in zip(outputs.values(), expected.values(), strict=True):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        if name.startswith("bytes") and wanted.dtype.itemsize < 4:  # A near-tie may go either way.
            errors = np.abs(got.astype(int) - wanted)
            assert errors.max() <= 1 and errors.mean() < 0.05
        else:
            tolerance = 1e-2 if wanted.dtype == np.float16 else 1e-4
            np.testing.assert_allclose(got, wanted, tolerance, tolerance)


@pytest.mark.slow
def test_packed_heads_are_the_same_as_separate_ones():
    """onnxruntime has these forms only on GPUs."""
    q, k, v = (x.reshape(2, 9, 2, 8) for x in (X, K, X * K))
    wanted = multi_head(X, K, X * K).run()["y0"]
    for packed in multi_head(np.stack([q, k, v], 3)), multi_head(X, np.stack([k, v], 3)):
        np.testing.assert_allclose(packed.run()["y0"], wanted, 1e-5, 1e-5)


@pytest.mark.slow
def test_a_padded_prompt_agrees_where_it_is_not_padding():
    node = grouped(9, [9, 4], None, *ANGLES, do_rotary=1)
    expected, outputs = reference(node.model(), node.feed), node.run()
    for name, real in ("y0", np.s_[:, :4]), ("y1", np.s_[:, :, :4]), ("y2", np.s_[:, :, :4]):
        np.testing.assert_allclose(outputs[name][real], expected[name][real], 1e-4, 1e-4)


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("name", ["past", "cross", "chunk", "sinks", "softcap"])
def test_attention_is_fused(name, kernels):
    ATTENTION[name].run()
    assert any("attention" in kernel for kernel in kernels)


@pytest.mark.slow
def test_groups_pick_packed_zero_points_as_they_do_others():
    """In onnxruntime the two forms disagree, and its floats follow the definition."""
    packed = n_bits(4, 128, "packed", codes(128).astype(np.int32) % 4)
    *first, zeros, groups = packed.inputs
    zeros = np.stack([zeros & 15, zeros >> 4], -1).reshape(24, 4).astype(f32)
    floats = Node("MatMulNBits", *first, zeros, groups, **packed.attributes)
    wanted = reference(floats.model(), floats.feed)["y0"]
    np.testing.assert_allclose(packed.run()["y0"], wanted, 1e-4, 1e-4)


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("rows", [1, 64])
def test_blocks_stay_packed(rows):
    weights = codes(256, 8, 16), normal(256, 8), codes(256, 4)
    node = Node("MatMulNBits", normal(rows, 256), *weights, K=256, N=256, block_size=32)
    runner = runner_of(node.model())
    before = GlobalCounters.mem_used
    runner(node.feed)
    assert GlobalCounters.mem_used - before < 256 * 256


@pytest.mark.slow
def test_a_growing_cache_is_compiled_once(compiled):
    steps = [grouped(1, [n + 1, n - 1], n, *ANGLES, do_rotary=1) for n in (4, 5, 11)]
    model = steps[0].model()
    for past in model.graph.input[3:5]:
        past.type.tensor_type.shape.dim[2].dim_param = "past"
    runner, counts = runner_of(model), []
    for step in steps:
        for name, wanted in reference(model, step.feed).items():
            np.testing.assert_allclose(runner(step.feed)[name].numpy(), wanted, 1e-4, 1e-4)
        counts.append(len(compiled))
    assert counts[0] == counts[-1]


def test_what_is_not_followed_is_refused_by_name():
    text = """(float[1, 1, 4] x) => (y) {
        a = com.microsoft.Attention<num_heads = 1, do_rotary = 1>(x, x, , , , , x)
        b, c, d, e = com.microsoft.MultiHeadAttention<num_heads = 1, novel = 1>(x)
        f = com.microsoft.Gelu(x, x)
        y = com.microsoft.MoE(x)
    }"""
    with pytest.raises(FormatError) as error:
        runner_of(model_of(text))
    assert str(error.value).split("supported: ")[1].replace("com.microsoft.", "").split(", ") == [
        "Attention with do_rotary=1",
        "Attention with the input past_sequence_length",
        "Gelu with 2 inputs",
        "MoE",
        "MultiHeadAttention with novel",
        "MultiHeadAttention with the output qk",
    ]


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (Node("BiasGelu", X), "lacks its input bias"),
        (Node("Attention", X, W), "lacks its attribute 'num_heads'"),
        (Node("QuickGelu", X, alpha="one"), "attribute 'alpha' that does not fit"),
        (Node("FusedGemm", X[0], W, activation="Swish"), "the activation is 'Swish'"),
        (Node("FusedConv", IMAGE, FILTERS, group=2, activation="Clip"), "takes 2 parameters"),
        (n_bits(3, 64), "bits is 3"),
    ],
)
def test_a_malformed_node_is_refused(node, message):
    with pytest.raises(FormatError, match=message):
        node.run()


def test_shapes_that_do_not_fit_are_named():
    with pytest.raises(ShapeError, match=r"MatMulNBits.*B must have the shape \(8, 1, 8\)"):
        Node("MatMulNBits", X, codes(8, 1, 4), normal(8), K=16, N=8, block_size=16).run()
    with pytest.raises(ShapeError, match=r"a mask of shape \(8,\) is not supported"):
        attention(W, B, ints(*range(8))).run()


@pytest.mark.slow
def test_lengths_beyond_the_cache_raise():
    with pytest.raises(IndexError, match="seqlens_k implies a past of 8 tokens"):
        grouped(1, [9], 3).run()
    with pytest.raises(IndexError, match="the position 20 is out of bounds"):
        grouped(1, [21], 20, *ANGLES, do_rotary=1).run()
