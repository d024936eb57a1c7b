"""Proofs that a model's rows are independent, and that the padding behind a mask does not matter."""

from graphfit.graph.rows.proof import Padding, RowProof, prove_rows, required_inputs

__all__ = ["Padding", "RowProof", "prove_rows", "required_inputs"]
