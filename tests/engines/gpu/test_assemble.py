"""The check that a kernel assembles for SM80 can fail. This needs no GPU."""

from engines.gpu.test_older_cards import complaint_about

KERNEL = """
define ptx_kernel void @kernel() {{
  call void asm sideeffect "{instruction};", ""()
  ret void
}}
"""


def test_an_instruction_of_hoppers_does_not_assemble(tmp_path):
    def complaint(instruction):
        llir = tmp_path / f"{instruction}.llir"
        llir.write_text(KERNEL.format(instruction=instruction))
        return complaint_about({"llir": llir})

    assert complaint("membar.gl") is None
    assert "sm_90" in complaint("griddepcontrol.wait")
