"""The kernel cases that a server launches, with one GGUF type standing for all."""

from glm5_sm120_patch.verify import cases

SERVED = [name for name in cases.COMMON if "GGUF" not in name or " Q4_K," in name]
# An RTX card's multiprocessor has 100 KB, and keeps back 1 KB for each program.
_TWO_PROGRAMS_FIT = 49 << 10


def four_bit_readers_that_run_alone(results):
    """Name those of which an RTX card cannot run two, as when Triton stores the decoded rows."""
    readers = [result for result in results if "4-bit cache," in result["case"]]
    assert readers
    return [reader["case"] for reader in readers if reader["shared_bytes"] > _TWO_PROGRAMS_FIT]
