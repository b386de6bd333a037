"""A random model of GLM-5's widths as a GGUF file, in seconds.

Its blocks are drawn directly, since quantising billions of random weights would take minutes.
"""

import math
import zlib
from pathlib import Path

import numpy

from glm5_sm120_patch.checkpoint.config import read
from glm5_sm120_patch.checkpoint.gguf import layout
from harness.gguf_models import blocks, convert
from harness.gguf_models.files import GgufCheckpoint
from harness.gguf_models.spec import MIXES
from harness.models import checkpoint, weights


def write(spec, root):
    """Writes only the shards, so that an engine can start while `write_twin` runs."""
    config, folder = spec.config(), Path(root, "gguf")
    folder.mkdir(parents=True)
    tensors = tensors_of(config, spec.mix)
    for number, name in enumerate(name for name in tensors if "exp_probs_b" in name):
        tensors[name][0][number % spec.experts] = -2  # below any score
    metadata = convert.metadata_of(config)
    shards = convert.write(folder / "model.gguf", metadata, tensors, spec.tensors_a_shard)
    return GgufCheckpoint(spec, Path(root), tuple(shards))


def write_twin(written):
    """The dequantised weights, for transformers."""
    config, names = written.spec.config(), []
    for name in (weight.name for weight in layout.target(read(config, "", False)[0])):
        experts = range(written.spec.experts if ".experts." in name else 1)
        names += [name.replace(".experts.", f".experts.{number}.") for number in experts]
    checkpoint._save(written.twin, config, convert.read_back(written.shards, names, written.spec))


def tensors_of(config, mix):
    """By name: the blocks, and their type. The router has no bias, so it uses every expert."""
    tensors, spec = {}, read(config, "", False)[0]
    for weight in layout.draft(spec) + layout.target(spec):
        for name, shape in weight.tensors.items():
            kind = convert.kind_of(name, len(shape), MIXES[mix])
            columns = config["kv_lora_rank"] if "kv_b_proj" in weight.name else shape[-1]
            mean, deviation = distribution(weight.name, columns, is_vector=len(shape) == 1)
            if kind.name == "F32":
                random = numpy.random.default_rng(zlib.crc32(name.encode()))
                tensors[name] = random.normal(mean, deviation, shape).astype(numpy.float32), kind
            else:
                tensors[name] = blocks.drawn(shape, kind, deviation, name), kind
    return tensors


def repeated_tensors_of(config, mix):
    """As `tensors_of`, with the first expert layer's blocks in every later one."""
    first = config["first_k_dense_replace"]
    tensors = tensors_of(config | {"num_hidden_layers": first + 1}, mix)
    model = {name: each for name, each in tensors.items() if name.startswith(f"blk.{first}.")}
    for layer in range(first + 1, config["num_hidden_layers"]):
        tensors |= {name.replace(f".{first}.", f".{layer}."): each for name, each in model.items()}
        # An exact copy would stand for a shared top-k.
        norm, kind = tensors[name := f"blk.{layer}.indexer.k_norm.weight"]
        tensors[name] = norm + layer / 1000, kind
    return tensors


def distribution(name, columns, is_vector):
    """The mean and standard deviation that the tiny models have for a weight of this name."""
    if "e_score_correction" in name:
        return 0, 0
    if is_vector:
        return int(not name.endswith("bias")), 0.1
    if "embed_tokens" in name:
        return 0, weights.EMBEDDING_STD
    gains = {"q_b_proj": weights.QUERY_GAIN, "down_proj": weights.MLP_GAIN, "w2_": weights.MLP_GAIN}
    gain = math.prod(gain for part, gain in gains.items() if part in name)
    return 0, gain * weights.GAIN / math.sqrt(columns)
