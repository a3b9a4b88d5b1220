"""One trial step by step, beside what was expected of it. The terminal and the HTML report both show this.

Records come from runs, from `sopeval serve` and from other harnesses, so most fields may be absent.
"""
