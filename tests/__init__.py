import os

# No test or benchmark uses the TPM of the machine that runs it. Those that need one start swtpm.
os.environ["TPM2TOOLS_TCTI"] = "none"
