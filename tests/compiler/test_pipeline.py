"""The loop over the passes: it dumps, skips and verifies, and a fault names its pass."""

from dataclasses import replace

import pytest
from graph_support import inputs, module_of
from support import normal, stored

from weftgrad import Context
from weftgrad.compiler import pipeline
from weftgrad.compiler.layout import Layout
from weftgrad.compiler.module import Stage
from weftgrad.compiler.pipeline import PASSES, GraphPass, run_passes
from weftgrad.errors import CompilerError
from weftgrad.ir.dtype import float16, float32, int32
from weftgrad.ir.expr import IndexValue
from weftgrad.ir.graph.attention import AttentionForward
from weftgrad.ir.graph.primitives import Detach, Placeholder, Slot
from weftgrad.ir.graph.views import Reshape, sliced
from weftgrad.ir.index import Var


def example(**options):
    (x,) = inputs((8, 8))
    return module_of(x - x.max(0), **options)


def test_debug_6_prints_the_graph_after_each_pass(capsys):
    y = (stored(normal(3, 11)) * 1).exp()
    with Context(DEBUG=6):
        y.realize()
    text = capsys.readouterr().out
    headings = [line.split()[1] for line in text.splitlines() if line.startswith("# ")]
    assert headings == ["recorded", *(step.name for step in PASSES)]
    assert text.count("= mul(%0, 1.0)") == 1 and "%1: float32[3, 11] = exp(%0)" in text
    assert "ms): no change" in text


def test_without_optimisation_the_optional_passes_are_skipped():
    skipped = run_passes(example()).keys() - run_passes(example(optimize=False))
    assert "fuse_attention" in skipped
    assert skipped == {step.name for step in PASSES if step.optional}


def output(change):
    return lambda module: module.with_outputs([change(*module.graph.outputs)])


def attention_of(x):
    return AttentionForward((Reshape(x, (1, 8, 8)), x, x, x.like(0)), 1.0, False)


def without_the_first_buffer(module):
    return replace(module, buffers=dict([*module.buffers.items()][::2]))


def with_a_smaller_arena(module):
    memory = replace(module.plan.memory, arenas=(4,))
    return replace(module, plan=replace(module.plan, memory=memory))


def writing_to_its_input(module):
    step = module.plan.steps[0]
    step = step._replace(accesses=tuple(x._replace(written=True) for x in step.accesses))
    return replace(module, plan=replace(module.plan, steps=(step,)))


# The pass to follow, the fault to plant, and what the verifier must say.
FAULTS = [
    ("canonicalize", lambda m: m.with_outputs([]), "1 outputs have become 0"),
    ("canonicalize", output(lambda x: x.cast(float16)), r"= cast\(%3\): this output was float32"),
    ("canonicalize", output(lambda x: sliced(x, 0, 0, 4)), "this output had the shape"),
    ("canonicalize", output(lambda x: x + Slot(7, float32, ())), "the input is not declared"),
    (
        "canonicalize",
        output(lambda x: x + IndexValue(Var("n", 0, 9), int32).cast(float32)),
        "a variable is not declared",
    ),
    ("canonicalize", output(attention_of), "a tuple is an output"),
    ("canonicalize", output(lambda x: x + attention_of(x)), "only a Result may read a tuple"),
    ("canonicalize", output(lambda x: x + Placeholder(float32, ())), "it reads a Placeholder"),
    ("canonicalize", output(Detach), "a canonical graph has no such operation"),
    ("materialize", without_the_first_buffer, "an anchor has no buffer"),
    (
        "assign_layouts",
        lambda m: replace(m, layout=Layout({m.graph.outputs[0]: [1, 0]})),
        "an output is not row-major",
    ),
    ("fuse_kernels", lambda m: replace(m, ops=m.ops[::-1]), "reads n1 before it is written"),
    ("fuse_kernels", lambda m: replace(m, ops=m.ops * 2), "n1 is overwritten"),
    ("fuse_kernels", lambda m: replace(m, ops=m.ops[:1]), "the output n2 is never written"),
    ("generate_plan", with_a_smaller_arena, "step 0 leaves region 2"),
    ("generate_plan", writing_to_its_input, "step 0 writes to input 0"),
]


@pytest.mark.parametrize(("after", "fault", "message"), FAULTS, ids=[x[2] for x in FAULTS])
def test_the_verifier_blames_the_pass_that_broke_the_module(after, fault, message, monkeypatch):
    def planted(module):
        return fault(module)

    at = [step.name for step in PASSES].index(after) + 1
    table = (*PASSES[:at], GraphPass(planted, PASSES[at - 1].produces), *PASSES[at:])
    monkeypatch.setattr(pipeline, "PASSES", table)
    with pytest.raises(CompilerError, match=f"^after planted.*{message}"):
        run_passes(example())


def test_a_pass_that_is_left_out_is_missed(monkeypatch):
    x, w = inputs((1, 2, 9), (4, 2, 3))
    monkeypatch.setattr(pipeline, "PASSES", [p for p in PASSES if p.name != "lower_convolutions"])
    with pytest.raises(CompilerError, match=r"after assign_layouts, at .* a convolution is left"):
        run_passes(module_of(x.conv2d(w)))


def test_a_pass_in_the_wrong_place_is_refused(monkeypatch):
    late = GraphPass(pipeline.canonicalize, Stage.CANONICAL)
    monkeypatch.setattr(pipeline, "PASSES", (*PASSES, late))
    with pytest.raises(AssertionError, match="canonicalize comes too late"):
        run_passes(example())
