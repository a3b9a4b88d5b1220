"""Import paths of 0.2.0, kept for copies of its built-in domains. New code uses `sopeval.authoring`."""

import sys

from sopeval.domain.tools import lookup, tool

sys.modules.update({f"{__name__}.lookup": lookup, f"{__name__}.tool": tool, f"{__name__}.dataset": tool})
