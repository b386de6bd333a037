from dataclasses import replace

from glm5_sm120_patch.patches.ampere import pack
from glm5_sm120_patch.planning import flash

PATCH = replace(
    pack.PATCH,
    name="ampere_pack_flash",
    target=flash.INDEXER,
    moved_from=flash.INDEXER_0_30,
    releases=">=0.30,<0.36",
    reason="Does what ampere_pack does, for the pooled indexer.",
    remove_when="ampere_pack goes.",
    is_needed=flash.is_in_vllm,
    feature=flash.FEATURE,
)
