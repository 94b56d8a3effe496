"""A template filled in for new shapes is exactly what compiling for those shapes gives."""

import random
from contextlib import suppress
from dataclasses import replace

import pytest

from grouphead import InputError
from grouphead.compiler.lowering import code_of, lower
from grouphead.compiler.pipeline import compile_segment
from grouphead.compiler.program import all_ops
from grouphead.compiler.templates import compile_template
from grouphead.ir.forms import take_apart
from grouphead.spec.net import Phase
from tests.compiler.harness import ALL, ALL_ON_A_GPU, only_segment
from tests.compiler.random_nets import any_size, random_net, random_residual_net
from tests.layers.gradient_cases import all_cases
from tests.layers.test_compiled import own_options
from tests.nets import inputs, layer

ON_A_CPU = replace(ALL, recompute=False, poison=False)
IN_BFLOAT16 = replace(ALL_ON_A_GPU, recompute=False, poison=False, bfloat16=True, pad=True)


def filled_in(template, sizes):
    """Each op's form, and where its storages are."""
    places = [*template.blobs, *sizes.offsets]
    places += [None] * 1000
    ops = (op.form.build(op.numbers(sizes.values))[0] for op in template.ops)
    return [
        (take_apart(op)[0].parts, list(each.buffers(places)))
        for op, each in zip(ops, template.ops, strict=True)
    ]


def compiled_afresh(nodes, incoming, plan, passes):
    program, memory = compile_segment(nodes, incoming, plan, passes)
    places = {**memory.offsets, **program.blob_refs}
    ops = map(take_apart, all_ops(program.forward + program.backward))
    described = [(form.parts, list(map(places.get, storages))) for form, _, storages in ops]
    return described, program.top_shapes, memory.size


def count_compilations(net, passes, sequence, phase=Phase.TRAIN, plain=False):
    """Checks each of the inputs' shapes in turn. Also gives how many of them the net takes."""
    nodes, first, plan = only_segment(net, phase)
    plan = replace(plan, plain=frozenset(map(code_of, nodes if plain else ())))
    templates, taken = [], 0
    for shapes in sequence:
        incoming = dict(zip(first, shapes, strict=True))
        fitting = [(each, sizes) for each in templates if (sizes := each.sizes(shapes))]
        if not fitting and not templates and shapes == list(first.values()):
            templates.append(compile_template(nodes, incoming, plan, passes, general=True))
            taken += 1
            continue
        try:
            want = compiled_afresh(nodes, incoming, plan, passes)
        except InputError:
            assert not fitting
            continue
        taken += 1
        if not fitting:
            templates.append(compile_template(nodes, incoming, plan, passes, general=True))
            fitting = [(templates[-1], templates[-1].first_sizes())]
        for template, sizes in fitting:
            assert (filled_in(template, sizes), dict(sizes.top_shapes), sizes.arena) == want
    return len(templates), taken


def seeds(count, quick):
    return [*range(quick), *(pytest.param(n, marks=pytest.mark.slow) for n in range(quick, count))]


@pytest.mark.parametrize("seed", seeds(10, quick=2))
def test_random_nets_through_random_shapes(seed):
    net = random_residual_net(seed)[0] if seed % 4 == 3 else any_size(random_net(seed)[0])
    rng, channels = random.Random(seed), net[0]["shape"][1]
    lengths = [1, 2, 3, 4, 5, 8, 9, 16, 17, 33]
    sequence = [[(rng.choice(lengths), channels, *rng.choices(lengths, k=2))] for _ in range(8)]
    passes = [ON_A_CPU, IN_BFLOAT16, ALL, replace(IN_BFLOAT16, bfloat16=False)][seed // 2 % 4]
    _, taken = count_compilations(
        net, passes, sequence, Phase.TEST if seed % 5 == 4 else Phase.TRAIN
    )
    assert taken >= 3


def net_around(case):
    shapes = {f"x{index}": each.shape for index, each in enumerate(case.arrays())}
    tops = [f"y{index}" for index in range(case.options.get("tops", 1))]
    it = layer("it", case.type, bottom=[*shapes], top=tops, **own_options(case))
    return {"layers": [inputs(**shapes), it], "force_backward": True}, list(shapes.values())


def with_length(shapes, old, new):
    """Axes of one length change together, so that the bottoms mostly still agree."""
    return [tuple(new if length == old else length for length in shape) for shape in shapes]


CASES = [case for case in all_cases() if case.bottoms and case.type not in ("Python", "Filter")]
FIRST_OF_ITS_TYPE = {case.type: case for case in reversed(CASES)}


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, marks=() if FIRST_OF_ITS_TYPE[case.type] is case else pytest.mark.slow)
        for case in CASES
    ],
    ids=str,
)
def test_every_layer_through_other_shapes(case):
    net, shapes = net_around(case)
    lengths = sorted({length for shape in shapes for length in shape})
    rng = random.Random(str(case))
    sequence = [with_length(shapes, old, new) for old in lengths for new in (2 * old + 8, 1)]
    sequence.append([tuple(rng.randint(0, 9) for _ in shape) for shape in shapes])
    phase = Phase.parse(case.options.get("phase", "train"))
    count_compilations(net, ON_A_CPU, [shapes, *sequence], phase, plain=rng.random() < 0.2)


@pytest.mark.slow
def test_layers_do_not_pin_a_length_that_no_weight_fixes():
    """Each case's lengths grow in turn. A miss is then for a comparison, and never for a pin."""
    pinning = set()
    for case in CASES:
        net, shapes = net_around(case)
        nodes, incoming, plan = only_segment(net, Phase.parse(case.options.get("phase", "train")))
        template = compile_template(nodes, incoming, plan, ON_A_CPU, general=True)
        for length in {length for shape in shapes for length in shape}:
            larger = with_length(shapes, length, length + 1)
            if template.pinned_by(larger):
                with suppress(InputError):
                    lower(nodes, dict(zip(incoming, larger, strict=True)), plan)
                    pinning.add(case.type)
    # SPP's stochastic pooling loops over a window that grows with the image. The formula slices an
    # axis and divides by its length, each of which pins it in any traced code.
    assert pinning <= {"SPP", "Expression"}
