"""Whole layers of GLM-5 with random weights, whose greedy decoding follows given routes.

Token `n` stands for step `n`. Its embedding holds that step's experts where the routers read them,
and is so large that the layers hardly change it. The head answers each token with the next.
"""

import gguf
import numpy
import side_by_side
from harness.gguf_models import convert, wide

EXPERTS, TOP_K, STEPS = 256, 8, 2134
TRACKS = 8  # of routes, which the layers take in turn
LAYER_GIB = 5.84  # of experts


def seeded_routes():
    """`[steps, TRACKS, TOP_K]`. Each expert has a lasting popularity, and one that drifts.

    Under least-recently-used eviction they miss within 14% as often as GLM-5.2's recorded ones.
    """
    random, shape, kept = numpy.random.default_rng(0), (TRACKS, EXPERTS), 0.99
    lasting, drifting, routes = 0.8 * random.normal(size=shape), random.normal(size=shape), []
    for _ in range(STEPS):
        drifting = kept * drifting + (1 - kept**2) ** 0.5 * random.normal(size=shape)
        routes.append((lasting + drifting + random.gumbel(size=shape)).argsort()[:, -TOP_K:])
    return numpy.array(routes)


def recorded_routes(path, layers):
    """From an .npz whose `routes` are `[steps, draft positions, layers, TOP_K]`, evenly spaced."""
    routes = numpy.load(path)["routes"][:STEPS, 0].astype(int)
    if len(routes) < STEPS:
        raise SystemExit(f"{path} has {len(routes)} steps, and the benchmark needs {STEPS}.")
    count = min(layers, TRACKS)
    return routes[:, (2 * numpy.arange(count) + 1) * routes.shape[1] // (2 * count)]


def tensors_of(routes, layers):
    """Returns the config and the tensors of a dense layer, and then so many with experts."""
    config = side_by_side.share_of(1, layers + 1, dense_layers=1)
    tensors, kinds = wide.repeated_tensors_of(config, "q4-k-experts"), gguf.GGMLQuantizationType
    hidden, marks = config["hidden_size"], TRACKS * EXPERTS
    tokens = numpy.zeros((config["vocab_size"], hidden), numpy.float16)
    tokens[:, marks:] = numpy.random.default_rng(0).choice([-1, 1], tokens[:, marks:].shape)
    tensors["output.weight"] = numpy.roll(tokens, 1, 0) / 64, kinds.F16
    columns = routes + EXPERTS * numpy.arange(routes.shape[1])[:, None]
    numpy.put_along_axis(tokens[:STEPS], columns.reshape(STEPS, -1), 1, 1)
    tensors["token_embd.weight"] = 1000 * tokens, kinds.F16
    for layer in range(layers):
        reader = numpy.eye(EXPERTS, hidden, layer % routes.shape[1] * EXPERTS, numpy.float32)
        tensors[f"blk.{layer + 1}.ffn_gate_inp.weight"] = 4 * reader, kinds.F32
    return config, tensors


def write(routes, layers, folder, overflow=None):
    """Returns the first shard. With `overflow`, every second one lies in that folder."""
    (config, tensors), each = tensors_of(routes, layers), 16
    count = -(-len(tensors) // each)
    for number in range(2, count + 1, 2) if overflow else ():
        name = f"model-{number:05}-of-{count:05}.gguf"
        (folder / name).symlink_to(overflow / name)
    return convert.write(folder / "model.gguf", convert.metadata_of(config), tensors, each)[0]


def expect_routes_followed(prompt, tokens):
    if list(tokens) != list(range(prompt[-1] + 1, prompt[-1] + 1 + len(tokens))):
        raise RuntimeError(f"decoding left the routes after token {prompt[-1]}: {tokens}")
