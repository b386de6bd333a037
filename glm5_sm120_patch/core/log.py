import logging

# Under "vllm", so that our lines follow the user's vLLM logging settings.
logger = logging.getLogger("vllm.glm5_sm120_patch")
