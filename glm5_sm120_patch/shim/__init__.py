"""What a patch and a plan are, and the ledger of what was hooked."""
