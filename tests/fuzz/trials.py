"""Grows a program from a seed, runs it in each way, and reduces it if a way disagrees with the reference."""

import numpy as np
import onnx

import mindrt
from mindrt.backend import dtypes
from tests.fuzz import layers  # noqa: F401  # it registers its moves
from tests.fuzz.moves import DTYPES, MOVES, PLAIN_MOVES
from tests.fuzz.programs import RUNS, Invalid, Program, expect, needed_steps, sources_of, to_onnx
from tests.fuzz.rounding import unexplained

MOST_NODES = 40
_MOST_ATTEMPTS = 100
FUSED = {"native, fused": {}, "NumPy, fused": {"device_options": {"native": False}}}
UNFUSED = {"native, unfused": {"fuse": False}}
"""Tried for one seed in four: it compiles a kernel for every node."""


def generate(seed, *, plain=False):
    """Most programs are small, since a graph's time goes into compiling its kernels."""
    program = Program(seed, plain=plain)
    wanted = 30 if plain else program.pick(*[2, 3, 4] * 5, 5, 6, 7, 8, 12, program.pick(20, 28, MOST_NODES))
    dtype = np.float32 if plain or program.maybe(0.7) else program.pick(*DTYPES, *sorted(dtypes.FLOATS, key=str))
    made = []
    for _ in range(_MOST_ATTEMPTS):
        steps, tensors = len(program.steps), len(program.tensors)
        try:
            if not program.tensors:
                rank = program.pick(0, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3, 4, 4)
                program.tensors.append(program.input([program.dimension() for _ in range(rank)], dtype))
            result = program.pick(*(PLAIN_MOVES if plain else MOVES))(program, program.other())
            expect(steps < len(program.steps) <= MOST_NODES and result in program.steps[-1].results)
        except Invalid:
            del program.steps[steps:], program.tensors[tensors:]
            continue
        program.tensors.append(result)
        made.append(result)
        if len(program.steps) >= wanted:
            break
    read = {operand for step in program.steps for operand in step.operands}
    program.outputs = [tensor for tensor in made if tensor not in read or program.maybe(0.1)]
    program.steps = needed_steps(program.steps, program.outputs)
    return program


def feeds_of(steps, run):
    return {tensor.name: tensor.arrays[run] for tensor in sources_of(steps) if not tensor.is_constant}


def fault_in(steps, outputs, options):
    """What is wrong with a graph when it is run under `options`, or None."""
    try:
        model = mindrt.load(to_onnx(steps, [output.name for output in outputs]), **options)
        runs = [model.run(feeds_of(steps, run)) for run in range(RUNS)]
        if "failed" in model.explain():
            return f"a kernel did not compile:\n{model.explain()}"
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    for run, results in enumerate(runs):
        for output in outputs:
            result, expected = results[output.name], output.arrays[run]
            wrong = result.dtype != expected.dtype or unexplained(needed_steps(steps, [output]), output, run, result)
            if not np.any(wrong):
                continue
            if (result.dtype, result.shape) != (expected.dtype, expected.shape):
                return (
                    f"{output.name} is {result.dtype}{result.shape}, not {expected.dtype}{expected.shape}, in run {run}"
                )
            place = tuple(np.argwhere(wrong)[0].tolist())
            return (
                f"{output.name}{list(place)} is {result[place]}, not {expected[place]}, in run {run}; "
                f"{np.count_nonzero(wrong)} of {result.size} elements are wrong"
            )
    return None


def reduce(steps, outputs, options):
    """A part of a faulty graph that is still faulty, and from which no output or node can be taken."""
    while True:
        smaller = [(steps, [result]) for step in steps for result in step.results if [result] != outputs]
        smaller += [(steps, [other for other in outputs if other is not output]) for output in outputs]
        # The results of a node that is taken out become inputs.
        smaller += [
            ([it for it in steps if it is not step], outputs) for step in steps if not {*step.results} & {*outputs}
        ]
        for some_steps, some_outputs in smaller:
            kept = needed_steps(some_steps, some_outputs)
            is_smaller = 0 < len(kept) + len(some_outputs) < len(steps) + len(outputs)
            if is_smaller and fault_in(kept, some_outputs, options):
                steps, outputs = kept, some_outputs
                break
        else:
            return steps, outputs


def describe(steps, outputs):
    source = to_onnx(steps, [output.name for output in outputs])
    for weight in source.graph.initializer:
        array = onnx.numpy_helper.to_array(weight)
        # The printer shows raw bytes as an ellipsis, which suits large weights only.
        if array.size <= 8:
            weight.CopyFrom(onnx.helper.make_tensor(weight.name, weight.data_type, array.shape, array.ravel()))
        else:
            weight.ClearField("raw_data")
    return onnx.printer.to_text(source.graph)


def check(seed):
    """A report on the program of this seed, if it shows a fault."""
    program = generate(seed)
    # Winograd's method spreads a NaN or an infinity over its tile, as the manual says.
    images = (step.operands[0] for step in program.steps if step.node.op_type in ("Conv", "ConvTranspose"))
    common = {
        "device_options": {"winograd": all(image.satisfies(np.isfinite) for image in images)},
        "strategy": "merged" if seed % 5 else "per-kernel",
        "threads": 1 if seed % 3 else None,
    }
    for way, own in (FUSED | UNFUSED if seed % 4 == 0 else FUSED).items():
        options = common | own
        if program.outputs and (fault := fault_in(program.steps, program.outputs, options)):
            steps, outputs = reduce(program.steps, program.outputs, options)
            return f"seed {seed}, {way}: {fault_in(steps, outputs, options) or fault}\n{describe(steps, outputs)}"
    return None
