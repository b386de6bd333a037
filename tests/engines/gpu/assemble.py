"""Finish compiling a kernel's LLVM IR for a GPU: `python assemble.py SM FILE`.

A posed Triton lowers for the posed architecture, but makes PTX and machine code for the real one.
This is a program of its own because LLVM aborts on an instruction that the target lacks.
"""

import sys
from pathlib import Path

from triton._C.libtriton import llvm
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend

if __name__ == "__main__":
    sm, llir = int(sys.argv[1]), Path(sys.argv[2]).read_text()
    llvm.init_targets()
    backend = make_backend(GPUTarget("cuda", sm, 32))
    options = backend.parse_options({})
    backend.make_cubin(backend.make_ptx(llir, {}, options, sm), {}, options, sm)
