"""Rules, and the rewriter that applies them."""

from graphfit.rewrite.rewriter import Rewriter
from graphfit.rewrite.rule import Declined, Replacement, Rule, Step, rule

__all__ = ["Declined", "Replacement", "Rewriter", "Rule", "Step", "rule"]
