"""Time pyro_em beside its peers, and print Markdown tables.

env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE python tests/benchmarks [SECTION ...]
"""

import importlib
import sys

SECTIONS = ["steps", "jobs", "chains", "continuous", "engines", "general", "methods", "scaling", "streams", "vae"]

for section in sys.argv[1:] or SECTIONS:
    if section not in SECTIONS:
        sys.exit(f"no section {section!r}; there are {', '.join(SECTIONS)}")
    sys.argv[1:] = []
    importlib.import_module(section).main()
    print(flush=True)
