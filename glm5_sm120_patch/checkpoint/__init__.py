"""What a model's files hold. Nothing here needs torch or vLLM."""
