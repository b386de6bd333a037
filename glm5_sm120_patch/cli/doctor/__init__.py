"""The parts of the doctor command. Only `rehearsal` imports vLLM, in a process of its own."""
