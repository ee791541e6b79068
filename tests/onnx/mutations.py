"""Damages small models at random, and runs them under caps on memory and time.

`python -m tests.onnx.mutations FIRST LAST` tries those seeds, and prints any error that is no MindrtError.
"""

import faulthandler
import random
import resource
import sys
import traceback
import warnings
from collections import Counter
from functools import cache

import numpy as np
import onnx
from google.protobuf.descriptor import FieldDescriptor

import mindrt
from tests.onnx.making import model, single_node
from tests.onnx.test_against_onnxruntime import FAMILIES
from tests.onnx.test_control_flow import MODELS

MEMORY_CAP = 3 << 30
SECONDS_CAP = 30
NUMBERS = (0, 1, -1, 2, 3, -2, -7, 7, 10, 33, 255, 2**16, 2**31 - 1, -(2**31), 2**40, 2**62, 2**63 - 1, -(2**63))
REALS = (0.0, -1.0, 0.5, 1e-30, 1e30, float("inf"), float("nan"))

NETWORKS = {
    """g (float[n,2,h,w] x) => (y) <float[2,2,2,2] k = {1,2,3,4,5,6,7,8,1,2,3,4,5,6,7,8}, float[2] b = {1,2},
        float[4] scales = {1,1,2,1.5}> {
      c = Conv <pads = [1,0,1,0], strides = [1,2], dilations = [1,1], group = 1> (x, k, b)
      m = BatchNormalization <epsilon = 0.01> (c, b, b, b, b)
      r = Resize <mode = "linear"> (m, "", scales)
      p = MaxPool <kernel_shape = [2,2], strides = [2,1], ceil_mode = 1> (r)
      t = ConvTranspose <strides = [2,2], output_padding = [1,0]> (p, k)
      a = AveragePool <kernel_shape = [2,2], pads = [1,1,0,0]> (t)
      y = GlobalAveragePool (a)
    }""": {"x": np.ones((1, 2, 5, 6), np.float32)},
    """g (int64[n,s] ids) => (y) <float[3,4] table = {1,2,3,4,5,6,7,8,9,1,2,3}, float[4] g = {1,2,3,4},
        int64[4] heads = {0,0,2,-1}, int64[3] flat = {0,0,4}> {
      e = Gather (table, ids)
      x = LayerNormalization <axis = -1> (e, g, g)
      h = Reshape (x, heads)
      q = Transpose <perm = [0,2,1,3]> (h)
      k = Transpose <perm = [0,2,3,1]> (h)
      scores = MatMul (q, k)
      weights = Softmax <axis = 3> (scores)
      o = MatMul (weights, q)
      t = Transpose <perm = [0,2,1,3]> (o)
      y = Reshape (t, flat)
    }""": {"ids": np.array([[0, 2, 1], [1, 1, 0]])},
    """g (float[t,n,2] x, int32[n] lengths) => (y, z) <float[1,4,2] w = {1,2,3,4,5,6,7,8}, float[1,4,1] r = {1,2,3,4}> {
      o, z = LSTM <hidden_size = 1, direction = "reverse"> (x, w, r, "", lengths)
      q, scale, zero = DynamicQuantizeLinear (o)
      y = DequantizeLinear (q, scale, zero)
    }""": {"x": np.ones((3, 2, 2), np.float32), "lengths": np.int32([3, 2])},
    """g (float[n,3] x, int64[n] labels) => (y, z) <float[3] w = {1,2,3}> {
      y, z = SoftmaxCrossEntropyLoss <reduction = "sum", ignore_index = 1> (x, labels, w)
    }""": {"x": np.ones((2, 3), np.float32), "labels": np.array([0, 2])},
}


@cache
def originals():
    """Groups of (model, feeds). A mutation picks a group first, so that no large group crowds out the others."""
    nodes = [
        [
            single_node(kind, x, opset=opset, constants=range(1, len(x)), symbolic=True, **more)
            for kind, opset, x, more in cases
        ]
        for cases in FAMILIES.values()
    ]
    control = [(model(text), requests[0]) for text, requests in MODELS.values()]
    networks = [(model(text), feeds) for text, feeds in NETWORKS.items()]
    return [*nodes, *[control, networks] * 4]


def _fields(message):
    """Each field that is set within `message`, however deep, with the message that holds it."""
    for field, value in message.ListFields():
        yield message, field
        if field.type == FieldDescriptor.TYPE_MESSAGE:
            for inner in value if field.is_repeated else [value]:
                yield from _fields(inner)


def _replacement(field, old, words, chance):
    if field.enum_type:
        return chance.choice(field.enum_type.values).number
    if field.name == "op_type":
        return chance.choice([schema.name for schema in onnx.defs.get_all_schemas()])
    if field.name in ("version", "elem_type", "data_type"):
        return chance.randrange(32)
    if isinstance(old, str):
        return chance.choice(words)
    if isinstance(old, bytes):
        start = chance.randrange(len(old) + 1) // 8 * 8
        return old[:start] + chance.choice(NUMBERS).to_bytes(8, "little", signed=True) + old[start + 8 :]
    if isinstance(old, float):
        return chance.choice(REALS)
    return chance.choice([n for n in NUMBERS if field.type == FieldDescriptor.TYPE_INT64 or 0 <= n < 2**31])


def _mutate_field(message, chance):
    fields = list(_fields(message))
    words = [
        "",
        "\x1b[2J{}",
        *sorted(
            {name for holder, field in fields if field.name == "op_type" for name in (*holder.input, *holder.output)}
        ),
    ]
    holder, field = chance.choice(fields)
    value, nested = getattr(holder, field.name), field.type == FieldDescriptor.TYPE_MESSAGE
    if not field.is_repeated:
        if nested or chance.random() < 0.1:
            holder.ClearField(field.name)
        else:
            setattr(holder, field.name, _replacement(field, value, words, chance))
        return
    index, way = chance.randrange(len(value)), chance.random()
    if way < 0.15:
        value.append(value[index])
    elif nested or way < 0.3:
        del value[index]
    else:
        value[index] = _replacement(field, value[index], words, chance)


def mutated(seed):
    """The bytes of a damaged model, and the feeds of the sound one."""
    chance = random.Random(seed)
    original, feeds = chance.choice(chance.choice(originals()))
    if chance.random() < 0.2:
        data = bytearray(original.SerializeToString())
        start = chance.randrange(len(data))
        data[start : start + chance.choice((0, 1, 1, 1, 4, len(data)))] = chance.randbytes(chance.choice((0, 1, 1, 1)))
        return bytes(data), feeds
    message = onnx.ModelProto.FromString(original.SerializeToString())
    for _ in range(chance.choice((1, 1, 1, 2, 3))):
        _mutate_field(message, chance)
    return message.SerializeToString(), feeds


def attempt(seed):
    data, feeds = mutated(seed)
    try:
        loaded = mindrt.load(data, threads=1)
        loaded.run({name: feeds[name] for name in loaded.inputs if name in feeds}, timeout=0.5)
    except mindrt.MindrtError as error:
        return type(error).__name__
    return "ran"


def main(first, last):
    warnings.simplefilter("error")
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
    faulthandler.enable()
    outcomes = Counter()
    for seed in range(first, last):
        print(f"\rseed {seed}", end=" ", file=sys.stderr, flush=True)
        faulthandler.dump_traceback_later(SECONDS_CAP, exit=True)
        try:
            outcomes[attempt(seed)] += 1
        except Exception:
            outcomes["crashed"] += 1
            print(f"seed {seed}: {traceback.format_exc(limit=-3)}", flush=True)
    print(dict(outcomes))
    return outcomes["crashed"] > 0 or not outcomes["ran"]


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
